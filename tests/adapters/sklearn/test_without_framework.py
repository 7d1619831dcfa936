import pickle
import subprocess
import sys

from numpy.testing import assert_array_equal

import ede
from ede_adapters.sklearn import SklearnAdapter

SCRIPT = """
import pickle, sys
frameworks = ["category_encoders", "imblearn", "lightgbm", "sklearn", "skops", "treelite", "xgboost"]
sys.modules.update(dict.fromkeys(frameworks))
import ede

results = [ede.load_bytes(content).predict(X) for content, X in pickle.load(sys.stdin.buffer)]
pickle.dump(results, sys.stdout.buffer)
"""


def test_every_sample_predicts_where_no_framework_can_be_imported():
    samples = list(SklearnAdapter().samples())
    cases = [(ede.convert(model), X) for model, X in (sample.build() for sample in samples)]
    request = pickle.dumps([(predictor.to_bytes(), X) for predictor, X in cases])
    results = pickle.loads(subprocess.check_output([sys.executable, "-c", SCRIPT], input=request))
    for sample, (predictor, X), result in zip(samples, cases, results, strict=True):
        assert_array_equal(result, predictor.predict(X), sample.name)
