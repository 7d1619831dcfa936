"""The `ede-faces` command. Each subcommand imports what it needs, so that `--help` is quick."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ede_core import EdeError, InputError
from ede_faces import DEFAULT_TOLERANCE

# The default --min-face is the longer side over this: smaller windows mostly add false positives.
MIN_FACE_DIVISOR = 40

app = typer.Typer(add_completion=False, help="Train a face detector, and find faces in a photo.")


@app.command()
def train(
    faces: Annotated[Path, Argument(help="A directory of face crops, or a .npz file of `images`.")],
    scenes: Annotated[Path, Argument(help="A directory of photos without faces.")],
    output: Annotated[Path, Option("--output", "-o", help="The detector to write.")] = Path("faces.ede"),
    stumps: Annotated[int, Option(min=1, help="The number of stumps.")] = 500,
    tolerance: Annotated[
        float, Option(help="The fraction of face windows that early exit may reject.")
    ] = DEFAULT_TOLERANCE,
    seed: Annotated[int, Option(min=0, help="The same images and seed give the same detector.")] = 0,
) -> None:
    """Boost Haar stumps, calibrate early exit, and save both."""
    from ede_faces import training
    from ede_faces.photos import read_directory
    from ede_faces.stumps import MAX_STUMP_COUNT

    # Checked now, since training takes minutes.
    _check_output(output, faces)
    if not 0 <= tolerance < 1:
        raise InputError(f"--tolerance must be from 0 to below 1, such as 0.01 for 1%, not {tolerance}.")
    if stumps > MAX_STUMP_COUNT:
        raise InputError(f"--stumps can be at most {MAX_STUMP_COUNT:,}, not {stumps:,}.")
    data = training.DataSplit.split_images(training.read_faces(faces), read_directory(scenes), seed)
    _print_stderr(data)
    fitted = training.fit_stumps(
        data, stumps, seed, lambda fitted_count: _print_stderr(f"{fitted_count} of {stumps} stumps")
    )
    detector = training.calibrate_detector(fitted, data, tolerance, seed)
    detector.save(output)
    print(detector.report)
    _print_stderr(f"Wrote {output}")


@app.command()
def detect(
    model: Annotated[Path, Argument(help="A detector from `train`.")],
    photo: Annotated[Path, Argument(help="JPEG, PNG, WebP, TIFF, GIF, BMP or PPM.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="Default: PHOTO-faces.png in the current directory.")
    ] = None,
    min_face: Annotated[
        int | None, Option(help="In pixels, 15 or more. Default: 30, or a 40th of a large photo.")
    ] = None,
    min_score: Annotated[float, Option(help="Higher gives fewer false positives and lower recall.")] = 0.0,
    exact: Annotated[bool, Option("--exact", help="Run every stump on every window.")] = False,
) -> None:
    """Draw a box on each face, and list the boxes as CSV."""
    import ede
    from ede_faces import detection
    from ede_faces.photos import read_photo, write_annotated_photo
    from ede_faces.stumps import WINDOW_SIZE

    output = output or Path(f"{photo.stem}-faces.png")
    _check_output(output, photo, model)
    detector, image = ede.load(model), read_photo(photo)
    if min_face is None:
        min_face = max(WINDOW_SIZE, max(image.size) // MIN_FACE_DIVISOR)
    detections = detection.detect(detector, image, min_face=min_face, min_score=min_score, exact=exact)
    write_annotated_photo(image, detections.boxes, output)
    print("left,top,right,bottom,score")
    for box, score in zip(detections.boxes, detections.scores, strict=True):
        print(*box, f"{score:.2f}", sep=",")
    if window_count := detections.exits.sum():
        _print_stderr(
            f"Faces of {min_face} pixels or more: {len(detections.boxes)}, from {window_count:,} windows at "
            f"{detections.mean_stages:.1f} of {detector.n_stages} stumps each."
        )
    else:
        _print_stderr(
            f"A photo of {image.width}×{image.height} cannot hold a face of {min_face} pixels (--min-face)."
        )
    _print_stderr(f"Wrote {output}")


def _check_output(output: Path, *inputs: Path) -> None:
    if output.is_dir() or not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise InputError(f"cannot write {output}. Give -o a file name in a writable directory.")
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise InputError(f"{output} is an input, and would be overwritten. Give -o another name.")


def _print_stderr(message: object) -> None:
    print(message, file=sys.stderr, flush=True)


def run_command(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit status: 2 for bad input."""
    try:
        return app(list(arguments) or ["--help"], prog_name="ede-faces", standalone_mode=False) or 0
    except typer.TyperException as error:
        _print_stderr(f"error: {getattr(error, 'format_message', error.__str__)()} See --help.")
    except (EdeError, OSError) as error:
        _print_stderr(f"error: {error}")
    except MemoryError:
        _print_stderr("error: out of memory. Use fewer or smaller images.")
    return 2


def main() -> int:
    return run_command(sys.argv[1:])
