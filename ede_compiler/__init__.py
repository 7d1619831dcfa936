"""Compiles a predictor into a shared library, a C header and a Python module."""
