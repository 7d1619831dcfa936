"""Checks an installed package, with no framework installed, against a version 1 file and its results."""

import csv
import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import ede

model = Path(__file__).parents[1] / "tests" / "version_1" / "lightgbm-ranked.ede"
expected = json.loads(model.with_suffix(".json").read_text())

assert Path(ede.__file__).is_relative_to(sys.prefix), ede.__file__
assert not any(map(find_spec, ["catboost", "lightgbm", "pandas", "sklearn", "treelite", "xgboost"]))

with open("rows.csv", "w", encoding="utf-8", newline="") as file:
    csv.writer(file).writerows([["age", "debt", "tenure", "town"], *expected["rows"]])
for option, key in ("--exact", "framework_predictions"), ("--no-guard", "early_labels"):
    command = [Path(sys.executable).with_name("ede"), "predict", model, "rows.csv", option]
    header, *labels = csv.reader(subprocess.check_output(command, text=True).splitlines())
    assert (header, labels) == (["prediction"], [[label] for label in expected[key]])
print(f"ede predict gave the expected {len(labels)} labels, in exact mode and with early exit")
