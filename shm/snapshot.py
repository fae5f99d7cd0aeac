"""A learner's latest whole state, in memory that its supervisor holds for its successor.

    | offset, size | one snapshot ... | another ... |

Invariants:
1. There is one writer at a time, and nobody reads until it has died.
2. The header names the one snapshot that is whole. A new one is written where it does not overlap
   that one, and the header is changed last, in one system call.

So a writer that is killed at any point leaves the snapshot before. The memory is never mapped, so
a stray write of a failing process cannot reach it.
"""

import os
import struct
from collections.abc import Iterable

from ringrl.core.spaces import Array
from ringrl.shm.memory import PAGE_BYTES, round_up

_HEADER = struct.Struct("qq")
_FIRST_OFFSET = PAGE_BYTES


def snapshot_memory_bytes(snapshot_bytes: int) -> int:
    """The memory in which snapshots of this size can follow each other."""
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
        return self._whole()[1] <= 0

    @property
    def is_hidden(self) -> bool:
        return self._whole()[1] < 0

    def growth_for(self, size: int) -> int:
        """The bytes by which writing a snapshot of this size would grow the memory."""
        return max(self._place_for(size) + size - self.reserved_bytes, 0)

    def write(self, size: int, pieces: Iterable[bytes | Array]) -> None:
        """`pieces` are flat, and have `size` bytes together. If they raise, nothing changes."""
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
        """Fills a flat target with the whole snapshot's bytes from `start` on."""
        offset, size = self._whole()
        left = memoryview(target)  # type: ignore[arg-type]
        if start + left.nbytes > size:
            raise ValueError(f"the snapshot has only {size} bytes")
        while left:
            read = os.preadv(self._fd, [left], offset + start)
            left, start = left[read:], start + read

    def set_hidden(self, is_hidden: bool) -> None:
        """A hidden snapshot, whose size is negative, stays whole until a newer one replaces it."""
        offset, size = self._whole()
        os.pwrite(self._fd, _HEADER.pack(offset, -abs(size) if is_hidden else abs(size)), 0)

    def clear(self) -> None:
        os.pwrite(self._fd, _HEADER.pack(0, 0), 0)

    def _whole(self) -> tuple[int, int]:
        return _HEADER.unpack(os.pread(self._fd, _HEADER.size, 0))

    def _place_for(self, size: int) -> int:
        offset, whole_size = self._whole()
        if not whole_size or _FIRST_OFFSET + size <= offset:
            return _FIRST_OFFSET
        return max(offset + abs(whole_size), self.reserved_bytes // 2)
