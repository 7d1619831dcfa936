"""Folds the preprocessing steps of a scikit-learn pipeline into the schema and the trees."""
