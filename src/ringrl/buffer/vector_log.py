"""Stores short vectors uncompressed. Decoding one would take longer than the rest of sampling."""

import numba
import numpy as np

from ringrl.buffer.block_log import BlockLog
from ringrl.core.spaces import Array
from ringrl.shm.kernel import Int, Ints, Ints3, kernel

_LONGEST_VECTOR_BYTES, _WORD_BYTES = 4096, 4
_MOST_STAGED_BYTES = 32 << 10

Words = numba.uint32[::1]
Words2 = numba.uint32[:, ::1]
Words4 = numba.uint32[:, :, :, ::1]


def is_short_vector(shape: tuple[int, ...], dtype: str, frames: int) -> bool:
    """Whether a `VectorLog` suits these arrays. Each frame must fill whole words."""
    size = shape[0] * np.dtype(dtype).itemsize
    return len(shape) == 1 and size <= _LONGEST_VECTOR_BYTES and size // frames % _WORD_BYTES == 0


class VectorLog(BlockLog):
    def __init__(self, size: int, dtype: str, frames: int, steps: int, n_envs: int) -> None:
        """Each vector has `size` values, which are `frames` frames end to end."""
        vector_bytes = size * np.dtype(dtype).itemsize
        self._frame_words = vector_bytes // frames // _WORD_BYTES
        # Each environment has two partly used blocks, so a short log needs small blocks.
        rows = min(max(steps // 16, 8 * frames, 1024 // self._frame_words), 1024)
        blocks = np.zeros((n_envs, rows * self._frame_words), np.uint32)
        super().__init__((size,), dtype, steps, blocks)
        # Steps wait here to be stored together, since calling the kernel costs more than a step.
        waiting = min(max(_MOST_STAGED_BYTES // (2 * n_envs * vector_bytes), 1), 32, steps)
        self._staged = np.zeros((waiting, 2, n_envs, frames * self._frame_words), np.uint32)
        self._waiting = self._added = 0

    def add(self, step: int, observations: Array, next_observations: Array) -> None:
        (now, after), i = self._staged_values, self._waiting
        now[i], after[i] = observations, next_observations
        self._waiting, self._added = i + 1, step + 1
        if i + 1 == len(now):
            self.flush()

    def flush(self) -> None:
        first_step, done, n_envs = self._added - self._waiting, 0, len(self._rows)
        while self._waiting:
            done = _append_vectors(
                self._blocks,
                self._frame_words,
                self._open_blocks,
                self._rows,
                self._staged[: self._waiting],
                self.slots,
                first_step,
                done,
            )
            if done < 0:
                self._waiting = 0
            else:
                self._open_next_block(done % n_envs, first_step + done // (2 * n_envs))

    def read(self, slots: Array) -> Array:
        values = np.empty((*slots.shape, *self.shape), self.dtype)
        vectors = values.reshape(-1, *self.shape).view(np.uint32)
        _read_vectors(self._blocks.reshape(-1), self._frame_words, slots.flatten(), vectors)
        return values

    def _staging_views(self) -> tuple[Array, Array]:
        values = self._staged.view(self.dtype)
        return values[:, 0], values[:, 1]


# Unsigned indices spare numba its test for negative ones, which lets LLVM vectorise these loops.
_unsigned = numba.uint64


@kernel(Words2, Int, Ints, Ints, Words4, Ints3, Int, Int, allocates=False)
def _append_vectors(
    blocks: Array,
    frame_words: int,
    open_blocks: Array,
    rows: Array,
    staged: Array,
    slots: Array,
    first_step: int,
    first: int,
) -> int:
    """Appends the new frames of each vector of `staged` [steps, 2, n_envs, words], from the flat
    index `first` on. Returns the flat index of the first vector that does not fit, or -1."""
    steps, _, n_envs, size = staged.shape
    frames, block_rows = size // frame_words, blocks.shape[1] // frame_words
    for half in range(first // n_envs, 2 * steps):
        vectors = staged[half // 2, half % 2]
        own_slots = slots[(first_step + half // 2) % len(slots), half % 2]
        for env in range(max(first - half * n_envs, 0), n_envs):
            block, end, known = open_blocks[env], rows[env] * frame_words, 0
            # The vector may be the block's last one again, or that one shifted by a frame.
            for overlap in (size, size - frame_words):
                may_match = end and overlap and not known
                if may_match and blocks[block, end - overlap] == vectors[env, 0]:
                    differs = False
                    for j in range(overlap):
                        differs |= blocks[block, _unsigned(end - overlap + j)] != vectors[env, j]
                    known = 0 if differs else overlap
            if end + size - known > blocks.shape[1]:
                return int(half * n_envs + env)
            for j in range(size - known):
                blocks[block, _unsigned(end + j)] = vectors[env, _unsigned(known + j)]
            rows[env] += 0 if known == size else 1 if known else frames
            own_slots[env] = block * block_rows + rows[env] - frames
    return -1


@kernel(Words, Int, Ints, Words2, allocates=False)
def _read_vectors(blocks: Array, frame_words: int, slots: Array, vectors: Array) -> None:
    for i in range(len(slots)):
        start = slots[i] * frame_words
        if start < 0:
            vectors[i] = 0
        else:
            for j in range(vectors.shape[1]):
                vectors[i, j] = blocks[_unsigned(start + j)]
