"""How many cores and how much memory this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cnnlab.support.errors import InputError

# A container or a batch job sees the whole host; its own share is recorded in its control group.
CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


class Place(NamedTuple):
    """Where this process stands among the ranks of an MPI job."""

    rank: int = 0
    on_host: int = 0  # its number among the ranks on this host
    host_ranks: int = 1
    rivals: int = 1  # those that may run on its cores, itself included


place = Place()  # cluster.py sets it


def thread_count() -> int:
    """The user's own setting, or else this process's share of the cores and of the quota."""
    setting = os.environ.get("CNNLAB_THREADS", "").strip()
    if setting:
        if not setting.isdecimal() or not 1 <= int(setting) <= 1024:
            raise InputError(f"CNNLAB_THREADS is '{setting}'. Set it to a number from 1 to 1024.")
        return int(setting)
    for name in ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"):
        setting = os.environ.get(name, "").strip()
        if setting.isdecimal() and int(setting) > 0:
            return int(setting)
    quotas = [quota // place.host_ranks for quota in _cpu_quotas()]
    return max(min([len(own_cores()) // place.rivals, *quotas]), 1)


def own_cores() -> set[int]:
    """Those that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def memory_limit() -> int | None:
    """Its share of the memory or the quota, in bytes. None on Windows, which raises MemoryError."""
    if not hasattr(os, "sysconf"):
        return None
    settings = [*_cgroup_settings("memory.max"), *_cgroup_settings("memory.limit_in_bytes")]
    quotas = [int(size) for (size,) in settings if size != "max"]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    share = min([physical, *quotas]) // place.host_ranks
    import resource  # Windows has none

    own_limit, _ = resource.getrlimit(resource.RLIMIT_AS)  # what `ulimit -v` sets
    return share if own_limit == resource.RLIM_INFINITY else min(share, own_limit)


def _cpu_quotas() -> list[int]:
    """In cores, rounded up. Each quota is a run time in every period."""
    quotas = list(_cgroup_settings("cpu.max"))
    version_1 = zip(
        _cgroup_settings("cpu.cfs_quota_us"), _cgroup_settings("cpu.cfs_period_us"), strict=False
    )
    quotas += [time + period for time, period in version_1]
    return [math.ceil(int(time) / int(period)) for time, period in quotas if time.isdecimal()]


def _cgroup_settings(name: str) -> Iterator[list[str]]:
    """The words of the file `name` in this process's control groups and in those above them."""
    if not OWN_CGROUPS.exists():
        return
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            file = CGROUP_ROOT / controllers / folder / name
            if file.is_file():
                yield file.read_text().split()
