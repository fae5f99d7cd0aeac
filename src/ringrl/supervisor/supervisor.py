"""The supervisor holds a run's memory, and starts, watches and ends its other processes."""

import contextlib
import os
import selectors
import signal
import time
from collections.abc import Callable

from ringrl.core.config import WHOLE_RUN
from ringrl.core.errors import RingrlError
from ringrl.core.quantities import format_duration
from ringrl.core.system import libc, machine
from ringrl.core.system.heartbeat import ROBOT_PATIENCE_S, Stage
from ringrl.core.system.process_tree import ProcessTree
from ringrl.core.system.signals import Interrupted
from ringrl.protocol.link import Link
from ringrl.protocol.messages import (
    ACTOR,
    EVALUATOR,
    GATEWAY,
    LEARNER,
    RAY_DRIVER,
    SAVER,
    Evaluate,
    Evaluation,
    LiveActors,
    Pause,
    Progress,
    SaveNow,
    Stop,
)
from ringrl.protocol.remote_messages import RunEnded
from ringrl.reporting.console import Console
from ringrl.shm.snapshot import SnapshotMemory
from ringrl.supervisor.hosts.robot_orders import join_command
from ringrl.supervisor.jobs import RunRole
from ringrl.supervisor.live_run import LiveRun
from ringrl.supervisor.processes.footprint import Family
from ringrl.supervisor.processes.held_robot import ROBOT_NAME
from ringrl.supervisor.processes.memory_watch import Culprit, Growing, MemoryWatch, Outsider
from ringrl.supervisor.processes.worker_pool import WorkerPool
from ringrl.supervisor.processes.workers import CLOSE_PATIENCE_S, Workers
from ringrl.supervisor.rendezvous import Member, Rendezvous, Report

_POLL_S = 0.1
_MEASURE_EVERY_S, _MEASURE_AT_LEAST_EVERY_S = 0.5, 2.0
_MEASURING_TIME_FRACTION = 0.02
_LAST_EVALUATION_S, _ONLY_EVALUATION_S, _LAST_EVALUATION_FRACTION = 10.0, 60.0, 0.1
"""A finished run waits `_LAST_EVALUATION_S` for its last evaluation, or `_ONLY_EVALUATION_S` if it
has had no other. A long run waits for the given fraction of its duration, if that is more."""
_LONGEST_ERROR = 2000
_HOST_LOST = "The program's training loop ended with an error, or was killed."


def wait_for_callbacks(run: LiveRun) -> None:
    """Call it before the summary is written, since a callback that is behind may yet ask to
    stop."""
    run.monitor.subscriber.catch_up(lambda: run.signals.received is not None)
    if run.monitor.subscriber.wants_stop:
        run.reached = "callback"


