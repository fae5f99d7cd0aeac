"""The acting loop: step, append to the ring, commit, and wait when the learner says so."""

import math
import time
from collections import deque

import numpy as np

from ringrl import pulse
from ringrl.actors.gym import numbers_in
from ringrl.actors.playing import Player, environment_seeds
from ringrl.actors.recording import record_reset, record_step
from ringrl.actors.vector import Environments
from ringrl.algorithm import Policy
from ringrl.networks import load_weights
from ringrl.protocol.membership import Membership
from ringrl.protocol.messages import Commit, Grant
from ringrl.protocol.sockets import ActorSocket
from ringrl.shm.layout import RECENT_EPISODES
from ringrl.shm.weights import WeightsReader
from ringrl.shm.writer import RingWriter

COMMIT_EVERY_S = 0.25
"""The longest that a slow environment's rows wait, and how often a waiting actor asks again."""
_RETRY_S = 0.02
_LAST_COMMIT_S = 0.5


class Actor:
    def __init__(self, membership: Membership, environments: Environments, policy: Policy) -> None:
        run = membership.run
        count = environments.count
        self._epoch = membership.epoch
        self._supervisor = membership.supervisor
        self._commit_every_s = math.inf if run.config.serial else COMMIT_EVERY_S
        self._seeds = environment_seeds(run.config, membership.epoch)
        self._player = Player(environments, policy, run.replay.history, membership.seat * count)
        self._writer = RingWriter(membership.ring_fd, run.ring, run.env, run.replay, count)
        self._weights = WeightsReader(membership.weights_fd, run.weights)
        self._socket = ActorSocket(membership.endpoint, membership.wake_fd)

        self.steps = 0
        self._grant = Grant(learner_epoch=0, actor_epoch=0, limit=0, leases=[], env_steps=0)
        self._has_reset = False
        self._linger_s = 0.0
        self._returns: list[float] = []
        self._infos: deque[dict[str, float]] = deque(maxlen=RECENT_EPISODES)
        self._committed_steps = 0
        self._committed_at_s: float | None = None
        """None until a learner has been reached."""

    def run(self) -> None:
        """Acts until the supervisor's link closes. It has nothing else to say to an actor."""
        assert self._supervisor is not None
        try:
            while not self._supervisor.readable():
                pulse.beat()
                if not self.step():
                    self._socket.wait(_RETRY_S if self._committed_at_s is None else COMMIT_EVERY_S)
        except Exception:
            self._commit()  # what happened before the environment failed is still true
            self._linger_s = _LAST_COMMIT_S
            raise

    def step(self) -> bool:
        """One step of every environment, if the learner allows it. Never waits."""
        self._take_grants()
        allowed = self.steps < self._grant.limit and self._writer.has_room() and self._has_weights()
        if allowed:
            self._advance()
        if self._is_commit_due(waiting=not allowed):
            self._commit()
        return allowed

    def close(self) -> None:
        self._socket.close(self._linger_s)
        self._player.environments.close()

    def _take_grants(self) -> None:
        for grant in self._socket.receive():
            is_current = grant.learner_epoch >= self._grant.learner_epoch
            if is_current and grant.actor_epoch == self._epoch:
                self._grant = grant
                self._writer.hold(grant.leases)

    def _has_weights(self) -> bool:
        if (arrays := self._weights.read_newer()) is not None:
            load_weights(self._player.policy.network, arrays)
        return self._weights.version > 0

    def _advance(self) -> None:
        player, environments = self._player, self._player.environments
        if not self._has_reset:
            everything = np.ones(environments.count, bool)
            player.reset(everything, self._seeds)
            record_reset(self._writer, environments, everything)
            self._has_reset = True
            return
        decision, ended = player.step(self._grant.env_steps, evaluation=False)
        record_step(self._writer, environments, decision)
        self.steps += environments.count
        if ended.any():
            self._returns += environments.episode_returns[ended].tolist()
            self._infos.extend(numbers_in(environments.infos[i]) for i in np.flatnonzero(ended))
            player.reset(ended)
            record_reset(self._writer, environments, ended)

    def _is_commit_due(self, waiting: bool) -> bool:
        if self._committed_at_s is None or self._writer.needs_leases:
            return True
        uncommitted = self.steps - self._committed_steps
        # Halfway to the limit, so that the next one arrives before this one is reached.
        if uncommitted and (waiting or uncommitted >= self._grant.limit - self.steps):
            return True
        return time.monotonic() - self._committed_at_s >= self._commit_every_s

    def _commit(self) -> None:
        commit = Commit(
            self._epoch, self.steps, self._writer.progress(), self._returns, [*self._infos]
        )
        if self._socket.send(commit):
            self._returns = []
            self._infos.clear()
            self._committed_steps = self.steps
            self._committed_at_s = time.monotonic()
            if self.steps:
                pulse.reach(pulse.Stage.FRUITFUL)
        else:
            self._committed_at_s = None
