import numpy as np
import pytest
from scipy.special import expit, softmax

from ede_core import Head, InputError, ModelError


def test_margins_and_probabilities():
    totals = np.array([[2.0, -4.0, 1600.0], [0.0, 1.0, 2.0]])
    head = Head((0.0,) * 3, "softmax", (0, 1, 2), divisor=2.0, offset=(1.0, 0.0, 0.0), link_scale=3.0)
    margins = head.compute_margins(totals)
    assert margins.tolist() == [[2, -2, 800], [1, 0.5, 1]]
    np.testing.assert_allclose(head.compute_probabilities(margins), softmax(3 * margins, axis=1))
    assert head.predict_classes(margins).tolist() == [2, 0]
    binary = Head((0.0,), "sigmoid", (0, 1), 0.0)
    np.testing.assert_allclose(binary.compute_probabilities(margins[:, :1]), expit(margins[:, :1] * [-1, 1]))


def test_tied_outputs_select_the_first_class():
    margins = np.array([[40.0, 50.0, 0.0]])
    labels = [
        Head((0.0,) * 3, "sigmoid", (0, 1, 2), argmax_of=rule).predict_classes(margins)[0]
        for rule in ("margin", "output")
    ]
    assert labels == [1, 0]


@pytest.mark.parametrize("inclusive", [False, True])
@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("threshold", [0.5, 0.03])
def test_cutoff_is_where_the_rounded_output_crosses_the_threshold(threshold, precision, inclusive):
    head = Head((0.0,), "sigmoid", precision=precision).cut_at(threshold, inclusive=inclusive)
    cutoff = np.array([[head.cutoff]], precision)
    margins = np.vstack([cutoff, np.nextafter(cutoff, np.inf)])
    is_above = (
        head.compute_outputs(margins)[:, 0] >= threshold
        if inclusive
        else head.compute_outputs(margins)[:, 0] > threshold
    )
    assert head.predict_classes(margins).tolist() == is_above.tolist() == [0, 1]


@pytest.mark.parametrize(
    "head",
    [
        Head((0.3,), "sigmoid", (0, 1), 0.7, divisor=4.0, offset=(0.2,)),
        Head((0.3, -0.2), "softmax", (0, 1), 0.7),
        Head((0.3, -0.2), "identity", (0, 1), 0.4, divisor=2.0),
        Head((0.3, -0.2), "identity", (0, 1), offset=(0.5, 0.0)),
    ],
)
def test_positive_decision_score_selects_the_second_class(head):
    increments = np.random.default_rng(0).normal(0, 2, (200, head.n_outputs))
    scores = head.initial_scores + head.project_scores(increments[None], np.zeros(1, np.int32))[0][0]
    np.testing.assert_array_equal(
        scores[:, 0] > 0, head.predict_classes(head.compute_margins(increments + head.base))
    )


def test_threshold_turns_a_regressor_into_a_classifier():
    head = Head((0.0,), "exp").with_threshold(10)
    assert (head.classes, head.is_regressor, head.cutoff) == ((False, True), True, pytest.approx(np.log(10)))
    with pytest.raises(InputError, match="between 0 and 1"):
        Head((0.0,), "sigmoid", (0, 1), 0.0).with_threshold(10)
    with pytest.raises(InputError, match="3 outputs"):
        Head((0.0,) * 3, "softmax", (0, 1, 2)).with_threshold(0.5)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"base": (np.nan,)}, "finite"),
        ({"link": "probit"}, "unknown link"),
        ({"divisor": 0.0}, "positive"),
        ({"offset": (0.0, 0.0)}, "one value per output"),
        ({"classes": (0, 1)}, "and a cutoff"),
        ({"classes": (1, 1.0), "cutoff": 0.0}, "distinct"),
        ({"cutoff": 0.0}, "between 2 classes"),
    ],
)
def test_invalid_head_is_refused(fields, cause):
    with pytest.raises(ModelError, match=cause):
        Head(**{"base": (0.0,)} | fields)
