"""Measures what `ringrl.capture` gains in the two examples that use it.

    python -m tools.capture_rates [--rounds 3] [--time 10]

Each example runs as its own command, with and without its `@ringrl.capture` line, in turns. Rates
are taken after start-up and compilation. On a busy machine, read the rates per CPU-second.
"""

import argparse
import contextlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_EXAMPLES = Path(__file__).parent.parent / "examples"
_ARGUMENTS = {
    "own_algorithm.py": "-m ringrl train --algo own_algorithm.py:SoftQ --env CartPole-v1 --time 1h",
    "own_loop.py": "own_loop.py",
}
_CLOCKS = ("second", "CPU-second of the learner", "CPU-second of all processes")
_WARM_UP_UPDATES = 2_500
_PATIENCE_S = 60


class Reading(NamedTuple):
    env_steps: int
    clocks_s: tuple[float, float, float]
    """The time on each of `_CLOCKS`."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--time", type=float, default=10, help="seconds measured in each run")
    options = parser.parse_args()
    for name in _ARGUMENTS:
        captured = (
            (_EXAMPLES / name).read_text().replace("stop_return=150, steps=100_000", "time='1h'")
        )
        plain = re.sub(r".*@ringrl\.capture.*\n", "", captured)
        rounds = [
            [rates(name, source, options.time) for source in (plain, captured)]
            for _ in range(options.rounds)
        ]
        for i, clock in enumerate(_CLOCKS):
            slow, quick = (statistics.median(each[j][i] for each in rounds) for j in (0, 1))
            ratios = ", ".join(f"{with_it[i] / without[i]:.2f}" for without, with_it in rounds)
            print(f"{name}, steps per {clock}: {slow:,.0f} plain, {quick:,.0f} captured ({ratios})")


def rates(name: str, source: str, time_s: float) -> list[float]:
    """Runs one example, and returns its steps per second on each clock."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        (Path(folder) / name).write_text(source)
        command = [sys.executable, *_ARGUMENTS[name].split()]
        run = stack.enter_context(psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL))
        stack.callback(run.terminate)
        readings = _readings(run, Path(folder))
        first = next(readings)
        last = next(each for each in readings if each.clocks_s[0] >= first.clocks_s[0] + time_s)
    steps = last.env_steps - first.env_steps
    return [steps / (end - start) for start, end in zip(first.clocks_s, last.clocks_s, strict=True)]


def _readings(run: psutil.Popen, folder: Path) -> Iterator[Reading]:
    """Yields a reading whenever the warmed-up run reports a new step count."""
    known_steps, deadline_s = 0, time.monotonic() + _PATIENCE_S
    while run.poll() is None and time.monotonic() < deadline_s:
        time.sleep(0.02)
        for path in folder.glob("runs/*/status.json"):
            status = json.loads(path.read_text())
            if status["updates"] >= _WARM_UP_UPDATES and status["env_steps"] != known_steps:
                known_steps, deadline_s = status["env_steps"], time.monotonic() + _PATIENCE_S
                cpu_s = {
                    p.pid: sum(p.cpu_times()[:2]) for p in [run, *run.children(recursive=True)]
                }
                (learner,) = (p["pid"] for p in status["processes"] if p["role"] == "learner")
                yield Reading(known_steps, (time.monotonic(), cpu_s[learner], sum(cpu_s.values())))
    raise SystemExit(f"The run of `{' '.join(run.args)}` ended or stalled.")


if __name__ == "__main__":
    main()
