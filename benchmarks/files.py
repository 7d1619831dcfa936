"""Times `ede predict` on files, compared with only reading them and with pandas with LightGBM.

    python -m benchmarks.files DATA_DIRECTORY [--cases adult flights wide] [--parts csv parquet ...]

Each measurement runs in its own process. On one thread, the default, times are CPU seconds; on more, they
are wall-clock seconds. Start-up is the time for 100 rows.
"""

import argparse
import os
import shutil
import subprocess
from compression import zstd
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet

import ede
from benchmarks.datasets import load_split
from benchmarks.models import CACHE_DIRECTORY, load_or_fit_model
from benchmarks.processes import measure_process

PANDAS_SCRIPT = """
import sys, lightgbm, pandas
model, rows = lightgbm.Booster(model_file=sys.argv[1]), pandas.read_csv(sys.argv[2])
rows = rows.astype({name: "category" for name in rows if rows[name].dtype.kind not in "fiub"})
pandas.DataFrame({"prediction": (model.predict(rows) > 0.5).astype(int)}).to_csv(sys.argv[3], index=False)
"""
READ_SCRIPTS = {
    ".csv": "import sys, pyarrow.csv; pyarrow.csv.read_csv(sys.argv[1])",
    ".parquet": "import sys, pyarrow.parquet; pyarrow.parquet.ParquetFile(sys.argv[1]).read()",
    ".zst": "import sys, pyarrow.csv; pyarrow.csv.read_csv(sys.argv[1])",
    ".jsonl": "import sys, pyarrow.json; pyarrow.json.read_json(sys.argv[1])",
    ".feather": "import sys, pyarrow.ipc; pyarrow.ipc.open_file(sys.argv[1]).read_all()",
    ".xlsx": "import sys, python_calamine as c; "
    "c.load_workbook(sys.argv[1]).get_sheet_by_index(0, load_merged_cells=True).to_python()",
}
FORMATS = ["csv", "parquet", "zst", "jsonl", "feather", "xlsx"]
PARTS = [*FORMATS, "script", "pipe"]
MAX_WORKSHEET_CELLS = 1_400_000
SMALL_ROW_COUNT, WIDE_COLUMN_COUNT, WIDE_ROW_COUNT, PIPE_COPIES = 100, 1000, 50_000, 10


class Measurement(NamedTuple):
    seconds: float
    megabytes: float


@dataclass(frozen=True)
class ProcessRunner:
    threads: int
    repeats: int

    def measure(self, *arguments: object, once: bool = False, stdin: object = None) -> Measurement:
        """Return the minimum time and the maximum peak memory over repeated runs of a Python process."""
        environment = {"OMP_NUM_THREADS": str(self.threads)}  # also limits Arrow's threads
        runs = [measure_process(arguments, environment, stdin) for _ in range(1 if once else self.repeats)]
        cpu, wall_seconds, peak = np.array(runs).T
        return Measurement(min(cpu if self.threads == 1 else wall_seconds), max(peak))

    def build_predict_command(
        self, model: Path, table: object, output: object, *extra_arguments: str
    ) -> list[object]:
        return [
            "-m",
            "ede_cli",
            "predict",
            model,
            table,
            "-o",
            output,
            "--threads",
            self.threads,
            *extra_arguments,
        ]


def prepare_files(data_directory: Path, case: str, row_count: int) -> tuple[Path, Path, list[Path]]:
    """Write a 500-tree model, its .ede file, and a small and a large CSV file that repeat the test rows."""
    model, ede_path = CACHE_DIRECTORY / f"{case}-files.txt", CACHE_DIRECTORY / f"{case}-files.ede"
    if case == "wide":
        values = np.random.default_rng(0).standard_normal((6000, WIDE_COLUMN_COUNT)).round(4)
        frame, y = pd.DataFrame(values).add_prefix("x"), values @ 0.8 ** np.arange(WIDE_COLUMN_COUNT) > 0
        validation, test = frame[2000:5000], frame[5000:]
        if not model.exists():
            settings = {"objective": "binary", "learning_rate": 0.05, "max_bin": 31, "verbose": -1}
            lightgbm.train(settings, lightgbm.Dataset(frame[:2000], y[:2000]), 500).save_model(model)
    else:
        split = load_split(data_directory, case)
        validation, test = split.validation, split.test
        load_or_fit_model(split, "lightgbm-31", native=True).booster_.save_model(model)
    ede.convert(model, validation).save(ede_path)

    tables = {size: CACHE_DIRECTORY / f"{case}-{size}.csv" for size in (SMALL_ROW_COUNT, row_count)}
    for size, path in tables.items():
        if not path.exists():
            header, *lines = test.to_csv(index=False).encode().splitlines(keepends=True)
            temporary_path = path.with_suffix(".partial")
            with temporary_path.open("wb") as file:
                file.write(header)
                file.writelines(lines[row % len(lines)] for row in range(size))
            temporary_path.replace(path)
    return model, ede_path, [*tables.values()]


