"""These tests compile libraries and need toolchains (see .ci/native), so only `-m native` collects them."""

import pytest

import ede
from support.deployment import make_churn_predictor


def pytest_ignore_collect(config):
    return True if config.getoption("markexpr") != "native" else None


@pytest.fixture(scope="session")
def churn_directory(tmp_path_factory):
    """The output directory of the churn model, which has categories, early exit and a guard."""
    directory = tmp_path_factory.mktemp("churn")
    ede.compile_library(make_churn_predictor(), directory)
    return directory
