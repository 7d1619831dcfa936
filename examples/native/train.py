"""Trains the model that these examples call, and saves it as model.ede.

Then run: ede compile model.ede -o build
"""

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier

import ede

rng, row_count = np.random.default_rng(0), 9000
towns = pd.Categorical(rng.choice(["Bern", "Köln", "Oslo"], row_count))
X = pd.DataFrame({"age": rng.normal(40, 12, row_count), "visits": rng.poisson(3, row_count), "town": towns})
score = (X["age"] - 40) / 12 + (X["town"] == "Oslo") - X["visits"] / 6 + rng.normal(0, 0.5, row_count)
classifier = LGBMClassifier(num_leaves=8, verbose=-1).fit(
    X[:3000], np.where(score[:3000] > 0, "leaves", "stays")
)
ede.convert(classifier, X[3000:]).save("model.ede")
