"""When the learner saves, what it saves, and how a new learner carries on from there."""

import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ringrl.core.algorithm import Stateful
from ringrl.core.errors import RefusedError
from ringrl.core.networks import trained_names
from ringrl.core.specs import RunSpec
from ringrl.core.system import heartbeat
from ringrl.core.system.files import WriteError, held_path
from ringrl.learner import fixed_data
from ringrl.learner.counters import Counters, Label
from ringrl.learner.ledger import Ledger
from ringrl.learner.replay_store import Loader, load_replay, save_replay
from ringrl.learner.snapshots import Snapshots
from ringrl.storage.checkpoint_folder import CheckpointFolder, ModelNote
from ringrl.storage.damage import DamagedError
from ringrl.storage.datasets.reading import read_rows
from ringrl.storage.model_file import FlatState, flat_state, read_state, write_model

_REPLAY_TIME_SHARE = 0.05
"""A periodic checkpoint leaves the replay out while saving it would take more of the run."""


class Checkpoints:
    def __init__(
        self,
        run: RunSpec,
        ledger: Ledger,
        counters: Counters,
        say: Callable[[str], None],
        snapshot_fd: int | None = None,
    ) -> None:
        """A serial run has no `snapshot_fd`, since its learner can have no successor."""
        assert run.config.run_dir is not None
        self._run, self._ledger, self._counters, self._say = run, ledger, counters, say
        # A descriptor of its own, since a user's training loop may outlive the supervisor.
        folder_fd = os.open(run.config.run_dir, os.O_PATH)
        weakref.finalize(self, os.close, folder_fd)
        self._folder = CheckpointFolder(held_path(folder_fd))
        self._snapshots = None if snapshot_fd is None else Snapshots(snapshot_fd, say)
        self._kept_updates = 0
        self._unclaimed: dict[str, Any] = {}
        """Stored parts that a user's loop has not asked for yet. Every save includes them."""
        # The times lie in the ring's memory, so that a new learner does not put a checkpoint off.
        if not ledger.counters["next_model_s"]:
            self._schedule_next()
        self._newest = next(self._folder.whole_models(self._skip), None)
        self.saved = 0
        """By this learner."""
        self.failure: str | None = None
        """Why the latest one could not be saved."""

    def restore_ring(self) -> None:
        """Fills a resumed or prefilled run's ring. A run's later learners find them as they are."""
        ledger = self._ledger
        if ledger.counters["is_restored"]:
            return
        if dataset := self._run.config.dataset:
            fixed_data.fill(ledger, Path(dataset), self._run.env, self._run.replay)
            ledger.set_env_steps(0)
        if self._newest is not None:
            _, note = self._newest
            if not dataset:
                self._load_newest_replay()
            ledger.set_env_steps(note.env_steps)
            self._counters.set(note.updates, note.episodes, note.recent_returns)
            self._say(
                f"Resumed at step {note.env_steps:,} with {ledger.transitions:,} transitions."
            )
        elif (prefill := self._run.config.prefill) is not None:
            ledger.clear()
            Loader(ledger, self._run.env, self._run.replay).write_stream(
                read_rows(Path(prefill), self._run.env)
            )
            ledger.set_env_steps(0)
            self._say(
                f"The replay buffer begins with {ledger.transitions:,} transitions from {prefill}."
            )
        ledger.counters["is_restored"] = 1

    def open_demonstrations(self) -> Ledger | None:
        run = self._run
        if run.demonstrations is None:
            return None
        ledger = Ledger(self._ledger.fd, run.demonstrations, run.replay.lookahead)
        if not ledger.counters["is_restored"]:
            fixed_data.fill(ledger, Path(run.config.demonstrations or ""), run.env, run.replay)
            ledger.counters["is_restored"] = 1
        return ledger

    def carry_on(self, parts: Mapping[str, Stateful]) -> Label | None:
        """Loads the latest snapshot, or else the newest checkpoint. None if there is neither."""
        if snapshot := self._snapshots and self._snapshots.read():
            self._unclaimed, label = snapshot
            for name in parts.keys() & self._unclaimed.keys():
                parts[name].load_state_dict(self._unclaimed.pop(name))
        elif self._newest:
            _, note = self._newest
            self._unclaimed = read_state(*self._newest)
            label = Label(note.trained_steps or note.env_steps, note.updates)
            self.restore(parts)
        else:
            return None
        self._kept_updates = label.updates
        return label

    def restore(self, parts: Mapping[str, Stateful]) -> bool:
        """Loads what the checkpoint has for these parts. False if it has nothing for any."""
        names = parts.keys() & self._unclaimed.keys()
        for name in names:
            try:
                parts[name].load_state_dict(self._unclaimed[name])
            except (RuntimeError, LookupError, ValueError) as error:
                assert self._newest is not None
                reason = " ".join(f"{type(error).__name__}: {error}".split())[:500]
                raise RefusedError(
                    f"{self._newest[0]} does not fit this run's {name} ({reason}). Resume with "
                    "the code that saved it, or start a new run with --init-from."
                ) from None
            del self._unclaimed[name]
        return bool(names)

    def inherit(self, parts: Mapping[str, Stateful]) -> None:
        """For `--init-from`: the weights that acting does not need, such as critics'. Optimizers
        and counts stay new."""
        source = self._run.config.init_from
        if source is None or not Path(source).is_dir():
            return
        models = CheckpointFolder(Path(source)).whole_models(
            lambda _, error: self._say(f"Warning: {error} --init-from does not use it.")
        )
        found = next(models, None)
        unmasked = {"action masks": False}  # the weights are the same with and without masks
        if found is None or found[1].fixed | unmasked != self._run.fixed() | unmasked:
            return
        state = read_state(*found)
        for name, part in parts.items():
            for key, own in _learnt_tensors(part) if isinstance(part, torch.nn.Module) else ():
                theirs = state.get(name, {}).get(key)
                if theirs is not None and theirs.shape == own.shape:
                    own.detach().copy_(theirs)

    def is_due(self) -> bool:
        return bool(time.monotonic() >= self._ledger.counters["next_model_s"])

    def is_replay_due(self) -> bool:
        return bool(time.monotonic() >= self._ledger.counters["next_replay_s"])

    def is_snapshot_due(self) -> bool:
        has_news = self._counters.updates != self._kept_updates
        return has_news and self._snapshots is not None and self._snapshots.is_due()

    def take_snapshot(self, parts: Mapping[str, Stateful], *, must_be_finite: bool = True) -> None:
        if self._snapshots is None:
            return
        self._kept_updates = self._counters.updates
        label = self._counters.label(self._ledger.env_steps)
        if self._snapshots.take(partial(self._flatten, parts, must_be_finite), label):
            self._note_progress()

    def save(self, parts: Mapping[str, Stateful], *, with_replay: bool) -> None:
        """A full disk is reported, and is no reason to stop learning."""
        self.take_snapshot(parts)  # so that the snapshot is never the older of the two
        state = self._flatten(parts)
        tensors = state.for_a_file()
        note = ModelNote(
            env_steps=self._ledger.env_steps,
            updates=self._counters.updates,
            episodes=self._counters.episodes,
            recent_returns=self._counters.recent_returns,
            fixed=self._run.fixed(),
            state=state.tree,
            trained_steps=self._counters.label(self._ledger.env_steps).env_steps,
        )
        try:
            number = self._folder.next_number()
            self._folder.add_model(number, partial(write_model, note=note, tensors=tensors))
            self.saved += 1
            self._note_progress()
            self._schedule_next()  # or learners that die in a long save would do nothing else
            if with_replay and not self._run.config.dataset:
                self._folder.add_replay(number, self._write_replay)
            self.failure = None
        except (WriteError, RefusedError) as error:
            self.failure = f"{error} Any earlier checkpoint is kept."
            self._say(self.failure)
        self._schedule_next()

    def _flatten(self, parts: Mapping[str, Stateful], must_be_finite: bool = True) -> FlatState:
        modules = {name: part for name, part in parts.items() if isinstance(part, torch.nn.Module)}
        return flat_state(
            self._unclaimed | {name: part.state_dict() for name, part in parts.items()},
            {f"{name}.{key}" for name, module in modules.items() for key in trained_names(module)},
            must_be_finite,
        )

    def _schedule_next(self) -> None:
        self._ledger.counters["next_model_s"] = time.monotonic() + self._run.config.checkpoint_every

    def _note_progress(self) -> None:
        # A learner that always fails at the same update must not be restarted for ever.
        if self._counters.is_further_than_ever:
            heartbeat.reach(heartbeat.Stage.PRODUCTIVE)

    def _write_replay(self, path: Path) -> None:
        began_s = time.monotonic()
        try:
            save_replay(path, self._ledger, self._run.env, self._run.replay)
        finally:
            wait_s = (time.monotonic() - began_s) / _REPLAY_TIME_SHARE
            self._ledger.counters["next_replay_s"] = began_s + wait_s

    def _load_newest_replay(self) -> None:
        ledger = self._ledger
        for path in self._folder.replays():
            ledger.clear()  # of what a damaged file, or a learner killed while loading, left
            try:
                saved = load_replay(path, ledger, self._run.env, self._run.replay)
            except DamagedError as error:
                self._skip(path, error)
                continue
            if ledger.transitions < saved * 0.9:
                self._say(
                    f"This replay buffer keeps only the newest of the {saved:,} saved transitions."
                )
            return
        ledger.clear()
        self._say("Warning: There is no saved replay, so learning waits for new transitions.")

    def _skip(self, path: Path, error: DamagedError) -> None:
        aside = self._folder.set_aside(path).name
        self._say(f"Warning: {error} It is set aside as {aside}, and the one before it is used.")


def _learnt_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters()
    yield from (each for each in module.named_buffers() if ".running_" in each[0])  # batch norm's
