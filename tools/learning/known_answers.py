"""Tasks with a known optimum, which each agent must find with its default settings.

A policy's value is worked out exactly from the task's model, so no sampling noise hides a bias.
"""

import shutil
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from ringrl.api.policies import load_policy
from ringrl.core.errors import RefusedError
from ringrl.core.user_code.loading import load_object
from ringrl.storage.run_folder import RunFolder
from tools.learning import control, tabular
from tools.learning.commands import ringrl
from tools.learning.targets import env_flags

TOLERANCE = 0.05
GAMMA = 0.99
_PPO_STEPS_FACTOR, _LEAST_PPO_STEPS = 4, 200_000
"""PPO gets more steps. It uses each only while it is fresh, and a rollout moves it only so far."""


class Errors(NamedTuple):
    """Relative errors against the optimal value at an episode's start."""

    policy: float
    """The error of the final policy's exact value."""
    estimate: float | None
    """The error of the largest of `policy.values`. It is None for SAC and PPO, which have none."""


def errors_of(policy: Any, env: gymnasium.Env[Any, Any]) -> Errors:
    if isinstance(env, control.Bandit | control.Regulator):
        return Errors((env.value(policy) - env.optimum()) / abs(env.optimum()), None)
    model = tabular.Model(env, GAMMA)
    mask_of = getattr(env.unwrapped, "action_mask", lambda _: None)
    inputs = [(state, mask_of(state)) for state in range(len(model.starts))]
    optimum = model.value(model.best_policy())
    exact = model.value([policy(*each) for each in inputs])
    try:
        estimate = float(model.starts @ np.array([policy.values(*each).max() for each in inputs]))
    except RefusedError:
        return Errors((exact - optimum) / abs(optimum), None)
    return Errors((exact - optimum) / abs(optimum), (estimate - optimum) / abs(optimum))


class Question(NamedTuple):
    algo: str
    env: str
    steps: int
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def task(self) -> str:
        return "-".join([self.env.rpartition(":")[2], *(str(value) for _, value in self.options)])

    @property
    def name(self) -> str:
        return f"known/{self.algo}/{self.task}"

    def answer(self, seed: int, out: Path) -> Errors:
        folder, options = out / self.name / str(seed), dict(self.options)
        if RunFolder(folder).summary().get("status") != "finished":
            shutil.rmtree(folder, ignore_errors=True)
            flags = "--algo", self.algo, "--steps", self.steps, "--seed", seed, "--run-dir", folder
            ringrl("train", *env_flags(self.env, **options), *flags)
        env = load_object(self.env)(**options) if ":" in self.env else gymnasium.make(self.env)
        return errors_of(load_policy(folder), env)


def _tabular(algo: str) -> list[Question]:
    toy_text = "FrozenLake-v1", "FrozenLake8x8-v1", "CliffWalking-v1", "Taxi-v4"
    own = tabular.__name__
    return [
        *(Question(algo, name, 100_000) for name in toy_text),
        *(Question(algo, f"{own}:random_task", 100_000, (("number", n),)) for n in (10, 11)),
        *(Question(algo, f"{own}:{name}", 30_000) for name in ("ledge", "bets", "jackpot")),
    ]


def _continuous(algo: str) -> list[Question]:
    def bandit(kind: str, contexts: int, steps: int) -> Question:
        options = ("kind", kind), ("contexts", contexts)
        return Question(algo, f"{control.__name__}:Bandit", steps, options)

    return [
        *(bandit(kind, count, 10_000) for kind in ("peak", "edge") for count in (1, 5)),
        # A gamble's noise is seven times its optimum, so each context needs this many samples.
        *(bandit("gamble", count, count * 50_000) for count in (1, 5)),
        Question(algo, f"{control.__name__}:Regulator", 50_000),
        Question(algo, f"{control.__name__}:Regulator", 50_000, (("pays", True),)),
        Question(algo, f"{control.__name__}:Regulator", 100_000, (("push", 0.05),)),
    ]


QUESTIONS = [
    *(each for algo in ("dqn", "qrdqn", "rainbow", "muzero") for each in _tabular(algo)),
    *_continuous("sac"),
    *(
        each._replace(steps=max(_PPO_STEPS_FACTOR * each.steps, _LEAST_PPO_STEPS))
        for each in _tabular("ppo") + _continuous("ppo")
    ),
]


def is_right(answers: Sequence[Errors]) -> bool:
    """Returns whether each error's median absolute value over seeds is within the tolerance."""
    columns = (column for column in zip(*answers, strict=True) if None not in column)
    return all(statistics.median(map(abs, column)) <= TOLERANCE for column in columns)


def format_answers(answers: dict[Question, list[Errors]]) -> str:
    rows = [
        "| Agent | Task | Steps | The policy's value, % | `policy.values`, % |",
        "|---" * 5 + "|",
    ]
    for question, each in answers.items():
        columns = [
            "; ".join(f"{100 * error:+.1f}" for error in column if error is not None)
            for column in zip(*each, strict=True)
        ]
        task = question.task + ("" if is_right(each) else ", missed")
        rows.append(f"| {' | '.join([question.algo, task, f'{question.steps:,}', *columns])} |")
    return "\n".join(rows)
