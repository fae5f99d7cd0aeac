"""Trains the default agents by self-play, and checks their final policies against known play.

Finished runs in the output folder are reused, so an interrupted command can be repeated.
"""

import argparse
import resource
import shutil
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pettingzoo.classic.tictactoe import tictactoe

from ringrl.api.evaluation import evaluate
from ringrl.api.policies import load_policy
from tools.learning import nim
from tools.learning.commands import ringrl
from tools.learning.connect_four import alpha_beta

_ENVS = {
    "tictactoe": "pettingzoo.classic.tictactoe.tictactoe:env",
    "connect-four": "pettingzoo.classic.connect_four.connect_four:env",
    "nim": f"{nim.__name__}:Nim",
}
_GAMES = 200
_CPU_S = "cpu_s.txt"


class Training(NamedTuple):
    game: str
    algo: str
    steps: int

    def __str__(self) -> str:
        return f"{self.game}/{self.algo}/{self.steps}"

    def run(self, seed: int, out: Path) -> Path:
        folder = out / str(self) / str(seed)
        if not (folder / _CPU_S).exists():
            shutil.rmtree(folder, ignore_errors=True)
            flags = {"env": _ENVS[self.game], "algo": self.algo, "steps": self.steps, "seed": seed}
            before_s = _cpu_of_children_s()
            given = (f"--{key}={value}" for key, value in flags.items())
            ringrl("train", "--serial", "--threads=1", "--run-dir", folder, *given)
            (folder / _CPU_S).write_text(f"{_cpu_of_children_s() - before_s:.0f}")
        return folder

    def final_policy(self, seed: int, out: Path) -> Any:
        return load_policy(self.run(seed, out), policy="final")


def _cpu_of_children_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def count_lost_lines(policy: Any) -> int:
    """Tries every line of play in tic-tac-toe against the policy, from both seats."""
    env = tictactoe.raw_env()

    def lost_after(moves: list[int], seat: int) -> int:
        env.reset()
        for move in moves:
            env.step(move)
        if any(env.terminations.values()):
            return int(env.rewards[env.possible_agents[seat]] < 0)
        seen = env.observe(env.agent_selection)
        choices = [policy(seen)] if len(moves) % 2 == seat else seen["action_mask"].nonzero()[0]
        return sum(lost_after([*moves, int(move)], seat) for move in choices)

    return lost_after([], 0) + lost_after([], 1)


def points(policy: Any, opponent: Any) -> float:
    """The policy's share of the points in percent, with half a point for a draw."""
    result = evaluate(policy, episodes=_GAMES, opponent=opponent)
    return float(100 * (result["wins"] + result["draws"] / 2) / _GAMES)


class Check(NamedTuple):
    training: Training
    measure: str
    is_met: Callable[[float], bool] = lambda score: True
    rival: Training | None = None

    @property
    def name(self) -> str:
        return f"{self.training}/against/{self.rival}" if self.rival else f"{self.training}/alone"

    def score(self, seed: int, out: Path) -> float:
        policy = self.training.final_policy(seed, out)
        if self.training.game == "connect-four":
            return points(policy, self.rival.final_policy(seed, out) if self.rival else alpha_beta)
        return (nim.count_mistakes if self.training.game == "nim" else count_lost_lines)(policy)


_MUZERO = Training("connect-four", "muzero", 300_000)
_DQN_AT_EQUAL_STEPS = Training("connect-four", "dqn", 300_000)
_DQN_AT_EQUAL_TIME = Training("connect-four", "dqn", 800_000)
_AGAINST_SEARCH = "% of the points against alpha-beta"
CHECKS = [
    *(
        Check(Training(game, algo, steps), measure, lambda count: count == 0)
        for game, measure in (("tictactoe", "Lines that beat it"), ("nim", "Wins thrown away"))
        for algo, steps in (("dqn", 50_000), ("muzero", 150_000))
    ),
    Check(Training("connect-four", "dqn", 1_500_000), _AGAINST_SEARCH, lambda share: share >= 75),
    Check(_DQN_AT_EQUAL_TIME, _AGAINST_SEARCH),
    Check(_DQN_AT_EQUAL_STEPS, _AGAINST_SEARCH),
    Check(_MUZERO, _AGAINST_SEARCH, lambda share: share >= 75),
    Check(_MUZERO, "% against DQN at equal steps", lambda share: share > 50, _DQN_AT_EQUAL_STEPS),
    Check(_MUZERO, "% against DQN at equal time", rival=_DQN_AT_EQUAL_TIME),
]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.learning.games", description=__doc__)
    parser.add_argument("only", nargs="*", help="words in a check's name, such as nim or muzero")
    parser.add_argument("--out", type=Path, default=Path("runs/marks/games"))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    checks = [each for each in CHECKS if any(word in each.name for word in arguments.only or [""])]
    if not checks or arguments.seeds < 1:
        parser.error("\n".join(["give a seed or more, and words from", *(c.name for c in CHECKS)]))
    print("| Game | Agent | Steps | CPU seconds | Measure | Each seed |\n" + "|---" * 6 + "|")
    passed = True
    for check in checks:
        (game, algo, steps), seeds = check.training, range(arguments.seeds)
        scores = [check.score(seed, arguments.out) for seed in seeds]
        times_s = ((check.training.run(s, arguments.out) / _CPU_S).read_text() for s in seeds)
        passed &= (is_met := check.is_met(statistics.median(scores)))
        each = "; ".join(f"{score:g}" for score in scores) + ("" if is_met else ", missed")
        cells = game, algo, f"{steps:,}", "; ".join(times_s), check.measure, each
        print(f"| {' | '.join(cells)} |", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
