"""The parts of `benchmarks/speed.py`. Each measure gives a `ratio`, and the figures behind it."""
