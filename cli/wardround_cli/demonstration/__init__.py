"""The parts of `wardround demo`."""
