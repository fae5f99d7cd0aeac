"""The process from which all of a run's workers are forked.

The fork server imports torch and the kernels once, so that its children start at once and share
that memory. It never starts a thread or touches CUDA, since neither survives a fork.

The fork server and the supervisor clean up after each other. Both adopt orphans, and when either
one dies, the other ends every process that is left.
"""

import contextlib
import faulthandler
import gc
import importlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from typing import NoReturn, cast

from ringrl.core.errors import RingrlError
from ringrl.core.spaces import Array
from ringrl.core.system import heartbeat, libc
from ringrl.core.system.process_tree import (
    WORKER_VARIABLE,
    ProcessTree,
    end_descendants,
    end_processes,
    peek_at_ended_child,
    process_title,
)
from ringrl.core.system.signals import STOP_SIGNALS
from ringrl.core.user_code import pickled_arguments, privacy
from ringrl.core.warning_route import route_warnings
from ringrl.protocol.link import ClosedError, Link
from ringrl.protocol.wire import decode, encode
from ringrl.shm.memory import map_bytes
from ringrl.supervisor.first_start import compiling_on_two_cores
from ringrl.supervisor.jobs import (
    SHOW_STACK,
    Exited,
    Job,
    Outcome,
    ProbeActor,
    ProbeLearner,
    ReadScriptState,
    RunRole,
    Signal,
    Start,
    Started,
)
from ringrl.supervisor.processes.worker import Warned

_REAP_EVERY_S = 0.02
_LONGEST_ERROR, _LONGEST_HEADLINE = 20_000, 300


def serve(supervisor: Link, heartbeats: dict[int, Array]) -> None:
    """Keeps each running worker's heartbeat in `heartbeats`, by its pid."""
    gc.disable()
    with compiling_on_two_cores():
        importlib.import_module("ringrl.supervisor.roles")
    gc.freeze()  # otherwise each child's collector would write to the shared pages, and copy them
    gc.enable()
    names: dict[int, str] = {}
    while True:
        if supervisor.readable(_REAP_EVERY_S):
            message, fds = supervisor.receive_with_fds(Start, Signal)
            if isinstance(message, Start):
                names[pid := _fork(message, supervisor, *fds)] = message.name
                heartbeats[pid] = map_bytes(fds[1], 0, heartbeat.SIZE, writable=False).view("i8")
                supervisor.send(Started(message.name, pid))
            elif isinstance(message, Signal) and message.pid in names:
                os.kill(message.pid, message.number)
            for fd in fds:
                os.close(fd)
        while (ended := peek_at_ended_child()) is not None:
            code = os.waitstatus_to_exitcode(os.waitpid(ended, 0)[1])
            if (name := names.pop(ended, None)) is not None:
                del heartbeats[ended]
                # A worker's simulators may hold a port, so they must end before it is restarted.
                end_processes(lambda: ProcessTree().families(os.getpid(), names)[None])
                supervisor.send(Exited(name, code))


def _fork(start: Start, supervisor: Link, output_fd: int, heartbeat_fd: int, *code_fds: int) -> int:
    server_pid = os.getpid()
    if pid := os.fork():
        return pid
    code = 1
    try:
        os.setsid()  # Ctrl-C does not reach the new session, which the worker's simulators inherit
        libc.signal_when_parent_dies(signal.SIGKILL)
        if os.getppid() == server_pid:
            libc.set_process_name(process_title(start.name))
            os.environ[WORKER_VARIABLE] = start.name
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for number in (signal.SIGINT, signal.SIGHUP):  # a learner saves on SIGTERM
                signal.signal(number, lambda *_: signal.raise_signal(signal.SIGTERM))
            os.dup2(output_fd, sys.stdout.fileno())
            os.dup2(output_fd, sys.stderr.fileno())
            os.close(output_fd)
            heartbeat.attach(heartbeat_fd)
            faulthandler.enable()
            faulthandler.register(SHOW_STACK)
            code = _run_job(start, supervisor, code_fds)
    finally:
        os._exit(code)


def _run_job(start: Start, supervisor: Link, code_fds: Sequence[int]) -> int:
    from ringrl.supervisor import roles

    route_warnings(lambda text: supervisor.send(Warned(_encodable(text)[:_LONGEST_ERROR])))
    try:
        for fd in code_fds:
            pickled_arguments.unpack(fd)
        job = cast(Job, decode(start.job, ProbeActor, ProbeLearner, ReadScriptState, RunRole))
        result = roles.perform(job)
    except BaseException as error:
        is_ours = isinstance(error, RingrlError)
        text = str(error) if is_ours else traceback.format_exc()
        headline = str(error) if is_ours else f"{type(error).__name__}: {error}"
        if not code_fds:  # a probe has `code_fds`, and its errors are never stored
            text, headline = privacy.hide(text), privacy.hide(headline)
        text = _encodable(text)[-_LONGEST_ERROR:]
        headline = " ".join(_encodable(headline).split())[:_LONGEST_HEADLINE]
        supervisor.send(Outcome(start.name, error=text, headline=headline))
        return error.exit_code if isinstance(error, RingrlError) else 1
    supervisor.send(Outcome(start.name, b"" if result is None else encode(result)))
    return 0


def _let_robots_close(heartbeats: dict[int, Array]) -> None:
    deadline_s = time.monotonic() + heartbeat.ROBOT_PATIENCE_S
    for pid, words in heartbeats.items():
        if words[heartbeat.STAGES] & heartbeat.Stage.REAL_TIME:
            os.kill(pid, signal.SIGTERM)
            while not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() < deadline_s:
                time.sleep(_REAP_EVERY_S)


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode().rstrip()


def main(link_fd: str) -> NoReturn:
    libc.adopt_orphans()
    libc.set_process_name("ringrl forks")
    # A scheduler may signal every process of a job. Only the supervisor ends the fork server.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    heartbeats: dict[int, Array] = {}
    try:
        with contextlib.suppress(ClosedError):
            serve(Link.inherited(int(link_fd)), heartbeats)
    finally:
        _let_robots_close(heartbeats)
        end_descendants()
    os._exit(0)  # an orderly shutdown of torch takes a second


if __name__ == "__main__":
    main(*sys.argv[1:])
