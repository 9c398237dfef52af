"""DRDN's network as it is served: a backbone, task tokens and heads."""
