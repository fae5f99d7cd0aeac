"""Implements `--seeds N`, which trains as many seeds at once as the cores and memory allow.

The folder of a seed set holds one ordinary run per seed, named `seed-0` and so on. `seeds.toml` has
the flags, so that a resume can start the seeds that had not begun. Flags changed by a resume are
written there too. `pending.json` lists the changed flags that each seed has not yet applied, so
that stopping again loses none of them.
"""

import contextlib
import json
import os
import select
import shlex
import sys
import tomllib
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from ringrl.api.callbacks import Callback
from ringrl.api.hosted_run import HostedRun
from ringrl.api.run import Run, open_run
from ringrl.core.config import CORES, FREE, STOP_CRITERIA, Flags, RunConfig, merge_flags
from ringrl.core.errors import RefusedError, RingrlError, refuse_newer_format
from ringrl.core.system.files import write_atomically, writing
from ringrl.core.system.machine import available_cores
from ringrl.reporting.console import Console
from ringrl.reporting.report import report_html, write_report
from ringrl.storage.config_file import read_chosen_config
from ringrl.storage.damage import DamagedError, reading
from ringrl.storage.run_folder import CONFIG, RunFolder, new_run_dir
from ringrl.supervisor.plan.real_time import with_one_robot

_SEEDS_FILE, _PENDING_FILE = "seeds.toml", "pending.json"
_PENDING_VERSION = 1
_NOT_INHERITED = {"resume", "run_dir", "quiet", "seed", "seeds", "set"}
_SETTING = "set."
_MOST_SEEDS = 10_000
_USABLE_FRACTION = 0.9
"""The fraction of the memory budget to fill. A run treats under a tenth free as a shortage."""


class Runs(list[Run]):
    """The result of `train(seeds=N)`: each seed's run, in order. It is also the path of the set."""

    def __init__(self, runs: Iterable[Run], folder: Path, report: Path) -> None:
        super().__init__(runs)
        self.dir, self.report = folder, report

    def __fspath__(self) -> str:
        return str(self.dir)

    def _repr_html_(self) -> str:
        return report_html([self.dir])


def is_seed_set(flags: Flags) -> bool:
    return "seeds" in flags or (
        bool(flags.get("resume"))
        and Path(flags.get("run_dir", ""), _SEEDS_FILE).expanduser().exists()
    )


