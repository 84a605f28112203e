"""Runs the model for the decoding loop, from CUDA graphs where it may."""
