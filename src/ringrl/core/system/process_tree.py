"""A process's descendants: finding them and ending them."""

import contextlib
import os
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

WORKER_VARIABLE = "RINGRL_WORKER"
"""Holds a worker's name, in its environment and so in that of the programs that it starts."""

_KILL_PATIENCE_S = 10


def process_title(worker: str) -> str:
    return f"ringrl {worker}"[:15]  # all that the kernel keeps


def stat_fields(pid: int | str) -> list[bytes]:
    """State, parent, group, session and so on. Empty if the process is gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:  # noqa: PTH123 (a hot loop)
            # The name in brackets may hold anything, brackets included.
            return file.read(512).rpartition(b")")[2].split(maxsplit=4)
    except OSError:
        return []


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]  # noqa: PTH208


class ProcessTree:
    """The machine's processes, as they were when this was made."""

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
        """The fork server's descendants, by the worker that they came from. A simulator that
        made itself a daemon is the server's child, but its title or environment tells whose."""
        found: dict[str | None, list[int]] = {name: [] for name in [*workers.values(), None]}
        for child in self.children[server]:
            name = workers.get(child) or workers.get(self._sessions[child])
            found[name or _worker_of_origin(child, workers.values())] += self.family(child)
        return found


def proc_text(pid: int | str, name: str) -> str:
    """Empty if the process is gone, or is not ours to read."""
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
    """Kills and reaps until `find` finds none. The caller must have called `adopt_orphans`."""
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
    """The id of a child that has ended. Until it is reaped, nobody else can be given that id."""
    with contextlib.suppress(ChildProcessError):
        if ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return ended.si_pid
    return None
