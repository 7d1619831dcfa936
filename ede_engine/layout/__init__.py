"""Builds the flat arrays that the kernels read."""
