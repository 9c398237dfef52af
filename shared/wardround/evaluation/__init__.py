"""Metrics, intervals and plots: the same at a site, at the coordinator and in benchmarks. None of it needs torch."""
