"""Running the real `ringrl` command, and watching what it leaves behind."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from ringrl.core.specs import RingShape
from ringrl.learner.replay_store import load_replay
from ringrl.storage.checkpoint_folder import CheckpointFolder

import warm
from rigs import Ring

SUPPORT = Path(__file__).parent
TESTS = SUPPORT.parent
PATIENCE_S = 120
"""Only a hang should take this long."""

COUNTING = f"--env {shlex.quote(str(SUPPORT))}/counting.py:Counting"
CHECKER = f"--algo {shlex.quote(str(SUPPORT))}/counting.py:Checker"
CUT_CHECKER = f"{CHECKER} --set cuts=true"
FAULTY = f"{shlex.quote(str(SUPPORT))}/faulty.py"


def needs_command(*argv):
    works = shutil.which(argv[0]) and subprocess.run(argv, capture_output=True).returncode == 0
    return pytest.mark.skipif(not works, reason=f"this user cannot run `{shlex.join(argv)}`")


def wait_for(condition, patience_s=PATIENCE_S):
    deadline_s = time.monotonic() + patience_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, "the condition never came true"
        time.sleep(0.04)
    return result


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def strict_loads(text):
    return json.loads(text, parse_constant=refuse_constant)


class Command:
    def __init__(self, argv, folder, run_dir, cold=False, **options):
        """See warm.py for when a command has to start `cold`. A prefixed command always does."""
        self.run_dir = run_dir
        name = uuid.uuid4().hex[:8]
        self._out, self._error = folder / f"{name}.out", folder / f"{name}.err"
        with self._out.open("w") as out, self._error.open("w") as error:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": error}
            options = streams | {"start_new_session": True} | options
            self.process = (subprocess.Popen if cold else warm.start)(argv, cwd=folder, **options)
        self.pid = self.process.pid

    @property
    def out(self):
        return self._out.read_text()

    @property
    def error(self):
        return self._error.read_text()

    @property
    def summary(self):
        return strict_loads((self.run_dir / "summary.json").read_text())

    @property
    def log(self):
        return (self.run_dir / "run.log").read_text()

    @property
    def metrics(self):
        with contextlib.suppress(FileNotFoundError):
            lines = (self.run_dir / "metrics.jsonl").read_text().split("\n")[:-1]
            return list(map(strict_loads, lines))
        return []

    @property
    def policy(self):
        return load_file(self.run_dir / "policy.safetensors")

    def saved_replay(self, **checker):
        """One batch with every window of a run of the counting environment."""
        path = CheckpointFolder(self.run_dir).replays()[0]
        blocks = path.stat().st_size // 30_000 + 1000
        ring = Ring(RingShape(blocks=blocks, block_bytes=1 << 16, rows_per_block=1000), **checker)
        load_replay(path, ring.ledger, ring.env, ring.replay)
        return ring.everything()

    def wait_until(self, condition, patience_s=PATIENCE_S):
        def holds():
            result = condition()
            assert result or self.process.poll() is None, f"it ended:\n{self.out}\n{self.error}"
            return result

        return wait_for(holds, patience_s)

    def wait_for_updates(self, updates=1):
        return self.wait_until(lambda: self.metrics and self.metrics[-1]["updates"] >= updates)

    def exits(self, code=0, patience_s=PATIENCE_S):
        assert self.process.wait(patience_s) == code, f"{self.out}\n{self.error}"
        return self


class Commands:
    """Marks every process that it starts, and so all their descendants, in the environment."""

    def __init__(self, folder):
        self.folder = folder
        self._mark = uuid.uuid4().hex
        self._started = []

    def __call__(self, line, run_dir="run", prefix=(), **options):
        words = shlex.split(line)
        if words[0] in ("train", "learner", "actor") and "--connect" not in words:
            words += ["--run-dir", run_dir]
        return self.start([*prefix, sys.executable, "-m", "ringrl", *words], run_dir, **options)

    def start(self, argv, run_dir="run", **options):
        path = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))
        env = os.environ | {warm.MARK: self._mark, "PYTHONPATH": path, "TERM": "xterm"}
        env |= options.pop("env", {})
        self._started.append(Command(argv, self.folder, self.folder / run_dir, env=env, **options))
        return self._started[-1]

    def example(self, name):
        return self.start([sys.executable, str(TESTS.parent / "examples" / name)]).exits()

    def status(self, run_dir="run"):
        return strict_loads(self(f"status {run_dir} --json").exits().out)

    def processes(self):
        """Returns the name of each live process, by its pid."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self._mark.encode() in (folder / "environ").read_bytes():
                    found[int(folder.name)] = (folder / "comm").read_text().strip()
        return found

    def pid_of(self, name, other_than=None):
        def matches():
            named = [pid for pid, comm in self.processes().items() if comm == f"ringrl {name}"[:15]]
            return [pid for pid in named if pid != other_than]

        return min(wait_for(matches))

    def close(self):
        for command in self._started:
            command.process.kill()
            command.process.wait()
        try:
            wait_for(lambda: not self.processes(), 30)
        finally:
            for pid in self.processes():
                os.kill(pid, signal.SIGKILL)
