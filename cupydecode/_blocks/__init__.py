"""The four stand-alone operations, a module each."""
