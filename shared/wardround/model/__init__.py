"""The encoder, its adapter, the prototypes, and a model version on disk."""
