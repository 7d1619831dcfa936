import os

import pytest

from ede_runtime import cpu_quota
from ede_runtime.parallel import resolve_thread_count

V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 16),
        ("0::/\n", {"cpu.max": "6400000 100000\n"}, 16),
        ("0::/pod/app\n", {"pod/cpu.max": "400000 100000\n", "pod/app/cpu.max": "max 100000\n"}, 4),
        ("2:cpuset:/\n1:cpu,cpuacct:/docker/1\n", {"cpu/cpu.cfs_quota_us": "300000\n", **V1_PERIOD}, 3),
        ("1:cpu:/\n0::/\n", {"cpu/cpu.cfs_quota_us": "-1\n", **V1_PERIOD}, 16),
        (None, {}, 16),
    ],
)
def test_default_thread_count_honours_cgroup_quota(tmp_path, monkeypatch, membership, files, expected):
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cpu_quota, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cpu_quota, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    assert resolve_thread_count(None) == expected
    assert resolve_thread_count(32) == 32
