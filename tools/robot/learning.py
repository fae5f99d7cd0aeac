"""Counts the steps that a task takes with and without a person, or a privileged critic.

    python -m tools.robot.learning peg

Each run is serial, and ends when a greedy evaluation with no help first reaches the task's goal.
"""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

from ringrl.storage.run_folder import RunFolder
from tools.learning.commands import ringrl
from tools.robot import tasks

_TASKS = f"{tasks.__file__}:"


class Comparison(NamedTuple):
    common: str
    plain: list[str]
    aided: list[str]


def _with_person(alone: str, helped: str, goal: float) -> Comparison:
    common = f"--stop-return {goal} --steps 30k --eval-every 500 --eval-episodes 20"
    aided = ["--env", _TASKS + helped, "--eval-env", _TASKS + alone]
    return Comparison(common, ["--env", _TASKS + alone], aided)


def _with_state(task: str, flags: str) -> Comparison:
    env = ["--env", _TASKS + task, "--eval-env-kwargs", '{"power_cost": 0}', "--eval-episodes=40"]
    plain = [*env, "--env-kwargs", '{"gives_state": false}']
    return Comparison(flags, plain, [*env, "--set", "critic_only=state"])


COMPARISONS = {
    "peg": _with_person("Peg", "helped_peg", 0.9),
    "car": _with_person("sparse_car", "helped_car", 0.9),
    "drift-sac": _with_state("Drift", "--algo sac --steps 12k --eval-every 500 --stop-return -17"),
    "drift-ppo": _with_state(
        "Drift", "--algo ppo --steps 150k --eval-every 2048 --stop-return -17"
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=COMPARISONS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", choices=["aided", "plain"])
    given = parser.parse_args()
    common, plain, aided = COMPARISONS[given.name]
    for side, flags in {"aided": aided, "plain": plain}.items():
        for seed in given.seeds if given.only in (None, side) else ():
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch, "run")
                own = "--serial", "--threads=1", f"--seed={seed}", f"--run-dir={folder}"
                ringrl("train", *common.split(), *flags, *own)
                summary = RunFolder(folder).summary()
            outcome = "solved" if summary["reached"] == "stop_return" else "unsolved"
            print(
                f"{given.name}, {side}, seed {seed}: {outcome} at {summary['env_steps']:,} steps, "
                f"{summary['overridden_steps']:,} overridden, "
                f"best {summary['best_eval_return']:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
