"""Times what a user's program calls on a finished run: its policy, its results and its exports."""

import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

from ringrl.api.evaluation import evaluate
from ringrl.api.policies import load_policy
from ringrl.api.training import train
from ringrl.bench.cases import CASES, PONG_DQN, Case
from ringrl.bench.results import Bench, Cell
from ringrl.reporting.report import Report
from ringrl.storage.csv_table import TableWriter
from ringrl.storage.history import FILES, read_history

_POLICIES = "A loaded policy: µs of CPU"
_RESULTS = "A run's results: ms of CPU"
_EPISODES = (100, 100_000)
_EVALUATED_STEPS = 200


def measure(bench: Bench) -> None:
    torch.set_num_threads(1)
    cases = [next(case for case in CASES if case.algo == algo) for algo in ("dqn", "sac")]
    for case in [*cases, PONG_DQN]:
        bench.say(f"Measuring a stored run: {case.name}")
        with tempfile.TemporaryDirectory(prefix="ringrl-bench-") as folder:
            flags = case.flags()
            flags.update(steps=120, learning_starts=100, max_episode_steps=10, replay_capacity=2000)
            train(**flags, run_dir=folder, device="cpu", accelerate=False, quiet=True)
            _measure_policy(bench, case, Path(folder))
            if case is cases[0]:
                _measure_results(bench, Path(folder))


def _measure_policy(bench: Bench, case: Case, folder: Path) -> None:
    policy = load_policy(folder, accelerate=True)
    if case.channels:
        env: gymnasium.Env[Any, Any] = _Frames()
        observation = env.observation_space.sample()
    else:
        env = gymnasium.make(case.env)
        observation, _ = env.reset(seed=0)
    row = f"{case.name}: one action"
    ours, theirs = Cell(_POLICIES, row, "ringrl"), Cell(_POLICIES, row, "SB3")
    calls: dict[Cell, Callable[[], object]] = {ours: partial(policy, observation)}
    if find_spec("stable_baselines3"):
        calls[theirs] = partial(_sb3_model(case, env).predict, observation, deterministic=True)
    bench.time_calls(calls)
    if theirs in calls:
        bench.compare(f"{row}, SB3's time over ours", theirs, ours, least=2)
    if case.algo == "sac":  # Its episodes all have the same length.
        cell = Cell(_POLICIES, f"{case.name}: one step of evaluate", "ringrl")
        play = partial(evaluate, policy, episodes=10, max_episode_steps=_EVALUATED_STEPS)
        bench.time_calls({cell: play}, per=10 * _EVALUATED_STEPS)


def _sb3_model(case: Case, env: Any) -> Any:
    import stable_baselines3

    kind = getattr(stable_baselines3, case.algo.upper())
    name, hidden = ("CnnPolicy", []) if case.channels else ("MlpPolicy", list(case.hidden))
    return kind(name, env, buffer_size=1, policy_kwargs={"net_arch": hidden}, device="cpu")


class _Frames(gymnasium.Env[Any, Any]):
    observation_space = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(6)


def _measure_results(bench: Bench, folder: Path) -> None:
    for episodes in _EPISODES:
        (path := folder / FILES["episodes"]).unlink()
        table = TableWriter(path, warnings.warn)
        for number in range(episodes):
            table.add(number, number / 100, {"return": number % 97 / 7, "length": 100})
        table.flush()
        calls: dict[str, Callable[[], object]] = {
            'history("episodes")': partial(read_history, folder, "episodes"),
            "The report's page": lambda: Report([folder], warnings.warn).body(),
        }
        for row, call in calls.items():
            bench.time_calls({Cell(_RESULTS, row, f"{episodes:,} episodes"): call}, per=1000)
