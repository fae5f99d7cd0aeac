"""The supervising side of the fork server: starting processes, and hearing how they ended."""

import contextlib
import os
import resource
import selectors
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from ringrl import libc
from ringrl.errors import RefusedError, RingrlError
from ringrl.launcher.console import Console
from ringrl.launcher.jobs import Exited, Job, Outcome, Start
from ringrl.launcher.machine import THREAD_SETTINGS
from ringrl.launcher.process_tree import end_descendants
from ringrl.protocol.link import ClosedError, Link
from ringrl.protocol.wire import Message, decode, encode

_TAIL_BYTES = 4096
_LONGEST_SOCKETS_DIR = 80  # a socket's whole path holds 107 bytes


@dataclass
class Worker:
    name: str
    output_fd: int | None
    output_tail: bytes = b""
    outcome: Outcome | None = None
    exit_code: int | None = None

    def failure(self) -> RingrlError:
        """Why it ended, in its own words where it left any."""
        if self.outcome and self.outcome.error:
            if self.exit_code == RefusedError.exit_code:
                return RefusedError(self.outcome.error)
            return RingrlError(f"The {self.name} process failed:\n{self.outcome.error}")
        assert self.exit_code is not None
        how = f"exited with code {self.exit_code}"
        if self.exit_code < 0:
            how = f"died of signal {-self.exit_code} ({signal.strsignal(-self.exit_code)})"
        tail = self.output_tail.decode(errors="replace").rstrip()
        last_words = f" Its last output:\n{tail}" if tail else ""
        return RingrlError(f"The {self.name} process {how}.{last_words}")


class Workers:
    """Leaving the `with` block ends every process below this one."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self.running: dict[str, Worker] = {}
        self.ended: list[Worker] = []
        """For the caller to take from."""
        self.selector = selectors.DefaultSelector()
        """`poll` calls the data of each key that is readable."""
        self.sockets_dir = _make_private_folder()

        libc.adopt_orphans()
        _allow_all_descriptors()
        self._link, far_end = Link.pair()
        arguments = [str(far_end.fileno()), str(self.sockets_dir)]
        self._server = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "ringrl.launcher.fork_server", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[far_end.fileno()],
            start_new_session=True,
            env=THREAD_SETTINGS | dict(os.environ),
        )
        far_end.close()
        self.selector.register(self._link, selectors.EVENT_READ, self._hear_from_server)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        end_descendants()
        self._server.wait()
        shutil.rmtree(self.sockets_dir, ignore_errors=True)
        for worker in self.running.values():
            self._stop_reading(worker)
        self._link.close()
        self.selector.close()

    def start(self, name: str, job: Job) -> Worker:
        read_end, write_end = os.pipe()
        os.set_blocking(read_end, False)
        worker = self.running[name] = Worker(name, read_end)
        self.selector.register(read_end, selectors.EVENT_READ, partial(self._read_output, worker))
        self._link.send(Start(name, encode(job)), [write_end])
        os.close(write_end)
        return worker

    def call(self, name: str, job: Job, result: type[Message], purpose: str) -> Message:
        """Runs a job to its end. `purpose` completes "Waiting for ..."."""
        worker = self.start(name, job)
        self.wait_until(lambda: worker.exit_code is not None, purpose)
        self.ended.remove(worker)
        if worker.exit_code or worker.outcome is None:
            raise worker.failure()
        return decode(worker.outcome.result, result)

    def wait_until(
        self, done: Callable[[], bool], purpose: str, timeout_s: float = float("inf")
    ) -> None:
        began_s = time.monotonic()
        while not done() and (waited_s := time.monotonic() - began_s) < timeout_s:
            self._console.waiting(purpose, waited_s)
            self.poll(0.1)

    def poll(self, timeout_s: float) -> None:
        for key, _ in self.selector.select(timeout_s):
            if self.selector.get_map().get(key.fd) is key:  # an earlier call may have closed it
                key.data()
        if self._server.poll() is not None:
            raise self._server_died()

    def _hear_from_server(self) -> None:
        try:
            message = self._link.receive(Outcome, Exited)
        except ClosedError:
            raise self._server_died() from None
        if isinstance(message, Outcome):
            self.running[message.name].outcome = message
        elif isinstance(message, Exited):
            worker = self.running.pop(message.name)
            self._read_output(worker)
            self._stop_reading(worker)
            worker.exit_code = message.code
            self.ended.append(worker)

    def _server_died(self) -> RingrlError:
        return Worker("fork server", None, exit_code=self._server.wait()).failure()

    def _read_output(self, worker: Worker) -> None:
        if worker.output_fd is None:
            return
        with contextlib.suppress(BlockingIOError):
            if data := os.read(worker.output_fd, 1 << 16):
                worker.output_tail = (worker.output_tail + data)[-_TAIL_BYTES:]
                self._console.record_output(worker.name, data)
            else:
                self._stop_reading(worker)

    def _stop_reading(self, worker: Worker) -> None:
        if worker.output_fd is not None:
            self.selector.unregister(worker.output_fd)
            os.close(worker.output_fd)
            worker.output_fd = None


def _make_private_folder() -> Path:
    """Readable by this user alone, and short enough for sockets, which a run folder may not be."""
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) + len("/ringrl-12345678") > _LONGEST_SOCKETS_DIR:
        parent = "/tmp"
    return Path(tempfile.mkdtemp(prefix="ringrl-", dir=parent))


def _allow_all_descriptors() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
