"""Evaluates a stored policy over whole episodes, for `ringrl.evaluate` and `ringrl eval`."""

import contextlib
import math
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import gymnasium

from ringrl.accel.greedy import GreedyPolicy
from ringrl.actors.evaluation import Played, play_episodes
from ringrl.actors.matches import Match
from ringrl.actors.opponents import Opponent, find_opponent, stored_opponent
from ringrl.actors.playing import Player, environment_seeds, seed_process
from ringrl.actors.stored_run import StoredRun
from ringrl.api.arguments import AnyPath, Arguments, Factory
from ringrl.api.trained_policy import TrainedPolicy
from ringrl.core.algorithm import Policy
from ringrl.core.config import HUMAN, NO_ENV, Flags
from ringrl.core.errors import RefusedError, RingrlWarning
from ringrl.core.events import count_results, mean_values
from ringrl.core.specs import first_difference
from ringrl.core.system import global_generators
from ringrl.core.user_code import generators, pickled_arguments
from ringrl.core.user_code.loading import with_absolute_path
from ringrl.core.user_code.moved_code import is_missing, is_same_code
from ringrl.envs import registrations
from ringrl.envs.batched import Environments
from ringrl.envs.interfaces import host
from ringrl.envs.sources import EnvFlags, EnvSource
from ringrl.envs.wrappers import layers
from ringrl.storage.portable_flags import WITHHELD
from ringrl.storage.run_folder import RunFolder

_UNUSED_EPOCH = 0  # A run's epochs begin at 1, so the policy has not trained on these seeds.


def evaluate(
    policy: TrainedPolicy | AnyPath,
    env: Factory | gymnasium.Env[Any, Any] | None = None,
    episodes: int = 10,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    wrapper: Factory | Sequence[Factory] | None = None,
    max_episode_steps: int | None = None,
    eval_max_steps: int | None = None,
    seed: int | None = None,
    opponent: TrainedPolicy | Factory | AnyPath | None = None,
) -> dict[str, Any]:
    """Plays greedy episodes in this process.

    Returns the dict that `ringrl eval --json` prints: "mean_return", "returns", "lengths" and more.

    Args:
        policy: the result of `load_policy`, a run, a run's folder or a policy's file.
        env: an id, a class or a factory, to which the run's wrappers are applied. It may also be an
            environment instance, which is used as it is and left open. The default is the run's
            evaluation environment.
        seed: selects the episodes. It and the other keywords default to the run's values.
        opponent: in a two-player game, "random", a function of (observation, mask), or anything
            that `policy` may be. The policy plays both seats in turn, and the result also has
            "wins", "draws" and "losses".
    """
    if not isinstance(policy, TrainedPolicy):
        policy = TrainedPolicy(StoredRun(policy))
    is_made = hasattr(env, "action_space") and not isinstance(env, type)
    if is_made and (env_kwargs or wrapper):
        raise RefusedError("env_kwargs and wrapper need an id, a class or a factory for env.")
    arguments = Arguments()
    given = arguments.parse(
        {"env": None if is_made else env, "env_kwargs": env_kwargs, "wrapper": wrapper}
        | {"max_episode_steps": max_episode_steps, "eval_max_steps": eval_max_steps}
        | {"seed": seed, "eval_episodes": episodes}
        | {"eval_opponent": opponent._run.path if isinstance(opponent, TrainedPolicy) else opponent}
    )
    with pickled_arguments.providing(arguments.objects), global_generators.preserved():
        evaluation = Evaluation(policy._run, given, in_script=True)
        with evaluation.borrowing(env) if is_made else evaluation.making() as environments:
            rival = None
            if isinstance(opponent, TrainedPolicy):
                rival = stored_opponent(opponent._run, policy._run.stored.env, opponent._policy)
            greedy = evaluation.greedy(policy._policy, policy._may_compile)
            return evaluation.play(evaluation.player(environments, greedy, policy._history, rival))


