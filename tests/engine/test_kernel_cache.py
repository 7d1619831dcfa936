"""The kernel cache and the compiler guards, on a small package of kernels."""

import importlib
import os
import shutil
import signal
import sys
import threading

import numba
import pytest
from llvmlite import binding
from numba import types
from numba.core import event
from numba.core.codegen import JITCPUCodegen

from ede_engine.native import code_store, source_digest

SOURCES = {
    "__init__.py": "",
    "unrelated.py": "VALUE = 1\n",
    "helpers/__init__.py": "",
    "helpers/constants.py": "FACTOR = 2\n",
    "helpers/scaling.py": """
from ede_engine.native.jit import jit_internal
from . import (
    constants,
)

@jit_internal
def scale(value):
    return value * constants.FACTOR
""",
    "kernels.py": """
from ede_engine.native.jit import jit_kernel
from sample_kernels.helpers.scaling import scale

@jit_kernel
def compute(value):
    return scale(value) + 1
""",
}
KEY = "0" * 64

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and fork")


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    numba.config.reload_config()
    yield tmp_path / "cache"
    monkeypatch.undo()
    numba.config.reload_config()


@pytest.fixture
def package(tmp_path, monkeypatch):
    for name, source in SOURCES.items():
        path = tmp_path / "first/sample_kernels" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    monkeypatch.syspath_prepend(tmp_path / "first")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return tmp_path / "first/sample_kernels"


def import_kernel():
    """Import the sample kernel afresh, as a new process would."""
    for name in [name for name in sys.modules if name.startswith("sample_kernels")]:
        del sys.modules[name]
    source_digest.compute_source_digest.cache_clear()
    source_digest._read_module.cache_clear()
    return importlib.import_module("sample_kernels.kernels").compute


def run_kernel(value=10):
    """Return the result of a fresh import of the kernel, and whether it came from the cache."""
    kernel = import_kernel()
    return kernel(value), bool(kernel.stats.cache_hits)


def test_entry_is_shared_by_copies_of_the_source(package, tmp_path, monkeypatch):
    assert run_kernel() == (21, False)
    shutil.copytree(package, tmp_path / "second/sample_kernels", copy_function=shutil.copy)
    shutil.rmtree(package)
    monkeypatch.syspath_prepend(tmp_path / "second")
    assert run_kernel() == (21, True)


@pytest.mark.parametrize(
    ("file_name", "old", "new", "expected"),
    [
        ("kernels.py", "+ 1", "+ 2", (22, False)),
        ("helpers/scaling.py", "value *", "value +", (13, False)),
        ("helpers/constants.py", "2", "3", (31, False)),
        ("unrelated.py", "1", "2", (21, True)),
    ],
)
def test_only_editing_a_dependency_invalidates_the_entry(package, file_name, old, new, expected):
    assert run_kernel() == (21, False)
    (package / file_name).write_text(SOURCES[file_name].replace(old, new))
    assert run_kernel() == expected


def test_each_signature_and_cpu_has_its_own_entry(package, monkeypatch):
    assert [run_kernel(value) for value in (10, 0.25)] == [(21, False), (1.5, False)]
    assert [run_kernel(value) for value in (10, 0.25)] == [(21, True), (1.5, True)]
    monkeypatch.setattr(JITCPUCodegen, "magic_tuple", lambda self: ("another", "cpu", ""))
    assert run_kernel() == (21, False)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data, other: data[: len(data) // 2],
        lambda data, other: data[:1000] + bytes(1000) + data[2000:],
        lambda data, other: b"",
        lambda data, other: other,
    ],
    ids=["truncated", "zeroed", "empty", "swapped"],
)
def test_corrupt_entry_is_recompiled_and_replaced(package, cache_root, corrupt):
    run_kernel(10)
    (path,) = cache_root.glob("*/*")
    run_kernel(0.25)
    (other_path,) = set(cache_root.glob("*/*")) - {path}
    path.write_bytes(corrupt(path.read_bytes(), other_path.read_bytes()))
    assert [run_kernel(), run_kernel()] == [(21, False), (21, True)]


@posix_only
def test_failed_write_is_ignored_and_leaves_no_file(package, cache_root):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        result = run_kernel()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result == (21, False)
    assert not list(cache_root.glob("*/*"))


@posix_only
def test_read_only_cache_built_by_root_is_read(cache_root, monkeypatch):
    code_store.write_entry(KEY, b"code")
    (directory,) = cache_root.iterdir()
    directory = directory.rename(cache_root / "ede-kernels-0")
    directory.chmod(0o555)

    def refuse_write(*arguments):
        raise OSError("read-only file system")

    monkeypatch.setattr(os, "utime", refuse_write)
    assert code_store.read_entry(KEY) == b"code"
    directory.chmod(0o755)


@posix_only
@pytest.mark.parametrize("pattern", ["*", "*/*"], ids=["directory", "entry"])
@pytest.mark.parametrize("mode", [0o775, 0o757])
def test_entry_that_other_users_can_replace_is_not_read(cache_root, pattern, mode):
    code_store.write_entry(KEY, b"code")
    next(cache_root.glob(pattern)).chmod(mode)
    assert code_store.read_entry(KEY) is None


@posix_only
def test_directory_of_another_user_is_neither_read_nor_written(cache_root, monkeypatch):
    code_store.write_entry(KEY, b"code")
    (directory,) = cache_root.iterdir()
    other_user = os.geteuid() + 1
    directory = directory.rename(cache_root / f"ede-kernels-{other_user}")
    monkeypatch.setattr(code_store, "_get_trusted_owners", lambda: [other_user])
    code_store.write_entry("1" * 64, b"code")
    assert code_store.read_entry(KEY) is None
    assert [path.name for path in directory.iterdir()] == [KEY]


def test_least_recently_used_entry_is_evicted(cache_root, monkeypatch):
    monkeypatch.setattr(code_store, "MAX_DIRECTORY_BYTES", 3500)
    for timestamp, key in enumerate("abc"):
        code_store.write_entry(key, bytes(1000))
        os.utime(next(cache_root.glob(f"*/{key}")), (timestamp, timestamp))
    code_store.read_entry("a")
    code_store.write_entry("d", bytes(1000))
    assert {path.name for path in cache_root.glob("*/*")} == {"a", "c", "d"}


def test_interrupt_inside_a_finalizer_is_raised_and_compilation_can_be_repeated(package, monkeypatch):
    class InterruptingFinalizer:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def parse_and_interrupt(*arguments):
        monkeypatch.setattr(binding, "parse_assembly", parse_assembly)
        InterruptingFinalizer()
        return parse_assembly(*arguments)

    kernel, parse_assembly = import_kernel(), binding.parse_assembly
    monkeypatch.setattr(binding, "parse_assembly", parse_and_interrupt)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            kernel(10)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert kernel(10) == 21


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_child_forked_during_compilation_can_compile(package):
    kernel, started = import_kernel(), threading.Event()

    class StartListener(event.Listener):
        def on_start(self, event):
            started.set()

        def on_end(self, event):
            pass

    with event.install_listener("numba:compile", StartListener()):
        thread = threading.Thread(target=kernel.compile, args=[(types.int64,)])
        thread.start()
        started.wait()
        if (pid := os.fork()) == 0:
            signal.alarm(120)
            os._exit(0 if kernel(0.25) == 1.5 else 1)
        thread.join()
    assert os.waitpid(pid, 0)[1] == 0
