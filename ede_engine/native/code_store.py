"""Stores machine code on disk, by key. Any failure to read is a miss, and any failure to write is ignored.

An entry is one file, named by its key: the SHA-256 of the key and the payload, then the payload.
"""

import hashlib
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from numba import config
from numba.misc.appdirs import user_cache_dir

MAX_DIRECTORY_BYTES = 256 * 2**20
"""Above this size, a directory's least recently used entries are deleted."""

_CHECKSUM_SIZE = hashlib.sha256().digest_size


def read_entry(key: str) -> bytes | None:
    """Return the payload stored under `key`, or None if no trusted directory has an intact copy."""
    for owner in _get_trusted_owners():
        for directory in _list_directories(owner):
            with suppress(OSError):
                return _read_verified_payload(directory / key)
    return None


def write_entry(key: str, payload: bytes) -> None:
    """Store `payload` atomically in each of this user's cache directories that is writable and trusted."""
    for directory in list_writable_directories():
        with suppress(OSError):
            _evict_entries(directory, MAX_DIRECTORY_BYTES - len(payload))
            with tempfile.NamedTemporaryFile(dir=directory, delete_on_close=False) as file:
                file.write(_compute_checksum(key, payload) + payload)
                file.close()
                os.chmod(file.name, 0o644)
                os.replace(file.name, directory / key)


def list_writable_directories() -> list[Path]:
    """Create this user's cache directories, and return those that are writable and trusted."""
    directories = []
    for directory in _list_directories(_get_trusted_owners()[0]):
        with suppress(OSError):
            directory.mkdir(0o755, parents=True, exist_ok=True)
            _require_trusted(directory.lstat())
            if os.access(directory, os.W_OK):
                directories.append(directory)
    return directories


def _list_directories(owner: int) -> list[Path]:
    """Return the cache directories of the user with id `owner`.

    The one in the package is copied with a container image, whichever user runs it. The one in the home
    directory is shared between environments. Each user has a subdirectory, so `NUMBA_CACHE_DIR` may be /tmp.
    """
    default_roots = [Path(__file__).with_name("__pycache__"), user_cache_dir("ede", appauthor=False)]
    roots = [config.CACHE_DIR] if config.CACHE_DIR else default_roots
    return [Path(root, f"ede-kernels-{owner}") for root in roots]


def _get_trusted_owners() -> list[int]:
    """Return the ids of this user, then of those who can already change this package's code."""
    if os.name != "posix":
        return [0]
    owners = [os.geteuid(), 0]
    with suppress(OSError):
        owners.append(os.stat(__file__).st_uid)
    return list(dict.fromkeys(owners))


def _require_trusted(status: os.stat_result) -> None:
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if os.name == "posix" and (is_shared or status.st_uid not in _get_trusted_owners()):
        raise PermissionError("another user can write to the kernel cache")


def _read_verified_payload(path: Path) -> bytes:
    _require_trusted(path.parent.lstat())
    with path.open("rb") as file:
        _require_trusted(os.fstat(file.fileno()))
        checksum, payload = file.read(_CHECKSUM_SIZE), file.read()
    if checksum != _compute_checksum(path.name, payload):
        raise OSError(f"{path} does not match its checksum")
    with suppress(OSError):
        os.utime(path)  # The modification time orders eviction.
    return payload


def _compute_checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _evict_entries(directory: Path, max_bytes: int) -> None:
    statuses = {}
    for path in directory.iterdir():
        with suppress(FileNotFoundError):  # Another process renamed or evicted it.
            statuses[path] = path.stat()
    total_bytes = 0
    for path in sorted(statuses, key=lambda path: statuses[path].st_mtime_ns, reverse=True):
        total_bytes += statuses[path].st_size
        if total_bytes > max_bytes:
            path.unlink(missing_ok=True)
