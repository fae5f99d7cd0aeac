"""The supervisor's side of tracking with Weights & Biases and MLflow.

Each client runs in its own process (`tracker_process.py`), behind non-blocking pipes, so its
imports, threads, crashes and stalls cannot affect the run.
"""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ringrl.core.errors import RefusedError, needing_extra
from ringrl.core.system.process_tree import stat_fields
from ringrl.reporting.console import Console
from ringrl.storage.tensorboard import Scalars

NOTE = b"\0ringrl "
"""This prefix marks a line of a tracker's output as a message to the supervisor."""

_BYTES = {"wandb": 96 << 20, "mlflow": 192 << 20}
_MOST_UNSENT_BYTES = 2 << 20
_STALL_S = 6.0
"""At the run's end, a tracker is killed after it has slept this long without progress."""
_LONGEST_END_S = 30.0
"""At the run's end, a tracker that is still importing or catching up gets this long."""
_POLL_S = 0.02


def require_trackers(names: Iterable[str]) -> None:
    """Refuses unknown or missing trackers, without the time and memory of importing them."""
    for name in names:
        if name not in _BYTES:
            raise RefusedError(f"--track got {name!r}, but takes {' or '.join(_BYTES)}.")
        with needing_extra(name, f"--track {name}"):
            spec = importlib.util.find_spec(name)
            if spec is None or spec.origin is None:  # a mere folder of that name has no origin
                raise ImportError(f"No module named {name!r}")


def tracker_bytes(names: Iterable[str]) -> int:
    """Returns the private memory to plan for these trackers' processes."""
    return sum(_BYTES[name] for name in set(names))


class Tracker:
    def __init__(self, name: str, folder: Path, console: Console) -> None:
        self.name = name
        self.pid: int | None = None
        """The pid is None once the process has ended."""
        self.stalled_s = 0.0
        self._console = console
        self._unsent = bytearray()
        self._unread = b""
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ringrl.reporting.tracker_process", name, folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            self._warn(f"cannot start: {error.strerror}")
            return
        assert self._process.stdin
        assert self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        os.set_blocking(self._input.fileno(), False)
        os.set_blocking(self._output.fileno(), False)
        self.pid = self._process.pid

    def send(self, points: Sequence[Scalars]) -> None:
        if points and len(self._unsent) > _MOST_UNSENT_BYTES:
            self._warn("has fallen far behind, so it misses some points")
        else:
            self.queue(points)
        self.exchange()

    def queue(self, messages: Iterable[object]) -> None:
        if self.pid:
            self._unsent += "".join(json.dumps(message) + "\n" for message in messages).encode()

    def exchange(self) -> None:
        """Sends queued messages and reads the process's output, without blocking."""
        if not self.pid:
            return
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            del self._unsent[: os.write(self._input.fileno(), self._unsent)]
        try:
            data = os.read(self._output.fileno(), 1 << 16)
        except BlockingIOError:
            return
        *lines, self._unread = (self._unread[-(1 << 16) :] + data).split(b"\n")
        for line in lines:
            output, _, note = line.partition(NOTE)
            if output:
                self._console.record_output(self.name, output)
            if note:
                self._take_note(*json.loads(note))
        if not data:
            self.end("ended unexpectedly")

    def is_busy(self) -> bool:
        """Returns whether the process is running, or waiting for a CPU or the disk."""
        return stat_fields(self.pid or 0)[:1] in ([b"R"], [b"D"])

    def end(self, problem: str | None = None) -> None:
        if not self.pid:
            return
        if problem:
            self._warn(problem)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.pid = None
        self._unsent.clear()
        self._input.close()
        self._output.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)

    def _take_note(self, kind: str, text: str) -> None:
        self.stalled_s = 0.0
        if kind == "started":
            self._console.say(text)
        elif kind == "failed":
            self._warn(text)
        elif kind == "ended":
            self.end(text)

    def _warn(self, problem: str) -> None:
        self._console.warn(
            f"--track {self.name} {problem.rstrip('.')}. The run's own files are not affected.",
            once=True,
        )


def close_trackers(trackers: Sequence[Tracker], summary: dict[str, Any]) -> None:
    began_s = time.monotonic()
    try:
        for tracker in trackers:
            tracker.queue([summary])
        while live := [tracker for tracker in trackers if tracker.pid]:
            time.sleep(_POLL_S)
            for tracker in live:
                tracker.stalled_s += _POLL_S * (not tracker.is_busy())
                tracker.exchange()
                if tracker.stalled_s > _STALL_S or time.monotonic() - began_s > _LONGEST_END_S:
                    tracker.end("did not finish in time, so it may lack the end of the run")
    finally:
        for tracker in trackers:
            tracker.end()
