"""An EDE adapter for CatBoost models with numeric and categorical features."""

from ede_catboost.adapter import CatBoostAdapter

__all__ = ["CatBoostAdapter"]
