import os

import pytest

from torchless._core import machine
from torchless._core.machine import available_cpus


def write_cgroup(root, groups, files):
    texts = {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{name}": text for name, text in files.items()}}
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("5:memory:/a\n4:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        ("", {}, 16),
    ],
)
def test_threads_follow_affinity_and_the_quota(groups, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    write_cgroup(tmp_path, groups, files)
    assert available_cpus(tmp_path) == expected


@pytest.mark.parametrize(
    ("groups", "files", "limit", "headroom"),
    [
        ("0::/", {"memory.max": "max", "memory.current": 5}, 10_000, None),
        ("0::/", {"memory.max": 20_000, "memory.current": 5}, 10_000, None),
        (
            "0::/",
            {"memory.max": 4000, "memory.current": 3000, "memory.stat": "shmem 9\nactive_file 500\ninactive_file 200"},
            4000,
            1700,
        ),
        (
            "0::/pod/app",
            {"pod/memory.max": 6000, "pod/memory.current": 5500, "pod/app/memory.max": 4000},
            4000,
            500,
        ),
        (
            "5:memory:/a\n4:cpu,cpuacct:/a\n0::/",
            {
                "memory/memory.limit_in_bytes": 4000,
                "memory/memory.usage_in_bytes": 3000,
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200",
            },
            4000,
            1200,
        ),
        ("5:memory:/", {"memory/memory.limit_in_bytes": 9223372036854771712}, 10_000, None),
        ("", {}, 10_000, None),
    ],
)
def test_memory_follows_the_tightest_cgroup(groups, files, limit, headroom, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_physical_memory", lambda: 10_000)
    write_cgroup(tmp_path, groups, files)
    assert (machine.available_memory(), machine.memory_headroom()) == (limit, headroom)
