"""How a site trains DRDN. Nothing here is part of a served model."""
