"""`wardround simulate`: a whole study in one process."""
