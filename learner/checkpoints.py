"""Saving the trainer's state in snapshots and checkpoints, and restoring it in a new learner."""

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
from ringrl.core.specs import RunSpec, without_masks
from ringrl.core.system import heartbeat
from ringrl.core.system.files import WriteError, held_path
from ringrl.learner.counters import Counters, Label
from ringrl.learner.frozen_weights import FrozenWeights
from ringrl.learner.ledger import Ledger
from ringrl.learner.snapshots import Snapshots
from ringrl.storage.checkpoint_folder import CheckpointFolder, ModelNote
from ringrl.storage.damage import DamagedError
from ringrl.storage.frozen_file import FROZEN
from ringrl.storage.model_file import FlatState, flat_state, read_state, write_model


class Checkpoints:
    def __init__(
        self,
        run: RunSpec,
        ledger: Ledger,
        counters: Counters,
        warn: Callable[[str], None],
        snapshot_fd: int | None = None,
    ) -> None:
        """A serial run has no `snapshot_fd`, since its learner is never restarted."""
        assert run.config.run_dir is not None
        self._run, self._ledger, self._counters, self._warn = run, ledger, counters, warn
        # The folder gets its own descriptor here, since a user's loop may outlive the supervisor.
        folder_fd = os.open(run.config.run_dir, os.O_PATH)
        weakref.finalize(self, os.close, folder_fd)
        self.folder = CheckpointFolder(held_path(folder_fd))
        self._frozen = FrozenWeights(self.folder.path / FROZEN)
        self.parts: dict[str, Stateful] = {}
        """The objects whose state is saved, by name."""
        self._unclaimed: dict[str, Any] = {}
        """Stored parts that a user's loop has not asked for yet. Every save includes them."""
        self._snapshots = None if snapshot_fd is None else Snapshots(snapshot_fd, warn)
        self._snapshot_updates = 0
        # The deadline is in the ring's memory, so that a restart does not postpone a checkpoint.
        if not ledger.counters["next_model_s"]:
            self._schedule_next()
        self._newest = next(self.folder.whole_models(self.skip_damaged), None)
        self.saved = 0
        """The number of checkpoints that this learner has saved."""
        self.failure: str | None = None
        """Why the latest checkpoint could not be saved."""

    @property
    def newest_note(self) -> ModelNote | None:
        """The metadata of the newest checkpoint that existed when this learner started."""
        return self._newest[1] if self._newest else None

    def use_network(self, network: torch.nn.Module) -> None:
        """Takes the acting network, whose frozen weights are saved once and not in every save."""
        names = {name for name, spec in self._run.weights.items() if spec.is_frozen}
        state = network.state_dict(keep_vars=True) if names else {}
        self._frozen.of_network = [tensor for name, tensor in state.items() if name in names]

    def restore_latest(self) -> Label | None:
        """Loads the latest snapshot into `parts`, or else the newest checkpoint. Returns how far
        that state was trained, or None if there is neither."""
        if snapshot := self._snapshots and self._snapshots.read(self._frozen.find):
            self._unclaimed, label = snapshot
            for name in self.parts.keys() & self._unclaimed.keys():
                self.parts[name].load_state_dict(self._unclaimed.pop(name))
        elif self._newest:
            _, note = self._newest
            self._unclaimed = read_state(*self._newest, self._frozen.of_network)
            label = Label(note.trained_steps, note.updates)
            self._claim(self.parts)
        else:
            return None
        self._snapshot_updates = label.updates
        return label

    def add_parts(self, parts: Mapping[str, Stateful]) -> list[str]:
        """Includes `parts` in every save from now on. A part with a new name first gets its
        stored state, if there is one. Returns the names of the parts that got one."""
        new = {name: part for name, part in parts.items() if name not in self.parts}
        self.parts |= parts
        return self._claim(new)

    def inherit(self, parts: Mapping[str, Stateful]) -> None:
        """Loads the weights that a policy file lacks, such as the critics', from the checkpoint
        of the `--init-from` run. Optimizers and counters stay new."""
        source = self._run.config.init_from
        if source is None or not Path(source).is_dir():
            return
        models = CheckpointFolder(Path(source)).whole_models(
            lambda _, error: self._warn(f"{error} --init-from does not use it.")
        )
        found = next(models, None)
        if found is None or without_masks(found[1].fixed) != without_masks(self._run.fixed()):
            return
        state = read_state(*found)
        for name, part in parts.items():
            for key, own in _learnt_tensors(part) if isinstance(part, torch.nn.Module) else ():
                theirs = state.get(name, {}).get(key)
                if theirs is not None and theirs.shape == own.shape:
                    own.detach().copy_(theirs)

    def is_due(self) -> bool:
        return bool(time.monotonic() >= self._ledger.counters["next_model_s"])

    def is_snapshot_due(self) -> bool:
        has_trained = self._counters.updates != self._snapshot_updates
        return has_trained and self._snapshots is not None and self._snapshots.is_due()

    def take_snapshot(self, *, must_be_finite: bool = True) -> None:
        self._snapshot(partial(self._flatten, must_be_finite))

    def save(self, save_replay: Callable[[int], None] | None) -> bool:
        """Saves the model, and then calls `save_replay` with the checkpoint's number. Returns
        whether the model was saved. A full disk only gives a warning, so that learning goes on."""
        self._frozen.check_file()
        state, saved_before = self._flatten(), self.saved
        self._snapshot(lambda: state)  # a snapshot must never be older than a checkpoint
        tensors = state.for_a_file()
        note = ModelNote(
            env_steps=self._ledger.env_steps,
            updates=self._counters.updates,
            episodes=self._counters.episodes,
            recent_returns=self._counters.recent_returns,
            fixed=self._run.fixed(),
            state=state.tree,
            frozen=dict(state.frozen),
            trained_steps=self._counters.label(self._ledger.env_steps).env_steps,
        )
        try:
            number = self.folder.next_number()
            self.folder.add_model(number, partial(write_model, note=note, tensors=tensors))
            self.saved += 1
            self._note_progress()
            # If this learner dies while it saves the replay, the next one must not save at once.
            self._schedule_next()
            if save_replay:
                save_replay(number)
            self.failure = None
        except (WriteError, RefusedError) as error:
            self.failure = f"{error} Any earlier checkpoint is kept."
            self._warn(self.failure)
        self._schedule_next()
        return self.saved > saved_before

    def skip_damaged(self, path: Path, error: DamagedError) -> None:
        aside = self.folder.set_aside(path).name
        self._warn(f"{error} It is set aside as {aside}, and the one before it is used.")

    def _claim(self, parts: Mapping[str, Stateful]) -> list[str]:
        """Loads the stored state of each of `parts` that has one, and returns their names."""
        names = [name for name in parts if name in self._unclaimed]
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
        return names

    def _snapshot(self, flatten: Callable[[], FlatState]) -> None:
        if self._snapshots is None:
            return
        self._snapshot_updates = self._counters.updates
        if self._snapshots.take(flatten, self._counters.label(self._ledger.env_steps)):
            self._note_progress()

    def _flatten(self, must_be_finite: bool = True) -> FlatState:
        parts = self.parts
        modules = {name: part for name, part in parts.items() if isinstance(part, torch.nn.Module)}
        state = flat_state(
            self._unclaimed | {name: part.state_dict() for name, part in parts.items()},
            {f"{name}.{key}" for name, module in modules.items() for key in trained_names(module)},
            must_be_finite,
        )
        return self._frozen.leave_out(state)

    def _schedule_next(self) -> None:
        self._ledger.counters["next_model_s"] = time.monotonic() + self._run.config.checkpoint_every

    def _note_progress(self) -> None:
        # A learner that always fails at the same update must not be restarted for ever.
        if self._counters.is_further_than_ever:
            heartbeat.reach(heartbeat.Stage.PRODUCTIVE)


def _learnt_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the parameters, and the running statistics of batch norm."""
    yield from module.named_parameters()
    yield from (each for each in module.named_buffers() if ".running_" in each[0])
