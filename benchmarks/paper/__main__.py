"""Reproduces the paper's tables and figures. An interrupted run resumes from the cache.

python -m benchmarks.paper DATA_DIRECTORY [--only PART ...] [--out OUTPUT_DIRECTORY]
"""

import argparse
from importlib import import_module
from pathlib import Path

PARTS = {"objects": "Table 2, Figure 4", "tabular": "Figures 5 and 6", "faces": "Figure 3", "svm": "SVMs"}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.paper", description=__doc__.splitlines()[0])
    parser.add_argument("data_directory", type=Path)
    parts = "; ".join(f"{name}: {description}" for name, description in PARTS.items())
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help=parts)
    parser.add_argument(
        "--out", dest="output_directory", type=Path, default=Path(__file__).with_name("figures")
    )
    arguments = parser.parse_args()
    if not arguments.data_directory.is_dir():
        parser.error(f"{arguments.data_directory} is not a directory. See benchmarks/paper/README.md.")
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    for part in arguments.only:
        import_module(f"benchmarks.paper.{part}").run_experiment(
            arguments.data_directory, arguments.output_directory
        )


if __name__ == "__main__":
    main()
