"""The supervisor process that a Python program starts. It ends the run if that program exits."""

import os
import signal
import sys
import threading
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

from ringrl.core.errors import RingrlError
from ringrl.core.specs import RunSpec
from ringrl.core.system.signals import Interrupted, StopSignals
from ringrl.protocol.link import Link
from ringrl.reporting.console import Console
from ringrl.supervisor.live_run import LiveRun, live_run
from ringrl.supervisor.processes.workers import Workers
from ringrl.supervisor.supervisor import Supervisor

_LONGEST_ERROR = 30_000


@dataclass(frozen=True)
class Launch:
    """The program's first message. The descriptor of its pickled code is sent along with it."""

    flags: dict[str, Any]
    is_serial: bool
    own_loop: bool
    own_actors: bool
    wants_events: bool
    shows_progress: bool


@dataclass(frozen=True)
class Ready:
    run_dir: str
    address: str
    spec: RunSpec
    planned_bytes: int
    budget_bytes: int


@dataclass(frozen=True)
class Ended:
    exit_code: int
    error: str = ""
    run_dir: str = ""
    """The run's final folder, which may have been moved since the run began."""


class _HostedSupervisor:
    def __init__(self, host: Link, signals: StopSignals) -> None:
        self._host, self._signals = host, signals
        self.run: LiveRun | None = None

    def supervise(self, launch: Launch, code_fd: int) -> None:
        console = Console(sys.stdout, quiet=launch.flags.get("quiet", False))
        console.shows_progress = launch.shows_progress
        if launch.is_serial:
            from ringrl.core.user_code import pickled_arguments
            from ringrl.supervisor.serial import run_serially

            pickled_arguments.unpack(code_fd)
            announce = partial(self._announce, launch)
            run_serially(
                launch.flags, console, self._signals, announce, has_callbacks=launch.wants_events
            )
            return
        host_pid = self._host.peer()[0] if launch.own_loop else None
        with (
            Workers(console, code_fd) as workers,
            live_run(
                launch.flags,
                workers.call,
                console,
                self._signals,
                host_pid=host_pid,
                code_fds=workers.code_fds,
                has_callbacks=launch.wants_events,
            ) as run,
        ):
            supervisor = Supervisor(
                run, workers, console, run.spec.config.actors * launch.own_actors
            )
            self._announce(launch, run, supervisor.address)
            supervisor.run()

    def _announce(self, launch: Launch, run: LiveRun, address: str = "") -> None:
        self.run = run
        subscriber = run.monitor.subscriber
        subscriber.link, subscriber.wants_events = self._host, launch.wants_events
        planned_bytes = run.monitor.plan.memory.planned_bytes
        self._host.send(
            Ready(str(run.folder.path), address, run.spec, planned_bytes, run.budget_bytes)
        )


def _stop_when_host_exits(host: Link, signals: StopSignals) -> None:
    host.wait_until_closed()
    if signals.received is None:
        os.kill(os.getpid(), signal.SIGTERM)


def main(link_fd: str) -> NoReturn:
    signals = StopSignals()
    host = Link.inherited(int(link_fd))
    supervisor, ended = _HostedSupervisor(host, signals), Ended(0)
    try:
        launch, (code_fd,) = host.receive_with_fds(Launch)
        threading.Thread(target=_stop_when_host_exits, args=(host, signals), daemon=True).start()
        supervisor.supervise(launch, code_fd)
    except RingrlError as error:
        ended = Ended(error.exit_code, str(error)[-_LONGEST_ERROR:])
    except Interrupted as interruption:
        ended = Ended(interruption.exit_code)
    # The program closes its link as soon as it receives `Ended`, which raises SIGTERM here.
    with signals.deferred():
        if run := supervisor.run:
            ended = replace(ended, run_dir=str(run.folder.path))
            run.monitor.subscriber.catch_up()
        host.send(ended)
        os._exit(ended.exit_code)


if __name__ == "__main__":
    main(*sys.argv[1:])
