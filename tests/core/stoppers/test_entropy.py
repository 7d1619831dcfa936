import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import entropy, gaussian_kde

from ede_core.stoppers import EDE
from ede_core.stoppers.entropy import convert_entropy_to_log_odds
from ede_core.trace import evidence
from support.score_tables import evaluate_plan, generate_noisy_scores, make_calibration, make_score_table

# A stump that votes +1 for 80% of the positives and 10% of the negatives, three times over.
VOTES = np.repeat([1.0, -1.0, 1.0, -1.0], [800, 200, 100, 900])[:, None] * np.ones(3)
LABELS = np.repeat([1, 0], 1000)


def fit_single_plan(stopper, scores=VOTES, guarantee=None):
    (plan,) = stopper.plans(make_calibration(make_score_table(scores.shape[1]), scores, LABELS, guarantee))
    return plan


def compute_posteriors(plan, rows):
    return expit(
        np.array(list(evidence(make_score_table(len(plan.order)), plan, np.array(rows, float))))[..., 0]
    )


def test_posterior_follows_equation_12():
    # 0.2 * 0.8 / (0.2 * 0.8 + 0.8 * 0.1) = 2/3; then 2/3 * 0.2 / (2/3 * 0.2 + 1/3 * 0.9) = 4/13; then 32/41.
    plan = fit_single_plan(EDE(0.1, 0.2, 1, bandwidth=0.01))
    assert compute_posteriors(plan, [[1, -1, 1]])[:, 0] == pytest.approx([2 / 3, 4 / 13, 32 / 41], abs=1e-3)


def test_row_exits_when_entropy_is_below_gamma():
    # From an even prior, one vote for gives 8/9, or 0.503 bits, and two give 64/65, or 0.115.
    for gamma, stages in [(0.51, 1), (0.49, 2), (0.11, 3)]:
        assert (
            evaluate_plan(
                make_score_table(3), fit_single_plan(EDE(gamma, 0.5, 1, bandwidth=0.01)), [[1, 1, 1]]
            )[2]
            == stages
        )


@pytest.mark.parametrize("gamma", [1e-6, 0.1, 0.9])
def test_gamma_converts_to_log_odds_by_equation_13(gamma):
    probability = expit(convert_entropy_to_log_odds(gamma))
    assert entropy([probability, 1 - probability], base=2) == pytest.approx(gamma)


def test_block_likelihood_is_parzen_density_of_its_sum():
    scores = np.random.default_rng(0).normal(LABELS[:, None] - 0.5, 1 + LABELS[:, None], (2000, 4))
    plan = fit_single_plan(EDE(0.1, 0.5, 2, bandwidth=1.44), scores)
    positive_density, negative_density = (
        gaussian_kde(scores[y == LABELS, :2].sum(axis=1), 1.44 * 1000**-0.2) for y in (1, 0)
    )
    sums = np.array([-2.0, 0.0, 1.5])
    expected = positive_density(sums) / (positive_density(sums) + negative_density(sums))
    assert plan.checkpoints.tolist() == [2, 4]
    assert compute_posteriors(plan, np.outer(sums, [0.3, 0.7, 9, 9]))[0] == pytest.approx(expected, abs=0.015)


def test_high_variance_noise_stage_is_ignored():
    scores = np.column_stack([np.random.default_rng(0).normal(0, 100, 2000), VOTES])
    assert compute_posteriors(fit_single_plan(EDE(0.1, 0.5, 1), scores), [[80, 1, 1, 1]])[0] == pytest.approx(
        0.5, abs=0.05
    )


def test_only_accuracy_guarantee_uses_final_posterior():
    # The votes add up to -1, but the odds are 8 * (2/9)^2 * 3 = 1.19.
    stopper, row = EDE(1e-6, 0.75, 1, bandwidth=0.01), [[1, -1, -1]]
    assert evaluate_plan(make_score_table(3), fit_single_plan(stopper, guarantee="accuracy"), row)[0] == 1
    assert evaluate_plan(make_score_table(3), fit_single_plan(stopper, guarantee="per-class"), row)[0] == 0


def test_search_selects_block_size_that_cancels_noise():
    # Noise dominates each stage and cancels only over a whole block of ten.
    sequence, rng = make_score_table(100), np.random.default_rng(0)
    noise = rng.normal(0, 30, (600, 10, 10))
    scores = generate_noisy_scores(rng, sequence, 600) + (noise - noise.mean(axis=2, keepdims=True)).reshape(
        600, 100
    )
    plan = next(EDE().plans(make_calibration(sequence, scores, guarantee="per-class")))
    assert plan.checkpoints[0] == 10
