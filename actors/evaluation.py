"""Evaluation: greedy play over whole episodes, which writes nothing to the ring."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ringrl.actors.playing import Player, environment_seeds
from ringrl.core.algorithm import Policy, Tunable
from ringrl.core.errors import RefusedError, RingrlWarning
from ringrl.core.events import mean_values
from ringrl.core.networks import update_weights, weights_of
from ringrl.core.system import heartbeat
from ringrl.core.system.files import HeldPath
from ringrl.envs.batched import Environments
from ringrl.protocol.episodes import episode_values
from ringrl.protocol.link import ClosedError
from ringrl.protocol.membership import Membership
from ringrl.protocol.messages import Evaluate, Evaluation
from ringrl.shm.weights import WeightsReader
from ringrl.storage.damage import set_aside
from ringrl.storage.policy_file import BEST_POLICY, StoredPolicy, read_policy, save_policy

_IDLE_BEAT_S = 0.25


class Played(NamedTuple):
    episode_return: float
    length: int
    info: Mapping[str, float]
    was_cut: bool
    """Whether `max_steps` ended the episode before the environment did."""


def play_episodes(
    player: Player,
    episodes: int,
    max_steps: int,
    seeds: list[int] | None,
    env_steps: int,
    cancelled: Callable[[], bool] = lambda: False,
    show: Callable[[], None] = lambda: None,
    on_episode: Callable[[Played], object] = lambda episode: None,
) -> list[float]:
    """Plays `episodes` episodes of at most `max_steps` steps, and returns their returns. The list
    is shorter if play is cancelled. `show` is called at each observation."""
    environments = player.environments
    # Each environment plays a fixed number. Taking the first to end would favour short episodes.
    remaining = np.bincount(np.arange(episodes) % environments.envs, minlength=environments.envs)
    returns: list[float] = []
    player.reset_all(seeds)
    while remaining.any() and not cancelled():
        show()
        _, finished = player.step(env_steps, evaluation=True)
        ended = finished | (environments.episode_steps >= max_steps)
        if ended.any():
            counted = ended & (remaining > 0)
            for i in np.flatnonzero(counted).tolist():
                returns.append(environments.episode_returns.item(i))
                length, info = environments.episode_steps.item(i), environments.infos[i]
                on_episode(Played(returns[-1], length, info, was_cut=not finished[i]))
            remaining -= counted
            show()
        if ended.any() or environments.has_stream_episodes:
            player.reset(ended)
    return returns


class Evaluator:
    """Plays the newest weights on request, and keeps the best policy so far in the run folder."""

    def __init__(self, membership: Membership, environments: Environments, policy: Policy) -> None:
        run = self._run = membership.run
        self._supervisor = membership.supervisor
        self._player = Player(environments, policy, run.replay.history, run.config.streams)
        self._weights = WeightsReader(membership.weights_fd, run.weights)
        self._seeds: list[int] | None = environment_seeds(run.config, membership.epoch)[
            : environments.envs
        ]
        assert run.config.run_dir is not None
        self._best_path = HeldPath(run.config.run_dir, BEST_POLICY)
        self._best_return: float | None = None
        try:
            if self._best_path.exists():  # an earlier evaluator's score is the one to beat
                self._best_return = read_policy(self._best_path, run.env).mean_return
        except RefusedError as error:
            aside = set_aside(self._best_path).name
            text = f"{error} It is kept as {aside}, and the next evaluation picks a new one."
            warnings.warn(text, RingrlWarning, stacklevel=1)

    def run(self) -> None:
        assert self._supervisor is not None
        heartbeat.reach(heartbeat.Stage.PRODUCTIVE)  # an evaluator's failures must not end the run
        with contextlib.suppress(ClosedError):
            while True:
                heartbeat.beat()
                if self._supervisor.readable(_IDLE_BEAT_S):
                    request = self._supervisor.receive(Evaluate)
                    # During an evaluation, the link becomes readable only if the run ends.
                    if evaluation := self.evaluate(request, self._supervisor.readable):
                        self._supervisor.send(evaluation)

    def evaluate(self, request: Evaluate, cancelled: Callable[[], bool]) -> Evaluation | None:
        config, policy = self._run.config, self._player.policy
        if (arrays := self._weights.read_newer()) is not None:
            update_weights(policy.network, arrays)
        if request.settings and isinstance(policy, Tunable):
            policy.tune(**request.settings)
        env_steps, updates = self._weights.env_steps, self._weights.updates
        played: list[Played] = []
        play_episodes(
            self._player,
            config.eval_episodes,
            config.eval_max_steps,
            self._seeds,
            env_steps,
            cancelled,
            on_episode=played.append,
        )
        if len(played) < config.eval_episodes:
            return None
        self._seeds = None  # later evaluations go on to new episodes
        values = mean_values(
            episode_values(each.episode_return, each.length, each.info) for each in played
        )
        mean_return, warning = values["return"], None
        if self._best_return is None or mean_return >= self._best_return:
            weights = weights_of(policy.network)
            best = StoredPolicy.of_run(self._run, weights, env_steps, updates, mean_return)
            try:
                save_policy(self._best_path, best)
                self._best_return = mean_return
            except OSError as error:
                warning = str(error)
        return Evaluation(env_steps, values, sum(each.was_cut for each in played), warning)

    def close(self) -> None:
        self._player.environments.close()
