import re
import subprocess
import sys
from types import SimpleNamespace

import lightgbm
import numpy as np
import pandas as pd
import pytest

from ede_cli.app import run_command_line
from ede_cli.options import TableOptions
from ede_cli.tables.format_detection import open_table
from ede_cli.tables.table import ReadRequest
from ede_runtime.inputs.rows import InputBatch


@pytest.fixture
def run_ede(capfd, tmp_path, monkeypatch):
    """Run a command line in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        status = run_command_line([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=re.sub("ede: compiling .*\n", "", err))

    return run_command


@pytest.fixture
def run_refused(run_ede):
    """Run a command line that must exit with status 2, and return its one-line error message."""

    def run_command(*arguments):
        result = run_ede(*arguments)
        assert (result.status, result.out, result.err.count("\n")) == (2, "", 1), result
        return result.err

    return run_command


@pytest.fixture
def start_process(tmp_path):
    """Start a command line in a subprocess with piped standard streams."""
    processes = []

    def start_command(*arguments, python_options=(), **popen_options):
        command = [sys.executable, *python_options, "-m", "ede_cli", *map(str, arguments)]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        processes.append(subprocess.Popen(command, cwd=tmp_path, **pipes | popen_options))
        return processes[-1]

    yield start_command
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def read_table(tmp_path, capfd):
    """Read a table from a path, or from the given file content, as the commands do."""

    def read_rows(content, schema, *, keep=(), label=None, **options):
        path = content
        if isinstance(content, str | bytes):
            path = tmp_path / "rows.csv"
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        features, kept = [], []
        with open_table(path, ReadRequest(schema, TableOptions(**options), keep, label, threads=2)) as table:
            for batch in table:
                with table.add_error_location(batch.format_location):
                    features += InputBatch(schema, batch.X).read_features().tolist()
                kept += zip(*(values.to_pylist() for _, values in batch.extras), strict=True)
        table.print_notes()
        rows = [[None if value != value else value for value in row] for row in features]
        return SimpleNamespace(rows=rows, kept=kept, notes=capfd.readouterr().err)

    return read_rows


def generate_people(seed, row_count):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 90, row_count),
            "net income": rng.normal(size=row_count).round(4),
            "country": pd.Categorical(rng.choice(["NA", "007", "DE", "a, b"], row_count)),
            "member": rng.random(row_count) < 0.5,
            "floor": pd.Categorical(rng.integers(1, 4, row_count)),
        }
    )
    signal = 3 * frame["net income"] + (frame["age"] - 50) / 20 + frame["member"] - (frame["floor"] == 2)
    signal += 2 * (frame["country"] == "NA") - 2 * (frame["country"] == "007")
    frame.loc[rng.random(row_count) < 0.05, "net income"] = np.nan
    return frame, (signal + rng.logistic(size=row_count) > 0).to_numpy(int)


@pytest.fixture(scope="session")
def lightgbm_case(tmp_path_factory):
    """A LightGBM model with named, mixed-type columns, its files, and its predictions for `rows`."""
    directory = tmp_path_factory.mktemp("job")
    parameters = {"objective": "binary", "num_leaves": 8, "num_threads": 1, "verbose": -1}
    booster = lightgbm.train(parameters, lightgbm.Dataset(*generate_people(0, 2000)), 200)
    (validation, y), (rows, _) = generate_people(1, 3000), generate_people(2, 400)
    paths = {"model": "model.txt", "validation": "val.csv", "csv": "rows.csv", "ede": "model.ede"}
    lightgbm_case = SimpleNamespace(**{key: directory / name for key, name in paths.items()})
    booster.save_model(lightgbm_case.model)
    validation.assign(target=y).to_csv(lightgbm_case.validation, index=False)
    rows.to_csv(lightgbm_case.csv, index=False)
    assert (
        run_command_line(["convert", str(lightgbm_case.model), "--validation", str(lightgbm_case.validation)])
        == 0
    )
    lightgbm_case.booster, lightgbm_case.rows, lightgbm_case.probabilities = (
        booster,
        rows,
        booster.predict(rows),
    )
    lightgbm_case.labels = (lightgbm_case.probabilities > 0.5).astype(int).tolist()
    return lightgbm_case
