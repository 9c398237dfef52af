"""Breaks a study of real processes on loopback, and compares its models with those of an undisturbed run."""
