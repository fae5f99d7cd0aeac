"""The supervisor's side of the fork server: starting workers, and learning how they ended."""

import contextlib
import os
import resource
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Self, cast

from ringrl.core.errors import RefusedError, RingrlError
from ringrl.core.system import heartbeat, libc
from ringrl.core.system.machine import THREAD_SETTINGS
from ringrl.core.system.process_tree import end_descendants, peek_at_ended_child
from ringrl.protocol.link import ClosedError, Link
from ringrl.protocol.messages import ACTOR
from ringrl.protocol.wire import Message, decode, encode
from ringrl.reporting.console import Console
from ringrl.shm.memory import map_bytes, reserve
from ringrl.supervisor.jobs import (
    SHOW_STACK,
    Exited,
    Job,
    MakeRobot,
    Outcome,
    Probe,
    ProbeActor,
    RobotFacts,
    RunRole,
    Signal,
    Start,
    Started,
)
from ringrl.supervisor.processes.held_robot import ROBOT_NAME, HeldRobot
from ringrl.supervisor.processes.worker import Warned, Worker, describe_exit

CLOSE_PATIENCE_S = 3.0
"""How long environments get to close before their processes are killed."""

_PROBE = "probe"
_TAIL_BYTES = 8192
_SHOWING_STACK_S = 0.2


