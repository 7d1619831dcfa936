"""Maps a CatBoost loss function to a `Head`: the link function and the label rule."""

import math
from typing import Any

from ede_catboost.export import Export, require_known
from ede_core import Head, ModelError

_CLASSIFICATION_LINKS = {
    "Logloss": "sigmoid",
    "CrossEntropy": "sigmoid",
    "MultiClass": "softmax",
    "MultiClassOneVsAll": "sigmoid",
}
_MULTILABEL_LOSSES = ("MultiLogloss", "MultiCrossEntropy")
_IDENTITY_LOSSES = (
    *("RMSE", "MultiRMSE", "MAE", "MAPE", "Quantile", "MultiQuantile", "Expectile", "Huber", "LogCosh", "Lq"),
    *("YetiRank", "YetiRankPairwise", "PairLogit", "PairLogitPairwise", "QueryRMSE", "QuerySoftMax"),
    "LambdaMart",
)
_REGRESSION_LINKS = {"Poisson": "exp", "Tweedie": "exp"} | dict.fromkeys(_IDENTITY_LOSSES, "identity")


def get_loss_function(export: Export) -> str:
    loss = export["model_info"].get("params", {}).get("loss_function", {}).get("type", "unrecorded")
    require_known("loss function", [loss], [*_CLASSIFICATION_LINKS, *_MULTILABEL_LOSSES, *_REGRESSION_LINKS])
    return loss


def read_head(export: Export, classes: Any) -> Head:
    """Build the head. `classes` is the model's `classes_`, since the export loses the labels' type."""
    # CatBoost adds the bias after the trees. The order decides the last bit, and therefore ties.
    offset, loss = tuple(map(float, export["scale_and_bias"][1])), get_loss_function(export)
    base, model_info = (0.0,) * len(offset), export["model_info"]
    if loss in _REGRESSION_LINKS:
        return Head(base, _REGRESSION_LINKS[loss], offset=offset)

    threshold = float(model_info.get("binclass_probability_threshold", 0.5))
    cutoff = math.copysign(math.inf, threshold - 0.5) if threshold in (0, 1) else -math.log(1 / threshold - 1)
    if loss in _MULTILABEL_LOSSES:
        return Head(base, "sigmoid", cutoff=cutoff, offset=offset, is_multilabel=True)
    labels = tuple(classes.tolist()) or (0, 1)
    if len(base) == 1:
        return Head(base, "sigmoid", labels, cutoff, offset=offset)
    if len(labels) != len(base) or model_info["class_params"]["class_to_label"] != list(range(len(base))):
        raise ModelError(
            "this CatBoost model lists classes that its training rows lacked. "
            "Fit it without classes_count or class_names."
        )
    return Head(base, _CLASSIFICATION_LINKS[loss], labels, offset=offset)
