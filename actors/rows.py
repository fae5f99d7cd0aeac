"""Turning environment steps into rows.

A row holds an observation, with the action and the reward that led to it.
"""

import numpy as np

from ringrl.actors.backlog import COLUMNS_OF_EVERY_ROW, Backlog
from ringrl.actors.held_rows import LOST_FINAL, HeldRows
from ringrl.actors.playing import Decision
from ringrl.core.errors import RingrlError
from ringrl.core.spaces import Array
from ringrl.core.specs import SEAT, STATE, ReplaySpec
from ringrl.envs.batched import Environments
from ringrl.shm.codec import FIRST, NO_ROW, OFF_STRIDE, OVERRIDDEN, TERMINATED, TRUNCATED
from ringrl.shm.kernel import Bools3, Int, Ints, kernel
from ringrl.shm.layout import as_words
from ringrl.shm.packets import PacketWriter
from ringrl.shm.writer import RingWriter

_MOST_SLOTS, _MOST_WAITING_BYTES = 16, 64 << 10
_MARKS = _BEGUN, _ACTED, _TERMINATED, _TRUNCATED, _OVERRIDDEN, _LOST_FINAL = range(6)


class _Slot:
    """One record for each stream, and marks that say which records are rows, and of what kind."""

    def __init__(self, records: Array, marks: Array) -> None:
        self.columns = {name: records[name] for name in records.dtype.names or ()}
        self.step_columns = [
            self.columns[name] for name in self.columns.keys() - COLUMNS_OF_EVERY_ROW
        ]
        """The columns that are 0 in an episode's first row."""
        self.begun, self.outcomes = marks[_BEGUN], marks[_ACTED:_OVERRIDDEN]
        self.overridden, self.lost_finals = marks[_OVERRIDDEN], marks[_LOST_FINAL]


class RowMaker:
    """Buffers small rows until `flush`, since each environment step pushes the writer's code out of
    the CPU's caches. Views and buffers are made once, as a fast environment would feel their
    cost."""

    def __init__(
        self,
        writer: RingWriter | PacketWriter | Backlog,
        environments: Environments,
        replay: ReplaySpec,
    ) -> None:
        self._writer, self._environments, self._replay = writer, environments, replay
        self._extras, count = replay.extras.keys(), environments.count
        fitting = min(_MOST_WAITING_BYTES // (count * writer.record.itemsize), _MOST_SLOTS)
        # Recording a recurrent state needs an up-to-date `_steps`.
        slots = 1 if STATE in self._extras else max(fitting, 1)
        records = np.zeros(slots * count, writer.record)
        self._marks = np.zeros((slots, len(_MARKS), count), bool)
        self._slots = list(map(_Slot, records.reshape(slots, count), self._marks))
        self._filled = 0
        self._words, self._flags = as_words(records), np.zeros(len(records), np.int64)
        self._streams = np.tile(np.arange(count), slots)
        self._steps = np.zeros(count, np.int64)
        """The step count of each stream's episode, as of the last flush."""
        self._state = np.zeros_like(records[STATE]) if STATE in self._extras else None
        """The recurrent state that rows record. It changes only where a burn-in begins, so it
        compresses to nothing in the other rows."""
        may_lose_finals = environments.lost_finals is not None
        self._held = HeldRows(count, self._words.shape[1]) if may_lose_finals else None

    def record_reset(self, which: Array) -> None:
        if not np.count_nonzero(which):  # with many agents, this is called after every step
            return
        slot = self._slots[self._filled]
        for column in slot.step_columns:
            column[...] = 0
        slot.columns["observation"][...] = self._environments.observations
        if self._state is not None:
            self._state[which] = 0
        self._record_choice(slot.columns)
        slot.begun[...] = which
        self._next_slot()

    def record_step(self, decision: Decision) -> None:
        slot, environments = self._slots[self._filled], self._environments
        columns = slot.columns
        columns["observation"][...] = environments.observations
        columns["action"][...] = decision.actions
        columns["reward"][...] = environments.rewards
        if self._extras or decision.extras:
            self._record_extras(columns, decision.extras)
        self._record_choice(columns)
        slot.outcomes[...] = environments.outcomes
        if self._held:
            slot.lost_finals[...] = environments.lost_finals
        for stream in decision.overridden:
            slot.overridden[stream] = True
        self._next_slot()

    def flush(self) -> None:
        """Writes the buffered rows. The writer must have room for all of them."""
        if self._filled:
            rows, self._filled = self._filled * len(self._steps), 0
            flags = self._flags[:rows]
            _take_marks(self._marks, self._replay.stride, self._steps, flags)
            words, streams = self._words[:rows], self._streams[:rows]
            if self._held:
                self._held.exchange(words, flags, streams)
            written = self._writer.extend(words, flags, streams)
            assert written == rows

    def _next_slot(self) -> None:
        self._filled += 1
        if self._filled == len(self._slots):
            self.flush()

    def _record_extras(self, columns: dict[str, Array], extras: dict[str, Array]) -> None:
        if extras.keys() != self._extras:
            raise RingrlError(
                f"The policy gave the extra columns {sorted(extras)}, but the run stores "
                f"{sorted(self._extras)}. Give each of those at every step of training."
            )
        for name, values in extras.items():
            column = columns[name]
            if name == STATE and self._state is not None:
                steps = self._steps + 1 + self._replay.burn_in
                begins_burn_in = steps % self._replay.stride == 0
                self._state = values = np.where(begins_burn_in[:, None], values, self._state)
            if values.shape == column.shape and values.dtype.kind in "biuf":
                column[...] = values
                stored = column if column.dtype.kind == "f" else values
                if stored.dtype.kind == "f" and np.count_nonzero(np.isfinite(stored)) < stored.size:
                    raise RingrlError(
                        f"The policy gave an extra column {name!r} with NaN or infinity in it."
                    )
                # Rounding to a narrower float is fine, but truncating or overflowing an integer is
                # not.
                if (
                    column.dtype.kind == "f"
                    or column.dtype == values.dtype
                    or (column == values).all()
                ):
                    continue
            raise RingrlError(
                f"The policy gave the extra column {name!r} as {values.dtype} "
                f"{list(values.shape)}, which does not fit its {column.dtype} {list(column.shape)}."
            )

    def _record_choice(self, columns: dict[str, Array]) -> None:
        """Records who chooses the next action, and among which."""
        if SEAT in columns:
            columns[SEAT][...] = self._environments.seats
        if "action_mask" in columns:
            columns["action_mask"][...] = self._environments.action_masks
        elif self._environments.gives_action_masks:
            raise RingrlError(
                "The environment gave an action mask only after the run had begun. Give it "
                "from the first reset on. With --real-time, which plans before that reset, give it "
                "in the observation or from a method action_masks()."
            )


@kernel(Bools3, Int, Ints, Ints)
def _take_marks(marks: Array, stride: int, steps: Array, flags: Array) -> None:
    """Fills `flags` from the marks of the filled slots, and clears those marks."""
    for slot in range(len(flags) // len(steps)):
        own = marks[slot]
        for i in range(len(steps)):
            kind = NO_ROW
            if own[_BEGUN, i]:
                kind, steps[i] = FIRST, 0
            elif own[_ACTED, i]:
                steps[i] += 1
                kind = TERMINATED * own[_TERMINATED, i] + TRUNCATED * own[_TRUNCATED, i]
                kind += OFF_STRIDE * (steps[i] % stride != 0) + OVERRIDDEN * own[_OVERRIDDEN, i]
                kind += LOST_FINAL * own[_LOST_FINAL, i]
            flags[slot * len(steps) + i] = kind
        own[:] = False
