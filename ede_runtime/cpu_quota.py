"""Counts the CPUs that this process can use, within a container's CPU quota."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def count_available_cpus() -> int:
    """Return the size of the CPU affinity mask, or the smallest cgroup quota, rounded up, if that is less."""
    return min([os.process_cpu_count() or 1, *_read_cpu_quotas()])


def _read_cpu_quotas() -> Iterator[int]:
    """Yield the quota, in CPUs, of this process's cgroup and of each ancestor that has one."""
    try:
        memberships = CGROUP_MEMBERSHIP_FILE.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, cgroup = membership.split(":", 2)
        if not controllers:  # cgroup v2
            root, file_names = CGROUP_ROOT, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, file_names = CGROUP_ROOT / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may see its own cgroup mounted as the root, which is the last ancestor.
        path = PurePosixPath(cgroup.lstrip("/"))
        for directory in (path, *path.parents):
            with suppress(OSError, ValueError):  # No such file, or a quota of "max".
                text = " ".join((root / directory / name).read_text() for name in file_names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)
