"""The coordinator's addresses and certificates."""
