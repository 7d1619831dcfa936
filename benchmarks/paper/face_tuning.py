"""Tunes every stopper to the same mean stump count, and selects the plan that rejects the fewest faces."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from ede_faces.photos import iterate_pyramid
from ede_faces.stumps import WINDOW_SIZE, HaarStumps, IntegralImage, Windows, to_patches
from ede_faces.training import ImageSet, count_windows, sample_face_patches, sample_validation_rows
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

import ede
from ede_core import Plan
from ede_core.arrays import Array

METHODS = ("EDE", "CCAL", "DBP", "SPRT", "ranked")
WINDOWS_PER_FACE, NEGATIVE_COUNT = 4, 6_000  # for the paper's 4,000 and 6,000
SAMPLE_FRACTION, BISECTION_COUNT = 1 / 2_000, 11

PlanFamily = Callable[[float], Plan]
"""Maps an aggressiveness from 0 (latest exits) to 1 (earliest) to a plan."""


@dataclass(frozen=True)
class Patches:
    windows: Windows
    rows: Array

    @classmethod
    def from_pixels(cls, stumps: HaarStumps, pixels: Array) -> Patches:
        image, rows = IntegralImage.from_patches(to_patches(pixels))
        return cls(Windows(stumps, image), rows)

    def evaluate_plan(self, plan: Plan) -> ede.Evaluation:
        report = ede.Report("", self.windows.n_stages)
        return ede.Predictor(self.windows, plan, report, guard=False).evaluate(self.rows)


class Tuner:
    """Fits stoppers on half of the held-out faces, and selects among plan families on the other half.

    Stump counts are measured on an unlabelled sample of the test windows, where they must be equal.
    """

    def __init__(self, stumps: HaarStumps, held_out: ImageSet, photos: list[Image.Image]) -> None:
        rng, crops = np.random.default_rng(0), held_out.crops
        fit_crops, selection_crops = crops[::2] * WINDOWS_PER_FACE, crops[1::2] * WINDOWS_PER_FACE
        self.fit_set = Patches.from_pixels(
            stumps, sample_validation_rows(ImageSet(fit_crops, held_out.levels), NEGATIVE_COUNT, rng)
        )
        self.is_face = (np.arange(len(self.fit_set.rows)) < len(fit_crops)).astype(np.intp)
        self.selection_set = Patches.from_pixels(stumps, sample_face_patches(selection_crops, rng))
        self.test_sample = Patches.from_pixels(stumps, np.concatenate([*_sample_windows(photos, rng)]))

    def select_plan(self, method: str, budget: float) -> tuple[str, Plan]:
        plans = [(name, self._bisect_plan(family, budget)) for name, family in self._iterate_families(method)]
        plans = [(name, plan) for name, plan in plans if plan is not None]
        return max(plans, key=lambda entry: self.selection_set.evaluate_plan(entry[1]).labels.sum())

    def evaluate_published_algorithm(self) -> ede.Evaluation:
        """Evaluate the test sample with Algorithm 1: both exits, and the paper's parameter search."""
        windows, rows = self.fit_set.windows, self.fit_set.rows
        return self.test_sample.evaluate_plan(
            ede.convert(windows, rows, self.is_face, stopper="ede", guarantee="accuracy").plan
        )

    def _bisect_plan(self, family: PlanFamily, budget: float) -> Plan | None:
        low, high, best_plan = 0.0, 1.0, None
        for _ in range(BISECTION_COUNT):
            plan = family(middle := (low + high) / 2)
            if self.test_sample.evaluate_plan(plan).stages.mean() <= budget:
                high, best_plan = middle, plan
            else:
                low = middle
        return best_plan

    def _iterate_families(self, method: str) -> Iterator[tuple[str, PlanFamily]]:
        if method == "EDE":
            for block in (1, 2, 3, 4, 6):
                yield f"δ = {block}", partial(_set_log_odds_bound, self._fit_plan(ede.EDE(block=block)))
        if method == "ranked":
            for face_weight in (0.4, 0.1, 0.02, 0.004, 0.001):
                plan = self._fit_plan(ede.Ranked(sigmas=1), face_weight)
                yield f"face weight {face_weight:.1%}", partial(_scale_sigma_bound, plan)
        if method == "CCAL":
            for alpha in (0, -4, -16, -64, -256):
                yield (
                    f"α = {alpha}",
                    partial(self._fit_with_miss_rate, partial(ede.CCAL, alpha=alpha), (1e-4, 0.9)),
                )
        if method == "SPRT":
            for width in (0.3, 0.6, 1.144, 1.44, 2.3):
                yield (
                    f"width {width}",
                    partial(self._fit_with_miss_rate, partial(ede.SPRT, bandwidth=width), (1e-5, 0.99)),
                )
        if method == "DBP":
            windows = self.fit_set.windows
            excess_margins = (
                windows.compute_margins(self.fit_set.rows[self.is_face == 1]) - windows.stumps.cutoff
            )
            yield (
                "",
                lambda aggressiveness: self._fit_plan(
                    ede.DBP(tau=float(np.quantile(excess_margins, 0.99 * aggressiveness)))
                ),
            )

    def _fit_with_miss_rate(
        self, rule: Callable[..., ede.Stopper], miss_rate_range: tuple[float, float], aggressiveness: float
    ) -> Plan:
        return self._fit_plan(rule(miss_rate=_interpolate_log(miss_rate_range, aggressiveness)))

    def _fit_plan(self, stopper: ede.Stopper, face_weight: float = 0.4) -> Plan:
        weights = (np.array([1 - face_weight, face_weight]) / np.bincount(self.is_face))[self.is_face]
        windows, rows = self.fit_set.windows, self.fit_set.rows
        return next(
            iter(stopper.plans(ede.Calibration(windows, rows, self.is_face, weights, None, np.full(2, 0.01))))
        )


def _interpolate_log(limits: tuple[float, float], fraction: float) -> float:
    return limits[0] * (limits[1] / limits[0]) ** fraction


def _set_log_odds_bound(plan: Plan, aggressiveness: float) -> Plan:
    """Return a reject-only EDE plan. Its prior and γ reduce to one log-odds bound, of either sign."""
    return replace(plan, bounds=np.where(np.isinf(plan.bounds), np.inf, [20 - 30 * aggressiveness, np.inf]))


def _scale_sigma_bound(plan: Plan, aggressiveness: float) -> Plan:
    """Return a reject-only `ranked` plan with scaled bounds."""
    return replace(plan, bounds=plan.bounds * [_interpolate_log((100, 0.01), aggressiveness), np.inf])


def _sample_windows(photos: list[Image.Image], rng: np.random.Generator) -> Iterator[Array]:
    for photo in photos:
        for level in iterate_pyramid(photo.convert("L")):
            windows = sliding_window_view(level, (WINDOW_SIZE, WINDOW_SIZE))
            sample_count = rng.binomial(count_windows(level), SAMPLE_FRACTION)
            yield windows[tuple(rng.integers(windows.shape[:2], size=(sample_count, 2)).T)]