class Workers:
    """Leaving the `with` block ends every process below this one."""

    def __init__(self, console: Console, code_fd: int | None = None) -> None:
        self.code_fds = [] if code_fd is None else [code_fd]
        self._console = console
        self.running: dict[str, Worker] = {}
        self.ended: list[Worker] = []
        """The workers that have ended. The caller removes each one that it has dealt with."""
        self.selector = selectors.DefaultSelector()
        """`poll` calls the `data` callback of each registered file that is readable."""
        self.on_exit: Callable[[Worker], object] = lambda worker: None
        """Called as soon as a worker is in `ended`."""
        self.step_timeout_s = float("inf")
        self._held: HeldRobot | None = None
        self._checked_s = time.monotonic()

        libc.adopt_orphans()
        _allow_all_descriptors()
        self._link, far_end = Link.pair()
        program = [sys.executable, "-P", "-u", "-m", "ringrl.supervisor.fork_server"]
        self._server = subprocess.Popen(
            [*program, str(far_end.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[far_end.fileno()],
            start_new_session=True,
            env=THREAD_SETTINGS | dict(os.environ),
        )
        far_end.close()
        self.selector.register(self._link, selectors.EVENT_READ, self._receive_from_server)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.close_robot()
        finally:
            end_descendants()
            self._server.wait()
            for worker in self.running.values():
                self._stop_reading(worker)
            self._link.close()
            self.selector.close()

    @property
    def server_pid(self) -> int:
        return self._server.pid

    def has_running(self, role: str) -> bool:
        return any(worker.role == role for worker in self.running.values())

    def start(self, name: str, job: Job) -> Worker:
        """If a held robot has this name, its process gets the job, and none is started."""
        if (held := self._held) and held.worker.name == name and isinstance(job, RunRole):
            self._held = None
            held.release(job)
            return held.worker
        read_end, write_end = os.pipe()
        os.set_blocking(read_end, False)
        heartbeat_fd = reserve("ringrl-heartbeat", heartbeat.SIZE)
        words = map_bytes(heartbeat_fd, 0, heartbeat.SIZE, writable=False).view("i8")
        role = job.role if isinstance(job, RunRole) else _PROBE
        worker = self.running[name] = Worker(name, role, read_end, words)
        self.selector.register(read_end, selectors.EVENT_READ, partial(self._read_output, worker))
        # Other workers get the code when they join.
        code_fds = self.code_fds if isinstance(job, Probe) else []
        self._link.send(Start(name, encode(job)), [write_end, heartbeat_fd, *code_fds])
        os.close(write_end)
        os.close(heartbeat_fd)
        return worker

    def hold_robot(self, order: MakeRobot, code_fds: Sequence[int]) -> HeldRobot:
        held = HeldRobot(self.selector, order, code_fds)
        held.worker = self.start(ROBOT_NAME, held.job)
        held.worker.role, self._held = ACTOR, held
        return held

    def stop_robot(self) -> None:
        """Asks a robot's process to close its environment and end. It is killed if it does not."""
        for worker in self.running.values():
            if worker.holds_robot and worker.pid and worker.kill_at_s is None:
                worker.kill_at_s = time.monotonic() + heartbeat.ROBOT_PATIENCE_S
                self._signal(worker, signal.SIGTERM)

    def close_robot(self) -> None:
        def is_closed() -> bool:
            self.stop_robot()
            return not any(worker.holds_robot for worker in self.running.values())

        self.on_exit = lambda worker: None
        with contextlib.suppress(RingrlError):  # A dead fork server has left no process behind.
            self.wait_until(is_closed, "the robot to close", heartbeat.ROBOT_PATIENCE_S)

    def kill(self, worker: Worker, reason: str, *, at_fault: bool) -> None:
        worker.ended_because, worker.is_at_fault = reason, at_fault
        worker.is_being_killed = True
        if worker.holds_robot:
            self.stop_robot()
        else:
            self._signal(worker, signal.SIGKILL)

    def retire(self, worker: Worker, reason: str) -> None:
        """Asks a learner to save a checkpoint and end."""
        worker.ended_because = reason
        self._signal(worker, signal.SIGTERM)

    def call(self, job: Probe | MakeRobot, result: type[Message], purpose: str) -> Message:
        """Runs a probe to its end. `purpose` completes "Waiting for ..."."""
        if isinstance(job, MakeRobot):
            held = self.hold_robot(job, self.code_fds)
            self.wait_until(lambda: held.facts() is not None, purpose)
            # The process is below this one, so the plan finds its memory in use already.
            return cast(Message, replace(cast(RobotFacts, held.facts()), private_bytes=0))
        if isinstance(job, ProbeActor):
            self.step_timeout_s = job.step_timeout
        worker = self.start(_PROBE, job)
        self.wait_until(lambda: worker.exit_code is not None, purpose)
        self.ended.remove(worker)
        if not worker.exit_code and worker.outcome:
            return decode(worker.outcome.result, result)
        # Restarts can cope with an environment that fails after a while, so try a shorter probe.
        if (
            isinstance(job, ProbeActor)
            and not job.is_brief
            and worker.exit_code != RefusedError.exit_code
            and heartbeat.Stage.STEPPING in worker.stage
        ):
            return self.call(replace(job, is_brief=True), result, purpose)
        raise worker.failure()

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
        # `Popen.poll` is avoided: an interrupt can leave its lock held, and `wait` then hangs.
        while (child := peek_at_ended_child()) is not None:
            if child == self._server.pid:
                raise self._server_died()
            os.waitpid(child, 0)  # a container's first process must reap all its orphans
        self._kill_hung_workers()

    def _kill_hung_workers(self) -> None:
        now_s = time.monotonic()
        # A long gap means that this process was suspended, so it does not count against workers.
        passed_s, self._checked_s = min(now_s - self._checked_s, 1.0), now_s
        for worker in self.running.values():
            if worker.kill_at_s is not None and now_s >= worker.kill_at_s:
                self._signal(worker, signal.SIGKILL)
            silence = worker.check_heartbeat(passed_s, self.step_timeout_s)
            if silence and not worker.is_being_killed:
                self._signal(worker, SHOW_STACK)
                time.sleep(_SHOWING_STACK_S)
                self.kill(worker, silence[0], at_fault=silence[1])

    def _signal(self, worker: Worker, number: int) -> None:
        assert worker.pid is not None
        self._link.send(Signal(worker.pid, int(number)))

    def _receive_from_server(self) -> None:
        try:
            message = self._link.receive(Started, Warned, Outcome, Exited)
        except ClosedError:
            raise self._server_died() from None
        if isinstance(message, Started):
            self.running[message.name].pid = message.pid
        elif isinstance(message, Warned):
            self._console.warn(message.text, once=True)
        elif isinstance(message, Outcome):
            self.running[message.name].outcome = message
        elif isinstance(message, Exited):
            worker = self.running.pop(message.name)
            self._read_output(worker)
            self._stop_reading(worker)
            worker.exit_code = message.code
            self.ended.append(worker)
            self.on_exit(worker)

    def _server_died(self) -> RingrlError:
        how = describe_exit(self._server.wait())
        return RingrlError(f"The fork server {how}, and the run's processes with it.")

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


def _allow_all_descriptors() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
