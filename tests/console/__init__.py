"""A package, so that its coordinator stops when its tests have ended."""