class Evaluation:
    def __init__(self, run: StoredRun, given: Flags, *, in_script: bool = False) -> None:
        """`given` holds `eval_episodes`, and any flags that override the run's."""
        self._run, self._episodes = run, given["eval_episodes"]
        self._in_script, self._given = in_script, given
        self._flags = _flags_to_play(run, given, in_script)
        config = replace(run.config, seed=given.get("seed", run.config.seed))
        self.seeds = environment_seeds(config, _UNUSED_EPOCH)[: self._episodes]
        self.opponent: str | None = given.get("eval_opponent", run.config.eval_opponent)
        if self.opponent == HUMAN:
            del self.seeds[1:]  # A person plays one game at a time.
        self.played: list[Played] = []
        seed_process(self.seeds[0])

    @contextlib.contextmanager
    def making(self, *, rendering: bool = False) -> Iterator[Environments]:
        flags, config = self._complete_flags(), self._run.config
        self._refuse_a_second_robot(flags)
        source = EnvSource(flags, evaluation=True)
        # Importing the user's modules may have reseeded the generators.
        seed_process(self.seeds[0])
        if not self._in_script:  # A calling script's own generators must not be changed.
            generators.reseed_shared(self.seeds[0])
        # The run may still be live, so start after its environments' indices.
        first_index = config.streams + config.envs_per_actor
        count = 1 if rendering else len(self.seeds)
        with contextlib.closing(source.make(count, first_index, rendering=rendering)) as made:
            source.script_state()
            yield self._checked(made)

    @contextlib.contextmanager
    def borrowing(self, env: Any) -> Iterator[Environments]:
        """Adapts an environment that the caller made, and leaves it open afterwards."""
        present = {type(layer).__name__ for layer in layers(env)}
        names = [wrapper.rpartition(":")[2].partition("#")[0] for wrapper in self._flags.wrapper]
        if absent := [name for name in names if name not in present and name[0].isupper()]:
            _warn(
                f"The run was trained with the wrapper {absent[0]}, which this environment lacks."
            )
        limit, stack = self._flags.max_episode_steps, self._run.stored.env.frame_stack
        environments = host(lambda: env, 1, limit, 0, stack)
        try:
            yield self._checked(environments)
        finally:
            environments.release()

    def greedy(self, policy: Policy, may_compile: bool) -> GreedyPolicy:
        """A real-time environment would not wait for the policy to be compiled in mid-episode."""
        return GreedyPolicy(policy, may_compile and not self._run.config.real_time)

    def player(
        self,
        environments: Environments,
        policy: Policy,
        history: int,
        opponent: Opponent | None = None,
    ) -> Player:
        """Seats the policy, in a two-player game across from `opponent` or the one named."""
        if self.opponent is None:
            return Player(environments, policy, history)
        if name := pickled_arguments.name_if_missing(self.opponent):
            raise RefusedError(
                f"This run's opponent ({name}) was given from Python, and a run's folder stores no "
                "code. Pass opponent= to ringrl.evaluate, or on the command line --opponent."
            )
        opponent = opponent or find_opponent(self.opponent, self._run.stored.env, self.seeds[0])
        return Match(environments, policy, history, opponent)

    def play(
        self,
        player: Player,
        show: Callable[[], None] = lambda: None,
        cancelled: Callable[[], bool] = lambda: False,
        on_episode: Callable[[Played], None] | None = None,
    ) -> dict[str, Any]:
        """Returns the results of the episodes that ended. If play was cancelled before any did,
        the mean return is NaN."""
        stored, most = self._run.stored, self._flags.eval_max_steps
        seeds = self.seeds[: player.environments.envs]

        def keep(episode: Played) -> None:
            if not cancelled():  # A person who leaves a game has not lost it.
                self.played.append(episode)
                if on_episode:
                    on_episode(episode)

        play_episodes(
            player,
            self._episodes,
            most,
            seeds,
            stored.env_steps,
            cancelled=cancelled,
            show=show,
            on_episode=keep,
        )
        returns = [episode.episode_return for episode in self.played]
        if cut := sum(episode.was_cut for episode in self.played):
            _warn(
                f"{cut} of {len(returns)} episodes were cut at --eval-max-steps {most}, so their "
                "returns are partial. Raise the limit to let them finish."
            )
        means = mean_values(episode.info for episode in self.played)
        result = {
            "mean_return": statistics.fmean(returns or [math.nan]),
            "returns": returns,
            "lengths": [episode.length for episode in self.played],
            "cut_episodes": cut,
            "episode_info": means,
            "policy": self._run.which,
            "env_steps": stored.env_steps,
        }
        if self.opponent is None:
            return result
        return result | {"opponent": self.opponent} | count_results(means, len(returns))

    def _complete_flags(self) -> EnvFlags:
        """Returns the flags with their code located. Refuses what the user has yet to supply."""
        run, flags = self._run, self._flags
        if flags.env == NO_ENV and run.folder is None:
            raise RefusedError(
                f"{run.path} does not name an environment. Pass --env, or env= to ringrl.evaluate."
            )
        if "env" not in self._given:
            flags = replace(flags, env=run.usable("env", flags.env))
        if "wrapper" not in self._given:
            flags = replace(flags, wrapper=[run.usable("wrapper", each) for each in flags.wrapper])
        if names := [name for name, value in flags.env_kwargs.items() if value == WITHHELD]:
            raise RefusedError(
                f"{run.path} lacks the environment's {', '.join(names)}, since text may be a path "
                "or a secret. Pass it in --env-kwargs, or env_kwargs= to ringrl.evaluate. Training "
                "with --show-kwarg NAME stores it in the file."
            )
        needed = {"env": [flags.env], "env_kwargs": flags.env_kwargs.values()}
        for key, values in (needed | {"wrapper": flags.wrapper}).items():
            for name in filter(None, map(pickled_arguments.name_if_missing, values)):
                raise RefusedError(
                    f"This run's {key} ({name}) was given from Python, and a run's folder stores "
                    f"no code or objects. Pass {key}= to ringrl.evaluate, or on the command line "
                    f"--{key.replace('_', '-')} {'JSON' if 'kwargs' in key else 'FILE.py:NAME'}."
                )
        return flags

    def _refuse_a_second_robot(self, flags: EnvFlags) -> None:
        config = self._run.config
        is_same_env = flags.env == config.env or is_same_code(flags.env, config.env)
        stored = {key: value for key, value in config.env_kwargs.items() if value != WITHHELD}
        is_robot = is_same_env and all(flags.env_kwargs.get(k) == v for k, v in stored.items())
        if config.real_time and is_robot:
            RunFolder(self._run.path.parent).require_robot_free()

    def _checked(self, environments: Environments) -> Environments:
        trained, seen = self._run.stored.env, self._run.as_policy_sees
        environments.spec = replace(environments.spec, action_repeat=trained.action_repeat)
        now = replace(environments.spec, has_action_masks=trained.has_action_masks)
        if difference := first_difference(*(seen(spec).spaces() for spec in (trained, now))):
            raise RefusedError(f"{self._run.path} was trained with {difference}.")
        environments.match_masks_of(trained)
        return environments


