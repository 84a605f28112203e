"""Time cupydecode beside its peers on a GPU: `python -m benchmarks --help`."""
