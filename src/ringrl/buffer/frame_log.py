"""Stores one array of each observation with the ring's codec."""

import math
from typing import NamedTuple

import numpy as np

from ringrl.buffer.block_log import BlockLog
from ringrl.core.spaces import Array
from ringrl.shm.codec import (
    append_row,
    copy_words,
    decode_and_prefetch,
    prefetch_changes,
    prefetch_headers,
)
from ringrl.shm.kernel import Int, Ints, Ints2, Ints3, ReadOnlyInts2, inline, kernel
from ringrl.shm.layout import MOST_ROWS_PER_BLOCK, WORD_BYTES

_MOST_FRAMES = 32


class Stacking(NamedTuple):
    """How an observation is stacked: `frames` frames along `axis`, with the oldest first."""

    frames: int = 1
    axis: int = 0


def find_stacking(observation: Array, following: Array) -> Stacking:
    """Returns the deepest stacking in which `following` is `observation` shifted by one frame."""
    for axis in dict.fromkeys([0, observation.ndim - 1]):
        old, new = (np.moveaxis(each, axis, 0) for each in (observation, following))
        for frames in range(min(len(old), _MOST_FRAMES), 1, -1):
            width, remainder = divmod(len(old), frames)
            if not remainder and old[width:].tobytes() == new[:-width].tobytes():
                return Stacking(frames, axis)
    return Stacking()


def _block_shape(frames: int, words: int, steps: int) -> tuple[int, int]:
    """Returns the number of rows in a block's table, and the block's total size in words."""
    # Each block repeats a stack and begins with a raw row, so large blocks waste less. But each
    # environment has two blocks that are only partly in use, so a short log needs small blocks.
    raw_rows = min(max(16 * frames, 32, 8192 // words), max(steps // 96, 8 * frames, 16))
    compressed_words = min(words, max(words // 8, 12), 32)
    table_rows = min(raw_rows * words // compressed_words, MOST_ROWS_PER_BLOCK)
    return table_rows, table_rows + raw_rows * words


class FrameLog(BlockLog):
    def __init__(
        self, shape: tuple[int, ...], dtype: str, stacking: Stacking, steps: int, n_envs: int
    ) -> None:
        """Holds the last `steps` steps of each environment. `shape` has at least one axis."""
        self.stacking = stacking
        frames, axis = stacking
        self._split_shape = (*shape[:axis], frames, shape[axis] // frames, *shape[axis + 1 :])
        self._frame_bytes = math.prod(shape) // frames * np.dtype(dtype).itemsize
        words = -(-self._frame_bytes // WORD_BYTES)

        self._table_rows, block_words = _block_shape(frames, words, steps)
        super().__init__(shape, dtype, steps, np.zeros((n_envs, block_words), np.int64))
        self._newest = np.zeros((n_envs, frames, words), np.int64)
        self._staged = np.zeros((2 * n_envs, frames, words), np.int64)

    def add(self, step: int, observations: Array, next_observations: Array) -> None:
        (now, after), n_envs = self._staged_values, len(self._rows)
        now[...], after[...] = observations.reshape(now.shape), next_observations.reshape(now.shape)
        slots, done = self.slots[step % len(self.slots)].reshape(-1), 0
        while True:
            done = _append_stacks(
                self._blocks,
                self._table_rows,
                self._open_blocks,
                self._rows,
                self._newest,
                self._staged,
                slots,
                done,
            )
            if done == len(slots):
                return
            self._open_next_block(done % n_envs, step)

    def read(self, slots: Array) -> Array:
        words = np.empty((slots.size, *self._staged.shape[1:]), np.int64)
        _read_stacks(self._blocks, self._table_rows, slots.flatten(), words)
        values, (frames, axis) = self._values_of(words), self.stacking
        if axis:  # copying frame by frame is several times faster than numpy's own order
            by_frame = [values[(slice(None),) * (axis + 1) + (i,)] for i in range(frames)]
            values = np.stack(by_frame, axis + 1)
        return np.ascontiguousarray(values).reshape(*slots.shape, *self.shape)

    def _staging_views(self) -> tuple[Array, Array]:
        now, after = np.split(self._values_of(self._staged), 2)
        return now, after

    def _values_of(self, words: Array) -> Array:
        """Views words [N, frames, words] as values [N, *split shape]."""
        axis, shape = self.stacking.axis, self._split_shape
        values = words.view(np.uint8)[..., : self._frame_bytes].view(self.dtype)
        values = values.reshape(*words.shape[:2], *shape[:axis], *shape[axis + 1 :])
        return np.moveaxis(values, 1, axis + 1) if axis else values


@inline
def _are_equal(frames: Array, others: Array) -> bool:
    for i in range(len(frames)):
        differences = 0
        for word in range(frames.shape[1]):
            differences |= frames[i, word] ^ others[i, word]
        if differences:
            return False
    return True


@kernel(Ints2, Int, Ints, Ints, Ints3, Ints3, Ints, Int, allocates=False)
def _append_stacks(
    blocks: Array,
    table_rows: int,
    open_blocks: Array,
    rows: Array,
    newest: Array,
    stacks: Array,
    slots: Array,
    first: int,
) -> int:
    """Appends the new frames of each stack from `first` on. Returns the index of the first stack
    that does not fit, or the number of stacks."""
    frames = stacks.shape[1]
    for i in range(first, len(stacks)):
        env = i % len(rows)
        stack, before, row = stacks[i], newest[env], rows[env]
        known = 0
        if row and _are_equal(stack, before):
            known = frames
        elif row and _are_equal(stack[:-1], before[1:]):
            known = frames - 1
        for frame in range(known, frames):
            previous = stack[frame - 1] if frame else before[-1]
            if not append_row(blocks[open_blocks[env]], table_rows, row, stack[frame], previous, 0):
                return i
            row += 1
        if known < frames:
            for frame in range(frames):
                copy_words(before[frame], stack[frame])
        rows[env] = row
        slots[i] = open_blocks[env] * table_rows + row - frames
    return len(stacks)


@kernel(ReadOnlyInts2, Int, Ints, Ints3, allocates=False)
def _read_stacks(blocks: Array, table_rows: int, slots: Array, stacks: Array) -> None:
    frames = stacks.shape[1]
    for slot in slots:
        block, row = divmod(max(slot, 0), table_rows)
        prefetch_headers(blocks[block], row, row + frames)
    for i in range(len(slots)):
        if slots[i] < 0:
            stacks[i] = 0
            continue
        following = slots[min(i + 1, len(slots) - 1)]
        block, row = divmod(slots[i] if following < 0 else following, table_rows)
        ahead = prefetch_changes(blocks[block], table_rows, row, row + frames)
        block, row = divmod(slots[i], table_rows)
        decode_and_prefetch(blocks[block], table_rows, row, stacks[i], ahead)
