"""A process's descendants: finding them, weighing them and ending them."""

import contextlib
import os
import signal
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ringrl.launcher.machine import read_numbers

_KILL_PATIENCE_S = 10


def descendants(*roots: int) -> list[int]:
    children = defaultdict(list)
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            # The name in brackets may hold anything, brackets included.
            after_name = (folder / "stat").read_bytes().rpartition(b")")[2]
            children[int(after_name.split()[1])].append(int(folder.name))
    found = [child for root in roots for child in children.pop(root, [])]
    for pid in found:
        found += children.pop(pid, [])
    return found


def private_bytes(pids: Iterable[int], measure: str = "Pss_Anon") -> int:
    """Their anonymous memory and page tables. Unlike RSS this leaves the ring out, and splits what
    forked processes share among them. "Private_Dirty" leaves that shared part out altogether."""
    total = 0
    for pid in pids:
        with contextlib.suppress(OSError):  # it may have ended meanwhile
            numbers = read_numbers(Path(f"/proc/{pid}/status"))
            with contextlib.suppress(OSError):  # not every kernel has this file
                numbers |= read_numbers(Path(f"/proc/{pid}/smaps_rollup"))
            total += numbers.get(measure, numbers.get("RssAnon", 0)) + numbers.get("VmPTE", 0)
    return total


def tree_bytes(*roots: int) -> int:
    return private_bytes({*roots, *descendants(*roots)})


def end_descendants() -> None:
    """Kills and reaps all below this process, which must have called `libc.adopt_orphans`."""
    deadline_s = time.monotonic() + _KILL_PATIENCE_S
    while (pids := descendants(os.getpid())) and time.monotonic() < deadline_s:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
        for pid in pids:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
