"""Trains the stumps on face crops and scenes, and calibrates early exit on a held-out split."""

import hashlib
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self
from zipfile import BadZipFile

import numpy as np
from PIL import Image, ImageOps

import ede
from ede_core import InputError
from ede_faces import DEFAULT_TOLERANCE, Array
from ede_faces.adapter import FacesAdapter
from ede_faces.boosting import NegativeMiner, boost_stumps
from ede_faces.photos import get_error_reason, iterate_pyramid, read_directory
from ede_faces.stumps import WINDOW_SIZE, HaarStumps, build_head

CROP_SIZE = 36
AUGMENTATIONS_PER_FACE, MAX_PATCH_COUNT = 10, 50_000
MIN_FACE_COUNT, MIN_SCENE_COUNT = 20, 2
HELD_OUT_FACE_FRACTION, HELD_OUT_SCENE_FRACTION = 0.3, 0.2
MAX_SCENE_SIZE, MAX_WINDOW_COUNT = 1024, 150_000_000
VALIDATION_NEGATIVE_COUNT = 20_000
# The fractions of background windows that score above the cutoff, and above zero (the default `min_score`).
CANDIDATE_RATE, DETECTION_RATE = 1.5e-5, 1e-6


class ImageSet(NamedTuple):
    """crops: faces, CROP_SIZE pixels square. levels: the pyramids of scenes without faces."""

    crops: list[Image.Image]
    levels: list[Array]


@dataclass(frozen=True)
class DataSplit:
    training: ImageSet
    held_out: ImageSet

    def __str__(self) -> str:
        return "\n".join(
            f"{split_name}: {len(crops):,} faces, {sum(map(count_windows, levels)):,} windows of background"
            for split_name, (crops, levels) in (("Training", self.training), ("Held out", self.held_out))
        )

    @classmethod
    def split_images(cls, faces: Iterable[Image.Image], scenes: Iterable[Image.Image], seed: int = 0) -> Self:
        """Hold out whole faces and scenes. Duplicates are dropped, so that none is in both splits."""
        rng = np.random.default_rng(seed)
        crops = _deduplicate_and_shuffle((ImageOps.fit(face, (CROP_SIZE, CROP_SIZE)) for face in faces), rng)
        scene_images = [
            scene
            for scene in _deduplicate_and_shuffle(map(_downscale_scene, scenes), rng)
            if min(scene.size) >= WINDOW_SIZE
        ]
        if len(crops) < MIN_FACE_COUNT or len(scene_images) < MIN_SCENE_COUNT:
            raise InputError(
                f"training needs at least {MIN_FACE_COUNT} different faces and {MIN_SCENE_COUNT} scenes of "
                f"{WINDOW_SIZE}×{WINDOW_SIZE} pixels or more, but there are "
                f"{len(crops)} and {len(scene_images)}. Add more."
            )
        pyramids, window_count = [], 0
        while scene_images and window_count < MAX_WINDOW_COUNT:
            pyramids.append(list(iterate_pyramid(scene_images.pop())))
            window_count += sum(map(count_windows, pyramids[-1]))
        crop_split, scene_split = (
            int(HELD_OUT_FACE_FRACTION * len(crops)),
            max(1, int(HELD_OUT_SCENE_FRACTION * len(pyramids))),
        )
        return cls(
            ImageSet(crops[crop_split:], [level for levels in pyramids[scene_split:] for level in levels]),
            ImageSet(crops[:crop_split], [level for levels in pyramids[:scene_split] for level in levels]),
        )


