"""The models that the speed benchmark times, in the groups that it reports."""

import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import is_classifier

import ede
from benchmarks.datasets import load_split, to_float32_array
from benchmarks.models import CACHE_DIRECTORY, load_or_fit_model
from benchmarks.peers import COMPILERS, PEERS, NotApplicableError, Peer, create_checkout_peers, to_labels

MAX_COMPILED_SPLITS = 130_000
"""Compiling peers are skipped above this split count, at which compilation already takes minutes."""
WARM_UP_BATCH_COUNT = 8


@dataclass(frozen=True)
class Case:
    group: str
    data: str
    model: str
    rounds: int = 500
    native: bool = False
    guarantee: str = "per-class"

    @property
    def name(self) -> str:
        return f"{self.data}-{self.model}-{self.rounds}{'-native' if self.native else ''}"


CASES = (
    *(
        Case("boosted", data, model)
        for data in ("adult", "flights", "electricity")
        for model in ("lightgbm-31", "xgboost-6")
    ),
    Case("boosted", "letter-halves", "histgb"),
    Case("frame", "adult", "lightgbm-31", native=True),
    Case("frame", "flights", "lightgbm-31", native=True),
    Case("frame", "bank", "xgboost-6", native=True),
    Case("multiclass", "covertype", "lightgbm-31", 100, guarantee="overall"),
    Case("multiclass", "letter", "xgboost-6", 100, guarantee="overall"),
    Case("forest", "letter-halves", "forest"),
    Case("forest", "electricity", "forest"),
    Case("deep", "electricity", "lightgbm-255"),
    Case("deep", "adult", "xgboost-10"),
    Case("wide", "fashion-shirt", "lightgbm-31"),
    Case("other", "electricity", "lightgbm-31", 100),
    Case("other", "electricity", "lightgbm-31", 5000),
    Case("other", "adult", "lightgbm-stopped"),
    Case("other", "adult", "adaboost"),
    Case("other", "electricity", "lightgbm-regressor", 100),
)


class PreparedCase:
    """One case's model, converted for EDE and for every peer whose predictions match the framework's.

    baselines: the result of `create_checkout_peers` for the checkout at `baseline`, or empty.
    """

    def __init__(
        self,
        case: Case,
        data_directory: Path,
        max_compiled_splits: int = MAX_COMPILED_SPLITS,
        baseline: Path | None = None,
    ) -> None:
        split = load_split(data_directory, case.data)
        self.case, self.model = case, load_or_fit_model(split, case.model, case.rounds, native=case.native)
        validation, self.test = (
            frame if case.native else to_float32_array(frame) for frame in (split.validation, split.test)
        )
        self.predictor = ede.convert(self.model, validation, guarantee=case.guarantee, threads=1)
        path_prefix = CACHE_DIRECTORY / case.name
        self.baselines = (
            create_checkout_peers(baseline, path_prefix, self.model, validation, case.guarantee)
            if baseline
            else []
        )
        self.peers: dict[str, Peer] = {}
        self.exclusion_reasons: dict[str, str] = {}
        split_count = len(self.predictor.sequence.feature)
        for name in PEERS:
            if name in COMPILERS and split_count > max_compiled_splits:
                self.exclusion_reasons[name] = f"not compiled: {split_count:,} splits"
            else:
                self._add_peer(name)

    def sample_batches(self, row_count: int, batch_count: int = 1) -> list[Any]:
        """Sample test rows with replacement, so that the branch predictor cannot memorize them."""
        sampled = np.random.default_rng(row_count).integers(len(self.test), size=(batch_count, row_count))
        return [self.test.iloc[rows] if self.case.native else self.test[rows] for rows in sampled]

    def warm_up(self) -> None:
        """Predict past the guard's initial high audit rate, so that timing measures the steady state."""
        for rows in self.sample_batches(65_536, WARM_UP_BATCH_COUNT):
            self.predictor.predict(rows)
            for baseline in self.baselines[1:2]:
                baseline.predict(rows)

    def _add_peer(self, name: str) -> None:
        (rows,) = self.sample_batches(500)
        try:
            with warnings.catch_warnings(action="ignore"):
                peer = PEERS[name](self.model, CACHE_DIRECTORY / self.case.name)
                actual = np.asarray(peer.predict(rows))
        except NotApplicableError:
            return
        except Exception as error:  # each peer raises its own exception type for unsupported models
            self.exclusion_reasons[name] = f"failed: {type(error).__name__}"
            print(f"{self.case.name}: {name}: {str(error)[:200]}", file=sys.stderr)
            return
        expected = self.model.predict(rows)
        actual = to_labels(actual) if is_classifier(self.model) else actual.ravel()
        if np.isclose(actual, expected, atol=1e-3).mean() < 0.98:
            self.exclusion_reasons[name] = "predictions differ"
        else:
            self.peers[name] = peer
