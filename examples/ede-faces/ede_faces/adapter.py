"""The adapter for Haar stumps, with a reference implementation for verification and conformance."""

import sys
from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar

import numpy as np

from ede_core import Answers, Reading, Sample
from ede_faces import Array


class FacesAdapter:
    """Imports the rest of the package lazily, in `read`, because it depends on numba."""

    requires: ClassVar[tuple[str, ...]] = ("numba", "PIL")

    def recognises(self, model: object) -> bool:
        module = sys.modules.get("ede_faces.stumps")
        return module is not None and isinstance(model, module.HaarStumps)

    def read(self, model: Any) -> Reading:
        from ede_faces.stumps import WINDOW_SIZE

        return Reading(
            model,
            f"Haar stumps on {WINDOW_SIZE}×{WINDOW_SIZE} windows",
            oracle=partial(compute_reference_answers, model),
        )

    def samples(self) -> Iterable[Sample]:
        yield Sample("doodles", _build_sample)


def compute_reference_answers(stumps: Any, rows: Any) -> Answers:
    """Return labels and margins, summing each rectangle's pixels without an integral image."""
    from ede_faces.stumps import NOISE_STD, to_patches

    patches = to_patches(np.asarray(rows, np.float32))
    window_stds = np.sqrt((patches.var(axis=(1, 2)) + NOISE_STD**2).astype(np.float32))
    margins = np.full(len(patches), stumps.head.base[0], np.float32)
    for rectangles, threshold, votes in zip(stumps.rectangles, stumps.thresholds, stumps.votes, strict=True):
        first, second = (patches[:, top:bottom, left:right] for left, top, right, bottom in rectangles)
        sums = [part.sum(axis=(1, 2), dtype=np.int64) for part in (first, second)]
        contrast = (sums[0] * second[0].size - sums[1] * first[0].size).astype(np.float32)
        scaled_threshold = threshold * np.float32(first[0].size * second[0].size)
        margins += np.where(contrast > scaled_threshold * window_stds, votes[1], votes[0])
    return Answers((margins > stumps.cutoff).astype(int), margins)


def _build_sample() -> tuple[Any, Array]:
    from ede_faces import doodles, training

    rng = np.random.default_rng(0)
    data = training.DataSplit.split_images(doodles.generate_faces(500, rng), doodles.generate_scenes(5, rng))
    return training.fit_stumps(data, 12), training.sample_validation_rows(data.held_out, 150, rng)
