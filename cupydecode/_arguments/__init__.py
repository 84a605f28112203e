"""Checks of arguments and of `out=`, and the reader of per-row arguments."""
