"""Finds the code blocks of the manual, and runs them in a directory with the files that they mention."""

import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from xgboost import XGBClassifier

import ede

ROOT = Path(__file__).parents[2]
NATIVE_PAGE = ROOT / "docs/native.md"  # It needs toolchains, so tests/native runs it.
PAGES = [ROOT / "README.md", *sorted({*ROOT.glob("docs/*.md")} - {NATIVE_PAGE})]
_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


class CodeBlock(NamedTuple):
    location: str
    language: str
    code: str

    @property
    def needs_cluster(self):
        return bool(re.search(r"^(from|import) (pyspark|dask|mlflow)", self.code, re.MULTILINE))


def find_code_blocks(page):
    text = page.read_text("utf-8")
    for match in _FENCE.finditer(text):
        line = text.count("\n", 0, match.start()) + 1
        yield CodeBlock(f"{page.name}:{line}", *match.groups())


@cache
def _train_example():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(11_000, 4)), columns=["age", "debt", "tenure", "visits"])
    y = (table.age - table.debt * table.tenure + rng.normal(0, 0.3, len(table)) > 0).to_numpy(int)
    model = XGBClassifier(n_estimators=100, max_depth=4, learning_rate=0.1, n_jobs=1).fit(
        table[:2000], y[:2000]
    )
    names = {"model": model, "X_val": table[2000:8000], "y_val": y[2000:8000], "X": table[8000:]}
    return names, ede.convert(model, names["X_val"])


def prepare_example_files(directory):
    """Write the files, and return the names, that the pages assume."""
    names, predictor = _train_example()
    names["model"].save_model(directory / "model.json")
    np.savez(directory / "val.npz", X=names["X_val"], y=names["y_val"])
    names["X"].to_csv(directory / "rows.csv", index=False)
    predictor.save(directory / "model.ede")
    return dict(names)


def get_environment():
    """The environment, with this interpreter's `ede` and `python` first on the path."""
    return os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}


def run_command(command, directory):
    result = subprocess.run(command, cwd=directory, env=get_environment(), capture_output=True, text=True)
    assert result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr}"
    return result.stdout


def run_script(block, directory, *arguments):
    (directory / "example.py").write_text(block.code, "utf-8")
    return run_command([sys.executable, *arguments, "example.py"], directory)
