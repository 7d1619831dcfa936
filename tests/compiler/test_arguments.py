"""The checks that `compile_library` makes before it compiles anything. tests/native has the rest."""

import numpy as np
import pytest
from sklearn.svm import SVC

import ede
from ede_compiler import linker
from support.deployment import make_churn_predictor


@pytest.mark.parametrize(
    "name", ["", "2fast", "a-b", "../model", "model\n", "modèle", "class", "json", "c", None]
)
def test_invalid_name_is_refused(tmp_path, name):
    with pytest.raises(ede.InputError, match="name"):
        ede.compile_library(make_churn_predictor(), tmp_path, name=name)


def test_invalid_target_predictor_and_directory_are_refused(tmp_path):
    with pytest.raises(ede.InputError, match="'aarch64-linux', not 'riscv'"):
        ede.compile_library(make_churn_predictor(), tmp_path, target="riscv")
    with pytest.raises(ede.InputError, match="Predictor, not str"):
        ede.compile_library("model.ede", tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(ede.InputError, match="is a file"):
        ede.compile_library(make_churn_predictor(), tmp_path / "file/build")


def test_other_stages_are_refused_by_name(tmp_path):
    X = np.random.default_rng(0).normal(size=(40, 2))
    with pytest.raises(ede.ModelError, match="SupportVectors"):
        ede.compile_library(ede.convert(SVC().fit(X, X[:, 0] > 0)), tmp_path)


def test_missing_linker_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(linker, "find_spec", lambda name: None)
    with pytest.raises(ede.EdeError, match="`compile` extra"):
        ede.compile_library(make_churn_predictor(), tmp_path)
