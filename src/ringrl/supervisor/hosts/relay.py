"""`ringrl actor --connect`: a relay runs one machine's actors, and fetches weights for all."""

import contextlib
import selectors
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from ringrl.core.errors import RingrlError
from ringrl.core.quantities import format_duration
from ringrl.core.system import machine
from ringrl.core.system.heartbeat import Stage
from ringrl.core.system.process_tree import ProcessTree
from ringrl.protocol.curve import Caller
from ringrl.protocol.keys import Key
from ringrl.protocol.link import Link, Listener, new_address
from ringrl.protocol.messages import REMOTE_ACTOR
from ringrl.protocol.remote_messages import Assignment
from ringrl.protocol.wire import decode, encode
from ringrl.remote.code_sync import moved_reference, relocated
from ringrl.remote.connection import WEIGHTS_EVERY_S, Connection
from ringrl.reporting.console import Console
from ringrl.supervisor.hosts.robot_orders import claim_robot
from ringrl.supervisor.jobs import MakeRobot, RunRole
from ringrl.supervisor.processes.footprint import Family, MemoryMeter
from ringrl.supervisor.processes.held_robot import HeldRobot
from ringrl.supervisor.processes.memory_watch import Culprit, MemoryWatch
from ringrl.supervisor.processes.worker_pool import WorkerPool
from ringrl.supervisor.processes.workers import CLOSE_PATIENCE_S, Workers

PATIENCE_S = 300.0
_MEMORY_CHECK_EVERY_S = 1.0


class Relay:
    def __init__(
        self,
        workers: Workers,
        console: Console,
        address: str,
        key: Key,
        *,
        patience_s: float = PATIENCE_S,
        moved: Mapping[str, str] | None = None,
    ) -> None:
        """`moved` maps the run's folders to their places on this machine. By default, the run's
        working folder maps to the current one. Only a scheduler that places actors for the run
        passes `moved`, so those actors wait for a free slot when the run is full."""
        self._workers, self._console = workers, console
        self._address, self._key, self._patience_s, self._moved = address, key, patience_s, moved
        self._caller = Caller(address, key, [workers.selector.fileno()])
        self._connection = Connection(self._caller)
        self._rendezvous = new_address()
        self._listener = Listener(self._rendezvous)
        self._links: set[Link] = set()
        self._pool = WorkerPool(workers, console)
        self._meter = MemoryMeter()
        self._watch = MemoryWatch(machine.free_memory().size, None, machine.free_memory)
        self._private_bytes: dict[str, int] = {}
        self._next_memory_check_s = 0.0
        self._robot: HeldRobot | None = None
        self._claim: Listener | None = None
        workers.selector.register(self._listener, selectors.EVENT_READ, self._assign)

    def add(self, name: str) -> None:
        self._pool.add(name, RunRole(self._rendezvous, REMOTE_ACTOR))

    def remove(self, name: str) -> None:
        self._pool.dismiss(name)
        if (worker := self._workers.running.get(name)) and worker.pid:
            self._workers.kill(worker, "was no longer wanted", at_fault=False)

    def step(self) -> bool:
        """Does one round of the relay's work. Returns False once the run has ended."""
        self._caller.wait(WEIGHTS_EVERY_S)
        self._workers.poll(0)
        known_run = self._connection.run
        self._connection.step(self._private_bytes)
        if self._connection.has_ended:
            return False
        silent_s = time.monotonic() - self._connection.heard_s
        if silent_s > self._patience_s:
            raise RingrlError(
                f"No answer from {self._address} for {format_duration(silent_s)}. Check that a run "
                "with --listen is there and can be reached, or raise --patience."
            )
        self._console.waiting(f"an answer from {self._address}", silent_s)
        if (run := self._connection.run) is not None:
            if run is not known_run:
                if run.config.real_time:
                    self._claim_robot()
                for link in list(self._links):  # restarted actors get the resumed run's settings
                    self._drop(link)
                self._console.say(f"Joining the run at {self._address}")
                self._workers.step_timeout_s = run.config.step_timeout
            self._pool.step()
            self._check_memory()
        elif self._connection.order:
            self._make_robot(*self._connection.order)
        return True

    def close(self) -> None:
        """Closes every actor's link, which tells the actor that the run has ended."""
        self._workers.close_robot()  # Its last rows need the session, which leaving would end.
        self._workers.selector.unregister(self._listener)
        self._listener.close()
        for link in list(self._links):
            self._drop(link)
        self._connection.close()
        if self._connection.has_ended:
            workers = self._workers
            workers.wait_until(
                lambda: not workers.running, "the environments to close", CLOSE_PATIENCE_S
            )

    def _claim_robot(self) -> None:
        if self._claim is None:
            self._claim = claim_robot(self._key.peer, len(self._pool))

    def _make_robot(self, data: bytes, code_fds: list[int]) -> None:
        if self._robot is None:
            self._claim_robot()
            self._console.say(f"Making the robot for the run at {self._address}")
            order, here = decode(data, MakeRobot), str(Path.cwd())
            find, flags = partial(moved_reference, {order.working_dir: here}), order.flags
            flags = replace(flags, env=find(flags.env), wrapper=list(map(find, flags.wrapper)))
            order = replace(order, flags=flags, working_dir=here)
            self._robot = self._workers.hold_robot(order, code_fds)
        if facts := self._robot.facts():
            self._connection.robot = encode(facts)

    def _assign(self) -> None:
        link, run = self._listener.accept(), self._connection.run
        if link is None:
            return
        assert run is not None
        moved = {run.working_dir: str(Path.cwd())} if self._moved is None else self._moved
        self._links.add(link)
        self._workers.selector.register(link, selectors.EVENT_READ, partial(self._drop, link))
        machine_id, is_placed = self._connection.machine, self._moved is not None
        assignment = Assignment(
            relocated(run, moved), self._address, str(self._key), machine_id, is_placed
        )
        link.send(assignment, self._connection.fds)

    def _drop(self, link: Link) -> None:
        self._links.remove(link)
        self._workers.selector.unregister(link)
        link.close()

    def _check_memory(self) -> None:
        if (now_s := time.monotonic()) < self._next_memory_check_s:
            return
        self._next_memory_check_s = now_s + _MEMORY_CHECK_EVERY_S
        running = {worker.pid: worker for worker in self._workers.running.values() if worker.pid}
        names = {pid: worker.name for pid, worker in running.items()}
        pids = ProcessTree().families(self._workers.server_pid, names)
        footprints = self._meter.measure(
            [
                Family(w.name, REMOTE_ACTOR, pid, pids[w.name], Stage.WARM in w.stage)
                for pid, w in running.items()
            ]
        )
        self._private_bytes = {each.family.name: each.private_bytes for each in footprints}
        match self._watch.check(now_s, footprints, sum(self._private_bytes.values())):
            case Culprit(family, reason):
                self._workers.kill(running[family.pid], reason, at_fault=True)
            case None:
                pass
            case news:
                self._console.say(news.text)


def connect(address: str, key: Key, actors: int, patience_s: float, console: Console) -> None:
    with (
        Workers(console) as workers,
        contextlib.closing(Relay(workers, console, address, key, patience_s=patience_s)) as relay,
    ):
        for index in range(actors):
            relay.add(f"actor {index}")
        while relay.step():
            pass
    console.say("The run has ended.")
