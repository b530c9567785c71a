"""Allocation of the machine's memory, cores and GPUs to one run."""

import os
from pathlib import Path

import psutil

from dualvnn.errors import InputError
from dualvnn.verifiers.records import Task

_CGROUP_ROOT = Path("/sys/fs/cgroup")


def compute_memory_limit(job_count: int) -> int:
    """Return the bytes for each of `job_count` runs: an equal part of half the machine's or cgroup's memory.

    The other half is reserved for other processes, and for overshoot between samples.
    """
    return min([psutil.virtual_memory().total, *_read_cgroup_memory_limits()]) // (2 * job_count)


def compute_core_count(job_count: int) -> int:
    """Return the number of cores for each of `job_count` concurrent runs, at least 1."""
    return max(1, (os.process_cpu_count() or 1) // job_count)


def select_visible_gpus(task: Task) -> str | None:
    """Return CUDA_VISIBLE_DEVICES for `task`, or None to leave it unset.

    A scheduler may have restricted the variable already, so `task.gpu` indexes its inherited value. Raise InputError if
    the index is out of range.
    """
    inherited_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if task.device == "cpu":
        return ""
    if task.gpu is None:
        return inherited_devices
    if inherited_devices is None:
        return str(task.gpu)
    gpus = [gpu.strip() for gpu in inherited_devices.split(",") if gpu.strip()]
    if task.gpu >= len(gpus):
        raise InputError(
            f"there is no GPU {task.gpu}: CUDA_VISIBLE_DEVICES is '{inherited_devices}'. Use fewer GPUs, or the CPU."
        )
    return gpus[task.gpu]


def _read_cgroup_memory_limits() -> list[int]:
    """Return the memory limits in bytes of this process's cgroups, which a container or a batch job sets."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    limits = []
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        group_path = Path(group.lstrip("/"))
        for directory in (group_path, *group_path.parents):
            try:
                limits.append(int((_CGROUP_ROOT / controllers / directory / file_name).read_text()))
            except OSError, ValueError:  # no such file, or "max"
                continue
    return limits
