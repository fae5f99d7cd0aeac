"""`ringrl eval`: a run's stored policy, played greedily."""

import contextlib
import statistics
from dataclasses import replace
from typing import Any

import torch

from ringrl.actors.evaluation import play_episodes
from ringrl.actors.playing import Player, environment_seeds, seed_process
from ringrl.actors.sources import find_env
from ringrl.algorithms.registry import find_algorithm
from ringrl.config import RunConfig
from ringrl.errors import RefusedError
from ringrl.launcher.config_file import read_config
from ringrl.launcher.run_folder import CONFIG, RunFolder
from ringrl.networks import load_weights
from ringrl.policy_file import BEST_POLICY, FINAL_POLICY, read_policy

_UNUSED_EPOCH = 0  # a run's begin at 1, so these episodes are new to the policy


def play(folder: RunFolder, episodes: int, which: str | None, seed: int | None) -> dict[str, Any]:
    """`which` is "best" or "final". By default it is the best, if the run evaluated any."""
    folder.require_started()
    try:
        config = RunConfig(**read_config(folder.path / CONFIG))
    except TypeError as error:
        raise RefusedError(f"{folder.path / CONFIG} is not a run's whole config: {error}") from None
    if seed is not None:
        config = replace(config, seed=seed)
    which = which or ("best" if (folder.path / BEST_POLICY).exists() else "final")
    path = folder.path / (BEST_POLICY if which == "best" else FINAL_POLICY)
    if not path.exists():
        raise RefusedError(
            f"There is no {path}. A run writes {FINAL_POLICY} with each checkpoint, and "
            f"{BEST_POLICY} if it has --eval-every."
        )

    torch.set_num_threads(1)
    seeds = environment_seeds(config, _UNUSED_EPOCH)[:episodes]
    seed_process(seeds[0])
    source = find_env(config.env, config.env_kwargs, config.set, config.max_episode_steps)
    with contextlib.closing(source.make(len(seeds))) as environments:
        env = environments.spec
        stored = read_policy(path, env)
        algorithm = find_algorithm(config.algo, config.set, env)
        policy = algorithm.make_policy(env, seeds[0])
        try:
            load_weights(policy.network, stored.weights)
        except RuntimeError as error:
            raise RefusedError(f"{path} does not match the network in {CONFIG}: {error}") from None
        player = Player(environments, policy, algorithm.replay_spec(env).history)
        returns = play_episodes(player, episodes, config.eval_max_steps, seeds, stored.env_steps)
    return {
        "mean_return": statistics.fmean(returns),
        "returns": returns,
        "policy": which,
        "env_steps": stored.env_steps,
    }
