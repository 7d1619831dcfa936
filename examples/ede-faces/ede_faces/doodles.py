"""Generated faces and scenes, so that the conformance suite and the tests need no photographs."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from ede_faces.training import CROP_SIZE

# The centre and radii of each eye, the nose and the mouth, in hundredths of the crop.
_FACE_ELLIPSES = np.array([[36, 38, 7, 4], [64, 38, 7, 4], [50, 54, 3, 3], [50, 69, 13, 3]])


def generate_faces(image_count: int, rng: np.random.Generator, side: int = CROP_SIZE) -> list[Image.Image]:
    crops = generate_scenes(image_count, rng, (100, 100))
    for crop in crops:
        drawing = ImageDraw.Draw(crop)
        drawing.ellipse((18, 8, 82, 90), fill=int(rng.integers(150, 240)))
        for x, y, x_radius, y_radius in _FACE_ELLIPSES + rng.uniform(-1.5, 1.5, _FACE_ELLIPSES.shape):
            drawing.ellipse(
                (x - x_radius, y - y_radius, x + x_radius, y + y_radius), fill=int(rng.integers(110))
            )
    return [crop.resize((side, side)) for crop in crops]


def generate_scenes(
    image_count: int, rng: np.random.Generator, size: tuple[int, int] = (160, 120)
) -> list[Image.Image]:
    """Return `image_count` images of random overlapping ellipses and rectangles."""
    images = []
    for _ in range(image_count):
        image = Image.new("L", size, int(rng.integers(256)))
        drawing = ImageDraw.Draw(image)
        for _ in range(size[0] * size[1] // 400):
            corner = rng.uniform(-10, size)
            shape = drawing.ellipse if rng.random() < 0.5 else drawing.rectangle
            shape([*corner, *(corner + 40 ** rng.uniform(0.3, 1, 2))], fill=int(rng.integers(256)))
        images.append(image.filter(ImageFilter.GaussianBlur(0.8)))
    return images
