"""Checks a converted model for parity with its source framework."""
