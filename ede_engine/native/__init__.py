"""Compiles, caches and calls native code."""
