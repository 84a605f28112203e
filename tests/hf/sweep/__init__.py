"""Finds the classes of transformers that replay right. Run it as ``python -m tests.hf.sweep``."""
