"""Formats results for the terminal and for HTML pages."""
