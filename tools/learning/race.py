"""Races ringrl against other libraries to a score. Each gets the whole machine."""

import json
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import gymnasium

from ringrl.bench.peers.peer_ppo import Recipe, ppo_learns
from ringrl.bench.peers.peer_training import SB3, SBX, sbx_learns
from ringrl.core.system.files import write_atomically
from ringrl.core.user_code.loading import load_object
from ringrl.storage.run_folder import SUMMARY
from tools.learning.commands import ringrl
from tools.learning.targets import env_flags

_MOST_STEPS, _MOST_PPO_S = 100_000, 600
_RESULT = "race.json"


class Finish(NamedTuple):
    seconds: float
    steps: int
    mean_return: float
    """The mean over the last 20 training episodes."""

    def __str__(self) -> str:
        return f"{self.mean_return:,.0f} after {self.steps:,} steps, in {self.seconds:.0f} s"


@dataclass(frozen=True)
class Race:
    """SAC against SBX's, with each one's defaults, to plain SAC's published score after 100,000
    steps. That is also each side's step limit."""

    env: str
    score: float
    least_ratio: ClassVar[int] = 3

    @property
    def name(self) -> str:
        return f"race/{self.env}"

    def run(self, out: Path) -> tuple[Finish, Finish]:
        """Returns ringrl's result and the peer's."""
        result = out / self.name / _RESULT
        if not result.exists():
            shutil.rmtree(result.parent, ignore_errors=True)
            finishes = (own := self._ours(result.parent)), self._theirs(own.seconds)
            write_atomically(result, json.dumps(finishes).encode())
        ours, theirs = json.loads(result.read_text())
        return Finish(*ours), Finish(*theirs)

    def is_won(self, ours: Finish, theirs: Finish) -> bool:
        return ours.mean_return >= self.score and theirs.seconds >= self.least_ratio * ours.seconds

    def _flags(self) -> list[str]:
        return [f"--env={self.env}", f"--steps={_MOST_STEPS}"]

    def _ours(self, folder: Path) -> Finish:
        began_s = time.perf_counter()
        ringrl("train", *self._flags(), f"--stop-return={self.score}", f"--run-dir={folder}")
        summary = json.loads((folder / SUMMARY).read_text())
        return Finish(time.perf_counter() - began_s, summary["env_steps"], summary["mean_return"])

    def _theirs(self, our_s: float) -> Finish:
        began_s = time.perf_counter()
        steps, mean_return = sbx_learns(self.env, self.score, _MOST_STEPS)
        return Finish(time.perf_counter() - began_s, steps, mean_return)


class PPORace(Race):
    """PPO with its defaults, against the better of two peers with RL Baselines3 Zoo's settings.
    A peer is stopped once it has lost."""

    least_ratio = 5

    @property
    def name(self) -> str:
        return f"race/ppo/{self.env}"

    def _flags(self) -> list[str]:
        env = (
            env_flags(_MINATAR, game="breakout") if self.env == _BREAKOUT else [f"--env={self.env}"]
        )
        return [*env, "--algo=ppo", f"--time={_MOST_PPO_S}"]

    def _theirs(self, our_s: float) -> Finish:
        finishes = [self.peer_finish(peer, self.least_ratio * our_s) for peer in (SB3, SBX)]
        reached = [finish for finish in finishes if finish.mean_return >= self.score]
        return min(reached) if reached else max(finishes, key=lambda finish: finish.mean_return)

    def peer_finish(self, peer: str, most_s: float) -> Finish:
        began_s, env = time.perf_counter(), _breakout if self.env == _BREAKOUT else self.env
        steps, mean_return = ppo_learns(peer, env, _ZOO[self.env], self.score, most_s)
        return Finish(time.perf_counter() - began_s, steps, mean_return)


def _breakout() -> gymnasium.Env[Any, Any]:
    return gymnasium.wrappers.FlattenObservation(load_object(_MINATAR)(game="breakout"))


_MINATAR, _BREAKOUT = "minatar.gym:BaseEnv", "MinAtar Breakout"
# fmt: off
_ZOO = {
    "LunarLander-v3": Recipe(16, False, {
        "n_steps": 1024, "batch_size": 64, "n_epochs": 4,
        "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01,
    }),
    "BipedalWalker-v3": Recipe(32, True, {
        "n_steps": 2048, "batch_size": 64, "n_epochs": 10, "gamma": 0.999, "clip_range": 0.18,
    }),
    # The Zoo has nothing for MinAtar. These are its first values for Atari, on an MLP.
    _BREAKOUT: Recipe(8, False, {
        "n_steps": 128, "batch_size": 256, "n_epochs": 4,
        "learning_rate": 2.5e-4, "clip_range": 0.1, "ent_coef": 0.01,
    }),
}
# fmt: on

RACES = [Race("Hopper-v5", 1_103), Race("HalfCheetah-v5", 6_156)]
RACES += [PPORace("LunarLander-v3", 200), PPORace("BipedalWalker-v3", 300), PPORace(_BREAKOUT, 25)]


def format_races(results: dict[Race, tuple[Finish, Finish]]) -> str:
    head = "| Race | Score | ringrl | The peer | Target | Its time over ours |"
    rows = [head, "|---" * 6 + "|"]
    for race, (ours, theirs) in results.items():
        ratio = f"{theirs.seconds / ours.seconds:.1f}"
        ratio += "" if race.is_won(ours, theirs) else ", missed"
        cells = race.name, f"{race.score:,}", ours, theirs, race.least_ratio, ratio
        rows.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(rows)
