"""The supervisor: holds the memory, starts the other processes, watches them and ends them."""

import shlex
import time

from ringrl.config import Flags
from ringrl.launcher.console import Console
from ringrl.launcher.door import Door
from ringrl.launcher.jobs import TakePart
from ringrl.launcher.live_run import LiveRun, live_run
from ringrl.launcher.plan import make_plan
from ringrl.launcher.signals import StopSignals
from ringrl.launcher.workers import Workers
from ringrl.protocol.messages import (
    ACTOR,
    EVALUATOR,
    LEARNER,
    Evaluate,
    Evaluation,
    Progress,
    Roster,
    Stop,
)

_POLL_S = 0.25
_LEARNER_PATIENCE_S = 30.0
CLOSE_PATIENCE_S = 3.0
"""How long environments get to close before their processes are killed."""


def supervise(flags: Flags, console: Console, signals: StopSignals, *, own_actors: bool) -> None:
    with Workers(console) as workers:
        plan = make_plan(flags, workers.call, own_actors=own_actors)
        with live_run(plan, console, signals) as run:
            actors = run.spec.config.actors if own_actors else 0
            Supervisor(run, workers, console, actors).run()


class Supervisor:
    def __init__(self, run: LiveRun, workers: Workers, console: Console, own_actors: int) -> None:
        self._run = run
        self._monitor = run.monitor
        self._workers = workers
        self._console = console
        self._own_actors = own_actors
        self._door = Door(run, workers.sockets_dir, workers.selector, own_actors, self._take_report)
        self._told_roster: Roster | None = None
        self._evaluating = False
        self._last_step_s = time.monotonic()

    def run(self) -> None:
        self._start_processes()
        try:
            while not self._run.should_stop():
                self._workers.poll(_POLL_S)
                self._step()
            self._monitor.measure_memory()
            self._stop_learner()
        finally:
            self._door.close()
        self._workers.wait_until(
            lambda: not self._workers.running, "the environments to close", CLOSE_PATIENCE_S
        )

    def _start_processes(self) -> None:
        address = self._door.address
        self._workers.start(LEARNER, TakePart(address, LEARNER))
        for seat in range(self._own_actors):
            self._workers.start(f"{ACTOR} {seat}", TakePart(address, ACTOR, seat))
        if self._run.spec.config.eval_every:
            self._workers.start(EVALUATOR, TakePart(address, EVALUATOR))
        self._run.folder.publish_address(address)
        if not self._own_actors:
            self._console.say(f"Actors join with: {self._join_command()}")

    def _step(self) -> None:
        self._check_processes()
        actors = self._door.members(ACTOR)
        self._monitor.actor_pids = [actor.pid for actor in actors]
        # Sent until it gets through: the learner may not have joined yet, or may be busy.
        roster = self._door.roster()
        if roster != self._told_roster and self._door.tell(LEARNER, roster):
            self._told_roster = roster

        progress = self._monitor.progress
        is_free = not self._evaluating and self._door.members(EVALUATOR)
        if is_free and self._monitor.begin_evaluation(progress.env_steps, progress.updates):
            self._evaluating = self._door.tell(EVALUATOR, Evaluate())

        purpose = "the actors' next step" if actors else f"actors: {self._join_command()}"
        self._console.waiting(purpose, time.monotonic() - self._last_step_s)
        self._monitor.tick()

    def _check_processes(self) -> None:
        for worker in self._workers.ended:
            # A learner that has met its stop criterion ends by itself, and its report says so.
            is_done = worker.name == LEARNER and worker.exit_code == 0 and worker.outcome
            if not is_done and self._run.signals.received is None:
                raise worker.failure()

    def _take_report(self, report: Progress | Evaluation) -> None:
        if isinstance(report, Evaluation):
            self._evaluating = False
            self._monitor.take_evaluation(report)
            return
        before = self._monitor.progress
        if (report.env_steps, report.updates) != (before.env_steps, before.updates):
            self._last_step_s = time.monotonic()
        self._monitor.progress = report

    def _stop_learner(self) -> None:
        told = False

        def has_stopped() -> bool:
            nonlocal told
            told = told or self._door.tell(LEARNER, Stop())
            # Its link closes only after its last report has been read.
            return LEARNER not in self._workers.running and not self._door.members(LEARNER)

        self._workers.wait_until(has_stopped, "the learner's last update", _LEARNER_PATIENCE_S)

    def _join_command(self) -> str:
        return shlex.join(["ringrl", "actor", "--run-dir", str(self._run.folder.path)])
