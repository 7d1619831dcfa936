from dataclasses import replace

import numpy as np
import pytest
from ede_faces import detection, training
from ede_faces.detection import detect, scan_any_plan, scan_cascade, suppress_non_maxima
from ede_faces.stumps import IntegralImage, Windows
from PIL import Image

import ede


def test_early_exit_finds_the_faces_with_few_stumps(model, photo, assert_both_faces):
    detector = ede.load(model)
    early, exact = detect(detector, photo), detect(detector, photo, exact=True)
    assert_both_faces(early.boxes)
    assert_both_faces(exact.boxes)
    assert early.mean_stages < 10 and exact.mean_stages == 30
    assert early.exits.sum() == exact.exits.sum()


@pytest.mark.parametrize("reordered", [False, True])
def test_the_compiled_cascade_exits_where_the_engine_does(detector, photo, reordered):
    plan = detector.plan
    if reordered:
        kept_indices = [2, 3, 11, 29]
        plan = replace(
            plan,
            order=plan.order[::-1].copy(),
            checkpoints=plan.checkpoints[kept_indices],
            bounds=plan.bounds[kept_indices],
        )
    detector = ede.Predictor(detector.sequence, plan, detector.report)
    windows = Windows(detector.sequence, IntegralImage.from_pixels(np.asarray(photo)))
    (rows, exits), (accepted, expected) = scan_cascade(detector, windows), scan_any_plan(detector, windows)
    assert len(accepted) and np.count_nonzero(expected) > 2
    np.testing.assert_array_equal(exits, expected)
    np.testing.assert_array_equal(rows[windows.compute_margins(rows) > detector.sequence.cutoff], accepted)


@pytest.mark.parametrize("stopper", ["ranked", "ede", ede.DBP(two_sided=True)])
def test_detect_accepts_any_stopper(detector, data, photo, assert_both_faces, stopper):
    rows = training.sample_validation_rows(data.held_out, 600, np.random.default_rng(0))
    other = ede.convert(detector.sequence, rows, stopper=stopper, tolerance=0.05)
    found = detect(other, photo)
    assert_both_faces(found.boxes)
    assert found.mean_stages < 30


def test_bands_hold_each_window_once(detector, photo, monkeypatch):
    unbanded = detect(detector, photo)
    monkeypatch.setattr(detection, "BAND_PIXELS", 1)
    for part, expected in zip(detect(detector, photo), unbanded, strict=True):
        np.testing.assert_array_equal(part, expected)


def test_window_count_matches_stride_and_scale_step(detector):
    assert detect(detector, Image.new("L", (50, 40))).exits.sum() == 21 * 11 + 11 * 3


def test_min_face_excludes_smaller_faces(detector, photo):
    (box, *_) = boxes = detect(detector, photo, min_face=60).boxes
    np.testing.assert_allclose(box, [117, 27, 187, 97], atol=12)
    assert (boxes[:, 2] - boxes[:, 0] >= 59).all()


def test_suppression_keeps_the_best_of_each_cluster():
    large, shifted, inside, beside = [0, 0, 90, 90], [9, 9, 99, 99], [2, 2, 32, 32], [80, 0, 170, 90]
    boxes = np.array([shifted, inside, large, beside], float)
    assert suppress_non_maxima(boxes, np.array([3.0, 2, 4, 1]))[0].tolist() == [large, beside]
    assert suppress_non_maxima(boxes, np.array([3.0, 5, 4, 1]))[0].tolist() == [inside, beside]


def test_training_is_deterministic(data):
    first, second = (training.fit_stumps(data, 5, seed=3) for _ in range(2))
    assert first.head == second.head
    np.testing.assert_equal(first.to_arrays(), second.to_arrays())
