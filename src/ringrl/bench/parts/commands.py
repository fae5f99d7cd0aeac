"""Times whole commands by the clock, from the first run after installing on."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import ringrl
from ringrl.bench.results import Bench, Cell
from ringrl.core.errors import RingrlError

_TITLE = "Commands, on the run that solves CartPole: seconds"
_COMMANDS = {
    "train, first after installing": "train --run-dir first",
    "train": "train --run-dir run",
    "plan": "plan",
    "status": "status run",
    "report": "report run",
    "eval": "eval run",
    "export, the replay buffer": "export run --out replay.npz",
    "export, the policy to .pt2": "export run --out policy.pt2",
}


def measure(bench: Bench) -> None:
    bench.say("Measuring the commands")
    commands = dict(_COMMANDS)
    if find_spec("onnxscript"):
        commands["export, the policy to .onnx"] = "export run --out policy.onnx"
    for _ in range(bench.repeats):
        with tempfile.TemporaryDirectory(prefix="ringrl-bench-") as folder:
            env = _fresh_install(Path(folder))
            for name, line in commands.items():
                command, began_s = [sys.executable, "-m", "ringrl", *line.split()], time.monotonic()
                done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
                if done.returncode:
                    raise RingrlError(f"The benchmark's `ringrl {line}` failed: {done.stderr}")
                bench.values[Cell(_TITLE, name, "s")].append(time.monotonic() - began_s)


def _fresh_install(folder: Path) -> dict[str, str]:
    """Copies the package as pip leaves it, with bytecode but no compiled kernel or update.
    Returns the environment variables with which a command uses that copy."""
    package = folder / "packages/ringrl"
    shutil.copytree(ringrl.__path__[0], package, ignore=shutil.ignore_patterns("__pycache__"))
    subprocess.run([sys.executable, "-m", "compileall", "-q", package], check=True)
    env = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    return env | {"PYTHONPATH": str(package.parent), "XDG_CACHE_HOME": str(folder / "cache")}
