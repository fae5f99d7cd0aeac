"""`--serial`: the same learner, actors and evaluator, stepped in turn in one process.

Nothing that they do depends on the clock, so a seed fixes the result bit for bit. Evaluating and
saving do not change the result either. They read weights that no actor sees, and the evaluator
draws its random numbers as if it had a process of its own.
"""

import contextlib
import copy
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import cast

from ringrl.core.config import WHOLE_RUN, Flags
from ringrl.core.system import global_generators, libc
from ringrl.core.system.process_tree import descendants, end_descendants
from ringrl.core.system.signals import StopSignals
from ringrl.core.user_code import generators
from ringrl.learner.learner import Learner
from ringrl.learner.supervisor_client import REPORT_EVERY_S
from ringrl.protocol.membership import Membership
from ringrl.protocol.messages import Evaluate, Progress
from ringrl.protocol.wire import Message
from ringrl.reporting.console import Console
from ringrl.supervisor import roles
from ringrl.supervisor.jobs import MakeRobot, Probe
from ringrl.supervisor.live_run import LiveRun, live_run
from ringrl.supervisor.monitor import Monitor
from ringrl.supervisor.processes.footprint import Family
from ringrl.supervisor.supervisor import wait_for_callbacks

_MEASURE_EVERY_S = 2.0


class _OwnGenerators:
    """A second state for the global generators, so that evaluation does not change training."""

    def __init__(self) -> None:
        self._state = global_generators.get_state()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with global_generators.preserved(), generators.keeping_shared():
            global_generators.set_state(self._state)
            yield
            self._state = global_generators.get_state()


def call_here(job: Probe | MakeRobot, result: type[Message], purpose: str) -> Message:
    assert not isinstance(job, MakeRobot)
    return cast(Message, roles.perform(job))


def run_serially(
    flags: Flags,
    console: Console,
    signals: StopSignals,
    on_start: Callable[[LiveRun], object] = lambda run: None,
    *,
    has_callbacks: bool = False,
) -> None:
    libc.adopt_orphans()
    try:
        with live_run(flags, call_here, console, signals, has_callbacks=has_callbacks) as run:
            on_start(run)
            _run_in_turns(run)
            wait_for_callbacks(run)
    finally:
        end_descendants()  # a simulator may have started processes


def _run_in_turns(run: LiveRun) -> None:
    config, monitor, subscriber = run.spec.config, run.monitor, run.monitor.subscriber

    def take_report(report: object) -> None:
        if isinstance(report, Progress):
            run.take_progress(report)
        else:
            monitor.take(report)

    def is_interrupted() -> bool:
        return run.signals.received is not None

    def evaluate() -> None:
        learner.publish()
        request = Evaluate(subscriber.adjustments.settings)
        with evaluation_generators.in_use():
            evaluation = evaluator.evaluate(request, is_interrupted)
        if evaluation is not None:
            monitor.take(evaluation)

    def membership(slot: int = 0) -> Membership:
        return Membership(
            run=run.spec,
            epoch=monitor.take_epoch(),
            slot=slot,
            endpoint="inproc://learner",
            ring_fd=run.ring_fd,
            weights_fd=run.weights_fd,
            results_fd=run.results_fd,
            adjustments=subscriber.adjustments,
            episodes=copy.deepcopy(monitor.training.counts),
        )

    with contextlib.ExitStack() as stack:
        learner = stack.enter_context(Learner(membership(), take_report))
        actors = [
            stack.enter_context(contextlib.closing(roles.make_actor(membership(slot))))
            for slot in range(config.actors)
        ]
        # The evaluator's epoch is taken even if there is none, as a resume's seeds follow epochs.
        evaluating = replace(membership(), weights_fd=cast(int, run.results_fd))
        if config.eval_every:
            evaluation_generators = _OwnGenerators()
            with evaluation_generators.in_use():
                evaluator = roles.make_evaluator(evaluating)
            stack.callback(evaluator.close)
        training = roles.make_training(learner, run.spec, stack)

        next_report_s = next_measuring_s = 0.0
        adjustments = subscriber.adjustments
        try:
            while not learner.finished and not run.should_stop():
                for actor in actors:
                    actor.step()
                training.step()
                if monitor.evaluations.begin(learner.env_steps, learner.updates):
                    evaluate()
                if (now_s := time.monotonic()) >= next_measuring_s:
                    next_measuring_s = now_s + _MEASURE_EVERY_S
                    _measure(monitor)
                if now_s >= next_report_s:
                    next_report_s = now_s + REPORT_EVERY_S
                    run.take_progress(learner.progress())
                    monitor.tick()
                subscriber.catch_up(is_interrupted)  # waiting makes a callback act at a fixed step
                if subscriber.adjustments is not adjustments:
                    adjustments = subscriber.adjustments
                    learner.adjust(adjustments)
                    for actor in actors:
                        actor.adjust(adjustments)
            learner.end()
            run.take_progress(learner.progress())
            run.should_stop()
            is_whole = run.reached in WHOLE_RUN and not is_interrupted()
            if is_whole and monitor.evaluations.begin_last(learner.env_steps, learner.updates):
                evaluate()
        finally:
            monitor.progress = learner.progress()
        _measure(monitor)


def _measure(monitor: Monitor) -> None:
    pid = os.getpid()
    monitor.measure([Family("supervisor", "supervisor", pid, [pid, *descendants(pid)])])
