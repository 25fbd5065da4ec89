"""This module converts `n_jobs` to a number of threads."""

import math
from contextlib import suppress
from functools import cache
from numbers import Integral
from pathlib import Path

from mlprune._kernels.runtime import get_openmp_thread_limit, has_openmp
from mlprune._utils import is_forked_child

# The files that hold the quota and the period, by cgroup controller. Version 2 has no name for it.
_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def _read_cgroup_paths(membership_file: Path) -> dict[str, str]:
    """Return the process's cgroup path for each controller. The default is the root."""
    cgroup_paths = dict.fromkeys(_QUOTA_FILES, "/")
    with suppress(OSError):
        for line in membership_file.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for controller in controllers.split(","):
                cgroup_paths[controller] = path
    return cgroup_paths


@cache
def _read_cpu_quota(
    cgroup_root: Path = Path("/sys/fs/cgroup"), membership_file: Path = Path("/proc/self/cgroup")
) -> float:
    """Return the number of cores that the CPU quotas of cgroup version 2 or 1 allow.

    The process's cgroup and each of its ancestors may set a limit. In a container, the mounted root
    is one of those cgroups, whatever path the kernel reports. With no limit, return infinity.
    """
    cgroup_paths = _read_cgroup_paths(membership_file)
    core_count = math.inf
    for controller, file_names in _QUOTA_FILES.items():
        process_cgroup = Path(cgroup_paths[controller].lstrip("/"))
        for cgroup in (process_cgroup, *process_cgroup.parents):
            directory = cgroup_root / controller / cgroup
            with suppress(OSError, ValueError):
                text = " ".join((directory / name).read_text() for name in file_names)
                quota, period = map(int, text.split())
                if quota > 0:
                    core_count = min(core_count, math.ceil(quota / period))
    return core_count


def resolve_thread_count(n_jobs: int | None = None) -> int:
    """Return the number of threads for `n_jobs`.

    None or -1 means all the threads that OpenMP and the CPU quota allow, -2 means all but one, and
    so on. The result is 1 in a forked process and in a build without OpenMP.
    """
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise ValueError(f"n_jobs must be None or a non-zero integer, not {n_jobs!r}.")
    if is_forked_child() or not has_openmp:
        return 1
    if n_jobs is not None and n_jobs > 0:
        return int(n_jobs)
    max_thread_count = int(min(get_openmp_thread_limit(), _read_cpu_quota()))
    if n_jobs is None:
        return max_thread_count
    return max(1, max_thread_count + 1 + int(n_jobs))
