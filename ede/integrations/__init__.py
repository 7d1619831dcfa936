"""Integrations with scikit-learn, Spark, Dask and MLflow."""
