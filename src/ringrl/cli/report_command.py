"""Implements `ringrl report`."""

import json
import subprocess
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

from ringrl.core.errors import RefusedError
from ringrl.reporting.console import Console, printable
from ringrl.reporting.report import Report
from ringrl.reporting.run_data import GreedyScore
from ringrl.storage.status_file import strict_json


def run_report(arguments: Namespace) -> str:
    """Makes the report, and returns the text to print."""
    console, paths = Console(sys.stderr), list(map(Path, arguments.run_dirs))
    play = partial(_play, arguments.episodes, console) if arguments.episodes else None
    report = Report(paths, console.warn, arguments.show_kwarg, dict(arguments.score_range), play)
    out = Path(arguments.out) if arguments.out else None
    if not arguments.json:
        return printable(f"Wrote {report.write(out)}")
    if out:
        report.write(out)
    return strict_json(report.to_json(), indent=2)


def _play(episodes: int, console: Console, run: Path) -> GreedyScore:
    """Runs `ringrl eval`. Each run gets a process, since runs' own modules may share names."""
    flags = ["--policy", "final", "--episodes", str(episodes), "--json"]
    command = [sys.executable, "-m", "ringrl", "eval", str(run), *flags]
    console.say(f"Playing {run}")
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        raise RefusedError("`ringrl eval` failed on it, and says why.")
    result = json.loads(done.stdout)
    return GreedyScore(result["env_steps"], result["mean_return"])
