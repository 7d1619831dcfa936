"""Forward stepwise selection of stages by explained variance per unit of cost."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ede_core.arrays import Array
from ede_core.cost import FEATURE_COST, CostModel

# The Gram matrix is accumulated in float32, so smaller fractions of a variance are rounding error.
VARIANCE_TOLERANCE = 1e-5
RIDGE_PRIOR_ROWS = 10.0
# A later stage may need the same feature, so the first stage to read it is charged only this fraction.
FEATURE_COST_FRACTION = 0.5


class BlockFit(NamedTuple):
    """One block's coefficients in a `WeightedSum`. `weights[i]` belongs to `stages[i]`."""

    carry: float
    gain: float
    bias: float
    stages: Array
    weights: Array


class BlockRegression:
    """Weighted least squares of a full score on the previous evidence, the running score and a block's
    stages.

    Every regressor is a linear combination of the columns (full score, initial score, each candidate
    stage), so one Gram matrix is a sufficient statistic.
    """

    def __init__(self, candidates: Array, columns: Array, weights: Array) -> None:
        """`columns` is (2 + len(pool), observations) float32, and is overwritten."""
        self.candidates, self._total_weight = candidates, weights.sum()
        weights = weights / self._total_weight
        self._ridge_fraction = RIDGE_PRIOR_ROWS * float(weights @ weights)
        self._scale = float(max(columns.max(), -columns.min())) or 1.0
        columns /= self._scale  # keeps the squares within float32
        means = columns @ weights.astype(np.float32)
        columns -= means[:, None]
        columns *= np.sqrt(weights).astype(np.float32)
        self._means = means.astype(np.float64) * self._scale
        self._gram = (columns @ columns.T).astype(np.float64)
        self.reset()

    def reset(self) -> None:
        """Clear the selected stages and the closed blocks."""
        # The regressors carried into a block, as combinations of columns: the evidence and the running score.
        self._carried_basis = np.zeros((2, len(self._gram)))
        self._carried_basis[1, 1] = 1
        self._constant = 0.0
        self._is_used = np.arange(len(self._gram)) < 2
        self._open_block()

    @property
    def gains(self) -> Array:
        """The weighted squared error that each candidate stage would remove; -1 if it is already selected."""
        gains = self._total_weight * (self._scale * self._residual_covariance) ** 2 / self._residual_variance
        return np.where(self._is_used, -1.0, gains)[2:]

    def add_stage(self, index: int) -> None:
        column = 2 + index
        self._selected.append(column)
        self._is_used[column] = True
        overlap = self._factor[: self._rank, column]
        self._add_cholesky_row(
            self._gram[column] - overlap @ self._factor[: self._rank], self._residual_variance[column]
        )

    def fit(self) -> BlockFit:
        return self._solve_least_squares()[0]

    def close_block(self, slope: float, shift: float) -> None:
        """Start the next block, with `slope * fit + shift` as its previous evidence."""
        fit, basis, solution = self._solve_least_squares()
        self._carried_basis = np.array([slope * solution @ basis, basis[1]])
        self._constant = slope * (fit.carry * self._constant + fit.bias) + shift
        self._open_block()

    def _open_block(self) -> None:
        variance = self._gram.diagonal()
        self._selected: list[int] = []
        self._factor, self._rank = np.empty_like(self._gram), 0
        self._variance_floor = VARIANCE_TOLERANCE * (variance + VARIANCE_TOLERANCE * variance.max()) + 1e-200
        self._residual_covariance, self._residual_variance = (
            self._gram[0].copy(),
            variance + self._variance_floor,
        )
        for coefficients in self._carried_basis:
            covariance = self._gram @ coefficients
            residual = covariance - (self._factor[: self._rank] @ coefficients) @ self._factor[: self._rank]
            if (
                residual @ coefficients
                > VARIANCE_TOLERANCE * (covariance @ coefficients) + self._variance_floor[0]
            ):
                self._add_cholesky_row(residual, float(residual @ coefficients))
        # The ridge penalty grows with the unexplained fraction of the variance.
        self._ridge = (
            self._ridge_fraction * self._residual_variance[0] / (variance[0] + self._variance_floor[0])
        )
        self._residual_variance += self._ridge * variance

    def _add_cholesky_row(self, covariance: Array, variance: float) -> None:
        """One step of a pivoted Cholesky factorisation."""
        # When the columns are linearly dependent only rounding error remains, which diverges unless clipped.
        limit = np.sqrt(self._residual_variance)
        row = (covariance / np.sqrt(variance)).clip(-limit, limit)
        self._residual_covariance -= row * row[0]
        self._residual_variance = np.maximum(self._residual_variance - row**2, self._variance_floor)
        self._factor[self._rank] = row
        self._rank += 1

    def _solve_least_squares(self) -> tuple[BlockFit, Array, Array]:
        selected = np.array(self._selected, np.intp)
        basis = np.zeros((2 + len(selected), len(self._gram)))
        basis[:2] = self._carried_basis
        basis[1, selected] = basis[np.arange(2, len(basis)), selected] = 1
        cross_covariance = np.vstack([basis[:2] @ self._gram, self._gram[selected]])
        gram = np.hstack([cross_covariance @ basis[:2].T, cross_covariance[:, selected]])
        ridge = np.append([0, 0], np.full(len(selected), self._ridge)) + VARIANCE_TOLERANCE
        solution = np.linalg.solve(
            gram + np.diag(ridge * gram.diagonal() + self._variance_floor[1]), cross_covariance[:, 0]
        )
        carry, gain = solution[:2]
        bias = self._means[0] - solution @ basis @ self._means - carry * self._constant
        return BlockFit(carry, gain, bias, self.candidates[selected - 2], solution[2:]), basis, solution


