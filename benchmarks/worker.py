"""Runs an engine that needs its own environment: lleaves, or another checkout of EDE.

Run as a script, it reads pickles from standard input: first the name and arguments of a loader, and then
requests of (function name, batches, is_timed). It answers each with the seconds per call, or with the first
batch's result.
"""

import pickle
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from timing import measure_seconds_per_call  # a sibling of this script


def load_lleaves(path: str) -> dict[str, Callable[[Any], Any]]:
    import lleaves

    model = lleaves.Model(path)
    model.compile(cache=f"{path}.o", use_fp64=False)
    return {"predict": partial(model.predict, n_jobs=1)}


def load_checkout(path: Path, model: Any, validation: Any, guarantee: str) -> dict[str, Callable[[Any], Any]]:
    import ede

    if not path.exists():
        ede.convert(model, validation, guarantee=guarantee).save(path)
    predictor = ede.load(path, threads=1)
    return {
        "exact": partial(predictor.predict, exact=True),
        "early": predictor.predict,
        "proba": predictor.predict if predictor.classes_ is None else predictor.predict_proba,
    }


def main() -> None:
    responses, sys.stdout = sys.stdout.buffer, sys.stderr
    loader, *arguments = pickle.load(sys.stdin.buffer)
    functions = {"lleaves": load_lleaves, "checkout": load_checkout}[loader](*arguments)
    while sys.stdin.buffer.peek(1):
        name, batches, is_timed = pickle.load(sys.stdin.buffer)
        function = functions[name]
        pickle.dump(
            measure_seconds_per_call(function, batches) if is_timed else function(batches[0]), responses
        )
        responses.flush()


if __name__ == "__main__":
    main()
