"""A local actor's sink, which writes rows to leased blocks and commits them to the learner."""

import math
import time
from collections.abc import Callable, Mapping

import msgpack

from ringrl.core.specs import Lease
from ringrl.core.system import heartbeat
from ringrl.protocol.actor_report import ActorReport
from ringrl.protocol.membership import Membership
from ringrl.protocol.messages import Commit, Grant
from ringrl.protocol.sockets import ActorSocket
from ringrl.protocol.wire import pack_table, unpack_table
from ringrl.shm.writer import RingWriter

COMMIT_EVERY_S = 0.25
"""The longest that a written row waits for its commit."""
_ASKS_PER_S, _LONGEST_ASK_S = 32, 2.0
"""Waiting actors repeat their commits, in case a grant was lost or the learner is new. Together
they repeat at this rate, but each one at most once in `COMMIT_EVERY_S`."""
_LEAST_EARLY_STEPS = 16
"""The fewest steps that are worth an early commit. A quota this small means that there are many
actors, and the others keep the learner busy while one waits."""
_RETRY_S = 0.02
_LAST_COMMIT_S = 0.5


class Sink:
    def __init__(
        self, membership: Membership, streams: int, *, shares_context: bool = False
    ) -> None:
        run = membership.run
        self.writer = RingWriter(membership.ring_fd, run.ring, run.env, run.replay, streams)
        self.steps, self._streams = 0, streams
        self._epoch = membership.epoch
        slots = run.config.streams / run.config.streams_per_actor
        self._ask_again_s = min(max(slots / _ASKS_PER_S, COMMIT_EVERY_S), _LONGEST_ASK_S)
        self._has_timers = not run.config.serial
        self._socket = ActorSocket(membership.endpoint, membership.wake_fd, shares_context)
        self._grant = Grant(learner_epoch=0, actor_epoch=0, limit=0, leases=b"", env_steps=0)
        self._awaits_grant = True
        self._linger_s = 0.0
        self.episodes: list[bytes] = []
        """The records of the finished episodes that the learner has not acknowledged."""
        self.report: Callable[[], ActorReport | None] = lambda: None
        self._pack = msgpack.Packer().pack
        self._committed_steps = 0
        self._committed_at_s: float | None = None
        """The time of the last commit, or None if that commit has yet to reach a learner."""

    @property
    def env_steps(self) -> int:
        """The run's step count in the latest grant."""
        return self._grant.env_steps

    @property
    def has_had_grant(self) -> bool:
        return self._grant.learner_epoch > 0

    @property
    def waitable(self) -> object:
        return self._socket.waitable

    def has_room(self, *, look: bool = False) -> bool:
        """Whether the learner allows one more step of every stream. `look` checks for a new grant
        even if there is room already."""
        return self._find_room(look) > 0

    def burst_steps(self) -> int:
        """The number of steps that every stream may take before the next call, or 0 if the actor
        must wait. A burst ends where a commit is due."""
        if (room := self._find_room(look=False)) <= 0:
            return 0
        if not self._has_timers:  # a burst also ends by the clock, which a serial run must ignore
            return 1
        left = min(self._grant.limit - self.steps, self._steps_until_halfway())
        return max(min(int(left // self._streams), room), 1)

    def count_episode(
        self, episode_return: float, info: Mapping[str, float], length: int = 1, env: int = 0
    ) -> None:
        self.episodes.append(self._pack((self.steps, episode_return, length, info, env)))

    def commit_if_due(self, *, waiting: bool) -> None:
        uncommitted = self.steps - self._committed_steps
        every_s = COMMIT_EVERY_S if uncommitted else self._ask_again_s
        if (
            self._committed_at_s is None
            or self.writer.needs_leases
            or (uncommitted and (waiting or self._steps_until_halfway() <= 0))
            or (self._has_timers and time.monotonic() - self._committed_at_s >= every_s)
        ):
            self._commit()

    def commit_again(self) -> None:
        """Resends the commit until a learner receives it."""
        self._committed_at_s = None

    def wait(self) -> None:
        self._socket.wait(_RETRY_S if self._committed_at_s is None else COMMIT_EVERY_S)

    def commit_last(self) -> None:
        self._commit()
        self._linger_s = _LAST_COMMIT_S

    def close(self) -> None:
        self._socket.close(self._linger_s)

    def _find_room(self, look: bool) -> int:
        # A grant answers a commit, so the socket is read only if one is awaited or needed.
        if not (look or self._awaits_grant) and (room := self._room()) > 0:
            return room
        for grant in self._socket.receive():
            is_current = grant.learner_epoch >= self._grant.learner_epoch
            if is_current and grant.actor_epoch == self._epoch:
                del self.episodes[: grant.episodes - self._grant.episodes]
                self._grant, self._awaits_grant = grant, False
                self.writer.hold(unpack_table(grant.leases, Lease))
        return self._room()

    def _room(self) -> int:
        """The number of steps of every stream that fit the leased blocks, or 0 at the limit."""
        return self.writer.steps_that_fit() if self.steps < self._grant.limit else 0

    def _steps_until_halfway(self) -> float:
        """An actor commits halfway to its limit, so that the next limit arrives in time. It does
        not while its last commit is unanswered, since the learner then has enough to do."""
        if self._awaits_grant:
            return math.inf
        if self._grant.commit_at is not None:
            return self._grant.commit_at - self.steps
        left, uncommitted = self._grant.limit - self.steps, self.steps - self._committed_steps
        return max((left - uncommitted) / 2, _LEAST_EARLY_STEPS - uncommitted)

    def _commit(self) -> None:
        progress, report = pack_table(self.writer.progress()), self.report()
        commit = Commit(
            self._epoch, self.steps, progress, self.episodes, self._grant.episodes, report
        )
        if self._socket.send(commit):
            self._awaits_grant = True
            self._committed_steps = self.steps
            self._committed_at_s = time.monotonic()
            if self.steps:
                heartbeat.reach(heartbeat.Stage.PRODUCTIVE)
        else:
            self._committed_at_s = None
