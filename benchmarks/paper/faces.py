"""Figure 3 and the detector's own figures, on the MIT+CMU photos. Needs ede-faces and OpenCV 4."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import joblib
import numpy as np
from ede_faces import training
from ede_faces.detection import Detections, detect
from ede_faces.photos import SCALE_STEP, read_directory
from PIL import Image

import ede
from benchmarks.models import CACHE_DIRECTORY
from benchmarks.paper import plots
from benchmarks.paper.face_tuning import METHODS, Tuner
from benchmarks.paper.mit_cmu import Curve, Scene, compute_roc, read_scenes
from benchmarks.report import print_table
from ede_core.arrays import Array

STUMP_COUNT, BUDGETS = 500, (10, 5)
FALSE_POSITIVE_COUNTS = np.array([10, 25, 50, 100, 200, 400])
EXIT_EDGES = np.array([1, 2, 3, 5, 9, 17, 33, 65, 129, 257, STUMP_COUNT + 1])
CASCADE = "haarcascade_frontalface_default.xml"


class Result(NamedTuple):
    """exits: (stages + 1,) the window count by number of stumps evaluated."""

    roc: Curve
    exits: Array

    def format_cells(self, full: Curve) -> list[str]:
        mean = np.average(np.arange(len(self.exits)), weights=self.exits)
        false_positives = np.arange(FALSE_POSITIVE_COUNTS[-1] + 1)
        max_recall_loss = (
            full.get_recall_at(false_positives) - self.roc.get_recall_at(false_positives)
        ).max()
        return [
            f"{mean:.1f}",
            *(
                f"{100 * rate:.1f}"
                for rate in (*self.roc.get_recall_at(FALSE_POSITIVE_COUNTS), max_recall_loss)
            ),
        ]


def run_experiment(data_directory: Path, output_directory: Path) -> None:
    images = data_directory / "images"
    scenes = read_scenes(images / "mit_cmu")
    faces = training.read_faces(images / "caltech_webfaces.npz")
    data = training.DataSplit.split_images(faces, read_directory(images / "nonface_scenes"))
    stumps = _load_or_compute("stumps", partial(training.fit_stumps, data, STUMP_COUNT))
    detector = training.calibrate_detector(stumps, data)
    tuner = Tuner(stumps, data.held_out, [scene.photo for scene in scenes])
    full = _load_or_compute("full", partial(_scan_scenes, detector, scenes, exact=True))

    header = ["Stumps a window", *(f"{count} false" for count in FALSE_POSITIVE_COUNTS), "Largest loss"]
    rows = [
        ["Full ensemble", *full.format_cells(full.roc)],
        ["`ede-faces train`", *_scan_scenes(detector, scenes).format_cells(full.roc)],
    ]
    print_table(f"{data}\n\nFaces found, %", [["", *header], *rows])

    tuned, results, rows = {}, {}, []
    for budget in BUDGETS:
        for method in METHODS:
            parameters, plan = _load_or_compute(
                f"{method}-{budget}-plan", partial(tuner.select_plan, method, budget)
            )
            key, name = (method, budget), f"{method}-{budget}"
            tuned[key] = ede.Predictor(stumps, plan, ede.Report(name, STUMP_COUNT))
            results[key] = _load_or_compute(name, partial(_scan_scenes, tuned[key], scenes))
            rows.append([method, parameters, *results[key].format_cells(full.roc)])
    print_table("Figure 3: faces found at equal stumps, %", [["Stopper", "Parameters", *header], *rows])
    _plot_results(
        full, {method: results[method, BUDGETS[0]] for method in METHODS}, output_directory / "faces.png"
    )

    published = _load_or_compute("published", tuner.evaluate_published_algorithm)
    print(
        f"\nAlgorithm 1 as published takes {published.stages.mean():.1f} stumps a window and accepts "
        f"{published.labels.sum():,} of {len(published.labels):,} sampled windows."
    )
    cv2.setNumThreads(1)
    detectors = {
        "`ede-faces detect`": partial(detect, detector),
        "The same with `--exact`": partial(detect, detector, exact=True),
        "`ranked` at 10 stumps, on EDE's engine": partial(detect, tuned["ranked", BUDGETS[0]]),
        f"OpenCV, scale step {SCALE_STEP}": _build_opencv_detector(SCALE_STEP),
        "OpenCV, its default step of 1.1": _build_opencv_detector(1.1),
    }
    rows = [[name, *_measure_detector(detect_faces, scenes)] for name, detect_faces in detectors.items()]
    print_table("Time, at default thresholds", [["", "ms a photo", "Faces found, %", "False boxes"], *rows])


def _load_or_compute(name: str, compute: Callable[[], Any]) -> Any:
    path = CACHE_DIRECTORY / "faces" / f"{name}.joblib"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        joblib.dump(compute(), temporary_path := path.with_suffix(".partial"))
        temporary_path.replace(path)
    return joblib.load(path)


def _scan_scenes(detector: ede.Predictor, scenes: list[Scene], *, exact: bool = False) -> Result:
    detections: list[Detections] = [detect(detector, s.photo, min_score=-np.inf, exact=exact) for s in scenes]
    return Result(compute_roc(scenes, detections), np.sum([result.exits for result in detections], axis=0))


def _build_opencv_detector(step: float) -> Callable[[Image.Image], tuple[Array, Array]]:
    cascade = cv2.CascadeClassifier(str(Path(cv2.data.haarcascades, CASCADE)))

    def detect_faces(photo: Image.Image) -> tuple[Array, Array]:
        boxes, neighbours = cascade.detectMultiScale2(np.asarray(photo), scaleFactor=step)
        boxes, neighbours = np.reshape(boxes, (-1, 4)), np.ravel(neighbours)
        order = np.argsort(-neighbours, kind="stable")
        return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])[order], neighbours[order]

    return detect_faces


def _measure_detector(detect_faces: Callable[[Image.Image], Any], scenes: list[Scene]) -> list[str]:
    """Time one pass from decoded pixels to final boxes, after a warm-up, and return table cells."""
    detect_faces(scenes[0].photo)
    start = time.perf_counter()
    detections = [detect_faces(scene.photo) for scene in scenes]
    seconds, roc = time.perf_counter() - start, compute_roc(scenes, detections)
    return [
        f"{1000 * seconds / len(scenes):.0f}",
        f"{100 * roc.recall[-1]:.1f}",
        f"{roc.false_positives[-1]:,}",
    ]


def _plot_results(full: Result, results: dict[str, Result], path: Path) -> None:
    figure, (roc, exits) = plots.create_panels(2)
    false_positives, bins = np.arange(FALSE_POSITIVE_COUNTS[-1] + 1), np.arange(len(EXIT_EDGES) - 1)
    for method, result in {"full": full, **results}.items():
        roc.plot(
            false_positives,
            100 * result.roc.get_recall_at(false_positives),
            drawstyle="steps-post",
            **plots.get_line_style(method),
        )
    width = 0.85 / len(results)
    for index, (method, result) in enumerate(results.items()):
        percentages = 100 * np.add.reduceat(result.exits, EXIT_EDGES[:-1]) / result.exits.sum()
        exits.bar(
            bins + (index - (len(results) - 1) / 2) * width, percentages, width, color=plots.COLOURS[method]
        )
    roc.set(xlabel="False boxes in all photos", ylabel="Faces found, %", ylim=(78, 96))
    exits.set(xlabel="Stumps taken, up to", ylabel="Windows, %", yscale="log")
    exits.set_xticks(bins, list(map(str, EXIT_EDGES[1:] - 1)))
    figure.suptitle(f"MIT+CMU, at {BUDGETS[0]} stumps a window")
    plots.save_figure(figure, path)
