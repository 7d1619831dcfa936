"""Multi-scale sliding-window detection, followed by non-maximum suppression."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

import ede
from ede_core import InputError, ModelError, RunningSum
from ede_faces import Array
from ede_faces.photos import iterate_pyramid, normalize_photo
from ede_faces.stumps import WINDOW_SIZE, HaarStumps, IntegralImage, Windows

BAND_PIXELS = 1 << 19
"""A level is scanned in bands of about this size, so that a large one needs little memory."""


class Detections(NamedTuple):
    """boxes: (faces, 4) left, top, right and bottom, after EXIF rotation, by descending score.
    scores: (faces,) the full ensemble's margins.
    exits: (stages + 1,) the window count by number of stumps evaluated.
    """

    boxes: Array
    scores: Array
    exits: Array

    @property
    def mean_stages(self) -> float:
        return float(self.exits @ np.arange(len(self.exits)) / max(self.exits.sum(), 1))


def detect(
    detector: ede.Predictor,
    photo: Image.Image,
    *,
    min_face: float = WINDOW_SIZE,
    min_score: float = 0.0,
    exact: bool = False,
) -> Detections:
    """Return the faces of at least `min_face` pixels that score above `min_score` and the cutoff."""
    stumps = detector.sequence
    if not isinstance(stumps, HaarStumps):
        raise ModelError("this model is not a face detector. Make one with `ede-faces train`.")
    if not min_face >= WINDOW_SIZE / 2:
        raise InputError(f"min_face must be at least {WINDOW_SIZE // 2} pixels, not {min_face}.")
    if np.isnan(min_score):
        raise InputError("min_score must be a number, such as 0, not NaN.")
    grey_image = normalize_photo(photo).convert("L")
    boxes, scores, exits = [np.empty((0, 4))], [np.empty(0)], np.zeros(stumps.n_stages + 1, np.int64)
    is_cascade = isinstance(detector.plan.update, RunningSum) and (detector.plan.bounds[:, 1] == np.inf).all()
    scan = _scan_exact if exact else scan_cascade if is_cascade else scan_any_plan
    for image, top, scale in iterate_bands(grey_image, min_face):
        windows = Windows(stumps, image)
        rows, exit_counts = scan(detector, windows)
        exits += exit_counts
        margins = windows.compute_margins(rows)
        passed = np.flatnonzero(margins > max(min_score, stumps.cutoff))
        boxes.append(compute_window_boxes(image, rows[passed], top, scale))
        scores.append(margins[passed])
    return Detections(*suppress_non_maxima(np.concatenate(boxes), np.concatenate(scores)), exits)


def scan_any_plan(detector: ede.Predictor, windows: Windows) -> tuple[Array, Array]:
    """Return the rows that EDE's engine accepts, and the window count by number of stumps evaluated."""
    rows = windows.image.list_positions()
    # Disable the guard: faces are too rare for its random sample of windows to contain one.
    evaluation = ede.Predictor(windows, detector.plan, detector.report, guard=False).evaluate(rows)
    accepted = np.flatnonzero(evaluation.labels)
    evaluation.stages[accepted] = windows.n_stages  # suppression needs the full score of an accepted window
    return rows[accepted], np.bincount(evaluation.stages, minlength=windows.n_stages + 1)


def scan_cascade(detector: ede.Predictor, windows: Windows) -> tuple[Array, Array]:
    """Like `scan_any_plan`, for a reject-only plan on the running sum. The caller applies the cutoff.

    An engine checkpoint costs as much as dozens of stumps, so one kernel fuses scoring and exits.
    """
    plan, stumps = detector.plan, windows.stumps
    rejection_thresholds = np.full(stumps.n_stages, -np.inf)
    rejection_thresholds[plan.checkpoints - 1] = -stumps.head.initial_scores[0] - plan.bounds[:, 0]
    return windows.run_cascade(plan.order, rejection_thresholds)


def _scan_exact(detector: ede.Predictor, windows: Windows) -> tuple[Array, Array]:
    rows = windows.image.list_positions()
    return rows, np.append(np.zeros(windows.n_stages, np.int64), len(rows))


def iterate_bands(
    grey_image: Image.Image, min_face: float = WINDOW_SIZE
) -> Iterator[tuple[IntegralImage, int, Array]]:
    """Yield (integral image, top row, (x, y) scale) for bands that contain each window once."""
    for level in iterate_pyramid(grey_image, min_face):
        height, width = level.shape
        step = max(WINDOW_SIZE, BAND_PIXELS // width)
        for top in range(0, height - WINDOW_SIZE + 1, step):
            yield (
                IntegralImage.from_pixels(level[top : top + step + WINDOW_SIZE - 1]),
                top,
                np.divide(grey_image.size, (width, height)),
            )


def compute_window_boxes(image: IntegralImage, rows: Array, top: int, scale: Array) -> Array:
    y, x = np.divmod(rows[:, 0], image.sums.shape[1])
    return np.column_stack([x, y + top, x + WINDOW_SIZE, y + top + WINDOW_SIZE]) * np.tile(scale, 2)


def suppress_non_maxima(boxes: Array, scores: Array) -> tuple[Array, Array]:
    """Drop each box that contains the centre of a higher-scoring box, or whose centre lies in one.

    Unlike an intersection-over-union threshold, this also removes a small box inside a large one.
    """
    order = np.argsort(-scores, kind="stable")
    boxes = boxes[order].round().astype(np.int64)
    covered, centres = np.zeros((2, *boxes.max(axis=0, initial=0)[2:]), bool)
    kept_indices = []
    for index, (left, top, right, bottom) in enumerate(boxes.tolist()):
        centre, area = ((left + right) // 2, (top + bottom) // 2), np.s_[left:right, top:bottom]
        if not (covered[centre] or centres[area].any()):
            covered[area] = centres[centre] = True
            kept_indices.append(index)
    return boxes[kept_indices], scores[order][kept_indices]
