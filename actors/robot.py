"""The actor of a `--real-time` run, whose environment keeps its own clock and may be hardware.

Invariants:
1. The first reset comes only once the policy is compiled and has the run's weights.
2. From then on, nothing between two steps waits, compiles or does unbounded work. Rows go to a
   backlog, and a few of them move on to the sink after each step.
3. Once asked to stop, the actor takes no further step or reset, and closes the environment first.

It all happens in one thread, since a second could hold Python's lock when a step is due.
"""

import contextlib
import gc
import signal
import time
import warnings
from collections import deque
from collections.abc import Mapping

import numpy as np

from ringrl.accel.capture import stop_capturing
from ringrl.actors.actor import Actor
from ringrl.actors.backlog import Backlog
from ringrl.actors.persistent_sink import PersistentSink
from ringrl.actors.rehearsal import rehearse_policy, rehearse_writing
from ringrl.actors.sink import Sink
from ringrl.actors.step_clock import StepClock
from ringrl.core.algorithm import Policy
from ringrl.core.errors import RingrlError, RingrlWarning
from ringrl.core.spaces import Array
from ringrl.core.specs import backlog_rows
from ringrl.core.system import libc
from ringrl.envs.gym import GymEnvironments
from ringrl.protocol.actor_report import ActorReport
from ringrl.protocol.membership import Membership
from ringrl.protocol.messages import Stop
from ringrl.shm.codec import FIRST
from ringrl.shm.writer import ROWS_PER_STEP

_FORWARDING_FRACTION = 0.02
"""A backlog is worked off for this fraction of each period, beyond the rows of the step itself."""
_STEP_PATIENCE_S, _LAST_ROWS_PATIENCE_S = 1.0, 2.0
_ONE_STREAM = np.zeros(1, np.int64)


class _Interrupted(BaseException):
    """Ends a step or a reset that outlasts a request to stop, as Ctrl-C would in a script."""


