"""The mathematics of a round, as plain functions on tensors."""
