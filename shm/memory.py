"""Shared memory that is reserved in full, cannot shrink, and cannot leak.

A memfd has no name: it does not depend on the size of /dev/shm, and the kernel frees it with its
last holder, however that one ends. Mappings go through libc because Python's `mmap` keeps a
descriptor for each, and cannot replace one in place.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import time
import weakref

import numpy as np

from ringrl.core.spaces import Array
from ringrl.core.system import libc

PAGE_BYTES = mmap.PAGESIZE
HUGE_PAGE_BYTES = PAGE_BYTES * (PAGE_BYTES // 8)  # what one page table would map

_HUGE_PAGES_PATIENCE_S = 5.0
_F_ADD_SEALS = 1033
_SEAL_SEALS_AND_SHRINK, _SEAL_GROW = 0b011, 0b100
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_NO_ACCESS = 0


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def reserve(name: str, size: int, *, may_grow: bool = False) -> int:
    """A descriptor for `size` zero bytes. Check that they fit first: past a container's limit,
    the kernel kills a process instead of returning an error."""
    fd = libc.memfd_create(name)
    try:
        _fill_with_huge_pages(fd, size // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES)
        os.posix_fallocate(fd, 0, size)
        fcntl.fcntl(fd, _F_ADD_SEALS, _SEAL_SEALS_AND_SHRINK | (0 if may_grow else _SEAL_GROW))
    except BaseException:
        os.close(fd)
        raise
    return fd


def _fill_with_huge_pages(fd: int, size: int) -> None:
    """As far as the kernel has them. With small pages, each random read of a large ring also
    misses the TLB. Finding them in fragmented memory can be slow, hence the deadline."""
    if not size:
        return
    os.ftruncate(fd, size)
    mapped = map_bytes(fd, 0, size, writable=True)
    deadline_s = time.monotonic() + _HUGE_PAGES_PATIENCE_S
    with contextlib.suppress(OSError):
        for offset in range(0, size, HUGE_PAGE_BYTES):
            if time.monotonic() > deadline_s:
                break
            os.pwrite(fd, b"\0", offset)  # the kernel refuses a range with no page at all
            with contextlib.suppress(BlockingIOError):
                libc.make_huge_pages(mapped.ctypes.data + offset, HUGE_PAGE_BYTES)


def map_bytes(fd: int, offset: int, size: int, *, writable: bool, whole: bool = False) -> Array:
    """Maps a page-aligned range until the last view of the array is gone. `whole` makes all
    its page tables now, instead of in a fault at each first read."""
    protection = _READ_WRITE if writable else mmap.PROT_READ
    flags = mmap.MAP_SHARED | libc.MAP_FIXED | (libc.MAP_POPULATE if whole else 0)
    # A huge page is mapped as one only where its address is aligned as its offset is.
    room = _address_range(size + HUGE_PAGE_BYTES, _NO_ACCESS)
    array = room[(offset - room.ctypes.data) % HUGE_PAGE_BYTES :][:size]
    libc.mmap(array.ctypes.data, size, protection, flags, fd, offset)
    array.flags.writeable = writable
    return array


def let_go(mapped: Array) -> None:
    """Puts zeros in a mapping's place, so that it pins no memory however long its views live."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | libc.MAP_FIXED
    protection = _READ_WRITE if mapped.flags.writeable else mmap.PROT_READ
    libc.mmap(mapped.ctypes.data, mapped.nbytes, protection, flags, -1, 0)


class BlockMappings:
    """A row of address ranges, each showing one block of a memfd at a time.

    A writer reaches the blocks that it has open and no others. That keeps its page tables small,
    and a simulator's stray writes away from the rest of the ring.
    """

    def __init__(self, fd: int, count: int, block_bytes: int) -> None:
        self._fd = fd
        room = _address_range(count * block_bytes, mmap.PROT_READ)
        self.words = room.view(np.int64).reshape(count, -1)

    def show(self, index: int, offset: int) -> None:
        place = self.words[index]
        flags = mmap.MAP_SHARED | libc.MAP_FIXED | libc.MAP_POPULATE
        libc.mmap(place.ctypes.data, place.nbytes, _READ_WRITE, flags, self._fd, offset)


def _address_range(size: int, protection: int) -> Array:
    """Room to map into. It is all unmapped with the array's last view."""
    address = libc.mmap(0, size, protection, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    buffer = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(buffer, libc.munmap, address, size).atexit = False
    return np.frombuffer(memoryview(buffer), np.uint8)
