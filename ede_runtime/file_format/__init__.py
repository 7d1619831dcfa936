"""Reads and writes `.ede` files. Never imports numba."""
