"""Maps an XGBoost objective to a `Head`: the intercept, the link function and the label rule."""

from dataclasses import replace

import numpy as np

from ede_adapters._boosters import UnsupportedModelError, make_multilabel_head
from ede_adapters.xgboost.document import Document, as_floats, load_json
from ede_core import MAX_OUTPUTS, Array, Head, Label, Linear, Reduction, StepGraph, require

_CLASSIFICATION_LINKS = {
    "binary:logistic": "sigmoid",
    "binary:logitraw": "identity",
    "binary:hinge": "step",
    "multi:softprob": "softmax",
    "multi:softmax": "softmax",
}
_IDENTITY_OBJECTIVES = (
    *("reg:squarederror", "reg:linear", "reg:squaredlogerror", "reg:pseudohubererror", "reg:absoluteerror"),
    *("reg:quantileerror", "reg:expectileerror", "rank:pairwise", "rank:ndcg", "rank:map"),
    "reg:normal",
)
_LINKS = {
    **_CLASSIFICATION_LINKS,
    **dict.fromkeys(_IDENTITY_OBJECTIVES, "identity"),
    **dict.fromkeys(("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft"), "exp"),
    "reg:logistic": "sigmoid",
    "reg:squaredlog1perror": "expm1",
}
_MIN_PROBABILITY = np.float32(1e-6)
_MIN_EXPECTILE_GAP = np.float32(1e-6)
_SORTS_QUANTILES_SINCE = (3, 4, 0)


def read_head(document: Document, estimator_type: str | None, classes: tuple[Label, ...] | None) -> Head:
    """Build the head. If `estimator_type` is `None`, the objective determines whether it classifies."""
    name, params = document.objective, document.learner.learner_model_param
    if name not in _LINKS:
        raise UnsupportedModelError(
            f"its objective {name[:40]!r} is unknown. Use another, or upgrade ede-core."
        )
    link, output_count = _LINKS[name], document.output_count
    require(
        params.num_class >= 0 and 0 < params.num_target <= output_count <= MAX_OUTPUTS,
        f"it does not have 1 to {MAX_OUTPUTS:,} outputs",
    )

    head = Head(
        tuple(compute_intercept(document, document.version).tolist()),
        link,
        precision="float32",
        base_margin_replaces_base=True,
    )

    if not (name in _CLASSIFICATION_LINKS if estimator_type is None else estimator_type == "classifier"):
        if name == "multi:softmax":
            raise UnsupportedModelError(
                "it is a regressor that returns class indices. Convert its get_booster()."
            )
        if sorts_quantiles(document, document.version):
            return replace(head, steps=(Reduction("sort", tuple(range(output_count)), precision="float32"),))
        return _accumulate_expectiles(head) if name == "reg:expectileerror" and output_count > 1 else head
    if params.num_class == 0 or output_count == 1:
        require(link != "softmax", f"{name} needs two or more classes")
        if output_count > 1:
            head = make_multilabel_head(head)
        else:
            head = replace(head.cut_at(0.5), classes=classes or (0, 1))
        # From 3.5, predict_proba applies a sigmoid, but predict still compares the margin with 0.5.
        applies_sigmoid = (
            name == "binary:logitraw" and estimator_type is not None and document.version >= (3, 5, 0)
        )
        return replace(head, link="sigmoid") if applies_sigmoid else head
    require(params.num_target == 1, "it has both several classes and several targets")
    classes = classes or tuple(range(output_count))
    return replace(head, classes=classes, argmax_of="margin" if name == "multi:softmax" else "output")


def sorts_quantiles(document: Document, version: tuple[int, ...]) -> bool:
    """Return whether XGBoost `version` sorts each row's outputs, so that the quantiles cannot cross."""
    is_multi_quantile = document.objective == "reg:quantileerror" and document.output_count > 1
    return is_multi_quantile and version >= _SORTS_QUANTILES_SINCE


def _accumulate_expectiles(head: Head) -> Head:
    """Each expectile after the first is the previous one plus the softplus of its own margin."""
    graph = StepGraph()
    margins = graph.add_inputs(head.n_outputs)
    outputs, gaps = [margins[0]], margins[1:]
    # softplus(x) = max(x, 0) + log1p(exp(-|x|)), which cannot overflow.
    positive, negative = graph.apply("maximum", gaps, 0), graph.apply("minimum", gaps, 0)
    remainders = graph.apply(
        "log1p", graph.apply("exp", graph.add_weighted_sum([negative, positive], [1, -1]))
    )
    for terms in zip(positive, remainders, strict=True):
        outputs += graph.add_step(
            Linear((outputs[-1], *terms), np.ones((1, 3)), np.array([_MIN_EXPECTILE_GAP], np.float64))
        )
    program = graph.extract_program(outputs, keep_inputs=True)
    return replace(head, steps=program.steps, output_slots=program.outputs)


def compute_intercept(document: Document, version: tuple[int, ...]) -> Array:
    """Return the initial margins under XGBoost `version`: the inverse link of `base_score`."""
    link = _LINKS[document.objective]
    if document.objective == "binary:logitraw" and version < (1, 3, 1):
        link = "sigmoid"
    base_score = load_json(document.learner.learner_model_param.base_score, "base_score")
    base = as_floats(base_score if isinstance(base_score, list) else [base_score], "base_score")
    require(len(base) in (1, document.output_count), "base_score does not have one value per output")
    if link == "sigmoid":
        if version >= (3, 2, 0):
            base = base.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        base = -_compute_log(1 / base - 1)
    elif link == "exp":
        base = _compute_log(base)
    elif link == "expm1":
        base = np.log1p(base, dtype=np.float64).astype(np.float32)
    base = np.broadcast_to(base, document.output_count)
    if document.objective == "reg:expectileerror":  # the inverse of `_accumulate_expectiles`
        gaps = np.maximum(np.diff(base) - _MIN_EXPECTILE_GAP, _MIN_EXPECTILE_GAP)
        base = np.append(base[:1], gaps + _compute_log(-np.expm1(-gaps)))
    return base


def _compute_log(values: Array) -> Array:
    # NumPy's float32 log can differ from the C library's by one ulp.
    return np.log(values, dtype=np.float64).astype(np.float32)


def compute_initial_hessian(document: Document, head: Head) -> float | None:
    """Return the Hessian of an unweighted row in the first tree, or `None` if it varies by row."""
    if document.objective in ("reg:squarederror", "reg:linear"):
        return 1.0
    if head.link not in ("sigmoid", "softmax") and document.objective != "binary:logitraw":
        return None
    is_softmax = head.link == "softmax"
    probability_head = replace(head, link="softmax" if is_softmax else "sigmoid")
    probability = probability_head.compute_outputs(np.array([head.base]))[0, 0]
    return float((1 + is_softmax) * probability * (1 - probability))
