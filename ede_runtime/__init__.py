"""Loads a `.ede` file and turns input rows into predictions."""
