"""The acting loop: step, append to the ring, commit, and wait at the learner's step limit."""

import time
import warnings
from collections.abc import Mapping

from ringrl.actors.backlog import Backlog
from ringrl.actors.playing import Player, environment_seeds
from ringrl.actors.remote_sink import RemoteSink
from ringrl.actors.rows import RowMaker
from ringrl.actors.sink import Sink
from ringrl.core.algorithm import Policy, Tunable
from ringrl.core.errors import RingrlWarning
from ringrl.core.networks import WeightsLoader
from ringrl.core.spaces import Array
from ringrl.core.system import heartbeat
from ringrl.envs.batched import Environments
from ringrl.protocol.actor_report import ActorReport
from ringrl.protocol.adjustments import Adjustments
from ringrl.protocol.link import ClosedError
from ringrl.protocol.membership import Membership
from ringrl.protocol.messages import NewLearner, Stop
from ringrl.shm.weights import WeightsReader

OVERRIDDEN_SHARE = "overridden_share"
"""An episode's fraction of overridden steps is reported from an actor's first override on."""
_CHECK_EVERY_S = 0.01
"""The interval between checks of the supervisor's link, and the longest between checks for grants
and weights. A check at every step would slow a fast environment."""


class Actor:
    def __init__(
        self,
        membership: Membership,
        environments: Environments,
        policy: Policy,
        sink: Sink | RemoteSink,
        backlog: Backlog | None = None,
    ) -> None:
        """Rows go to `backlog` if there is one, and otherwise straight to the sink."""
        run, count = membership.run, environments.count
        self._supervisor = membership.supervisor
        self._epoch = membership.epoch
        self._seeds = environment_seeds(run.config, membership.epoch)
        self._player = Player(
            environments,
            policy,
            run.replay.history,
            membership.slot * count,
            is_real_time=run.config.real_time,
        )
        self._weights = WeightsReader(membership.weights_fd, run.weights)
        self._loader = WeightsLoader(policy.network)
        self._sink = sink
        self._rows = RowMaker(sink.writer if backlog is None else backlog, environments, run.replay)
        self._overridden_steps = 0
        self._episode_overrides = [0] * environments.envs
        sink.report = self._report
        self._has_reset = False
        self._next_check_s = 0.0
        self._adjusted = Adjustments()
        self.adjust(membership.adjustments)
        if isinstance(sink, RemoteSink):
            sink.on_adjustments = self.adjust

    @property
    def steps(self) -> int:
        return self._sink.steps

    def run(self) -> None:
        try:
            while self.take_turn():
                pass
        except Exception:
            self._sink.commit_last()  # the steps before the environment failed are still valid
            raise

    def take_turn(self) -> bool:
        """Steps or waits. Returns False once the supervisor's link has closed."""
        assert self._supervisor is not None
        heartbeat.beat()
        if (now_s := time.monotonic()) >= self._next_check_s:
            self._next_check_s = now_s + _CHECK_EVERY_S
            try:
                while self._supervisor.readable():
                    self._take_message(self._supervisor.receive(Adjustments, NewLearner, Stop))
            except ClosedError:
                return False
        if not self.step():
            self._sink.wait()
            self._next_check_s = 0.0
        return True

    def step(self) -> bool:
        """Takes a burst of steps if the learner allows any, and returns whether it did."""
        steps = self._sink.burst_steps()
        allowed = steps > 0 and self._has_weights()
        if allowed:
            self._take_burst(steps)
        self._sink.commit_if_due(waiting=not allowed)
        return allowed

    def adjust(self, adjustments: Adjustments) -> None:
        """Applies the settings and the calls that are new."""
        before = self._adjusted
        if adjustments.version <= before.version:
            return
        self._adjusted = adjustments
        if adjustments.settings != before.settings and isinstance(self._player.policy, Tunable):
            self._player.policy.tune(**adjustments.settings)
        if adjustments.forgotten_calls and not before.version:
            warnings.warn(
                "Callbacks have made too many calls to keep, so a new actor's environments get "
                "only the newer ones, with at least the latest call of each method.",
                RingrlWarning,
                stacklevel=1,
            )
        for call in adjustments.after(before.version).calls:
            call.apply(self._player.environments.call)

    def close(self) -> None:
        self._sink.close()
        self._player.environments.close()

    def _take_message(self, message: object) -> None:
        if isinstance(message, Adjustments):
            self.adjust(message)
        else:
            self._sink.commit_again()

    def _report(self) -> ActorReport | None:
        if not self._overridden_steps:
            return None
        return ActorReport(actor=self._epoch, overridden_steps=self._overridden_steps)

    def _has_weights(self) -> bool:
        if (arrays := self._weights.read_newer()) is not None:
            self._loader.load(arrays)
        return self._weights.version > 0

    def _take_burst(self, steps: int) -> None:
        until_s = time.monotonic() + _CHECK_EVERY_S
        try:
            for _ in range(steps):
                self._advance()
                if time.monotonic() >= until_s:
                    break
        finally:
            self._rows.flush()

    def _advance(self) -> None:
        player, environments, sink = self._player, self._player.environments, self._sink
        if not self._has_reset:
            self._rows.record_reset(player.reset_all(self._seeds))
            self._has_reset = True
            return
        decision, ended = player.step(sink.env_steps, evaluation=False)
        self._rows.record_step(decision)
        self._count_steps(player.steps_taken)
        if environments.overrides:
            self._overridden_steps += len(environments.overrides)
            for i in {stream // environments.agents for stream in environments.overrides}:
                self._episode_overrides[i] += 1
        if indices := ended.nonzero()[0].tolist():
            returns, lengths = environments.episode_returns, environments.episode_steps
            for i in indices:
                info, length = environments.infos[i], lengths.item(i)
                if self._overridden_steps:
                    info = {OVERRIDDEN_SHARE: self._episode_overrides[i] / length, **info}
                    self._episode_overrides[i] = 0
                self._count_episode(returns.item(i), info, length, i)
        if indices or environments.has_stream_episodes:
            self._reset(ended)

    def _count_steps(self, steps: int) -> None:
        self._sink.steps += steps

    def _count_episode(
        self, episode_return: float, info: Mapping[str, float], length: int, env: int
    ) -> None:
        self._sink.count_episode(episode_return, info, length, env)

    def _reset(self, ended: Array) -> None:
        self._rows.record_reset(self._player.reset(ended))
