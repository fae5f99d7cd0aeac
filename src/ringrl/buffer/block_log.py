"""The blocks in which a replay buffer keeps one array of each observation, each frame only once.

An observation is a stack of one or more frames, and each frame is a row of a block. An
observation's **slot** encodes its block and its first row.

Invariants:
1. An observation's rows are consecutive, and all in one block.
2. Rows are shared only if their bytes are equal, so a wrongly detected stacking costs only memory.
3. A block is reused only when every step that was added while it was open has been overwritten.

Unlike the ring, the log grows as far as its frames need. It therefore holds the same number of
steps however well they compress.
"""

from abc import ABC, abstractmethod
from collections import deque
from functools import cached_property
from typing import Any

import numpy as np

from ringrl.core.spaces import Array


class BlockLog(ABC):
    def __init__(self, shape: tuple[int, ...], dtype: str, steps: int, first_blocks: Array) -> None:
        """Holds the last `steps` steps. `first_blocks` has one empty block for each environment."""
        self.shape, self.dtype, n_envs = shape, np.dtype(dtype), len(first_blocks)
        self._blocks = first_blocks
        self._open_blocks, self._rows = np.arange(n_envs), np.zeros(n_envs, np.int64)
        self._closed: deque[tuple[int, int]] = deque()
        """The closed blocks, oldest first, each as the step at which it closed and its index."""
        self._unused: list[int] = []
        self.slots = np.full((steps, 2, n_envs), -1)
        """The slots of each step's observations and next observations, as [steps, 2, n_envs]."""

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, np.ndarray))

    @property
    def closed_bytes(self) -> int:
        return len(self._closed) * int(self._blocks[0].nbytes)

    def takes(self, observations: Any, next_observations: Any) -> bool:
        """Whether `add` can take these arguments with no conversion."""
        return (
            type(observations) is type(next_observations) is np.ndarray
            and observations.shape == next_observations.shape == self._batch_shape
            and observations.dtype == next_observations.dtype == self.dtype
        )

    @abstractmethod
    def add(self, step: int, observations: Array, next_observations: Array) -> None:
        """Stores two arrays of [n_envs, *shape], in place of the step that is `steps` older."""

    def flush(self) -> None:  # noqa: B027 (most logs store each step at once)
        """Stores the steps that `add` has held back. Call it before reading `slots`."""

    @abstractmethod
    def read(self, slots: Array) -> Array:
        """Decodes slots [...] into a new array [..., *shape]. The unwritten slot -1 gives zeros."""

    @abstractmethod
    def _staging_views(self) -> tuple[Array, Array]:
        """Returns the arrays into which `add` copies its two arguments for the kernel."""

    @cached_property
    def _batch_shape(self) -> tuple[int, ...]:
        return len(self._rows), *self.shape

    @cached_property
    def _staged_values(self) -> tuple[Array, Array]:
        return self._staging_views()

    def _open_next_block(self, env: int, step: int) -> None:
        while self._closed and self._closed[0][0] <= step - len(self.slots):
            self._unused.append(self._closed.popleft()[1])
        if not self._unused:
            count, *shape = self._blocks.shape
            # A copy would need twice the memory. Resizing in place is safe, as no view is kept.
            self._blocks.resize((count + count // 32 + 1, *shape), refcheck=False)
            self._unused.extend(range(count, len(self._blocks)))
        self._closed.append((step, int(self._open_blocks[env])))
        self._open_blocks[env], self._rows[env] = self._unused.pop(), 0

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_staged_values"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Resizing needs a writable array that owns its memory, which pickle does not promise.
        vars(self).update(state, _blocks=np.require(state["_blocks"], requirements=["O", "W"]))
