"""Maps a Treelite model's task, averaging and postprocessor to a `Head`."""

from dataclasses import replace

import numpy as np

from ede_adapters._boosters import UnsupportedModelError, make_multilabel_head
from ede_adapters.treelite.checkpoint import Checkpoint
from ede_core import MAX_OUTPUTS, Array, Head, Step, require

TASKS = ("binary classifier", "regressor", "multiclass classifier", "ranker", "isolation forest")

_SINGLE_OUTPUT_LINKS = {
    "sigmoid": "sigmoid",
    "signed_square": "signed_square",
    "hinge": "step",
    "exponential": "exp",
    "logarithm_one_plus_exp": "softplus",
}
_LINKS = {
    **_SINGLE_OUTPUT_LINKS,
    "identity": "identity",
    "exponential_standard_ratio": "identity",
    "identity_multiclass": "identity",
    "softmax": "softmax",
    "multiclass_ova": "sigmoid",
}


def count_outputs(model: Checkpoint) -> int:
    require(model.task < len(TASKS), "its task type is unknown")
    require((model.class_counts > 0).all(), "a target has no classes")
    if len(model.class_counts) > 1 and model.class_counts.max() > 1:
        raise UnsupportedModelError("it has several multiclass targets. Build one model per target.")
    output_count = int(model.class_counts.sum())
    require(output_count <= MAX_OUTPUTS, f"it has more than {MAX_OUTPUTS:,} outputs")
    require(len(model.base_scores) == output_count, "it does not have one base score per output")
    return output_count


def get_tree_outputs(model: Checkpoint) -> Array:
    """Return the output index of each tree, or -1 for a tree with vector leaves."""
    require(
        ((model.target >= -1) & (model.target < len(model.class_counts))).all()
        and ((model.class_ >= -1) & (model.class_ < model.class_counts[0])).all(),
        "target_id or class_id is out of range",
    )
    return model.target if len(model.class_counts) > 1 else model.class_


def get_output_divisors(model: Checkpoint) -> Array:
    """Return the divisor of each output: its tree count if the model averages, otherwise 1."""
    output_count, tree_outputs = count_outputs(model), get_tree_outputs(model)
    if not model.is_averaged:
        return np.ones(output_count)
    counts = np.bincount(tree_outputs[tree_outputs >= 0], minlength=output_count) + (tree_outputs < 0).sum()
    require(counts.all(), "an output is the average of no trees")
    return counts


def read_head(model: Checkpoint) -> Head:
    output_count, name = count_outputs(model), model.postprocessor

    require(name in _LINKS, f"its postprocessor {name[:40]!r} is unknown")
    class_count = model.class_counts[0]
    if (class_count > 1 and name in _SINGLE_OUTPUT_LINKS) or (class_count == 1 and name == "softmax"):
        raise UnsupportedModelError(
            f"its postprocessor {name} is incompatible with {class_count} class(es). Choose another."
        )
    head = Head(
        (0.0,) * output_count,
        _LINKS[name],
        precision=model.precision,
        link_scale=model.sigmoid_alpha if _LINKS[name] == "sigmoid" else 1.0,
        divisor=float(get_output_divisors(model).max()),
        # Base scores are added last, after any averaging.
        offset=tuple(model.base_scores.astype(model.precision).tolist()),
    )
    if name == "exponential_standard_ratio":
        require(
            model.ratio_c > 0 and "classifier" not in TASKS[model.task],
            f"{name} needs ratio_c > 0 and no classes",
        )
        # The anomaly score is 2 ** (-margin / ratio_c), where the margin is the mean path length.
        outputs = tuple(range(output_count))
        scale = Step("multiply", outputs, (-np.log(2) / model.ratio_c,) * output_count)
        return replace(head, steps=(scale, Step("exp", outputs)))
    if "classifier" not in TASKS[model.task]:
        return head
    if len(model.class_counts) > 1:
        return make_multilabel_head(head)
    if output_count == 1:
        return replace(head.cut_at(0.5), classes=(0, 1))
    return replace(head, classes=tuple(range(output_count)), argmax_of="output")
