"""Finding and ending a process's descendants."""

import contextlib
import os
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

WORKER_VARIABLE = "RINGRL_WORKER"
"""This environment variable holds a worker's name. The programs that the worker starts inherit
it."""

_KILL_PATIENCE_S = 10


def process_title(worker: str) -> str:
    return f"ringrl {worker}"[:15]  # the kernel keeps only 15 bytes


def stat_fields(pid: int | str) -> list[bytes]:
    """Returns the state, parent, group, session and the rest, or nothing if the process is gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:  # noqa: PTH123 (a hot loop)
            # The name in brackets may hold anything, brackets included.
            return file.read(512).rpartition(b")")[2].split(maxsplit=4)
    except OSError:
        return []


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]  # noqa: PTH208


class ProcessTree:
    """A snapshot of the machine's processes."""

    def __init__(self) -> None:
        self.children: defaultdict[int, list[int]] = defaultdict(list)
        self._sessions: dict[int, int] = {}
        for pid in all_pids():
            if fields := stat_fields(pid):
                self.children[int(fields[1])].append(pid)
                self._sessions[pid] = int(fields[3])

    def family(self, root: int) -> list[int]:
        """The root and all its descendants."""
        found, seen = [root], {root}
        for pid in found:
            found += (child for child in self.children[pid] if child not in seen)
            seen.update(self.children[pid])
        return found

    def families(self, server: int, workers: dict[int, str]) -> dict[str | None, list[int]]:
        """Groups the fork server's descendants by the worker that started them. A simulator that
        daemonized is the server's child, but its session, title or environment names its worker."""
        found: dict[str | None, list[int]] = {name: [] for name in [*workers.values(), None]}
        for child in self.children[server]:
            name = workers.get(child) or workers.get(self._sessions[child])
            found[name or _worker_of_origin(child, workers.values())] += self.family(child)
        return found


def proc_text(pid: int | str, name: str) -> str:
    """Returns a file of /proc/PID, or "" if the process is gone or the file is unreadable."""
    try:
        with open(f"/proc/{pid}/{name}", errors="replace") as file:  # noqa: PTH123 (a hot loop)
            return file.read()
    except OSError:
        return ""


def _worker_of_origin(pid: int, names: Iterable[str]) -> str | None:
    title, variables = proc_text(pid, "comm").rstrip("\n"), proc_text(pid, "environ").split("\0")
    for name in names:
        if title == process_title(name) or f"{WORKER_VARIABLE}={name}" in variables:
            return name
    return None


def descendants(root: int) -> list[int]:
    return ProcessTree().family(root)[1:]


def end_processes(find: Callable[[], list[int]]) -> None:
    """Kills and reaps processes until `find` returns none. Call `adopt_orphans` first."""
    deadline_s = time.monotonic() + _KILL_PATIENCE_S
    while (pids := find()) and time.monotonic() < deadline_s:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
        for pid in pids:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)


def end_descendants() -> None:
    end_processes(lambda: descendants(os.getpid()))


def peek_at_ended_child() -> int | None:
    """Returns the pid of an ended child without reaping it, so that the pid cannot be reused
    yet."""
    with contextlib.suppress(ChildProcessError):
        if ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return ended.si_pid
    return None
