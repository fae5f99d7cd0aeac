"""The process from which all of a run's others are forked.

It imports torch and the kernels once, so that its children start at once and share that memory.
It never starts a thread or touches CUDA, neither of which survives a fork.

It and the supervisor clean up after each other. Both adopt orphans, and when either one dies the
other ends every process that is left.
"""

import contextlib
import faulthandler
import gc
import importlib
import os
import shutil
import signal
import socket
import sys
import traceback
from typing import NoReturn, cast

from ringrl import libc
from ringrl.errors import RingrlError
from ringrl.launcher.jobs import Exited, Job, Outcome, ProbeActor, ProbeLearner, Start, TakePart
from ringrl.launcher.process_tree import end_descendants
from ringrl.protocol.link import ClosedError, Link
from ringrl.protocol.wire import decode, encode

_REAP_EVERY_S = 0.02
_LONGEST_ERROR = 20_000


def serve(supervisor: Link) -> None:
    gc.disable()
    importlib.import_module("ringrl.launcher.roles")
    gc.freeze()  # or each child's collector would write to, and so copy, the shared pages
    gc.enable()
    names: dict[int, str] = {}
    while True:
        if supervisor.readable(_REAP_EVERY_S):
            start, (output,) = supervisor.receive_with_fds(Start)
            names[_fork(start, output, supervisor)] = start.name
            os.close(output)
        while (ended := _reap_one()) is not None:
            pid, code = ended
            if (name := names.pop(pid, None)) is not None:
                if not names:
                    end_descendants()  # a probe's simulator must be gone before an actor's starts
                supervisor.send(Exited(name, code))


def _reap_one() -> tuple[int, int] | None:
    try:
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return None
    if ended is None:
        return None
    # Before reaping it: until then, nobody else can be given its id.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(ended.si_pid, signal.SIGKILL)
    return ended.si_pid, os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1])


def _fork(start: Start, output: int, supervisor: Link) -> int:
    server_pid = os.getpid()
    if pid := os.fork():
        return pid
    code = 1
    try:
        os.setsid()  # out of Ctrl-C's reach, and one group with its simulator's processes
        libc.signal_when_parent_dies(signal.SIGKILL)
        if os.getppid() == server_pid:
            libc.set_process_name(f"ringrl {start.name}")
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            os.dup2(output, sys.stdout.fileno())
            os.dup2(output, sys.stderr.fileno())
            os.close(output)
            faulthandler.enable()
            code = _run_job(start, supervisor)
    finally:
        os._exit(code)


def _run_job(start: Start, supervisor: Link) -> int:
    from ringrl.launcher import roles

    try:
        job = cast(Job, decode(start.job, ProbeActor, ProbeLearner, TakePart))
        result = roles.perform(job)
        supervisor.send(Outcome(start.name, b"" if result is None else encode(result)))
    except RingrlError as error:
        supervisor.send(Outcome(start.name, error=str(error)[:_LONGEST_ERROR]))
        return error.exit_code
    except BaseException:
        text = traceback.format_exc().encode(errors="replace").decode().rstrip()
        supervisor.send(Outcome(start.name, error=text[-_LONGEST_ERROR:]))
        return 1
    return 0


def main(link_fd: str, sockets_dir: str) -> NoReturn:
    libc.adopt_orphans()
    libc.set_process_name("ringrl forks")
    # A scheduler may signal every process of a job. The supervisor decides when this one goes.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    os.set_inheritable(int(link_fd), False)
    try:
        with contextlib.suppress(ClosedError):
            serve(Link(socket.socket(fileno=int(link_fd))))
    finally:
        end_descendants()
        shutil.rmtree(sockets_dir, ignore_errors=True)
    os._exit(0)  # tearing torch down in good order takes a second


if __name__ == "__main__":
    main(*sys.argv[1:])