def read_faces(path: Path) -> Iterable[Image.Image]:
    """Return the face crops in a directory, or in the `images` array of a .npz file."""
    if path.is_dir():
        return read_directory(path)
    remedy = "Give a directory of face crops, or a .npz file whose `images` are (faces, height, width) uint8."
    try:
        with path.open("rb") as stream:
            images = np.lib.npyio.NpzFile(stream)["images"]
    except (OSError, ValueError, KeyError, EOFError, BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: {get_error_reason(error)}. {remedy}") from None
    if images.ndim != 3 or images.dtype != np.uint8 or not images.size:
        raise InputError(f"{path} holds {images.dtype} images of shape {images.shape}. {remedy}")
    return map(Image.fromarray, images)


def fit_stumps(
    data: DataSplit,
    stump_count: int,
    seed: int = 0,
    report_progress: Callable[[int], None] = lambda stump_count: None,
) -> HaarStumps:
    """Boost the stumps, then set the base score and cutoff from held-out false positive rates."""
    rng = np.random.default_rng(seed)
    crops, levels = data.training
    stumps = boost_stumps(
        sample_face_patches((crops * AUGMENTATIONS_PER_FACE)[:MAX_PATCH_COUNT], rng),
        levels,
        stump_count,
        rng,
        report_progress,
    )
    miner = NegativeMiner(data.held_out.levels)
    miner.add_stumps(stumps)
    score_offset, cutoff = (
        miner.compute_score_threshold(DETECTION_RATE),
        miner.compute_score_threshold(CANDIDATE_RATE),
    )
    return replace(stumps, head=build_head(-score_offset, cutoff - score_offset))


def calibrate_detector(
    stumps: HaarStumps, data: DataSplit, tolerance: float = DEFAULT_TOLERANCE, seed: int = 0
) -> ede.Predictor:
    """Certify that early exit loses at most `tolerance` of the windows that the full ensemble accepts."""
    rows = sample_validation_rows(data.held_out, VALIDATION_NEGATIVE_COUNT, np.random.default_rng(seed))
    note = "Faces are far rarer in a photo than among these rows, so its windows take fewer stages."
    reading = replace(FacesAdapter().read(stumps), notes=(note,))
    return ede.convert(reading, rows, stopper=ede.CCAL(), tolerance=tolerance, seed=seed)


def sample_validation_rows(images: ImageSet, negative_count: int, rng: np.random.Generator) -> Array:
    """Return one window per face, for independence, then about `negative_count` scene windows."""
    patches = (
        sample_face_patches(images.crops, rng),
        NegativeMiner(images.levels).sample_patches(negative_count, rng)[0],
    )
    return np.concatenate(patches).reshape(-1, WINDOW_SIZE**2)


def sample_face_patches(crops: Sequence[Image.Image], rng: np.random.Generator) -> Array:
    """Return one window per crop, with random scale, translation, rotation and mirroring."""
    patches = np.empty((len(crops), WINDOW_SIZE, WINDOW_SIZE), np.uint8)
    for patch, crop in zip(patches, crops, strict=True):
        scale, angle = 1.25 ** rng.uniform(-0.5, 0.5), rng.normal(0, 0.06)
        cos, sin = scale * np.cos(angle), scale * np.sin(angle)
        matrix = np.array([[cos, -sin], [sin, cos]]) * [rng.choice([-1, 1]), 1]
        # Shrink a window that would extend past the crop.
        matrix *= min(1, (CROP_SIZE - 1) / (WINDOW_SIZE * (abs(cos) + abs(sin))))
        origin = CROP_SIZE / 2 + rng.uniform(-0.5, 0.5, 2) - matrix.sum(axis=1) * WINDOW_SIZE / 2
        affine = np.column_stack([matrix, origin]).ravel().tolist()
        window = crop.transform(
            (WINDOW_SIZE, WINDOW_SIZE), Image.Transform.AFFINE, affine, Image.Resampling.BICUBIC
        )
        patch[:] = np.asarray(window)
    return patches


def count_windows(level: Array) -> int:
    return int(np.subtract(level.shape, WINDOW_SIZE - 1).prod())


def _downscale_scene(scene: Image.Image) -> Image.Image:
    scene = scene.copy()
    scene.thumbnail((MAX_SCENE_SIZE, MAX_SCENE_SIZE))
    return scene


def _deduplicate_and_shuffle(images: Iterable[Image.Image], rng: np.random.Generator) -> list[Image.Image]:
    unique = list({hashlib.sha256(image.tobytes()).digest(): image for image in images}.values())
    return [unique[index] for index in rng.permutation(len(unique))]
