"""Reads a replay file's rows as plain transitions in the environment's spaces, piece by piece."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ringrl.core.spaces import Array
from ringrl.core.specs import SEAT, EnvSpec
from ringrl.shm.codec import CONTEXT, ENDED, FIRST, TERMINATED, TRUNCATED
from ringrl.storage.replay_file import Chunk, ReplayReader

COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated")
MASK_COLUMNS = ("action_masks", "next_action_masks")
SEAT_COLUMNS = ("seats", "next_seats")


def columns_of(env: EnvSpec) -> tuple[str, ...]:
    return COLUMNS + (MASK_COLUMNS if env.has_action_masks else ()) + SEAT_COLUMNS * env.takes_turns


def exported_stack(env: EnvSpec) -> int:
    """Returns the frames in an exported observation. Only Atari's are stacks, because stacking is
    part of its standard preprocessing."""
    return env.frame_stack if env.is_atari else 1


@dataclass(frozen=True)
class Piece:
    """Consecutive transitions of one stream. Each column is computed on demand."""

    env: EnvSpec
    records: Array
    flags: Array
    starts: Array

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, column: str) -> Any:
        after = self.starts + 1
        rows = after if column.startswith("next_") else self.starts
        match column.removeprefix("next_"):
            case "observations":
                return self._observations(rows)
            case "action_masks":
                return self.records["action_mask"][rows]
            case "seats":
                return self.records[SEAT][rows].astype(np.int8)
            case "actions":
                return self.env.env_actions(self.records["action"][after])
            case "rewards":
                return self.records["reward"][after]
        flag = {"terminated": TERMINATED, "truncated": TRUNCATED}[column]
        return np.not_equal(self.flags[after] & flag, 0)

    def _observations(self, rows: Array) -> Array:
        frames, stack = self.records["observation"], exported_stack(self.env)
        if stack == 1:
            return frames[rows]
        numbers = np.arange(len(frames))
        episode_began = np.maximum.accumulate(np.where(self.flags & FIRST, numbers, 0))
        picks = rows[:, None] + np.arange(1 - stack, 1)
        stacks: Array = frames[np.maximum(picks, 0)]
        stacks[picks < episode_began[rows, None]] = 0
        return stacks


def pieces_of(reader: ReplayReader) -> Iterator[Piece]:
    """Yields each stream in turn. If a stream ends inside an episode, its last transition is
    marked as truncated."""
    for stream in reader.streams():
        pending = None
        for piece in _pieces_of_stream(reader, stream):
            if pending is not None:
                yield pending
            pending = piece
        if pending is not None:
            last = pending.starts[-1] + 1
            pending.flags[last] |= 0 if pending.flags[last] & ENDED else TRUNCATED
            yield pending


def _pieces_of_stream(reader: ReplayReader, stream: list[Chunk]) -> Iterator[Piece]:
    records, flags = np.zeros(0, reader.record), np.zeros(0, np.int64)
    kept = exported_stack(reader.env)
    for rows in reader.rows(stream):
        first = max(len(records[-kept:]) - 1, 0)
        records = np.concatenate([records[-kept:], rows.records])
        flags = np.concatenate([flags[-kept:], rows.flags])
        starts = first + np.flatnonzero(flags[first:-1] & (ENDED | CONTEXT) == 0)
        if len(starts):
            yield Piece(reader.env, records, flags, starts)