class Supervisor:
    def __init__(self, run: LiveRun, workers: Workers, console: Console, own_actors: int) -> None:
        config = run.spec.config
        self._run = run
        self._monitor = run.monitor
        self._workers = workers
        self._console = console
        self._own_actors = own_actors
        self._needs_external_actors = run.monitor.plan.data.has_actors and not own_actors
        self._rendezvous = Rendezvous(run, workers, own_actors, self._take_report)
        self._pool = WorkerPool(workers, console, self._note_restart)
        assert run.snapshot_fd is not None
        self._snapshot = SnapshotMemory(run.snapshot_fd)
        self._is_on_last_try = self._has_updated = False
        self._watch = MemoryWatch(run.budget_bytes, config.memory_limit, machine.free_memory)
        self._told_live_actors: LiveActors | None = None
        self._told_pause: tuple[list[Member], bool] = [], False
        self._told_to_stop: list[Member] = []
        self._stopped_robot: list[Member] = []
        self._busy_evaluator: list[Member] = []
        self._began_s = self._last_step_s = time.monotonic()
        self._next_measuring_s = 0.0
        self._has_warned_host = False
        self._measured_pids: list[int | None] = []

    @property
    def address(self) -> str:
        return self._rendezvous.address

    def run(self) -> None:
        self._add_workers()
        if link := self._monitor.subscriber.link:
            self._workers.selector.register(
                link, selectors.EVENT_READ, lambda: self._exchange_with_subscriber(link)
            )
        failure: str | None = "its supervisor met an unexpected error."
        try:
            try:
                while not self._run.should_stop():
                    self._step()
                    self._workers.poll(_POLL_S)
            except RingrlError:
                with contextlib.suppress(RingrlError):  # the first failure is the one to report
                    self._stop_learner()
                raise
            self._stop_learner()
            self._finish_evaluating()
            failure = self._monitor.progress.checkpoint_failure
        except RingrlError as error:
            failure = str(error)[-_LONGEST_ERROR:]
            raise
        except Interrupted:
            failure = None
            raise
        finally:
            self._workers.stop_robot()
            self._rendezvous.tell(GATEWAY, RunEnded(failure))
            self._rendezvous.close()
        self._workers.wait_until(
            lambda: not self._workers.running, "the environments to close", CLOSE_PATIENCE_S
        )
        wait_for_callbacks(self._run)

    def _exchange_with_subscriber(self, link: Link) -> None:
        self._monitor.subscriber.exchange()
        if self._monitor.subscriber.link is None:
            self._workers.selector.unregister(link)

    def _note_restart(self, name: str, role: str, reason: str) -> None:
        self._monitor.count_restart(name, role, reason)
        if role != LEARNER:
            return
        # Hide the snapshot only once. A learner that is killed on its last try leaves a new one.
        is_last_try = self._pool.is_on_last_try(name)
        if is_last_try and not self._is_on_last_try:
            self._snapshot.set_hidden(True)
            self._console.warn(
                "Two learners in a row have failed with no progress, so their state may be the "
                "cause. The next goes back to the last checkpoint, or else to the actors' weights."
            )
        self._is_on_last_try = is_last_try

    def _add_workers(self) -> None:
        address = self._rendezvous.address
        if self._run.host_pid is None:
            self._pool.add(LEARNER, RunRole(address, LEARNER))
        for slot in range(self._own_actors):
            self._pool.add(f"{ACTOR} {slot}", RunRole(address, ACTOR, slot))
        if self._run.spec.config.eval_every:
            self._pool.add(EVALUATOR, RunRole(address, EVALUATOR))
        if self._run.listening_fd is not None:
            self._pool.add(GATEWAY, RunRole(address, GATEWAY))
        if self._run.spec.config.ray_address:
            self._pool.add(RAY_DRIVER, RunRole(address, RAY_DRIVER))
        self._run.folder.publish_address(address)
        if self._needs_external_actors or self._run.listening_fd is not None:
            self._console.say(f"Actors join with: {self._join_command()}")

    def _step(self) -> None:
        self._pool.step()
        if self._run.host_pid and self._rendezvous.has_lost(LEARNER):
            raise RingrlError(_HOST_LOST)
        # The list is resent until it gets through. A new learner takes an epoch, which changes the
        # message, so it gets the list too.
        live_actors = self._rendezvous.live_actors()
        self._monitor.training.recent.follow(live_actors)
        if live_actors != self._told_live_actors and self._rendezvous.tell(LEARNER, live_actors):
            self._told_live_actors = live_actors

        subscriber, progress = self._monitor.subscriber, self._monitor.progress
        if self._monitor.store_adjustments():
            self._rendezvous.send_adjustments()
        pause = self._rendezvous.members(LEARNER), subscriber.is_behind
        if pause != self._told_pause and self._rendezvous.tell(LEARNER, Pause(pause[1])):
            self._told_pause = pause
        self._evaluate_if(self._monitor.evaluations.begin)

        if subscriber.is_behind:
            purpose = "the callbacks to catch up"
        elif not self._rendezvous.members(LEARNER) or not progress.is_serving:
            purpose = "the learner to start"
        elif self._rendezvous.members(ACTOR) or not self._needs_external_actors:
            purpose = "the next step or update"
        else:
            by_ray = "those that Ray places, or " if self._run.spec.config.ray_address else ""
            purpose = f"actors: {by_ray}{self._join_command()}"
        self._console.waiting(purpose, time.monotonic() - self._last_step_s)
        self._watch_memory()
        self._monitor.tick()
        subscriber.exchange()

    def _evaluate_if(self, is_due: Callable[[int, int], bool]) -> bool:
        """Requests an evaluation if one is due. Returns False if no evaluator is free."""
        progress, evaluator = self._monitor.progress, self._rendezvous.members(EVALUATOR)
        if not evaluator or evaluator == self._busy_evaluator:
            return False
        request = Evaluate(self._monitor.subscriber.adjustments.settings)
        if is_due(progress.env_steps, progress.updates):
            self._busy_evaluator = evaluator if self._rendezvous.tell(EVALUATOR, request) else []
        return True

    def _finish_evaluating(self) -> None:
        """Waits a while for the last evaluation, if the run has used its whole budget."""
        evaluations, subscriber = self._monitor.evaluations, self._monitor.subscriber
        if self._run.reached not in WHOLE_RUN and not self._run.host_pid:
            return
        is_last_begun = False

        def is_done() -> bool:
            nonlocal is_last_begun
            subscriber.exchange()
            is_stopped = self._run.signals.received is not None or subscriber.wants_stop
            if is_stopped or not self._workers.has_running(EVALUATOR):
                return True
            is_last_begun = is_last_begun or self._evaluate_if(evaluations.begin_last)
            return is_last_begun and not evaluations.is_under_way

        least_s = _ONLY_EVALUATION_S if evaluations.best_return is None else _LAST_EVALUATION_S
        patience_s = max(least_s, _LAST_EVALUATION_FRACTION * (time.monotonic() - self._began_s))
        purpose = f"the last evaluation, for up to {format_duration(patience_s)}; Ctrl-C skips it"
        self._workers.wait_until(is_done, purpose, patience_s)

    def _watch_memory(self) -> None:
        now_s, spent_s = time.monotonic(), time.process_time()
        pids = [worker.pid for worker in self._workers.running.values()]
        if now_s < self._next_measuring_s and pids == self._measured_pids:
            return
        self._measured_pids = pids
        libc.return_freed_memory()  # saving a policy, for one, leaves a freed copy of the weights
        footprints = self._monitor.measure(self._families(), self._snapshot.reserved_bytes)
        wait_s = (time.process_time() - spent_s) / _MEASURING_TIME_FRACTION
        self._next_measuring_s = now_s + min(
            max(wait_s, _MEASURE_EVERY_S), _MEASURE_AT_LEAST_EVERY_S
        )
        if any(worker.ended_because for worker in self._workers.running.values()):
            return  # a worker is being ended, which will free memory
        match self._watch.check(now_s, footprints, self._monitor.memory_bytes):
            case Growing(text):
                self._console.warn(text)
            case Outsider(text):
                self._console.warn(f"{text} Saving a checkpoint.")
                self._rendezvous.tell(LEARNER, SaveNow())
            case Culprit(family, reason) if family.pid == self._run.host_pid:
                if not self._has_warned_host:
                    self._has_warned_host = self._rendezvous.tell(LEARNER, SaveNow())
                    self._console.warn(
                        f"This program {reason}. Nothing can replace it, so a checkpoint is saved."
                    )
            case Culprit(family, reason) if family.role == LEARNER:
                self._workers.retire(self._workers.running[family.name], reason)
            case Culprit(family, reason) if family.name in self._workers.running:
                self._workers.kill(self._workers.running[family.name], reason, at_fault=True)
            case Culprit(family, reason):
                self._console.warn(f"Ending the {family.name} process. It {reason}.")
                self._monitor.count_restart(family.name, family.role, f"{reason}.")
                with contextlib.suppress(ProcessLookupError):
                    # Its `ringrl actor` command restarts it, unless it is a robot, which closes.
                    is_robot = self._run.spec.config.real_time and family.role == ACTOR
                    os.kill(family.pid, signal.SIGTERM if is_robot else signal.SIGKILL)

    def _families(self) -> list[Family]:
        tree, server = ProcessTree(), self._workers.server_pid
        started = {worker.pid: worker for worker in self._workers.running.values() if worker.pid}
        pids = tree.families(server, {pid: worker.name for pid, worker in started.items()})
        families = [
            Family("supervisor", "supervisor", os.getpid(), [os.getpid()]),
            Family("fork server", "fork_server", server, [server, *pids[None]]),
        ]
        for pid, worker in started.items():
            is_warm = Stage.WARM in worker.stage
            families.append(Family(worker.name, worker.role, pid, pids[worker.name], is_warm))
        for tracker in self._monitor.sinks.trackers:
            if tracker.pid:
                families.append(
                    Family(tracker.name, "tracker", tracker.pid, tree.family(tracker.pid))
                )
        if host := self._run.host_pid:
            is_warm = self._monitor.progress.updates > 0
            families.append(Family(LEARNER, LEARNER, host, [host], is_warm))
        for member in self._rendezvous.members(ACTOR):
            # An external actor in another PID namespace has the pid 0 here.
            if member.slot >= self._own_actors and member.pid and not member.is_remote:
                name, family = f"{ACTOR} {member.slot}", tree.family(member.pid)
                families.append(Family(name, ACTOR, member.pid, family, member.has_settled))
        return families

    def _take_report(self, report: Report) -> None:
        if isinstance(report, Progress):
            before = self._monitor.progress
            if (report.env_steps, report.updates) != (before.env_steps, before.updates):
                self._last_step_s = time.monotonic()
            self._has_updated |= report.updates > before.updates
            self._run.take_progress(report)
            return
        if isinstance(report, Stop):
            self._stop_robot()
        if isinstance(report, Evaluation):
            self._busy_evaluator = []
        self._monitor.take(report)

    def _stop_robot(self) -> None:
        """No step limit holds a robot back, so it is told. A signal also reaches a long reset."""
        self._pool.dismiss(ROBOT_NAME)
        self._workers.stop_robot()
        robot = self._rendezvous.members(ACTOR)
        if robot != self._stopped_robot and self._rendezvous.tell(ACTOR, Stop()):
            self._stopped_robot = robot

    def _has_robot_stopped(self) -> bool:
        """Whether the robot stands still, and the learner has all the steps that it will get."""
        self._stop_robot()
        robot, monitor = self._rendezvous.members(ACTOR), self._monitor
        if monitor.progress.is_last or not self._rendezvous.members(LEARNER):
            return True
        return all(monitor.actors.has_stopped(member.epoch) for member in robot)

    def _stop_learner(self) -> None:
        """Has the learner save a last checkpoint. If the learner dies first, its successor
        saves."""
        self._pool.dismiss_all_but(LEARNER)
        if self._run.spec.config.real_time:
            self._workers.wait_until(
                self._has_robot_stopped, "the robot's last steps", ROBOT_PATIENCE_S
            )

        def is_done() -> bool:
            learner = self._rendezvous.members(LEARNER)
            if self._monitor.progress.is_last or (self._pool.is_empty and not learner):
                return True
            self._pool.step()
            if learner != self._told_to_stop and self._rendezvous.tell(LEARNER, Stop()):
                self._told_to_stop = learner
            return False

        self._workers.wait_until(is_done, "the last checkpoint; a second Ctrl-C ends the run now")
        if self._has_updated and not self._monitor.progress.is_last:
            self._save_snapshot()
            if self._run.host_pid:
                raise RingrlError(_HOST_LOST)

    def _save_snapshot(self) -> None:
        """Saves the snapshot of a learner that gets no successor: a user's own loop, or a learner
        on which the run gave up.

        A learner's last try runs with the snapshot hidden. If that try failed before it took a
        snapshot, the hidden one was not to blame, and is saved. If the try did take one, then
        training itself leads to the failure, as divergence does, and the last checkpoint is the
        better one to resume from.
        """
        if self._is_on_last_try and not self._snapshot.is_hidden:
            return
        self._snapshot.set_hidden(False)
        if self._snapshot.is_empty:
            return
        worker = self._workers.start(SAVER, RunRole(self.address, SAVER))
        self._workers.wait_until(
            lambda: worker.exit_code is not None,
            "a checkpoint of the learner's last snapshot",
        )
        if worker.exit_code:
            self._console.warn(f"The learner's last snapshot was not saved. {worker.failure()}")

    def _join_command(self) -> str:
        return join_command(self._run.folder, self._run.listening_fd)
