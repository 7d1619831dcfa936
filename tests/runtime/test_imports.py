import subprocess
import sys

import numpy as np
from sklearn.tree import DecisionTreeClassifier

import ede

SCRIPT = """
import sys
import numpy as np
import ede

predictor = ede.load(sys.argv[1])
predictor.predict(np.eye(2)), predictor.predict_proba(np.eye(2)), predictor.predict_one(np.zeros(2))
print(*{name.partition(".")[0] for name in sys.modules})
import scipy  # it is hidden from numba only
"""


def test_predicting_from_an_array_imports_no_table_library_or_scipy(tmp_path):
    ede.convert(DecisionTreeClassifier().fit(np.eye(2), [0, 1])).save(path := tmp_path / "model.ede")
    # Compiling a kernel does import SciPy, so this process fills the cache first.
    ede.load(path).warm_up()
    result = subprocess.run([sys.executable, "-c", SCRIPT, path], capture_output=True, text=True, check=True)
    imported = set(result.stdout.split())
    assert "numba" in imported
    assert not imported & {
        "narwhals",
        "pandas",
        "polars",
        "pyarrow",
        "scipy",
        "ede_adapters",
        "ede_converters",
    }
