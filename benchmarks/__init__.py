"""paramtree beside the fastest form of its peers. Run `python -m benchmarks --help`."""
