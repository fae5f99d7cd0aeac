"""Races ringrl against SBX to a score. Each gets the whole machine and its own defaults."""

import json
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from ringrl.bench.peers.peer_training import sbx_learns
from ringrl.core.system.files import write_atomically
from ringrl.storage.run_folder import SUMMARY
from tools.learning.commands import ringrl

_MOST_STEPS, _LEAST_RATIO = 100_000, 3
_RESULT = "race.json"


class Finish(NamedTuple):
    seconds: float
    steps: int
    mean_return: float
    """The mean over the last 20 training episodes."""

    def __str__(self) -> str:
        return f"{self.mean_return:,.0f} after {self.steps:,} steps, in {self.seconds:.0f} s"


class Race(NamedTuple):
    env: str
    score: float
    """Plain SAC's published score after 100,000 steps, which is also each side's step limit."""

    @property
    def name(self) -> str:
        return f"race/{self.env}"

    def run(self, out: Path) -> tuple[Finish, Finish]:
        """Returns ringrl's result and SBX's."""
        result = out / self.name / _RESULT
        if not result.exists():
            shutil.rmtree(result.parent, ignore_errors=True)
            finishes = self._ours(result.parent), self._theirs()
            write_atomically(result, json.dumps(finishes).encode())
        ours, theirs = json.loads(result.read_text())
        return Finish(*ours), Finish(*theirs)

    def is_won(self, ours: Finish, theirs: Finish) -> bool:
        return ours.mean_return >= self.score and theirs.seconds >= _LEAST_RATIO * ours.seconds

    def _ours(self, folder: Path) -> Finish:
        began_s = time.perf_counter()
        stop = f"--steps={_MOST_STEPS}", f"--stop-return={self.score}"
        ringrl("train", f"--env={self.env}", "--seed=0", *stop, f"--run-dir={folder}")
        summary = json.loads((folder / SUMMARY).read_text())
        return Finish(time.perf_counter() - began_s, summary["env_steps"], summary["mean_return"])

    def _theirs(self) -> Finish:
        began_s = time.perf_counter()
        steps, mean_return = sbx_learns(self.env, self.score, _MOST_STEPS)
        return Finish(time.perf_counter() - began_s, steps, mean_return)


RACES = [Race("Hopper-v5", 1_103), Race("HalfCheetah-v5", 6_156)]


def format_races(results: dict[Race, tuple[Finish, Finish]]) -> str:
    head = f"| Task | Score | ringrl | SBX | Its time over ours; the target is {_LEAST_RATIO} |"
    rows = [head, "|---" * 5 + "|"]
    for race, (ours, theirs) in results.items():
        ratio = f"{theirs.seconds / ours.seconds:.1f}"
        ratio += "" if race.is_won(ours, theirs) else ", missed"
        rows.append(f"| {race.env} | {race.score:,} | {ours} | {theirs} | {ratio} |")
    return "\n".join(rows)
