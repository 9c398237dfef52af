"""The checks of `wardround site doctor`."""