def convert_table(table: Path, format_name: str) -> Path:
    """Write the CSV file `table` in another format. A worksheet gets only its first MAX_WORKSHEET_CELLS."""
    path = table.with_suffix(f".{format_name}")
    if path.exists():
        return path
    temporary_path = path.with_stem("partial")
    if format_name == "zst":
        with table.open("rb") as source, zstd.open(temporary_path, "wb") as destination:
            shutil.copyfileobj(source, destination)
        return temporary_path.replace(path)
    rows = pyarrow.csv.read_csv(table, convert_options=pyarrow.csv.ConvertOptions(strings_can_be_null=True))
    if format_name == "parquet":
        pyarrow.parquet.write_table(rows, temporary_path)
    elif format_name == "feather":
        pyarrow.feather.write_feather(rows.combine_chunks(), temporary_path)
    elif format_name == "jsonl":
        pl.DataFrame(rows).write_ndjson(temporary_path)
    else:
        pl.DataFrame(rows[: MAX_WORKSHEET_CELLS // rows.num_columns]).write_excel(temporary_path)
    return temporary_path.replace(path)


def print_measurements(name: str, small: Measurement, large: Measurement, note: str = "") -> None:
    figures = f"{small.seconds:>10.2f}{large.seconds:>10.2f}{large.megabytes:>9,.0f}"
    print(f"  {name:<26}{figures}  {note}", flush=True)


def compare_with_reading(runner: ProcessRunner, ede_path: Path, tables: list[Path]) -> None:
    suffix = tables[0].suffix
    startup, reading = (runner.measure("-c", READ_SCRIPTS[suffix], table) for table in tables)
    print_measurements(f"only reading {suffix}", startup, reading)
    for mode in ([], ["--exact"]):
        output = CACHE_DIRECTORY / f"files-ede{suffix if suffix in ('.parquet', '.jsonl') else '.csv'}"
        small, large = (
            runner.measure(*runner.build_predict_command(ede_path, table, output, *mode)) for table in tables
        )
        ratio = (large.seconds - small.seconds) / (reading.seconds - startup.seconds)
        print_measurements(
            " ".join(["ede predict", *mode]), small, large, f"{ratio:.2f}x reading, excluding start-up"
        )


def compare_with_script(runner: ProcessRunner, model: Path, ede_path: Path, tables: list[Path]) -> None:
    ede_output, pandas_output = CACHE_DIRECTORY / "files-ede.csv", CACHE_DIRECTORY / "files-pandas.csv"
    small = runner.measure("-c", PANDAS_SCRIPT, model, tables[0], pandas_output)
    large = runner.measure("-c", PANDAS_SCRIPT, model, tables[1], pandas_output, once=True)
    ratio = (
        large.seconds / runner.measure(*runner.build_predict_command(ede_path, tables[1], ede_output)).seconds
    )
    print_measurements("pandas and LightGBM", small, large, f"{ratio:.1f}x ede predict, whole process")
    runner.measure(*runner.build_predict_command(ede_path, tables[1], ede_output, "--exact"), once=True)
    mismatch_count = np.count_nonzero(pd.read_csv(ede_output) != pd.read_csv(pandas_output))
    print(f"  --exact differs from LightGBM on {mismatch_count:,} rows.")


def measure_pipe(runner: ProcessRunner, ede_path: Path, table: Path) -> None:
    """Predict PIPE_COPIES copies of `table` from standard input, without writing them to disk."""
    shell_script = f'head -n 1 "$0"; for i in $(seq {PIPE_COPIES}); do tail -n +2 "$0"; done'
    with subprocess.Popen(["sh", "-c", shell_script, table], stdout=subprocess.PIPE) as source:
        usage = runner.measure(
            *runner.build_predict_command(ede_path, "-", os.devnull), once=True, stdin=source.stdout
        )
    print(f"  {PIPE_COPIES} times the rows, from a pipe: {usage.seconds:.1f} s, {usage.megabytes:,.0f} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="a directory of NAME.parquet files with a `target` column")
    parser.add_argument("--cases", nargs="+", default=["adult", "flights", "wide"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rows", type=int, default=5_000_000, help=f"`wide` always has {WIDE_ROW_COUNT:,}")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    runner = ProcessRunner(options.threads, options.repeats)
    for case in options.cases:
        row_count = WIDE_ROW_COUNT if case == "wide" else options.rows
        model, ede_path, tables = prepare_files(options.data, case, row_count)
        size = f"{case}, {tables[1].stat().st_size / 1e6:,.0f} MB of CSV"
        print(f"{size:<28}{f'{SMALL_ROW_COUNT} rows':>10}{row_count:>10,}{'peak MB':>9}", flush=True)
        for name in (name for name in FORMATS if name in options.parts):
            compare_with_reading(runner, ede_path, [convert_table(table, name) for table in tables])
        if "script" in options.parts:
            compare_with_script(runner, model, ede_path, tables)
        if "pipe" in options.parts:
            measure_pipe(runner, ede_path, tables[1])
    print(f"ede --help: {runner.measure('-m', 'ede_cli', '--help').seconds:.2f} s.")


if __name__ == "__main__":
    main()
