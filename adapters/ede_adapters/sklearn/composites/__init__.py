"""Readers for the meta-estimators that combine or transform the results of other models."""
