"""The learner's latest full state, in memory that the supervisor keeps for the next learner.

    | offset, size | one snapshot ... | another ... |

Invariants:
1. There is one writer at a time, and nobody reads until that writer has died.
2. The header points at the one complete snapshot. A new snapshot is written where it does not
   overlap that one, and the header is changed last, in one system call.

A writer that is killed at any point therefore leaves the previous snapshot intact. The memory is
never mapped, so a stray write of a failing process cannot reach it.
"""

import os
import struct
from collections.abc import Iterable

from ringrl.core.spaces import Array
from ringrl.shm.memory import PAGE_BYTES, round_up

_HEADER = struct.Struct("qq")
_FIRST_OFFSET = PAGE_BYTES


def snapshot_memory_bytes(snapshot_bytes: int) -> int:
    """Returns the memory that is needed to alternate between two snapshots of this size."""
    return 2 * (_FIRST_OFFSET + round_up(snapshot_bytes, PAGE_BYTES))


class SnapshotMemory:
    def __init__(self, fd: int) -> None:
        self._fd = fd

    @property
    def reserved_bytes(self) -> int:
        return os.fstat(self._fd).st_size

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to read. A hidden snapshot does not count."""
        return self._current()[1] <= 0

    @property
    def is_hidden(self) -> bool:
        return self._current()[1] < 0

    def growth_for(self, size: int) -> int:
        """Returns the bytes by which writing a snapshot of this size would grow the memory."""
        return max(self._place_for(size) + size - self.reserved_bytes, 0)

    def write(self, size: int, pieces: Iterable[bytes | Array]) -> None:
        """Writes a snapshot from flat `pieces` of `size` bytes in all. If iterating over them
        raises, the previous snapshot stays current."""
        offset = end = self._place_for(size)
        for piece in pieces:
            left = memoryview(piece)  # type: ignore[arg-type]
            if end + left.nbytes > offset + size:
                raise ValueError(f"the pieces have more than the {size} bytes that were announced")
            while left:  # Linux writes under 2 GiB at a time
                written = os.pwrite(self._fd, left, end)
                left, end = left[written:], end + written
        os.pwrite(self._fd, _HEADER.pack(offset, end - offset), 0)

    def read_into(self, target: bytearray | Array, start: int) -> None:
        """Fills the flat `target` with the current snapshot's bytes, from `start` on."""
        offset, size = self._current()
        left = memoryview(target)  # type: ignore[arg-type]
        if start + left.nbytes > size:
            raise ValueError(f"the snapshot has only {size} bytes")
        while left:
            read = os.preadv(self._fd, [left], offset + start)
            left, start = left[read:], start + read

    def set_hidden(self, is_hidden: bool) -> None:
        """Hides the snapshot from readers by negating its size, or shows it again. A hidden
        snapshot stays intact until a newer one replaces it."""
        offset, size = self._current()
        os.pwrite(self._fd, _HEADER.pack(offset, -abs(size) if is_hidden else abs(size)), 0)

    def clear(self) -> None:
        os.pwrite(self._fd, _HEADER.pack(0, 0), 0)

    def _current(self) -> tuple[int, int]:
        return _HEADER.unpack(os.pread(self._fd, _HEADER.size, 0))

    def _place_for(self, size: int) -> int:
        offset, current_size = self._current()
        if not current_size or _FIRST_OFFSET + size <= offset:
            return _FIRST_OFFSET
        return max(offset + abs(current_size), self.reserved_bytes // 2)
