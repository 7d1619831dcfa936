"""Converts a fitted model to a predictor: verification, calibration and comparison of stoppers."""