def _flags_to_play(stored: StoredRun, given: Flags, in_script: bool) -> EnvFlags:
    run = EnvFlags.of(stored.config)
    env = with_absolute_path(given["env"]) if "env" in given else None
    # The run's own environment keeps its arguments when the user says where its code is now.
    for key in ("env", "eval_env"):
        old = getattr(run, key) or ""
        if env and is_same_code(old, env) and (stored.folder is None or is_missing(old)):
            run = replace(run, **dict[str, Any]({key: env}))
    base = run if env == run.env else run.for_evaluation()
    flags = replace(base, eval_env=env, eval_env_kwargs=given.get("env_kwargs")).for_evaluation()
    changes = {
        k: given[k] for k in ("wrapper", "max_episode_steps", "eval_max_steps") if k in given
    }

    def is_overruled(key: str, stored: str) -> bool:
        name = key.removeprefix(registrations.PREFIX)
        if not in_script:
            return env is not None and env.endswith(f":{name}")
        is_wanted = env is not None or not registrations.is_stored_whole(stored)
        return is_wanted and name in gymnasium.registry

    state = {key: text for key, text in run.script_state.items() if not is_overruled(key, text)}
    return replace(flags, script_state=state, **changes)


def _warn(text: str) -> None:
    warnings.warn(text, RingrlWarning, stacklevel=4)
