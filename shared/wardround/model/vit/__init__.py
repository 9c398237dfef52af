"""The frozen vision transformer, its adapter, and its fast paths."""
