"""Published cascade rules, which reject a row when its running sum is below a per-stage threshold."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ede_core.arrays import Array
from ede_core.errors import InputError
from ede_core.plan import Plan
from ede_core.stoppers import parzen
from ede_core.stoppers.checkpoints import build_evenly_spaced_plan
from ede_core.stoppers.parameters import check_integer, check_number, get_search_values
from ede_core.stoppers.protocol import Calibration
from ede_core.trace import evidence

MAX_CHECKPOINTS = 1_000
# These rules put thresholds on the extreme fitting rows, so new rows cross them even at the safest setting.
# The search therefore starts from thresholds lowered by these multiples of the running sum's standard
# deviation.
THRESHOLD_OFFSETS_IN_STD = np.geomspace(4, 0.005, 40)
RELATIVE_ROUNDING_TOLERANCE = 1e-5


@dataclass(frozen=True, kw_only=True)
class Cascade(ABC):
    """Base class of the cascade rules.

    two_sided: also accept early, by applying the same rule with the classes swapped.
    block: the number of stages between checkpoints. `None` means 1, as published, up to 1,000 stages.
    """

    two_sided: bool = False
    block: int | None = None

    def __post_init__(self) -> None:
        check_integer("block", self.block, 1)

    @abstractmethod
    def compute_thresholds(self, sums: Array, is_positive: Array, calibration: Calibration) -> Array:
        """Return (settings, checkpoints) rejection thresholds, given (checkpoints, rows) running `sums`."""

    def plans(self, calibration: Calibration) -> Iterator[Plan]:
        sequence = calibration.sequence
        if sequence.head.n_classes != 2:
            raise InputError(
                f"{type(self).__name__.lower()} needs two classes, but this model has "
                f"{sequence.head.n_classes}. Use ranked or ede."
            )
        plan = build_evenly_spaced_plan(sequence, self.block or -(-sequence.n_stages // MAX_CHECKPOINTS))
        sums = np.array([running[:, 0] for running in evidence(sequence, plan, calibration.features)])
        # A composite's decision boundary is not at a sum of zero, so shift the sums to put it there.
        boundary = 0.0
        if calibration.score_composite is not None:
            boundary = np.quantile(sums[-1], (calibration.targets == 0).mean())
        sums -= boundary
        reject_bounds = self._compute_bounds(sums, calibration.targets == 1, calibration)
        accept_bounds = np.full_like(reject_bounds, np.inf)
        if self.two_sided:
            accept_bounds = self._compute_bounds(-sums, calibration.targets == 0, calibration)
        for bounds in np.stack([reject_bounds, accept_bounds], axis=2):
            yield replace(plan, bounds=bounds + np.array([-boundary, boundary]))

    def _compute_bounds(self, sums: Array, is_positive: Array, calibration: Calibration) -> Array:
        thresholds = self.compute_thresholds(sums, is_positive, calibration)
        if len(thresholds) > 1:
            thresholds = np.vstack(
                [thresholds[0] - np.outer(THRESHOLD_OFFSETS_IN_STD, sums.std(axis=1)), thresholds]
            )
        thresholds[:, -1] = -np.inf
        # A row exactly on a threshold must not exit, even after the engine's float32 rounding.
        return RELATIVE_ROUNDING_TOLERANCE * (np.abs(sums).max() + 1e-30) - thresholds


@dataclass(frozen=True)
class DBP(Cascade):
    """Direct backward pruning (Zhang and Viola, 2007); Eq. 6 of Sznitman et al.

    tau: each threshold is the minimum running sum of the positives whose final sum exceeds `tau`.
    """

    tau: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("tau", self.tau, -np.inf, np.inf)

    def compute_thresholds(self, sums: Array, is_positive: Array, calibration: Calibration) -> Array:
        sums = sums[:, is_positive]
        final_sums = sums[-1, sums[-1] > 0]
        tau_grid = np.quantile(final_sums if len(final_sums) else [0.0], np.geomspace(1e-3, 0.7, 40))
        taus = get_search_values(calibration, self.tau, 0.0, [0.0, *tau_grid])
        minima = np.array([sums.min(axis=1, where=sums[-1] > tau, initial=np.inf) for tau in taus])
        return np.where(minima < np.inf, minima, -np.inf)


@dataclass(frozen=True)
class CCAL(Cascade):
    """Soft cascade calibration (Bourdev and Brandt, 2005); Eq. 7 of Sznitman et al.

    miss_rate: the fraction of positives that may be rejected over all stages.
    alpha: stage k of K gets a part of that budget proportional to exp(alpha * k / K). Unused budget
        carries over to the next stage.
    """

    miss_rate: float | None = None
    alpha: float = -4.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("miss_rate", self.miss_rate, 0, 1, include_low=True)
        check_number("alpha", self.alpha, -500, 500)

    def compute_thresholds(self, sums: Array, is_positive: Array, calibration: Calibration) -> Array:
        miss_rates = get_search_values(calibration, self.miss_rate, 0.01, [0.0, *np.geomspace(5e-4, 0.5, 40)])
        cumulative_budget = np.cumsum(np.exp(self.alpha * np.arange(1, len(sums) + 1) / len(sums)))
        positive_count = int(is_positive.sum())
        thresholds = np.full((len(miss_rates), len(sums)), -np.inf)
        if not positive_count:
            return thresholds
        allowed_misses = np.minimum(
            np.outer(cumulative_budget / cumulative_budget[-1], miss_rates) * positive_count + 1e-9,
            positive_count - 1,
        ).astype(int)
        is_active = np.ones((len(miss_rates), positive_count), bool)
        for checkpoint, values in enumerate(sums[:, is_positive]):
            unused_misses = allowed_misses[checkpoint] - (positive_count - is_active.sum(axis=1))
            lowest_indices = np.argsort(values)[: allowed_misses[checkpoint].max() + 1]
            first_kept = (is_active[:, lowest_indices].cumsum(axis=1) > unused_misses[:, None]).argmax(axis=1)
            thresholds[:, checkpoint] = values[lowest_indices[first_kept]]
            is_active &= values >= thresholds[:, checkpoint, None]
        return thresholds


@dataclass(frozen=True)
class SPRT(Cascade):
    """WaldBoost's sequential probability ratio test (Šochman and Matas, 2005); Eq. 8 of Sznitman et al.

    miss_rate: Wald's α. A row is rejected where the density of active negatives is at least 1 / α times
        that of active positives, each normalised by the size of its class.
    bandwidth: the scale factor of the Parzen window.
    """

    miss_rate: float | None = None
    bandwidth: float = parzen.OVERSMOOTHING_FACTOR

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("miss_rate", self.miss_rate, 0, 1)
        check_number("bandwidth", self.bandwidth, 0, np.inf)

    def compute_thresholds(self, sums: Array, is_positive: Array, calibration: Calibration) -> Array:
        miss_rates = np.array(
            get_search_values(calibration, self.miss_rate, 0.01, np.geomspace(1e-4, 0.7, 24))
        )
        thresholds = np.full((len(miss_rates), len(sums)), -np.inf)
        if is_positive.all() or not is_positive.any():
            return thresholds
        is_active = np.ones((len(miss_rates), len(is_positive)), bool)
        for checkpoint, values in enumerate(sums):
            low, scale, bins = parzen.assign_bins(values)
            positive_density, negative_density = (
                parzen.smooth_histograms(
                    parzen.compute_histograms(bins, is_active & in_class), self.bandwidth
                )
                / in_class.sum()
                for in_class in (is_positive, ~is_positive)
            )
            density_excess = miss_rates[:, None] * negative_density - positive_density
            # The cumulative condition keeps a gap in the positives' density from raising the threshold above
            # the positives below the gap.
            is_rejected = (
                (density_excess > 0)
                & (density_excess.cumsum(axis=1) > 0)
                & (negative_density > 1e-3 / len(is_positive))
            )
            edge_bins = np.where(is_rejected, np.arange(1, parzen.BIN_COUNT + 1), -np.inf).max(axis=1)
            thresholds[:, checkpoint] = low + edge_bins / scale
            is_active &= bins >= edge_bins[:, None]
        return thresholds
