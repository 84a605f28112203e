"""Every operation in plain NumPy: the definition, the CPU path and the tests' oracle."""
