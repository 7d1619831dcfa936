import numpy as np
import pytest
from ede_faces import doodles, training


@pytest.fixture(scope="session")
def data():
    rng = np.random.default_rng(0)
    return training.DataSplit.split_images(doodles.generate_faces(700, rng), doodles.generate_scenes(30, rng))


@pytest.fixture(scope="session")
def detector(data):
    return training.calibrate_detector(training.fit_stumps(data, 30), data)


@pytest.fixture(scope="session")
def model(detector, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "faces.ede"
    detector.save(path)
    return path


@pytest.fixture
def photo():
    rng = np.random.default_rng(1)
    (scene,) = doodles.generate_scenes(1, rng, (220, 150))
    scene.paste(doodles.generate_faces(1, rng, 40)[0], (20, 90))
    scene.paste(doodles.generate_faces(1, rng, 84)[0], (110, 20))
    return scene


@pytest.fixture
def assert_both_faces():
    """The two best boxes are the middle five sixths of the crops in `photo`."""

    def check(boxes):
        small, large = sorted(np.asarray(boxes)[:2].tolist())
        np.testing.assert_allclose(small, [23, 93, 57, 127], atol=6)
        np.testing.assert_allclose(large, [117, 27, 187, 97], atol=12)

    return check
