import numpy as np
import pytest
from ede_faces import doodles
from ede_faces.cli import run_command
from PIL import ExifTags, Image, ImageOps

import ede
from ede_core import Column, Head, Schema, TreeBuilder


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def detect_boxes(capsys):
    def detect(*arguments):
        capsys.readouterr()
        assert run_command(["detect", *map(str, arguments)]) == 0
        header, *lines = capsys.readouterr().out.splitlines()
        assert header == "left,top,right,bottom,score"
        return [[int(value) for value in line.split(",")[:4]] for line in lines]

    return detect


@pytest.fixture
def get_error_message(capsys):
    def run_failing_command(*arguments):
        assert run_command(list(map(str, arguments))) == 2
        captured = capsys.readouterr()
        assert not captured.out and captured.err.startswith("error: ")
        return captured.err

    return run_failing_command


def test_train_then_detect(working_directory, photo, detect_boxes, assert_both_faces):
    rng = np.random.default_rng(2)
    np.savez("faces.npz", images=np.array(doodles.generate_faces(400, rng)))
    (working_directory / "scenes").mkdir()
    (working_directory / "scenes" / "notes.txt").write_text("not a photo")
    for index, scene in enumerate(doodles.generate_scenes(20, rng)):
        scene.convert("RGB").save(f"scenes/{index}.JPG")
    assert run_command(["train", "faces.npz", "scenes", "--stumps", "20"]) == 0
    assert ede.load("faces.ede").report.tolerance == 0.05
    photo.save("photo.png")
    assert_both_faces(detect_boxes("faces.ede", "photo.png"))


PHOTO_CONVERSIONS = {
    "colour.jpg": lambda grey_image: ImageOps.colorize(grey_image, "#100020", "#ffe0c0"),
    "print.jpg": lambda grey_image: grey_image.convert("CMYK"),
    "palette.gif": lambda grey_image: grey_image.convert("RGB").quantize(),
    "alpha.png": lambda grey_image: Image.merge(
        "LA", [Image.new("L", grey_image.size), ImageOps.invert(grey_image)]
    ),
    "deep.png": lambda grey_image: Image.fromarray(np.asarray(grey_image).astype(np.uint16) * 257),
    "float.tiff": lambda grey_image: Image.fromarray(np.asarray(grey_image, np.float32) / 255),
}


@pytest.mark.parametrize("name", PHOTO_CONVERSIONS)
def test_faces_are_detected_in_every_image_mode(model, photo, detect_boxes, assert_both_faces, name):
    PHOTO_CONVERSIONS[name](photo).save(name)
    assert_both_faces(detect_boxes(model, name))


def test_boxes_are_drawn_on_the_colour_photo(model, photo, detect_boxes):
    colour = PHOTO_CONVERSIONS["colour.jpg"](photo)
    colour.save("photo.png")
    expected = np.array(colour)
    for left, top, right, bottom in detect_boxes(model, "photo.png"):
        expected[top:bottom, [left, right - 1]] = expected[[top, bottom - 1], left:right] = 0, 255, 0
    with Image.open("photo-faces.png") as annotated:
        assert annotated.tobytes() == expected.tobytes() != colour.tobytes()


@pytest.mark.parametrize("name", ["phone.jpg", "scan.tiff", "web.webp"])
@pytest.mark.parametrize(("orientation", "angle"), [(3, 180), (6, 90), (8, 270)])
def test_exif_orientation_is_applied(model, photo, detect_boxes, assert_both_faces, orientation, angle, name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    photo.rotate(angle, expand=True).save(name, exif=exif)
    assert_both_faces(detect_boxes(model, name, "-o", "out.jpg"))
    with Image.open("out.jpg") as annotated:
        assert annotated.size == photo.size and not annotated.getexif()


@pytest.mark.parametrize("size", [(1, 1), (29, 400), (400, 29)])
def test_photo_smaller_than_window_prints_reason_and_no_boxes(model, capsys, size):
    Image.new("RGB", size).save("tiny.png")
    assert run_command(["detect", str(model), "tiny.png"]) == 0
    captured = capsys.readouterr()
    assert len(captured.out.splitlines()) == 1 and "cannot hold a face" in captured.err


def test_unreadable_photos_are_refused(working_directory, model, photo, get_error_message, monkeypatch):
    photo.save("valid.jpg")
    (working_directory / "truncated.jpg").write_bytes((working_directory / "valid.jpg").read_bytes()[:2000])
    (working_directory / "text.jpg").write_text("not a photo")
    (working_directory / "empty.png").touch()
    (working_directory / "album").mkdir()
    for name in ("truncated.jpg", "text.jpg", "empty.png", "album", "absent.png"):
        assert name in get_error_message("detect", model, name)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert "too large" in get_error_message("detect", model, "valid.jpg")
    assert not list(working_directory.glob("*-faces.png"))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--output=./photo.png", "overwritten"),
        ("--output=absent/out.png", "cannot write"),
        ("--output=out.txt", "image format"),
        ("--min-face=3", "at least 15"),
        ("--min-score=nan", "must be a number"),
        ("--colour", "--help"),
    ],
)
def test_bad_options_are_refused(working_directory, model, photo, get_error_message, option, message):
    photo.save("photo.png")
    before = (working_directory / "photo.png").read_bytes()
    assert message in get_error_message("detect", model, "photo.png", option)
    assert [path.read_bytes() for path in working_directory.iterdir()] == [before]


def test_other_models_are_refused(photo, get_error_message):
    builder = TreeBuilder(Schema((Column(),)), Head((0.0,)))
    builder.add_tree(left=[-1], right=[-1], feature=[0], threshold=[0.0], missing_left=False, value=[1.0])
    ede.convert(builder.build()).save("tree.ede")
    photo.save("photo.png")
    assert "not a face detector" in get_error_message("detect", "tree.ede", "photo.png")
    assert "photo.png" in get_error_message("detect", "photo.png", "tree.ede")


def test_bad_training_input_is_refused(working_directory, photo, get_error_message):
    (working_directory / "empty").mkdir()
    photo.save("photo.png")
    np.savez("copies.npz", images=np.zeros((500, 36, 36), np.uint8))
    np.savez("floats.npz", images=np.zeros((50, 36, 36)))
    assert "different faces" in get_error_message("train", "copies.npz", ".")
    assert "float64" in get_error_message("train", "floats.npz", ".")
    assert "cannot read photo.png" in get_error_message("train", "photo.png", ".")
    assert "no images" in get_error_message("train", "copies.npz", "empty")
    assert "--tolerance" in get_error_message("train", "copies.npz", ".", "--tolerance", "nan")
    assert "cannot write" in get_error_message("train", "copies.npz", ".", "-o", "absent/faces.ede")
