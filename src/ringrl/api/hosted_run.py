"""A Python program's handle on a run, whose supervisor is a child process.

The program's own threads, CUDA context, signal handlers and `__main__` therefore do not affect the
run. The supervisor ends the run if its link to the program closes.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgpack

from ringrl.api.callbacks import Callback, Event, RunControl, asks_to_stop
from ringrl.api.supervisor_process import Ended, Launch, Ready
from ringrl.core.config import Flags
from ringrl.core.errors import RefusedError, RingrlError
from ringrl.core.system.machine import THREAD_SETTINGS
from ringrl.core.system.signals import ABANDON
from ringrl.core.user_code import pickled_arguments
from ringrl.protocol.link import ClosedError, Link
from ringrl.protocol.messages import Events, Handled, Stop
from ringrl.reporting.notebook import NotebookProgress
from ringrl.storage.run_folder import RunFolder
from ringrl.supervisor.processes.worker import describe_exit
from ringrl.supervisor.resume import is_serial


class HostedRun:
    def __init__(
        self,
        flags: Flags,
        objects: Mapping[str, Any],
        *,
        own_loop: bool,
        own_actors: bool = True,
        quiet: bool = False,
        prefix: str = "",
        callbacks: Sequence[Callback] = (),
    ) -> None:
        """Starts the run, and returns once it has begun. The caller must always call `close`.

        `quiet` discards the run's output, and `prefix` is put before each line of it.
        """
        self._quiet, self._prefix, self._callbacks = quiet, prefix, [*callbacks]
        has_bar = NotebookProgress.wanted() and not (quiet or prefix or flags.get("quiet"))
        wants_events = has_bar or bool(callbacks)
        launch = Launch(flags, is_serial(flags), own_loop, own_actors, wants_events, not has_bar)
        if launch.is_serial and own_loop:
            raise RefusedError("A ringrl.Learner cannot be serial: its actors are processes.")
        code_fd = pickled_arguments.pack(objects)
        self._link, far_end = Link.pair()
        os.register_at_fork(after_in_child=self._link.close)
        # A live panel needs the terminal itself, and would be garbled by the program's own prints.
        is_alone = not (own_loop or callbacks or quiet or prefix)
        has_terminal = sys.stdout is sys.__stdout__ and os.isatty(1) and is_alone
        self._supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", "ringrl.api.supervisor_process", str(far_end.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=None if has_terminal else subprocess.PIPE,
            stderr=None if has_terminal else subprocess.STDOUT,
            pass_fds=[far_end.fileno()],
            start_new_session=True,  # Only this process forwards Ctrl-C, so it arrives once.
            env=THREAD_SETTINGS | dict(os.environ) | {"PYTHONIOENCODING": "utf-8:backslashreplace"},
        )
        far_end.close()
        self._last_lines: deque[str] = deque(maxlen=30)
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()
        self._ended: Ended | None = None
        self._failure: Exception | None = None
        """The error that `wait` or `close` will raise, once."""
        self._bar: NotebookProgress | None = None
        self._has_begun = False
        try:
            self._link.send(launch, [code_fd])
            if not isinstance(ready := self._take_message(), Ready):
                self.wait()
                raise RingrlError("The run was stopped by a signal before it began.")
            self.dir, self.address = Path(ready.run_dir), ready.address
            self.planned_bytes, self.budget_bytes = ready.planned_bytes, ready.budget_bytes
            self.control = RunControl(self.dir, ready.spec, objects, self._link)
            self._has_begun = True
            if has_bar:
                self._bar = NotebookProgress(ready.spec.config)
                self._callbacks.insert(0, self._bar.publish)
        except BaseException:
            self.abandon()
            raise
        finally:
            os.close(code_fd)

    @property
    def has_ended(self) -> bool:
        return self._ended is not None

    def fileno(self) -> int:
        """Returns a descriptor that is readable when `poll` has work to do."""
        return self._link.fileno()

    def poll(self) -> None:
        """Passes a batch of events to the callbacks if one has arrived. It does not block."""
        if not self.has_ended and self._link.readable():
            self._take_message()

    def interrupt(self) -> None:
        self._supervisor.send_signal(signal.SIGINT)

    def wait(self) -> None:
        """Waits for the run to end.

        Raises a callback's exception, or RingrlError if the run failed.
        """
        while not self.has_ended:
            self._take_message()
        self._supervisor.wait()
        self._relay.join()
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def close(self) -> None:
        """Stops a live run after it saves a checkpoint, and raises RingrlError if that fails.

        A KeyboardInterrupt during the wait ends the run at once.
        """
        if self._link.fileno() < 0:
            return
        self._callbacks.clear()
        self._link.stop_sending()
        try:
            self.wait()
        except KeyboardInterrupt:
            self._supervisor.send_signal(ABANDON)
            self._supervisor.wait()
            raise
        finally:
            self._link.close()
            if self._bar:
                self._bar.close(RunFolder(self.dir).summary())

    def abandon(self) -> None:
        """Ends the run at once, with no checkpoint."""
        if not self.has_ended:
            self._supervisor.send_signal(ABANDON if self._has_begun else signal.SIGTERM)
        with contextlib.suppress(RingrlError):
            self.close()

    def _take_message(self) -> object:
        try:
            message = self._link.receive(Ready, Events, Ended)
        except ClosedError:
            how = describe_exit(self._supervisor.wait())
            self._relay.join(1)
            message = Ended(1, f"The run's supervisor {how}.\n{''.join(self._last_lines)}".rstrip())
        if isinstance(message, Events):
            self._call_back(message)
        elif isinstance(message, Ended):
            self._ended = message
            if message.run_dir:
                self.dir = Path(message.run_dir)
            if message.error and self._failure:
                self._failure.add_note(f"The run then failed too: {message.error}")
            elif message.error:
                is_refusal = message.exit_code == RefusedError.exit_code
                self._failure = (RefusedError if is_refusal else RingrlError)(message.error)
        return message

    def _call_back(self, events: Events) -> None:
        try:
            for record in events.records if self._callbacks else ():
                kind, env_steps, elapsed_s, values = msgpack.unpackb(record)
                event = Event(kind, env_steps, elapsed_s, values, self.control)
                for callback in self._callbacks:
                    if asks_to_stop(callback(event)):
                        self._link.send(Stop())
        except Exception as error:
            self._failure = error
            self._callbacks.clear()
            self._link.stop_sending()
        self._link.send(Handled())

    def _relay_output(self) -> None:
        """Prints the supervisor's output to `sys.stdout`, which in a notebook has no descriptor."""
        with self._supervisor.stdout or contextlib.nullcontext(()) as lines:
            for line in lines:
                self._last_lines.append(text := line.decode(errors="replace"))
                if self._quiet:
                    continue
                with contextlib.suppress(OSError, ValueError):
                    print(self._prefix + text, end="", flush=True)