class SeedSet:
    def __init__(
        self, flags: Flags, objects: Mapping[str, Any], callbacks: Sequence[Callback] = ()
    ) -> None:
        self._given, self._objects, self._callbacks = flags, objects, callbacks
        self._console = Console(sys.stdout, quiet=flags.get("quiet", False))
        self._folder = Path(flags.get("run_dir", "")).expanduser().resolve()
        self._flags = self._resumed_flags() if flags.get("resume") else flags
        with_one_robot(self._flags | {"seeds": 1})  # This refuses --real-time.
        self._seeds = _seeds_of(self._flags)
        self._pending = _read_pending(self._folder / _PENDING_FILE) if flags.get("resume") else {}
        self._running: list[HostedRun] = []
        self._failures: list[str] = []
        self.has_begun = False

    def run(self) -> Runs:
        """Trains every seed. One seed's failure does not stop the others.

        Any other exception stops all the seeds, and each saves a checkpoint.
        """
        if "run_dir" not in self._given:
            self._folder = (made := new_run_dir(self._flags.get("env", RunConfig.env))).resolve()
        elif not self._given.get("resume"):
            self._require_unused()
        try:
            self._run_all(deque(seed for seed in self._seeds if not self._is_done(seed)))
        except BaseException:
            self._stop_all()
            if "run_dir" not in self._given:
                with contextlib.suppress(OSError):
                    os.removedirs(made)  # This removes the folder only if it is empty.
            raise
        report = write_report([self._folder], None, self._console.warn)
        self._console.say(f"The seeds are compared in {report}")
        self._raise_failures()
        runs = [open_run(self._run_of(seed).path) for seed in self._seeds]
        return Runs(runs, self._folder, report)

    def _run_all(self, waiting: deque[int]) -> None:
        cores = available_cores()
        at_once = max(min(len(waiting), cores // _busy_cores(self._flags)), 1)
        cores_each = max(cores // at_once, 1)
        while waiting or self._running:
            if not waiting or len(self._running) >= at_once:
                self._poll()
                continue
            try:
                run = self._start(waiting[0], cores_each)
            except RingrlError as error:
                if not self.has_begun:
                    raise
                # The running seeds may hold a resource that this one needs, such as GPU memory or a
                # port.
                if self._running:
                    at_once = len(self._running)
                    self._console.warn(f"Seed {waiting[0]} waits for another to end. {error}")
                else:
                    self._failures.append(f"seed-{waiting.popleft()}: {error}")
                continue
            self._running.append(run)
            if not self.has_begun:
                self._store_flags(run.dir)
            self._pending.pop(waiting.popleft(), None)
            _write_pending(self._folder / _PENDING_FILE, self._pending)
            if not self.has_begun:
                self.has_begun = True
                fitting = int(_USABLE_FRACTION * run.budget_bytes / run.planned_bytes)
                bound = "memory allows" if fitting < at_once else f"{cores} cores allow"
                at_once = max(min(at_once, fitting), 1)
                count = len(waiting) + 1
                self._console.say(f"Seeds to run: {count}, {at_once} at once, as {bound}.")

    def _start(self, seed: int, cores: int) -> HostedRun:
        folder = self._run_of(seed)
        flags = self._changes_for(seed) if folder.has_started() else self._flags | {"resume": False}
        flags = flags | {"seed": seed, "run_dir": str(folder.path), CORES: cores}
        flags.pop("seeds", None)
        prefix = f"[{folder.path.name}] "
        return HostedRun(
            flags, self._objects, own_loop=False, prefix=prefix, callbacks=self._callbacks
        )

    def _changes_for(self, seed: int) -> Flags:
        """Returns this resume's flags, merged over the seed's pending changes."""
        names = self._pending.get(seed, set())
        settings = {k: v for k, v in self._flags.get("set", {}).items() if _SETTING + k in names}
        pending = {key: value for key, value in self._flags.items() if key in names}
        return merge_flags(pending | {"set": settings}, self._given)

    def _poll(self) -> None:
        for run in select.select(self._running, [], [])[0]:
            run.poll()
            if run.has_ended:
                self._close(run)
                if RunFolder(run.dir).summary().get("status") == "interrupted":
                    self._failures.append(f"{run.dir.name}: It was stopped by a signal.")

    def _close(self, run: HostedRun) -> None:
        try:
            run.close()
        except RingrlError as error:
            self._failures.append(f"{run.dir.name}: {error}")
        self._running.remove(run)

    def _stop_all(self) -> None:
        try:
            for run in self._running:
                run.interrupt()
            for run in [*self._running]:
                # Another exception is already being raised, so a callback's is dropped.
                with contextlib.suppress(Exception):
                    self._close(run)
        except BaseException as error:
            for run in self._running:
                run.abandon()
            if isinstance(error, KeyboardInterrupt):
                raise
            self._failures.append("The runs were ended at once, without a last checkpoint.")
        self._raise_failures()
        if self.has_begun:
            self._console.say(f"To resume all the seeds: {self._resume_command()}")

    def _raise_failures(self) -> None:
        if self._failures:
            advice = f"To resume the seeds that did not finish: {self._resume_command()}"
            raise RingrlError("\n".join([*self._failures, advice]))

    def _resume_command(self) -> str:
        return shlex.join(["ringrl", "train", "--resume", "--run-dir", str(self._folder)])

    def _run_of(self, seed: int) -> RunFolder:
        return RunFolder(self._folder / f"seed-{seed}")

    def _is_done(self, seed: int) -> bool:
        """Returns whether the seed has finished and its stop criteria have not changed since."""
        try:
            if (folder := self._run_of(seed)).summary().get("status") != "finished":
                return False
        except DamagedError:
            return False  # Resuming the seed will report the damage.
        config, changes = folder.config(), self._changes_for(seed)
        return all(getattr(config, key) == changes[key] for key in changes.keys() & STOP_CRITERIA)

    def _require_unused(self) -> None:
        if (self._folder / _SEEDS_FILE).exists():
            raise RefusedError(
                f"{self._folder} already holds a set of seeds. Pass --resume to continue it, or "
                "another --run-dir."
            )
        for folder in (RunFolder(self._folder), *map(self._run_of, self._seeds)):
            folder.require_unused()

    def _resumed_flags(self) -> Flags:
        if "run_dir" not in self._given or not (self._folder / _SEEDS_FILE).exists():
            raise RefusedError(
                "--resume with --seeds needs the --run-dir of a set of seeds, which has a "
                f"{_SEEDS_FILE}. For one run, leave --seeds out."
            )
        stored = read_chosen_config(self._folder / _SEEDS_FILE)
        return merge_flags(stored | {"quiet": False}, self._given)

    def _store_flags(self, first_run: Path) -> None:
        """Writes `seeds.toml` from the config of the first run, which has validated the values."""
        path = self._folder / _SEEDS_FILE
        values = accepted = tomllib.loads((first_run / CONFIG).read_text("utf-8-sig"))
        if path.exists():
            values = tomllib.loads(path.read_text("utf-8-sig"))
            keys = (self._given.keys() & accepted.keys()) - _NOT_INHERITED
            settings = self._given.get("set", {}).keys() & accepted["set"].keys()
            values |= {key: accepted[key] for key in keys}
            values["set"] |= {key: accepted["set"][key] for key in settings}
            values["defaulted"] = [key for key in values["defaulted"] if key not in keys]
            if "actors" in keys:  # `max_actors` must leave room for the new actors.
                values["max_actors"] = max(values["max_actors"], values["actors"])
            names = keys | {_SETTING + key for key in settings}
            for seed in self._seeds if names else ():
                self._pending[seed] = self._pending.get(seed, set()) | names
        values |= {"seed": self._seeds.start, "seeds": len(self._seeds)}
        write_atomically(path, tomli_w.dumps(values).encode())


def _read_pending(path: Path) -> dict[int, set[str]]:
    """Returns the names of the flags in `seeds.toml` that each seed has not yet applied."""
    with reading(path, "Delete it, and pass the flags of the last resume again."):
        if not path.exists():
            return {}
        stored = json.loads(path.read_bytes())
        refuse_newer_format(path, stored["format_version"], _PENDING_VERSION)
        return {int(seed): set(names) for seed, names in stored["seeds"].items()}


def _write_pending(path: Path, pending: Mapping[int, set[str]]) -> None:
    if pending:
        seeds = {seed: sorted(names) for seed, names in pending.items()}
        text = json.dumps({"format_version": _PENDING_VERSION, "seeds": seeds})
        write_atomically(path, text.encode())
    else:
        with writing(path):
            path.unlink(missing_ok=True)


def _seeds_of(flags: Flags) -> range:
    if flags.get("listen"):
        raise RefusedError("Actors join one run, so --listen cannot go with --seeds.")
    if (count := flags.get("seeds", 1)) > _MOST_SEEDS:
        raise RefusedError(
            f"--seeds {count} asks for {count:,} runs, and the limit is {_MOST_SEEDS:,}. "
            "To choose one seed, pass --seed."
        )
    return range(first := flags.get("seed", RunConfig.seed), first + count)


def _busy_cores(flags: Flags) -> int:
    """Estimates the cores that one run uses. Under a replay ratio, actors and learner alternate."""
    threads: int = flags.get("threads", 1)
    actors: int = 0 if flags.get("serial") else flags.get("actors", 1)
    return threads + actors if flags.get("samples_per_insert") == FREE else max(threads, actors)
