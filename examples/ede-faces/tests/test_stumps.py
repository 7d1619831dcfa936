from dataclasses import replace

import numpy as np
import pytest
from ede_faces.adapter import compute_reference_answers
from ede_faces.stumps import WINDOW_SIZE, HaarStumps, IntegralImage, Windows
from numpy.lib.stride_tricks import sliding_window_view

import ede
import ede_conformance
from ede_core import Column, Head, Schema


@ede_conformance.parametrize("faces")
def test_conformance(check):
    check()


def test_window_margins_match_reference(detector, photo):
    pixels = np.asarray(photo)[80:135]
    image, stumps = IntegralImage.from_pixels(pixels), detector.sequence
    expected = compute_reference_answers(
        stumps, sliding_window_view(pixels, (WINDOW_SIZE, WINDOW_SIZE)).reshape(-1, WINDOW_SIZE**2)
    ).margins
    windows, scattered = Windows(stumps, image), np.random.default_rng(0).permutation(len(expected))
    np.testing.assert_array_equal(windows.compute_margins(image.list_positions()), expected)
    np.testing.assert_array_equal(
        windows.compute_margins(image.list_positions()[scattered]), expected[scattered]
    )


def test_margins_are_exact_when_integral_image_overflows(detector):
    pixels = np.random.default_rng(0).integers(230, 256, (4400, 4400), np.uint8)
    assert pixels.sum() > 2**32
    last = np.array([[4370.0 * 4401 + 4370]])
    expected = compute_reference_answers(
        detector.sequence, pixels[-WINDOW_SIZE:, -WINDOW_SIZE:].reshape(1, -1)
    ).margins
    assert Windows(detector.sequence, IntegralImage.from_pixels(pixels)).compute_margins(last) == expected


@pytest.mark.parametrize("position", [-1, 11 * 41 - 30, 1e12])
def test_a_window_outside_the_image_is_refused(detector, position):
    windows = Windows(detector.sequence, IntegralImage.from_pixels(np.zeros((40, 40), np.uint8)))
    with pytest.raises(ede.InputError, match="outside the image"):
        windows.compute_margins(np.array([[position]], float))


def replace_item(array, index, value):
    array = array.copy()
    array[index] = value
    return array


CORRUPTIONS = {
    "past the edge": lambda a: {**a, "rectangles": replace_item(a["rectangles"], (0, 1, 2), WINDOW_SIZE + 1)},
    "before the edge": lambda a: {**a, "rectangles": replace_item(a["rectangles"], (-1, 0, 1), -1)},
    "no area": lambda a: {**a, "rectangles": replace_item(a["rectangles"], (0, 0), 5)},
    "fractions": lambda a: {**a, "rectangles": a["rectangles"].astype(np.float32)},
    "NaN": lambda a: {**a, "thresholds": replace_item(a["thresholds"], 0, np.nan)},
    "overflow": lambda a: {**a, "votes": replace_item(a["votes"], 0, 3e38)},
    "short": lambda a: {**a, "votes": a["votes"][1:]},
    "empty": lambda a: {name: array[:0] for name, array in a.items()},
    "too many stumps": lambda a: {name: array.repeat(400, axis=0) for name, array in a.items()},
    "missing": lambda a: {"votes": a["votes"]},
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_file_with_invalid_arrays_is_refused(detector, tmp_path, monkeypatch, corruption):
    arrays = CORRUPTIONS[corruption](detector.sequence.to_arrays())
    with monkeypatch.context() as patch:
        patch.setattr(HaarStumps, "to_arrays", lambda self: arrays)
        detector.save(tmp_path / "bad.ede")
    with pytest.raises(ede.FormatError, match="stumps"):
        ede.load(tmp_path / "bad.ede")


def test_another_schema_or_head_is_refused(detector):
    stumps = detector.sequence
    with pytest.raises(ede.ModelError, match="900 pixel columns"):
        HaarStumps.from_arrays(stumps.to_arrays(), Schema((Column(),)), stumps.head)
    for head in (Head((0.0,)), replace(stumps.head, divisor=2.0), replace(stumps.head, base=(1e300,))):
        with pytest.raises(ede.ModelError, match="Haar stumps"):
            HaarStumps.from_arrays(stumps.to_arrays(), stumps.schema, head)
