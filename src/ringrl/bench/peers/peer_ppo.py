"""Trains the PPO of rejax, Stable-Baselines3 and SBX."""

import math
import statistics
import time
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch

from ringrl.bench.cases import CARTPOLE, PPO_WORK
from ringrl.bench.peers.peer_training import PACKAGES, SB3, SBX, quiet
from ringrl.bench.timing import calls_per_s
from ringrl.protocol.episodes import RECENT_EPISODES

REJAX = "rejax"
_REJAX_ROLLOUTS = 8
"""The rollouts in one compiled call. rejax would put the whole run into one."""


def installed_peers() -> list[str]:
    packages = {REJAX: "rejax"} | {name: PACKAGES[name] for name in (SB3, SBX)}
    return [name for name, package in packages.items() if find_spec(package)]


class RejaxTurns:
    """rejax steps gymnax's CartPole inside the same compiled program as its updates."""

    def __init__(self) -> None:
        jax, work = import_module("jax"), PPO_WORK
        algorithm = import_module("rejax").PPO.create(
            env=CARTPOLE,
            num_envs=work.envs,
            num_steps=work.rollout_steps // work.envs,
            num_epochs=work.epochs,
            num_minibatches=work.minibatches,
            agent_kwargs={"activation": "relu", "hidden_layer_sizes": work.hidden},
        )

        def iterate(state: Any) -> Any:
            step = lambda _, state: algorithm.train_iteration(state)  # noqa: E731
            return jax.lax.fori_loop(0, _REJAX_ROLLOUTS, step, state)

        self._iterate, self._wait = jax.jit(iterate), jax.block_until_ready
        self._state = algorithm.init_state(jax.random.PRNGKey(0))
        for _ in range(2):  # the first call's results may have other types, and compile again
            self._learn()

    def steps_per_s(self, time_s: float, threads: int) -> float:
        return _REJAX_ROLLOUTS * PPO_WORK.rollout_steps * calls_per_s(self._learn, time_s)

    def _learn(self) -> None:
        self._state = self._wait(self._iterate(self._state))


class BaselinesTurns:
    """Stable-Baselines3 and SBX get the same NumPy vector of CartPoles as ringrl does."""

    def __init__(self, peer: str) -> None:
        work = PPO_WORK
        network: dict[str, Any] = {"net_arch": list(work.hidden)}
        if peer == SB3:
            network |= {"activation_fn": torch.nn.ReLU, "optimizer_kwargs": {"fused": True}}
        else:
            network["activation_fn"] = import_module("flax.linen").relu
        self._model = quiet(
            import_module(PACKAGES[peer]).PPO(
                "MlpPolicy",
                _as_vec_env(gymnasium.make_vec(CARTPOLE, work.envs)),
                n_steps=work.rollout_steps // work.envs,
                batch_size=work.batch_size,
                n_epochs=work.epochs,
                policy_kwargs=network,
                device="cpu",
            )
        )
        self._model.learn(2 * work.rollout_steps)

    def steps_per_s(self, time_s: float, threads: int) -> float:
        torch.set_num_threads(threads)
        return PPO_WORK.rollout_steps * calls_per_s(self._learn, time_s)

    def _learn(self) -> None:
        self._model.learn(PPO_WORK.rollout_steps, reset_num_timesteps=False)


def _as_vec_env(vector: Any) -> Any:
    """Wraps a Gymnasium vector as thinly as possible. It is only good for timing: a step that
    resets counts as a step, which favours the peer."""
    from stable_baselines3.common.vec_env import VecEnv

    infos = [{} for _ in range(vector.num_envs)]  # type: ignore[var-annotated]

    def step_wait(env: Any) -> tuple[Any, ...]:
        observations, rewards, terminated, truncated, _ = vector.step(env.actions)
        return observations, np.array(rewards), terminated | truncated, infos

    members = dict.fromkeys(VecEnv.__abstractmethods__, lambda *_: [None]) | {
        "reset": lambda _: vector.reset(seed=0)[0],
        "step_async": lambda env, actions: setattr(env, "actions", actions),
        "step_wait": step_wait,
    }
    spaces = vector.single_observation_space, vector.single_action_space
    return type("Vector", (VecEnv,), members)(vector.num_envs, *spaces)


class Recipe(NamedTuple):
    envs: int
    normalizes: bool
    settings: dict[str, Any]


def ppo_learns(
    peer: str, make: Any, recipe: Recipe, score: float, most_s: float
) -> tuple[int, float]:
    """Trains until the last 20 training episodes average `score`, or for `most_s` seconds. Returns
    the steps taken and that mean return."""
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    until_s, mean_return = time.monotonic() + most_s, -math.inf
    torch.set_num_threads(1)  # more are slower for these small networks
    envs = make_vec_env(make, recipe.envs, seed=0)
    options = {"seed": 0, "device": "cpu", **recipe.settings}
    if recipe.normalizes:
        envs = VecNormalize(envs, gamma=recipe.settings["gamma"])
    model = quiet(import_module(PACKAGES[peer]).PPO("MlpPolicy", envs, **options))
    while mean_return < score and time.monotonic() < until_s:
        model.learn(1, reset_num_timesteps=False)
        if len(recent := list(model.ep_info_buffer)[-RECENT_EPISODES:]) == RECENT_EPISODES:
            mean_return = statistics.fmean(episode["r"] for episode in recent)
    return model.num_timesteps, mean_return
