"""The MIT+CMU frontal face test set, and how boxes are scored on it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from ede_faces.photos import read_photo
from PIL import Image

from ede_core.arrays import Array

# The true boxes are derived from landmarks and are not square, so even a perfect window overlaps loosely.
MIN_IOU = 0.3


class Scene(NamedTuple):
    """faces: (faces, 4) left, top, right and bottom."""

    photo: Image.Image
    faces: Array


class Curve(NamedTuple):
    """Cumulative false positives and recall, each (boxes + 1,), by descending score threshold."""

    false_positives: Array
    recall: Array

    def get_recall_at(self, false_positives: int | Array) -> Array:
        return self.recall[np.searchsorted(self.false_positives, false_positives, side="right") - 1]


def read_scenes(data_directory: Path) -> list[Scene]:
    ground_truth = pd.read_csv(data_directory / "ground_truth.csv")
    boxes = ground_truth[["x_min", "y_min", "x_max", "y_max"]].to_numpy() - [1, 1, 0, 0]  # 1-based
    paths = sorted((data_directory / "images").glob("*.png"))
    return [Scene(read_photo(path), boxes[ground_truth["image"] == path.name]) for path in paths]


def match_boxes(boxes: Array, faces: Array) -> Array:
    """Return which `boxes`, sorted by descending score, match a face. A face matches at most one."""
    is_unmatched, is_match = np.ones(len(faces), bool), np.zeros(len(boxes), bool)
    for index, box in enumerate(boxes):
        intersection = (
            (np.minimum(box[2:], faces[:, 2:]) - np.maximum(box[:2], faces[:, :2])).clip(0).prod(axis=1)
        )
        union = (box[2:] - box[:2]).prod() + (faces[:, 2:] - faces[:, :2]).prod(axis=1) - intersection
        ious = is_unmatched * intersection / union
        if ious.max(initial=0) >= MIN_IOU:
            is_match[index], is_unmatched[ious.argmax()] = True, False
    return is_match


def compute_roc(scenes: Sequence[Scene], detections: Sequence[Sequence[Array]]) -> Curve:
    """Return the ROC of each scene's (boxes, scores, ...). False positives rank first among ties."""
    is_match = np.concatenate(
        [match_boxes(result[0], scene.faces) for scene, result in zip(scenes, detections, strict=True)]
    )
    is_match = is_match[np.lexsort((is_match, -np.concatenate([result[1] for result in detections])))]
    face_count = sum(len(scene.faces) for scene in scenes)
    return Curve(np.append(0, np.cumsum(~is_match)), np.append(0, np.cumsum(is_match)) / face_count)
