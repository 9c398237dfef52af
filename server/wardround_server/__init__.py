"""The coordinator: its API, its store and its rounds."""
