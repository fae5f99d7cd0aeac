"""`--serial`: the same learner, actors and evaluator, stepped in turn in this one process.

Nothing that they do depends on the clock, so a seed fixes the result bit for bit.
"""

import contextlib
import itertools
import time
from typing import cast

from ringrl import libc
from ringrl.config import Flags
from ringrl.launcher import roles
from ringrl.launcher.console import Console
from ringrl.launcher.jobs import Job
from ringrl.launcher.live_run import LiveRun, live_run
from ringrl.launcher.plan import make_plan
from ringrl.launcher.process_tree import end_descendants
from ringrl.launcher.signals import StopSignals
from ringrl.learner.learner import REPORT_EVERY_S, Learner
from ringrl.protocol.membership import Membership
from ringrl.protocol.wire import Message


def call_here(name: str, job: Job, result: type[Message], purpose: str) -> Message:
    return cast(Message, roles.perform(job))


def run_serially(flags: Flags, console: Console, signals: StopSignals) -> None:
    libc.adopt_orphans()
    try:
        with live_run(make_plan(flags, call_here), console, signals) as run:
            _step_in_turn(run)
    finally:
        end_descendants()  # whatever a simulator started


def _step_in_turn(run: LiveRun) -> None:
    config, monitor = run.spec.config, run.monitor
    epochs = itertools.count(1)

    def membership(seat: int = 0) -> Membership:
        return Membership(
            run=run.spec,
            epoch=next(epochs),
            seat=seat,
            endpoint="inproc://learner",
            ring_fd=run.ring_fd,
            weights_fd=run.weights_fd,
        )

    with contextlib.ExitStack() as stack:
        learner = stack.enter_context(Learner(membership()))
        actors = [
            stack.enter_context(contextlib.closing(roles.make_actor(membership(seat))))
            for seat in range(config.actors)
        ]
        if config.eval_every:
            evaluator = stack.enter_context(contextlib.closing(roles.make_evaluator(membership())))
        training = roles.make_training(learner, run.spec)

        next_report_s = 0.0
        try:
            while not learner.finished and not run.should_stop():
                for actor in actors:
                    actor.step()
                training.step()
                if monitor.begin_evaluation(learner.env_steps, learner.updates):
                    training.publish()
                    monitor.take_evaluation(evaluator.evaluate())
                if time.monotonic() >= next_report_s:
                    next_report_s = time.monotonic() + REPORT_EVERY_S
                    monitor.progress = learner.progress()
                    monitor.tick()
            training.publish()
        finally:
            monitor.progress = learner.progress()
        monitor.measure_memory()
        run.should_stop()
