import ctypes
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

import ede
from support.native_libraries import SOURCE_DIRECTORY, build_program, list_runnable_variants, run_process

pytestmark = pytest.mark.native

NAMES = ['x */ #error "\\\n??/', "size %s%n /* \N{SNOWMAN} '''"]


@pytest.fixture(scope="module")
def strict_directory(tmp_path_factory):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(dict(zip(NAMES, [rng.normal(size=200), rng.choice([-2.5, 10, 30], 200)], strict=True)))
    encoder = make_column_transformer((OrdinalEncoder(), NAMES[1:]), remainder="passthrough")
    model = make_pipeline(encoder, GradientBoostingRegressor(n_estimators=10)).fit(X, X.sum(axis=1))
    directory = tmp_path_factory.mktemp("strict")
    ede.compile_library(ede.convert(model), directory, name="strict")
    return directory


@pytest.fixture(scope="module")
def interface_command(churn_directory, strict_directory):
    options = [
        f"{flag}{path}"
        for path in (churn_directory, strict_directory)
        for flag in ("-I", "-L", "-Wl,-rpath,")
    ]
    libraries = "-lmodel", "-lstrict", "-lm", "-pthread"
    return build_program(
        SOURCE_DIRECTORY / "check_interface.c", strict_directory / "check", *options, *libraries
    )


@pytest.mark.parametrize("variant", list_runnable_variants("x86_64-linux"))
def test_two_libraries_check_arguments_and_work_from_threads(interface_command, variant):
    run_process(*interface_command, EDE_CPU_VARIANT=variant)


@pytest.mark.parametrize("variant", ["baseline", "avx2"])  # valgrind has no AVX-512
def test_valgrind_finds_no_error_or_leak(interface_command, variant):
    options = "--error-exitcode=1", "--leak-check=full", "--errors-for-leak-kinds=all"
    run_process("valgrind", *options, *interface_command, EDE_CPU_VARIANT=variant)


@pytest.mark.parametrize(
    ("cpu", "expected"), [("qemu64", "baseline"), ("SandyBridge", "baseline"), ("Haswell", "avx2")]
)
def test_variant_is_selected_by_cpu(churn_directory, tmp_path, cpu, expected):
    command = build_program(SOURCE_DIRECTORY / "run_model.c", tmp_path / "run_model", "-ldl")
    np.ones((100, 3)).tofile(tmp_path / "rows.bin")
    arguments = churn_directory / "libmodel.so", 100, 3, 8, 1, 1, 1, 2, 4
    assert (
        run_process("qemu-x86_64", "-cpu", cpu, *command, *arguments, directory=tmp_path).strip() == expected
    )


def test_library_exports_only_its_prefix_and_needs_no_glibc_version(strict_directory):
    path = strict_directory / "libstrict.so"
    exported = run_process("nm", "--dynamic", "--defined-only", "--format=just-symbols", path).split()
    declared = re.findall(r"(strict_\w+)\(.*\);", (strict_directory / "strict.h").read_text())
    assert sorted(exported) == sorted(declared)
    sections = run_process("readelf", "--dynamic", "--version-info", path)
    assert re.findall(r"Shared library: \[(.*)\]", sections) == ["libc.so.6", "libm.so.6"]
    assert "GLIBC" not in sections
    assert "TEXTREL" not in sections


def test_names_stay_data(strict_directory):
    run_process(
        "c++", "-fsyntax-only", "-Wall", "-Werror", "-trigraphs", "-xc++", strict_directory / "strict.h"
    )
    library = ctypes.CDLL(os.fspath(strict_directory / "libstrict.so"))
    library.strict_get_metadata.restype = ctypes.c_char_p
    assert [column["name"] for column in json.loads(library.strict_get_metadata())["columns"]] == NAMES


def test_sharing_a_context_between_threads_returns_an_error(churn_directory):
    library, rows = ctypes.CDLL(os.fspath(churn_directory / "libmodel.so")), np.ones((50_000, 3))
    library.model_create_context.restype = ctypes.c_void_p
    context, statuses = ctypes.c_void_p(library.model_create_context()), set()

    def predict_until_collision(output):
        for _ in range(10_000):
            statuses.add(
                library.model_predict_values(context, rows.ctypes, ctypes.c_int64(len(rows)), output.ctypes)
            )
            if 4 in statuses:
                return

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(predict_until_collision, np.empty((2, len(rows)))))
    library.model_free_context(context)
    assert statuses == {0, 4}
