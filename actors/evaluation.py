"""Evaluation: greedy play over whole episodes, which writes nothing to the ring."""

import contextlib
import statistics
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ringrl.actors.matches import Match
from ringrl.actors.opponents import Opponent, PolicyOpponent
from ringrl.actors.playing import Player, environment_seeds
from ringrl.core.algorithm import Policy, Tunable
from ringrl.core.errors import RefusedError, RingrlWarning
from ringrl.core.events import mean_values
from ringrl.core.networks import load_weights, update_weights, weights_of
from ringrl.core.specs import first_difference, specs_of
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

AGAINST_BEST = "return_against_best"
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
                (episode_return, info), length = player.outcome(i), environments.episode_steps[i]
                returns.append(episode_return)
                on_episode(Played(episode_return, int(length), info, was_cut=not finished[i]))
            remaining -= counted
            show()
        if ended.any() or environments.has_stream_episodes:
            player.reset(ended)
    return returns


class Rivals(NamedTuple):
    """Whom the evaluator of a two-player game plays."""

    opponent: Opponent
    champion: Policy
    """A second policy of the run's kind, which holds the best weights so far."""


class Evaluator:
    """Plays the newest weights on request, and keeps the best policy so far in the run folder.

    The best policy is the one with the highest return. In a two-player game, a fixed opponent soon
    loses to every policy. There, a policy becomes the best unless it clearly loses a match against
    the best. A close match goes to the newer policy, which has had more training.
    """

    def __init__(
        self,
        membership: Membership,
        environments: Environments,
        policy: Policy,
        rivals: Rivals | None = None,
    ) -> None:
        run = self._run = membership.run
        self._supervisor, self._policy = membership.supervisor, policy
        history, first = run.replay.history, run.config.streams
        self._player = Player(environments, policy, history, first)
        self._champion = self._challenge = None
        if rivals:
            self._player = Match(environments, policy, history, rivals.opponent, first)
            self._champion = rivals.champion
            title_holder = PolicyOpponent(rivals.champion)
            self._challenge = Match(environments, policy, history, title_holder, first)
        self._weights = WeightsReader(membership.weights_fd, run.weights)
        seeds = environment_seeds(run.config, membership.epoch)[: environments.envs]
        self._first_seeds = dict.fromkeys([self._player, self._challenge], seeds)
        """Each player's seeds, until it has used them. Later evaluations go on to new episodes."""
        assert run.config.run_dir is not None
        self._best_path = HeldPath(run.config.run_dir, BEST_POLICY)
        self._best_return: float | None = None
        try:
            if self._best_path.exists():  # an earlier evaluator's best is the one to beat
                self._hold_best(read_policy(self._best_path, run.env))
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
        if (arrays := self._weights.read_newer()) is not None:
            update_weights(self._policy.network, arrays)
        for policy in (self._policy, self._champion):
            if request.settings and isinstance(policy, Tunable):
                policy.tune(**request.settings)
        if not (played := self._play(self._player, cancelled)):
            return None
        values = mean_values(
            episode_values(each.episode_return, each.length, each.info) for each in played
        )
        mean_return, goal, warning = values["return"], self._run.config.stop_return, None
        is_best = self._best_return is None or mean_return >= self._best_return
        if self._challenge and self._best_return is not None:
            if not (games := self._play(self._challenge, cancelled)):
                return None
            values[AGAINST_BEST] = statistics.fmean(game.episode_return for game in games)
            # A run that stops at its goal must keep the policy that reached it.
            has_reached_goal = goal is not None and mean_return >= goal
            is_best = has_reached_goal or not self._challenge.has_clearly_lost()
        env_steps, updates = self._weights.env_steps, self._weights.updates
        if is_best:
            weights = weights_of(self._policy.network)
            best = StoredPolicy.of_run(self._run, weights, env_steps, updates, mean_return)
            try:
                save_policy(self._best_path, best)
                self._hold_best(best)
            except OSError as error:
                warning = str(error)
        return Evaluation(env_steps, values, sum(each.was_cut for each in played), warning)

    def close(self) -> None:
        self._player.environments.close()

    def _play(self, player: Player, cancelled: Callable[[], bool]) -> list[Played]:
        """Plays one evaluation's episodes. The list is empty if play was cancelled."""
        config, played = self._run.config, list[Played]()
        play_episodes(
            player,
            config.eval_episodes,
            config.eval_max_steps,
            self._first_seeds.pop(player, None),
            self._weights.env_steps,
            cancelled,
            on_episode=played.append,
        )
        return played if len(played) == config.eval_episodes else []

    def _hold_best(self, best: StoredPolicy) -> None:
        if self._champion:
            if difference := first_difference(specs_of(best.weights), self._run.weights):
                raise RefusedError(f"{self._best_path} was trained with weights {difference}.")
            load_weights(self._champion.network, best.weights)
        self._best_return = best.mean_return
