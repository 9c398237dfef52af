"""The parts of `benchmarks/speed.py`. A measure that has peers gives its `ratio` to the fastest."""
