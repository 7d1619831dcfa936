"""Times SHAP values in EDE and its peers on the same models and rows, on one thread.

    python -m benchmarks.contributions DATA_DIRECTORY [--only TEXT ...] [--max-peer-seconds S]

Peer times are cached. A peer call that would exceed --max-peer-seconds is extrapolated linearly from the two
largest batches measured, and marked with ~.
"""

import argparse
import json
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xgboost
from scipy.stats import gmean
from threadpoolctl import threadpool_limits

import ede
from benchmarks.datasets import load_split, to_float32_array
from benchmarks.models import CACHE_DIRECTORY, load_or_fit_model
from benchmarks.report import print_table
from benchmarks.timing import PASS_COUNT, measure_seconds_per_call

type Explain = Callable[[np.ndarray], Any]

HEADLINE_CASES = [
    (data, model, 500)
    for model in ("lightgbm-31", "xgboost-6")
    for data in ("adult", "flights", "electricity")
]
# Every engine's time is proportional to the number of trees, so the slow shapes have fewer.
SHAPE_CASES = [
    ("electricity", "lightgbm-255", 50),
    ("electricity", "forest", 10),
    ("letter", "forest", 10),
    ("letter", "xgboost-6", 10),
    ("fashion-shirt", "lightgbm-31", 100),
]
BATCH_SIZES = (1, 1000, 65_536)


class Timing(NamedTuple):
    seconds: float
    is_extrapolated: bool = False


def create_framework_peer(model: Any) -> Explain | None:
    if isinstance(model, xgboost.XGBModel):
        return lambda X: model.get_booster().predict(xgboost.DMatrix(X), pred_contribs=True)
    return (
        partial(model.booster_.predict, pred_contrib=True, num_threads=1)
        if hasattr(model, "booster_")
        else None
    )


def create_shap_peer(model: Any) -> Explain:
    """Use shap's own quadrature algorithm. By default it calls the framework, which is timed separately."""
    import shap

    explainer = shap.TreeExplainer(model, enable_experimental=True)
    explainer.model.model_type = "internal"
    return partial(explainer.shap_values, check_additivity=False)


def create_onedal_peer(model: Any) -> Explain | None:
    import daal4py.mb

    daal4py.daalinit(1)
    if hasattr(model, "estimators_") or model.n_classes_ > 2:  # It explains only binary boosters.
        return None
    return partial(daal4py.mb.convert_model(model).predict, pred_contribs=True)


def create_woodelf_peer(model: Any) -> Explain | None:
    from woodelf import WoodelfExplainer

    if model.n_classes_ > 2:  # It explains only one output.
        return None
    explainer = WoodelfExplainer(model)
    return lambda X: explainer.shap_values(pd.DataFrame(X), verbose=False)


# Each peer's factory, and the batch sizes to try. Woodelf takes seconds for any batch, so it starts large.
PEERS: dict[str, tuple[Callable[[Any], Explain | None], tuple[int, ...]]] = {
    "framework": (create_framework_peer, (1, 128, 1000, 65_536)),
    "shap": (create_shap_peer, (1, 128, 1000, 65_536)),
    "oneDAL": (create_onedal_peer, (1, 128, 1000, 65_536)),
    "Woodelf": (create_woodelf_peer, (1000, 16_384, 65_536)),
}


def sample_batches(rows: np.ndarray, batch_size: int) -> np.ndarray:
    return rows[np.random.default_rng(0).integers(len(rows), size=(max(1, 200 // batch_size), batch_size))]


def time_peer(
    case_name: str, peer_name: str, model: Any, rows: np.ndarray, max_seconds: float
) -> dict[int, Timing]:
    """Return the peer's timings by batch size; none if it does not support the model."""
    factory, batch_sizes = PEERS[peer_name]
    path = CACHE_DIRECTORY / f"{case_name}-contributions-{peer_name}.json"
    measured: dict[int, float] = dict(json.loads(path.read_text())) if path.exists() else {}
    get_peer, timings = cache(partial(factory, model)), {}
    for batch_size in batch_sizes:
        if batch_size not in measured and len(measured) >= 2:
            estimate = float(
                np.polyval(np.polyfit(*np.transpose(sorted(measured.items())[-2:]), 1), batch_size)
            )
            if estimate > max_seconds:
                timings[batch_size] = Timing(estimate, True)
                continue
        if batch_size not in measured:
            if (explain := get_peer()) is None:
                return {}
            measured[batch_size] = measure_seconds_per_call(explain, sample_batches(rows, batch_size))
            path.write_text(json.dumps(list(measured.items())))
        timings[batch_size] = Timing(measured[batch_size])
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of case names")
    parser.add_argument("--peers", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--max-peer-seconds", type=float, default=60)
    arguments = parser.parse_args()

    table, headline_ratios = [["Case", "Rows", "EDE", *arguments.peers, "Over the fastest"]], []
    for case in [*HEADLINE_CASES, *SHAPE_CASES]:
        case_name = "-".join(map(str, case))
        if not any(text in case_name for text in arguments.only):
            continue
        split = load_split(arguments.data_directory, case[0])
        model, rows = load_or_fit_model(split, *case[1:]), to_float32_array(split.test)
        peers = [
            time_peer(case_name, name, model, rows, arguments.max_peer_seconds) for name in arguments.peers
        ]
        explain, ratios = ede.convert(model, threads=1).predict_contributions, []
        explain(rows[:1])
        for batch_size in BATCH_SIZES:
            batches, pass_count = sample_batches(rows, batch_size), PASS_COUNT if batch_size == 1 else 1
            seconds = min(measure_seconds_per_call(explain, batches) for _ in range(pass_count))
            timings = [Timing(seconds), *(peer.get(batch_size) for peer in peers)]
            ratios.append(min((timing.seconds for timing in timings[1:] if timing), default=np.nan) / seconds)
            cells = [
                f"{'~' * t.is_extrapolated}{t.seconds / batch_size * 1e6:,.1f}" if t else "" for t in timings
            ]
            table.append([case_name, f"{batch_size:,}", *cells, f"{ratios[-1]:.1f}x"])
        if case in HEADLINE_CASES:
            headline_ratios.append(ratios)
    print_table("Microseconds a row", table)
    if headline_ratios:
        header, means = (
            [f"{size:,}" for size in BATCH_SIZES],
            [f"{mean:.1f}x" for mean in gmean(headline_ratios)],
        )
        print_table("500 trees: geometric mean over the fastest peer, by batch size", [header, means])


if __name__ == "__main__":
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        main()
