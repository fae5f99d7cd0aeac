"""Trains with Stable-Baselines3, sb3-contrib and SBX, using 8 environments and fused Adam."""

import math
import statistics
import time
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import gymnasium
import torch
from torch import nn

from ringrl.bench.cases import CARTPOLE, Case
from ringrl.bench.timing import calls_per_s

SB3, SB3_CONTRIB, SBX = "Stable-Baselines3", "sb3-contrib", "SBX"

PACKAGES = {SB3: "stable_baselines3", SB3_CONTRIB: "sb3_contrib", SBX: "sbx"}
_ENVS, _SBX_SAC_ROUNDS = 8, 8
_LEARNING_STARTS = 96
_EVALUATE_EVERY, _EPISODES, _MOST_STEPS = 2_560, 20, 150_000


def peers_for(case: Case) -> list[str]:
    """Returns the installed peers that implement this case's agent and network."""
    names = (
        [SB3_CONTRIB] if case.algo == "qrdqn" else [SB3, SBX] if case.channels in (0, 32) else [SB3]
    )
    can_run = not case.channels or find_spec("cv2")
    return [name for name in names if can_run and find_spec(PACKAGES[name])]


class PeerTurns:
    def __init__(self, peer: str, case: Case, device: str) -> None:
        from stable_baselines3.common.env_util import make_atari_env, make_vec_env
        from stable_baselines3.common.vec_env import VecFrameStack

        network: dict[str, Any] = {"net_arch": list(case.hidden)}
        if case.channels:
            env: Any = VecFrameStack(make_atari_env(case.env, _ENVS, seed=0), 4)
        else:
            env = make_vec_env(case.env, _ENVS, seed=0)
        if peer == SBX:  # SBX compiles a whole burst of updates, so long bursts suit it
            rounds = 1 if case.channels else _SBX_SAC_ROUNDS if case.algo == "sac" else 32
        else:
            rounds = 1 if case.channels or case.algo == "sac" else 8
            network |= {"optimizer_class": torch.optim.Adam, "optimizer_kwargs": {"fused": True}}
            if case.channels:
                network |= {"net_arch": [], "features_extractor_class": _cnn_for(case)}
        if case.algo == "qrdqn":
            network["n_quantiles"] = case.settings["quantiles"]
        self._steps = rounds * _ENVS
        self._model = quiet(
            getattr(import_module(PACKAGES[peer]), case.algo.upper())(
                "CnnPolicy" if case.channels else "MlpPolicy",
                env,
                buffer_size=20_000,
                learning_starts=_LEARNING_STARTS,
                batch_size=case.batch_size,
                train_freq=rounds,
                gradient_steps=self._steps * case.samples_per_insert // case.batch_size,
                policy_kwargs=network,
                device=device,
            )
        )
        self._model.learn(_LEARNING_STARTS + 3 * self._steps)

    def steps_per_s(self, time_s: float, threads: int) -> float:
        torch.set_num_threads(threads)
        return self._steps * calls_per_s(self._learn, time_s)

    def close(self) -> None:
        self._model.env.close()

    def _learn(self) -> None:
        self._model.learn(self._steps, reset_num_timesteps=False)


def seconds_to_solve_cartpole(seed: int) -> float:
    """Times SB3's DQN with the settings of RL Baselines3 Zoo, without start-up and evaluations.
    A run that never solves the task counts with the time that it spent."""
    import stable_baselines3 as sb3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.utils import LinearSchedule

    torch.set_num_threads(1)
    model = quiet(
        sb3.DQN(
            "MlpPolicy",
            CARTPOLE,
            learning_rate=2.3e-3,
            batch_size=64,
            buffer_size=100_000,
            learning_starts=1_000,
            target_update_interval=10,
            train_freq=256,
            gradient_steps=128,
            policy_kwargs={"net_arch": [256, 256], "optimizer_kwargs": {"fused": True}},
            seed=seed,
            device="cpu",
        )
    )
    # The zoo's schedule spans 50,000 steps, but each call of `learn` runs fewer.
    epsilon = LinearSchedule(1.0, 0.04, 0.16)
    model.exploration_schedule = lambda _: epsilon(1 - model.num_timesteps / 50_000)
    tests, spent_s = make_vec_env(CARTPOLE, _EPISODES, seed=seed + 1), 0.0
    while model.num_timesteps < _MOST_STEPS:
        began_s = time.perf_counter()
        model.learn(_EVALUATE_EVERY, reset_num_timesteps=False)
        spent_s += time.perf_counter() - began_s
        if evaluate_policy(model, tests, _EPISODES)[0] >= gymnasium.spec(CARTPOLE).reward_threshold:
            break
    return spent_s


def sbx_learns(env: str, score: float, most_steps: int) -> tuple[int, float]:
    """Trains SBX's SAC, at one update a step, until its recent training episodes average `score`.
    Returns the steps taken and that mean return."""
    from stable_baselines3.common.env_util import make_vec_env

    burst, envs = _ENVS * _SBX_SAC_ROUNDS, make_vec_env(env, _ENVS, seed=0)
    options = {"train_freq": _SBX_SAC_ROUNDS, "gradient_steps": burst, "seed": 0}
    sac = import_module(PACKAGES[SBX]).SAC
    model = quiet(sac("MlpPolicy", envs, stats_window_size=_EPISODES, **options))
    mean_return = -math.inf
    while model.num_timesteps < most_steps and mean_return < score:
        model.learn(burst, reset_num_timesteps=False)
        if len(model.ep_info_buffer) == _EPISODES:
            mean_return = statistics.fmean(episode["r"] for episode in model.ep_info_buffer)
    return model.num_timesteps, mean_return


def quiet(model: Any) -> Any:
    from stable_baselines3.common.logger import Logger

    model.set_logger(Logger(None, []))  # the default logger makes a folder for each call of `learn`
    return model


def _cnn_for(case: Case) -> type:
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    width, (features,) = case.channels, case.hidden

    class Cnn(BaseFeaturesExtractor):  # type: ignore[misc]
        """SB3's NatureCNN, with a configurable width."""

        def __init__(self, space: Any) -> None:
            super().__init__(space, features)
            self.layers = nn.Sequential(
                *(nn.Conv2d(space.shape[0], width, 8, 4), nn.ReLU()),
                *(nn.Conv2d(width, 2 * width, 4, 2), nn.ReLU()),
                *(nn.Conv2d(2 * width, 2 * width, 3), nn.ReLU()),
                *(nn.Flatten(), nn.Linear(2 * width * 7 * 7, features), nn.ReLU()),
            )

        def forward(self, observations: torch.Tensor) -> Any:
            return self.layers(observations)

    return Cnn
