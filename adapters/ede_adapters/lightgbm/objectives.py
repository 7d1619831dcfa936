"""Maps a LightGBM objective to a `Head`: the link function and the label rule."""

from dataclasses import replace

import numpy as np

from ede_adapters._boosters import UnsupportedModelError
from ede_adapters.lightgbm.parser import ModelText, parse_numbers
from ede_core import Head, Label, bisect_float_threshold, require

_CLASSIFICATION_LINKS = {
    "binary": "sigmoid",
    "cross_entropy": "sigmoid",
    "xentropy": "sigmoid",
    "cross_entropy_lambda": "softplus",
    "xentlambda": "softplus",
    "multiclass": "softmax",
    "multiclassova": "sigmoid",
}
_SQRT_OBJECTIVES = ("regression", "regression_l1", "fair", "quantile", "mape")
_LINKS = {
    **_CLASSIFICATION_LINKS,
    **dict.fromkeys((*_SQRT_OBJECTIVES, "huber", "lambdarank", "rank_xendcg", "custom"), "identity"),
    **dict.fromkeys(("poisson", "gamma", "tweedie"), "exp"),
}


def read_head(text: ModelText, classes: tuple[Label, ...] | None, *, is_booster: bool) -> Head:
    """Build the head. `classes` comes from the estimator; for a `Booster`, the objective determines it."""
    name, *tokens = text.objective
    if name not in _LINKS:
        raise UnsupportedModelError(
            f"its objective {name[:40]!r} is unknown. Use another, or upgrade ede-core."
        )
    output_count = _count_outputs(text)
    params = dict(token.partition(":")[::2] for token in tokens)
    link = "signed_square" if name in _SQRT_OBJECTIVES and params.pop("sqrt", None) == "" else _LINKS[name]
    sigmoid_scale = 1.0
    if name in ("binary", "multiclassova"):
        sigmoid_scale = float(parse_numbers([params.pop("sigmoid", "")], np.float64, [1], "sigmoid")[0])
    if name in ("multiclass", "multiclassova"):
        require(
            params.pop("num_class", "") == str(output_count),
            f"the objective's num_class is not {output_count}",
        )
    else:
        require(output_count == 1 or name == "custom", f"{name} cannot have {output_count} outputs")
    require(not params, f"its objective has an unknown parameter: {text.header.get('objective')!r}")

    # A random forest's raw score is the sum of its trees, but the link is applied to their mean.
    iteration_count = len(text.trees) // output_count if text.is_averaged else 1
    iteration_head = Head((0.0,) * output_count, link, link_scale=sigmoid_scale)
    head = replace(iteration_head, link_scale=sigmoid_scale / iteration_count)
    if is_booster and name in _CLASSIFICATION_LINKS:
        classes = tuple(range(max(output_count, 2)))
    if classes is None:
        return head
    if output_count > 1:
        return replace(head, classes=classes, argmax_of="output")
    cutoff = iteration_head.cut_at(0.5).cutoff or 0.0
    return replace(
        head,
        classes=classes,
        cutoff=bisect_float_threshold(lambda total: total / iteration_count > cutoff, "float64"),
    )


def _count_outputs(text: ModelText) -> int:
    count = text.get_header_integer("num_class")
    text.get_header_integer("label_index")
    if "num_tree_per_iteration" in text.header:
        require(
            text.get_header_integer("num_tree_per_iteration") == count,
            f"num_tree_per_iteration is not num_class ({count})",
        )
    require(
        count > 0 and len(text.trees) % count == 0,
        f"its {len(text.trees)} trees are not a multiple of num_class ({count})",
    )
    return count
