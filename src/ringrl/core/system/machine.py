"""The cores and memory that this process may use, which in a container are not the host's."""

import contextlib
import functools
import math
import os
import re
from pathlib import Path
from typing import NamedTuple

THREAD_SETTINGS = {
    "OPENBLAS_NUM_THREADS": "1",
    # By default an OpenMP thread spins at a barrier for milliseconds, and so keeps the core from
    # the thread that it waits for. Beside one busy process, that made an update ten times as slow.
    # With no spinning at all, waking the threads cost a third of the speed in a virtual machine.
    "GOMP_SPINCOUNT": "10000",
}
"""Defaults for the environment of any process that will import torch."""

CONTAINER = "the container has free"

_PROC = Path("/proc")


class Budget(NamedTuple):
    size: int
    source: str
    """Where the limit comes from, as a phrase that completes "... but {source} 2 GiB"."""


def available_cores(proc: Path = _PROC) -> int:
    cores = len(os.sched_getaffinity(0))
    for group in _cgroups("cpu", proc):
        v1_files = [group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"]
        for files in ([group / "cpu.max"], v1_files):
            # A missing file, or "max", means that this level sets no limit.
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join(map(Path.read_text, files)).split())
                if quota > 0:
                    cores = min(cores, max(math.floor(quota / period), 1))
    return cores


def free_memory(proc: Path = _PROC) -> Budget:
    """Returns the least headroom of the machine, this process's cgroup and that cgroup's ancestors.
    File cache counts as free."""
    budgets = [Budget(read_numbers(proc / "meminfo")["MemAvailable"], "the machine has free")]
    for group in _cgroups("memory", proc):
        for limit, usage, prefix in [
            ("memory.max", "memory.current", ""),
            # Above this limit, the kernel throttles the group heavily.
            ("memory.high", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ]:
            with contextlib.suppress(OSError, ValueError):
                free = int((group / limit).read_text()) - int((group / usage).read_text())
                stat = read_numbers(group / "memory.stat")
                free += sum(stat.get(prefix + kind, 0) for kind in ("active_file", "inactive_file"))
                budgets.append(Budget(max(free, 0), CONTAINER))
    return min(budgets)


def memory_budget(limit: int | None, in_use: int) -> Budget:
    """Returns the budget of a whole run, which already holds `in_use` bytes."""
    free = free_memory()
    budget = Budget(free.size + in_use, free.source)
    return budget if limit is None else min(budget, Budget(limit, "--memory-limit allows"))


def has_bf16(proc: Path = _PROC) -> bool:
    """Whether the CPU has bf16 instructions. Emulated bf16 is slower than float32."""
    return re.search(r"\b(avx512|amx)_bf16\b", (proc / "cpuinfo").read_text()) is not None


def processor_name(proc: Path = _PROC) -> str:
    found = re.search(r"^model name\s*:\s*(.+)", (proc / "cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else os.uname().machine


def read_numbers(path: Path | str) -> dict[str, int]:
    # A new Path for each read would intern its parts, and slowly grow Python's string table.
    with open(path, errors="replace") as file:  # noqa: PTH123
        return parse_numbers(file.read())


def parse_numbers(text: str) -> dict[str, int]:
    """Parses the "name: number [kB]" lines of a kernel file. Sizes are returned in bytes."""
    lines = re.findall(r"^(\w+):?\s+(\d+)( kB)?$", text, re.MULTILINE)
    return {name: int(number) * (1024 if unit else 1) for name, number, unit in lines}


def _cgroups(controller: str, proc: Path) -> list[Path]:
    """The folders of this process's cgroup and of its visible ancestors, v1 and v2 alike."""
    try:
        return _cgroup_folders(controller, proc, (proc / "self/cgroup").read_text())
    except FileNotFoundError:
        return []


@functools.lru_cache(maxsize=4)
def _cgroup_folders(controller: str, proc: Path, memberships: str) -> list[Path]:
    paths, folders = {}, []
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in (proc / "self/mountinfo").read_text(errors="replace").splitlines():
        mount, _, source = line.partition(" - ")
        root, mount_point = mount.split()[3:5]
        kind, *_, options = source.split()
        if kind not in paths or (kind == "cgroup" and controller not in options.split(",")):
            continue
        # A container may mount only its own group, whose root then differs from the listed path.
        below = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else Path()
        folders += [mount_point / folder for folder in (below, *below.parents)]
    return folders
