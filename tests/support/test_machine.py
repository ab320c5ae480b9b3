import os

import pytest

from cnnlab import Error
from cnnlab.support import machine


@pytest.fixture
def host(monkeypatch, tmp_path):
    """A 64-core host, and a function that writes this process's control-group files."""
    for name in ("CNNLAB_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 64),
        ({"own": "0::/", "cpu.max": "max 100000"}, 64),
        ({"own": "0::/", "cpu.max": "200000 100000"}, 2),
        ({"own": "0::/", "cpu.max": "50000 100000"}, 1),
        ({"own": "0::/job/step", "job/cpu.max": "300000 100000", "job/step/cpu.max": "max 1"}, 3),
        (
            {"own": "2:cpu:/docker/a", "cpu/cpu.cfs_quota_us": 2000, "cpu/cpu.cfs_period_us": 1000},
            2,
        ),
        ({"own": "2:cpu:/", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 1000}, 64),
    ],
)
def test_threads_follow_the_quota(host, files, threads):
    host(files)
    assert machine.thread_count() == threads


def test_the_users_setting_wins(host, monkeypatch):
    host({"own": "0::/", "cpu.max": "200000 100000"})
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert machine.thread_count() == 5
    monkeypatch.setenv("CNNLAB_THREADS", "7")
    assert machine.thread_count() == 7
    monkeypatch.setenv("CNNLAB_THREADS", "all")
    with pytest.raises(Error, match="CNNLAB_THREADS is 'all'"):
        machine.thread_count()


@pytest.mark.skipif(not hasattr(os, "sysconf"), reason="this system does not state its memory")
def test_memory_follows_the_quota(host):
    host({"own": "0::/a", "memory.max": "max", "a/memory.max": 1 << 20})
    assert machine.memory_limit() == 1 << 20