class ForwardSelection:
    """Selects stages across several regressions, one for each group of stages that add to the same scores."""

    def __init__(self, regressions: Sequence[BlockRegression], costs: CostModel) -> None:
        self._regressions, self._costs = regressions, costs
        for regression in regressions:
            regression.reset()
        sizes = [len(regression.candidates) for regression in regressions]
        self._stages = np.concatenate([regression.candidates for regression in regressions])
        self._regression_indices, self._starts = (
            np.repeat(np.arange(len(sizes)), sizes),
            np.cumsum([0, *sizes]),
        )
        self._is_unread = np.ones(costs.read_features.max(initial=-1) + 1, bool)
        by_feature = np.argsort(costs.read_features, kind="stable")
        self._stages_by_feature = np.split(
            costs.reading_stages[by_feature], np.cumsum(np.bincount(costs.read_features))
        )
        self._unread_counts = np.bincount(costs.reading_stages, minlength=len(costs.stages))

    def select_stages(self) -> Iterator[int]:
        """Lazily yield stages by decreasing gain per unit of cost. Call again after closing a block."""
        gains = np.concatenate([regression.gains for regression in self._regressions])
        stage_costs = self._compute_stage_costs()
        while gains[best := int((gains / stage_costs).argmax())] >= 0:
            group, stage = self._regression_indices[best], int(self._stages[best])
            self._regressions[group].add_stage(best - self._starts[group])
            gains[self._starts[group] : self._starts[group + 1]] = self._regressions[group].gains
            if self._unread_counts[stage]:
                features = self._costs.read_features[
                    slice(*np.searchsorted(self._costs.reading_stages, [stage, stage + 1]))
                ]
                for feature in features[self._is_unread[features]]:
                    self._unread_counts[self._stages_by_feature[feature]] -= 1
                self._is_unread[features] = False
                stage_costs = self._compute_stage_costs()
            yield stage

    def _compute_stage_costs(self) -> Array:
        return (self._costs.stages + FEATURE_COST_FRACTION * FEATURE_COST * self._unread_counts)[self._stages]
