"""Parses input containers (arrays, sparse matrices, data frames and mappings) into feature matrices."""
