"""Reproduce the experiments of the two papers. Run `python -m benchmarks.papers`."""