class RobotActor(Actor):
    def __init__(
        self,
        membership: Membership,
        environments: GymEnvironments,
        policy: Policy,
        sink: Sink | PersistentSink,
    ) -> None:
        run = self._run = membership.run
        record = sink.writer.record
        rows = backlog_rows(run.config.actor_buffer, record.itemsize)
        self._backlog = Backlog(record, rows, run.replay.past)
        self._episodes: deque[tuple[int, float, Mapping[str, float], int]] = deque(maxlen=rows)
        """The ended episodes, each after the number of rows that must leave the backlog first."""
        self._clock = StepClock()
        environments.time_calls(self._clock.timing)
        super().__init__(membership, environments, policy, sink, self._backlog)
        self._steps = self._forwarded_steps = self._lost_steps = 0
        self._first_env_steps: int | None = None
        """The run's steps before this actor's. It is None until the learner has answered."""
        self._has_lost_session = self._must_stop = self._is_leaving = self._is_closed = False
        self._is_pressed = self._has_put_off_weights = False
        if isinstance(sink, PersistentSink):
            sink.on_lost_session = self._lose_session

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._leave)
        signal.signal(signal.SIGALRM, self._interrupt)
        rehearse_policy(self._player.policy, self._run.env, self._run.replay.history)
        rehearse_writing(self._run)
        stop_capturing()
        libc.keep_freed_memory()
        gc.collect()
        gc.freeze()  # A later collection then has only new objects to look at.
        self._clock.take_priority()
        try:
            with contextlib.suppress(_Interrupted):
                while not self._is_leaving and self.take_turn():
                    pass
        finally:
            self._must_stop = True
        if self._is_leaving:  # An ordinary exit would say that the run has ended.
            raise RingrlError("It was asked to end.")

    def step(self) -> bool:
        """Takes one step, unless the run has yet to begin or is over."""
        if not self._has_reset:
            self._forward()
        is_acting = self._may_act() and self._first_env_steps is not None and self._has_weights()
        if is_acting:
            self._take_burst(1)
        elif not self._may_act():
            self._close_environment()
        self._forward()
        return is_acting or (len(self._backlog) > 0 and self._sink.has_room())

    def close(self) -> None:
        """Closes the environment at once, and then gives the waiting rows a moment to leave."""
        try:
            self._close_environment()
        finally:
            with contextlib.suppress(RingrlError):
                self._hand_over_last_rows()
            self._sink.close()

    def _has_weights(self) -> bool:
        """New weights wait a step if the last one had a slow chore, such as a commit."""
        may_wait = self._is_pressed and not self._has_put_off_weights and self._weights.version > 0
        self._has_put_off_weights = may_wait
        return may_wait or super()._has_weights()

    def _may_act(self) -> bool:
        is_told = isinstance(self._sink, PersistentSink) and self._sink.must_stop
        return not (self._must_stop or is_told or self._has_all_steps())

    def _has_all_steps(self) -> bool:
        budget, first = self._run.config.steps, self._first_env_steps
        return budget is not None and first is not None and first + self._steps >= budget

    def _count_steps(self, steps: int) -> None:
        self._steps += steps

    def _count_episode(
        self, episode_return: float, info: Mapping[str, float], length: int, env: int
    ) -> None:
        self._rows.flush()
        self._episodes.append((self._backlog.rows_in, episode_return, info, length))

    def _reset(self, ended: Array) -> None:
        # A reset may wait long for a person, so the episode that has ended is committed before it.
        self._forward(commits=True)
        if self._may_act():
            super()._reset(ended)

    def _forward(self, *, commits: bool = False) -> None:
        backlog, sink = self._backlog, self._sink
        until_s = time.monotonic() + _FORWARDING_FRACTION * self._clock.period_s
        rows, has_room = 0, sink.has_room()
        if sink.has_had_grant:
            self._count_lost_steps()
        while has_room and (len(backlog) or self._episodes):
            if len(backlog):
                words, flags = backlog.pop()
                sink.writer.extend(words, flags, _ONE_STREAM)
                is_step = not flags.item() & FIRST
                sink.steps, self._forwarded_steps = (
                    sink.steps + is_step,
                    self._forwarded_steps + is_step,
                )
            if self._episodes and self._episodes[0][0] <= backlog.rows_out:
                sink.count_episode(*self._episodes.popleft()[1:])
            rows += 1
            if not len(backlog) or (rows >= ROWS_PER_STEP and time.monotonic() >= until_s):
                break
            has_room = sink.has_room()
        if commits:
            sink.commit_again()
        sink.commit_if_due(waiting=not has_room)
        self._is_pressed = time.monotonic() >= until_s

    def _lose_session(self) -> None:
        self._has_lost_session = True
        self._backlog.begin_again()

    def _count_lost_steps(self) -> None:
        """A session's first grant has the run's steps, which show what the session before lost."""
        if self._first_env_steps is None:
            self._first_env_steps = self._sink.env_steps
        elif self._has_lost_session:
            stored = self._sink.env_steps - self._first_env_steps
            self._lost_steps, self._has_lost_session = max(self._forwarded_steps - stored, 0), False

    def _report(self) -> ActorReport:
        backlog = self._backlog
        has_stopped = self._is_closed and not len(backlog) and not self._episodes
        return ActorReport(
            actor=self._epoch,
            overridden_steps=self._overridden_steps,
            waiting_steps=backlog.waiting_steps,
            dropped_steps=backlog.dropped_steps + self._lost_steps,
            times=self._clock.times(),
            has_all_steps=self._has_all_steps(),
            has_stopped=has_stopped,
        )

    def _take_message(self, message: object) -> None:
        if isinstance(message, Stop):
            self._must_stop = True
        else:
            super()._take_message(message)

    def _leave(self, *_: object) -> None:
        if not self._is_leaving:
            self._must_stop = self._is_leaving = True
            signal.setitimer(signal.ITIMER_REAL, _STEP_PATIENCE_S)

    def _interrupt(self, *_: object) -> None:
        if self._clock.is_inside:
            raise _Interrupted

    def _close_environment(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._sink.commit_again()
            self._player.environments.close()

    def _are_steps_stored(self) -> bool:
        """Whether the learner has confirmed every step that was not dropped."""
        stored = self._sink.env_steps - (self._first_env_steps or 0)
        return not len(self._backlog) and stored + self._lost_steps >= self._forwarded_steps

    def _hand_over_last_rows(self) -> None:
        """Waits for the learner's answer. Otherwise the news of this process's end could overtake
        its last commit, which the learner would then ignore."""
        deadline_s = time.monotonic() + _LAST_ROWS_PATIENCE_S
        while not self._are_steps_stored() and time.monotonic() < deadline_s:
            self._forward(commits=not len(self._backlog))
            if not (len(self._backlog) and self._sink.has_room()):
                time.sleep(0.01)
            self._forward()
        self._sink.commit_last()
        if lost := self._backlog.waiting_steps:
            text = f"The robot's last {lost:,} steps never reached the learner, and are dropped."
            warnings.warn(text, RingrlWarning, stacklevel=1)
