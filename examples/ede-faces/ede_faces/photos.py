"""Reads, scales and annotates photos."""

import io
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps, UnidentifiedImageError

from ede_core import InputError
from ede_faces import Array
from ede_faces.stumps import WINDOW_SIZE

SCALE_STEP = 1.25
# Pillow opens many more, some of them by running another program.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "PPM")


def read_photo(path: Path) -> Image.Image:
    """Return the photo in 8-bit grey or RGB, with EXIF rotation applied and alpha composited on white."""
    try:
        # Pillow warns of large photos that it will still read, and of metadata that it skips.
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as image:
            return normalize_photo(image)
    except UnidentifiedImageError:
        raise InputError(f"{path} is not a photo in {', '.join(FORMATS)}. Save it as one of those.") from None
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is too large. Scale it down. {error}") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(
            f"cannot read {path}: {get_error_reason(error)}. Check that it exists and is complete."
        ) from None


def normalize_photo(photo: Image.Image) -> Image.Image:
    photo = ImageOps.exif_transpose(photo)
    if photo.mode.startswith(("I", "F")):
        # Pillow would clip these at 255, and their files do not record the range in use.
        values = np.nan_to_num(np.asarray(photo, np.float32), posinf=0, neginf=0)
        values -= values.min(initial=0)
        return Image.fromarray((values * (255 / (values.max() or 1))).round().astype(np.uint8))
    if photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    return photo if photo.mode in ("L", "RGB") else photo.convert("RGB")


def read_directory(directory: Path) -> Iterator[Image.Image]:
    """Yield every image under `directory` in greyscale, skipping hidden files and other formats."""
    suffixes = {
        suffix for suffix, image_format in Image.registered_extensions().items() if image_format in FORMATS
    }
    paths = [
        path
        for path in sorted(directory.rglob("*"))
        if path.suffix.lower() in suffixes and not path.name.startswith(".") and path.is_file()
    ]
    if not paths:
        raise InputError(f"there are no images in {directory}. Give a directory of JPEG or PNG files.")
    return (read_photo(path).convert("L") for path in paths)


def write_annotated_photo(photo: Image.Image, boxes: Array, path: Path) -> None:
    """Save the photo with green boxes, and without its metadata."""
    image_format = Image.registered_extensions().get(path.suffix.lower())
    if image_format not in FORMATS:
        raise InputError(f"cannot infer an image format from {path}. Use the suffix .png or .jpg.")
    annotated = photo.convert("RGB")
    annotated.info.clear()
    drawing, width = ImageDraw.Draw(annotated), max(1, round(max(photo.size) / 400))
    for left, top, right, bottom in boxes.tolist():
        drawing.rectangle((left, top, right - 1, bottom - 1), outline="lime", width=width)
    # Encode in memory first, so that an encoder error cannot truncate an existing file.
    encoded = io.BytesIO()
    try:
        annotated.save(encoded, image_format, quality=92)
        path.write_bytes(encoded.getvalue())
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot write {path}: {get_error_reason(error)}. Choose another directory or format."
        ) from None


def get_error_reason(error: Exception) -> object:
    return getattr(error, "strerror", None) or error


def iterate_pyramid(grey_image: Image.Image, min_face: float = WINDOW_SIZE) -> Iterator[Array]:
    """Yield levels downscaled by `SCALE_STEP`. In the first, a window covers `min_face` pixels."""
    scale, level = min_face / WINDOW_SIZE, grey_image
    while min(size := (round(grey_image.width / scale), round(grey_image.height / scale))) >= WINDOW_SIZE:
        level = level.resize(size, Image.Resampling.BICUBIC)
        yield np.asarray(level)
        scale *= SCALE_STEP
