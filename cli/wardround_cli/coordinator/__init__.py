"""The commands of a study's coordinator."""
