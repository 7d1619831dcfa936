"""Generated the files beside it, which every later release must open. Run it only with release 0.1.0."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from xgboost import XGBClassifier

import ede

DIRECTORY = Path(__file__).parent
TRAINING, TEST = slice(1500), slice(-40, None)
SMALL = {"learning_rate": 0.3, "num_leaves": 6, "n_jobs": 1, "verbose": -1}

rng = np.random.default_rng(0)
table = pd.DataFrame(rng.normal(size=(5000, 3)).round(2), columns=["age", "debt", "tenure"])
table["town"] = pd.Categorical(rng.choice(["Bern", "Köln", "NA", "Oslo"], len(table)))
score = (table.age - table.debt * table.tenure + (table.town == "Köln")).to_numpy()
table.loc[rng.random(len(table)) < 0.15, "debt"] = np.nan
table.loc[rng.random(len(table)) < 0.15, "tenure"] = 0.0
numbers = table.drop(columns="town").to_numpy()

preprocessing = make_column_transformer(
    (make_pipeline(SimpleImputer(), StandardScaler()), ["debt", "age"]),
    (OneHotEncoder(handle_unknown="ignore"), ["town"]),
    remainder="passthrough",
)
CASES = {
    "lightgbm-ranked": (
        LGBMClassifier(n_estimators=70, zero_as_missing=True, **SMALL),
        table,
        np.where(score > 0, "leaves", "stays"),
        {"stopper": ede.Ranked(sigmas=2), "guarantee": None},
    ),
    "xgboost-multiclass-ede": (
        XGBClassifier(n_estimators=4, max_depth=3, n_jobs=1),
        numbers,
        np.digitize(score, [-0.5, 1]),
        {"stopper": ede.EDE(gamma=0.3, block=6), "guarantee": None},
    ),
    "sklearn-pipeline-dbp": (
        make_pipeline(preprocessing, RandomForestClassifier(10, max_depth=4, random_state=0)),
        table,
        score > 0,
        {"stopper": ede.DBP(two_sided=True, block=2), "tolerance": 0.05},
    ),
    "svc-ranked": (SVC(C=100), numbers[:, ::2], numbers[:, 0] > numbers[:, 2], {"tolerance": 0.05}),
    "lightgbm-poisson": (
        LGBMRegressor(n_estimators=16, objective="poisson", **SMALL),
        numbers,
        np.exp(score / 3),
        {},
    ),
}


def write_fixture(name, model, X, y, settings):
    model.fit(X[TRAINING], y[TRAINING])
    predictor = ede.convert(model, X[TRAINING.stop : TEST.start], guard=False, **settings)
    predictor.save(DIRECTORY / f"{name}.ede")
    rows, early = X[TEST], predictor.evaluate(X[TEST])
    cells = pd.DataFrame(rows).astype(object)
    answers = {
        "rows": cells.where(cells.notna(), None).to_numpy(),
        "framework_predictions": model.predict(rows),
        "framework_probabilities": model.predict_proba(rows) if hasattr(model, "predict_proba") else None,
        "early_labels": early.labels,
        "early_stages": early.stages,
    }
    lines = [f'"{key}": {json.dumps(value.tolist())}' for key, value in answers.items() if value is not None]
    (DIRECTORY / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


for name, case in CASES.items():
    if not (DIRECTORY / f"{name}.ede").exists():
        write_fixture(name, *case)
