"""A plugin whose stages are not trees, faulty variants of it, and a helper that installs entry points."""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest

from ede_core import Answers, Column, Head, Reading, Sample, Schema, read_model
from ede_core.arrays import require_array
from ede_core.registry import list_installed_adapters


@contextmanager
def install_entry_points(directory, entry_points):
    """Put a distribution with these entry points, as {group: {name: target}}, on the path."""
    metadata_directory = directory / "ede_test_plugin-1.2.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: ede-test-plugin\nVersion: 1.2\n"
    )
    lines = [
        line
        for group, entries in entry_points.items()
        for line in (f"[{group}]", *(f"{name} = {target}" for name, target in entries.items()))
    ]
    (metadata_directory / "entry_points.txt").write_text("\n".join(lines))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory)
        list_installed_adapters.cache_clear()
        try:
            yield
        finally:
            list_installed_adapters.cache_clear()


@dataclass(frozen=True)
class RadialBasisNetwork:
    """A model of a fictitious framework: a weighted sum of Gaussian basis functions. NaN is read as 0."""

    centers: np.ndarray
    weights: np.ndarray

    def predict_answers(self, X):
        distances = ((np.where(np.isnan(X), 0, X)[:, None] - self.centers) ** 2).sum(axis=2)
        margin = np.exp(-distances) @ self.weights + 0.125
        probability = 1 / (1 + np.exp(-margin))
        return Answers(
            np.where(margin > 0, "in", "out"), margin, np.column_stack([1 - probability, probability])
        )


@dataclass(frozen=True, eq=False)
class MinimalSequence:
    """Implements only the members that `StageSequence` requires."""

    schema: Schema
    head: Head
    centers: np.ndarray
    weights: np.ndarray

    @property
    def n_stages(self):
        return len(self.weights)

    @property
    def first_output(self):
        return np.zeros(self.n_stages, np.int32)

    def stage_scores(self, features, stages):
        offsets = np.where(np.isnan(features), 0, features) - self.centers[stages, None]
        return self.weights[stages, None, None] * np.exp(-(offsets**2).sum(axis=2, keepdims=True))


class StorableSequence(MinimalSequence):
    kind: ClassVar[str] = "bumps"

    def score_ranges(self):
        return np.minimum(self.weights, 0)[:, None], np.maximum(self.weights, 0)[:, None]

    def to_arrays(self):
        return {"centers": self.centers, "weights": self.weights}

    @classmethod
    def from_arrays(cls, arrays, schema, head):
        require_array("weights", arrays.get("weights"), np.float64, None)
        require_array("centers", arrays.get("centers"), np.float64, len(arrays["weights"]), schema.n_features)
        return cls(schema, head, arrays["centers"], arrays["weights"])


def make_network():
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(24, 2))
    return RadialBasisNetwork(centers, centers[:, 0] + rng.normal(0, 0.3, 24)), rng.normal(size=(400, 2))


class BumpsAdapter:
    requires = ()
    sequence_class = StorableSequence
    head = Head((0.125,), "sigmoid", ("out", "in"), 0.0)

    def recognises(self, model):
        return isinstance(model, RadialBasisNetwork)

    def read(self, model):
        sequence = self.sequence_class(Schema((Column(), Column())), self.head, model.centers, model.weights)
        return Reading(sequence, "bumps", oracle=model.predict_answers)

    def samples(self):
        return [Sample("small", make_network)]


class ProtocolOnly(BumpsAdapter):
    sequence_class = MinimalSequence


class NeedsAbsentFramework(BumpsAdapter):
    requires = ("a_framework_that_nobody_has",)


class NoSamples(BumpsAdapter):
    def samples(self):
        return []


class ClaimsAllJson(BumpsAdapter):
    def recognises(self, model):
        return model.suffix == ".json" if isinstance(model, Path) else super().recognises(model)


class ImportsEagerly(BumpsAdapter):
    requires = ("sqlite3",)

    def recognises(self, model):
        __import__("sqlite3")
        return super().recognises(model)


class RaisesInRead(BumpsAdapter):
    def read(self, model):
        return model.no_such_field


class NoOracle(BumpsAdapter):
    def read(self, model):
        return replace(super().read(model), oracle=None)


class OracleRejectsAll(BumpsAdapter):
    def read(self, model):
        return replace(super().read(model), oracle=lambda X: model.predict_answers(X.T))


class IgnoresStageOrder(BumpsAdapter):
    class sequence_class(StorableSequence):
        def stage_scores(self, features, stages):
            return super().stage_scores(features, np.sort(stages))


class OverwritesFeatures(BumpsAdapter):
    class sequence_class(StorableSequence):
        def stage_scores(self, features, stages):
            scores = super().stage_scores(features, stages)
            features *= 2
            return scores


class CentersEachBatch(BumpsAdapter):
    class sequence_class(StorableSequence):
        def stage_scores(self, features, stages):
            return super().stage_scores(features - features.mean(axis=0), stages)


class UnderstatesRanges(BumpsAdapter):
    class sequence_class(StorableSequence):
        def score_ranges(self):
            return tuple(bound / 2 for bound in super().score_ranges())


class OmitsBase(BumpsAdapter):
    head = replace(BumpsAdapter.head, base=(0.0,))


class WrongLink(BumpsAdapter):
    head = replace(BumpsAdapter.head, link_scale=2.0)


class SwapsLabels(BumpsAdapter):
    head = replace(BumpsAdapter.head, classes=("in", "out"))


class FillsNanWithOne(BumpsAdapter):
    def read(self, model):
        return replace(
            super().read(model), oracle=lambda X: model.predict_answers(np.where(np.isnan(X), 1, X))
        )


class SavesFloat32(BumpsAdapter):
    class sequence_class(StorableSequence):
        def to_arrays(self):
            return {name: array.astype("f4").astype("f8") for name, array in super().to_arrays().items()}


class LacksStagesEntryPoint(BumpsAdapter):
    class sequence_class(StorableSequence):
        kind = "unregistered"


class StrictThresholds:
    """Reads LightGBM's `<=` as `<`, which only a value equal to a threshold detects."""

    requires = ("lightgbm",)

    def recognises(self, model):
        return type(model).__name__ == "LGBMClassifier"

    def read(self, model):
        reading = read_model(model)
        trees = reading.sequence
        return replace(reading, sequence=replace(trees, threshold=np.nextafter(trees.threshold, -np.inf)))

    def samples(self):
        def build_sample():
            from lightgbm import LGBMClassifier

            X = np.random.default_rng(0).normal(size=(500, 3))
            return LGBMClassifier(n_estimators=4, n_jobs=1, verbose=-1).fit(X[:200], X[:200, 0] > 0), X[200:]

        return [Sample("small", build_sample)]


class ShiftsCovers(StrictThresholds):
    """Gives each leaf the cover of the previous one."""

    def read(self, model):
        reading = read_model(model)
        trees = reading.sequence
        return replace(reading, sequence=replace(trees, leaf_covers=np.roll(trees.leaf_covers, 1)))
