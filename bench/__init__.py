"""Benchmarks. Run each from the repository's root, as in `python -m bench.run --help`."""
