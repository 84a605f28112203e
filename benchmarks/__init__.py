"""Time cupydecode and other libraries on a GPU: `python -m benchmarks --help`."""
