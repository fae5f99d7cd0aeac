"""Measures the time that ringrl adds to a simulated robot's steps, through faults.

    python -m tools.robot.timing vectors --remote

The run saves a checkpoint in each tenth of its time, and its learner is killed after three tenths.
With --remote it runs in a network namespace of its own, whose one link is cut for 10 s after six.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ringrl.storage.run_folder import RunFolder
from tools.robot import paced

_TASKS = {"vectors": {"hertz": 200, "cameras": 0}, "cameras": {"hertz": 20, "cameras": 2}}
_RINGRL = [sys.executable, "-P", "-m", "ringrl"]
_IN_NAMESPACE, _ADDRESS, _CUT_S = "RINGRL_TIMING_NAMESPACE", "127.0.0.1:7300", 10


def run(task: str, seconds: float, is_remote: bool, out: Path, flags: list[str]) -> None:
    steps, folder = round(seconds * _TASKS[task]["hertz"]), RunFolder(out / "run")
    arguments = _TASKS[task] | {"most_steps": steps, "out": str(out / "gaps.npy")}
    words = ["train", "--real-time", "--env", f"{paced.__file__}:PacedArm", "--quiet"]
    words += ["--env-kwargs", json.dumps(arguments), "--steps", str(steps), "--learning-starts=200"]
    words += [f"--checkpoint-every={seconds / 10}", f"--run-dir={folder.path}", *flags]
    commands = [subprocess.Popen([*_RINGRL, *words, *[f"--listen={_ADDRESS}"] * is_remote])]

    def wait_for(condition: Callable[[], object]) -> None:
        while not condition():
            if any(command.poll() is not None for command in commands):
                raise SystemExit("A command ended early.")
            time.sleep(1)

    try:
        if is_remote:
            wait_for((key := folder.path / "actor.key").exists)
            connect = ["actor", f"--connect={_ADDRESS}", f"--key={key}"]
            commands.append(subprocess.Popen([*_RINGRL, *connect], stdout=subprocess.DEVNULL))
        wait_for(lambda: folder.last_status().get("env_steps", 0) >= 0.3 * steps)
        processes = folder.last_status()["processes"]
        os.kill(
            next(each["pid"] for each in processes if each["role"] == "learner"), signal.SIGKILL
        )
        if is_remote:
            wait_for(lambda: folder.last_status()["env_steps"] >= 0.6 * steps)
            _set_link("down")
            time.sleep(_CUT_S)
            _set_link("up")
        for command in commands:
            command.wait()
    finally:
        for command in commands:
            command.terminate()


def describe(task: str, out: Path) -> str:
    gaps = dict(zip(paced.COLUMNS, np.load(out / "gaps.npy").T, strict=True))
    summary, limit_s = RunFolder(out / "run").summary(), 0.25 / _TASKS[task]["hertz"]
    added = gaps["added_s"]
    lines = [
        f"{summary['env_steps']:,} steps stored, {summary['real_time']['dropped_steps']} dropped, "
        f"{summary['updates']:,} updates, {summary['learner_restarts']} learner restarts, "
        f"real-time priority: {summary['real_time']['has_priority']}",
        f"{'ms':<26}{'median':>8}{'99.9%':>8}{'worst':>8}  over {1000 * limit_s:g} ms",
    ]
    for name, values in {
        "added": added,
        "  computing": gaps["cpu_s"],
        "  queued by the kernel": gaps["queued_s"],
        "  blocked": (added - gaps["cpu_s"] - gaps["queued_s"]).clip(0) * (gaps["sleeps"] > 0),
        "  taken by a hypervisor": (added - gaps["cpu_s"] - gaps["queued_s"]).clip(0)
        * (gaps["sleeps"] == 0),
        "a bare sleep's lateness": gaps["late_s"],
    }.items():
        figures = "".join(f"{1000 * x:8.2f}" for x in np.quantile(values, [0.5, 0.999, 1]))
        lines.append(f"{name:<26}{figures}  {np.count_nonzero(values > limit_s)}")
    return "\n".join(lines)


def _set_link(state: str) -> None:
    subprocess.run(["ip", "link", "set", "lo", state], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the run.")
    parser.add_argument("task", choices=_TASKS)
    parser.add_argument("--remote", action="store_true")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--out", type=Path, help="keep the run and each step's times here")
    given, flags = parser.parse_known_args()
    if given.remote:
        # The variable holds the namespace that was left, whose link must never be touched.
        here = str(Path("/proc/self/ns/net").readlink())
        if os.environ.get(_IN_NAMESPACE, here) == here:
            user = ["--map-root-user"] * (os.geteuid() != 0)
            again = ["unshare", "--net", *user, sys.executable, "-m", __spec__.name, *sys.argv[1:]]
            os.execvpe("unshare", again, os.environ | {_IN_NAMESPACE: here})
        _set_link("up")
    with tempfile.TemporaryDirectory() as scratch:
        out = (given.out or Path(scratch)).resolve()
        run(given.task, 60 * given.minutes, given.remote, out, flags)
        print(describe(given.task, out))


if __name__ == "__main__":
    main()
