"""Shared memory that is reserved in full, cannot shrink, and cannot leak.

A memfd has no name. It does not depend on the size of /dev/shm, and the kernel frees it when its
last holder exits or is killed. Mappings go through libc, because Python's `mmap` keeps a
descriptor for each mapping and cannot replace one in place.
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

_HUGE_PAGES_TIMEOUT_S = 5.0
_F_ADD_SEALS = 1033
_SEAL_SEALS_AND_SHRINK, _SEAL_GROW = 0b011, 0b100
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_NO_ACCESS = 0


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def reserve(name: str, size: int, *, may_grow: bool = False) -> int:
    """Allocates `size` zero bytes, and returns their descriptor.

    Check first that they fit. Past a container's limit, the kernel kills the process instead of
    returning an error.
    """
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
    """Backs the memory with as many huge pages as the kernel can give.

    With small pages, each random read of a large ring also misses the TLB. There is a deadline
    because finding huge pages in fragmented memory can be slow.
    """
    if not size:
        return
    os.ftruncate(fd, size)
    mapped = map_bytes(fd, 0, size, writable=True)
    deadline_s = time.monotonic() + _HUGE_PAGES_TIMEOUT_S
    with contextlib.suppress(OSError):
        for offset in range(0, size, HUGE_PAGE_BYTES):
            if time.monotonic() > deadline_s:
                break
            os.pwrite(fd, b"\0", offset)  # the kernel refuses a range with no page at all
            with contextlib.suppress(BlockingIOError):
                libc.make_huge_pages(mapped.ctypes.data + offset, HUGE_PAGE_BYTES)


def map_bytes(fd: int, offset: int, size: int, *, writable: bool, whole: bool = False) -> Array:
    """Maps a page-aligned range, until the last view of the returned array is gone.

    With `whole`, all page tables are built now, instead of by a fault at each page's first read.
    """
    protection = _READ_WRITE if writable else mmap.PROT_READ
    flags = mmap.MAP_SHARED | libc.MAP_FIXED | (libc.MAP_POPULATE if whole else 0)
    # The kernel maps a huge page only if its address has the same alignment as its offset.
    room = _address_range(size + HUGE_PAGE_BYTES, _NO_ACCESS)
    array = room[(offset - room.ctypes.data) % HUGE_PAGE_BYTES :][:size]
    libc.mmap(array.ctypes.data, size, protection, flags, fd, offset)
    array.flags.writeable = writable
    return array


def release_mapping(mapped: Array) -> None:
    """Replaces a mapping with zeros, so that its remaining views no longer pin shared memory."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | libc.MAP_FIXED
    protection = _READ_WRITE if mapped.flags.writeable else mmap.PROT_READ
    libc.mmap(mapped.ctypes.data, mapped.nbytes, protection, flags, -1, 0)


class BlockMappings:
    """Adjacent address ranges, each of which maps one block of a memfd at a time.

    A writer maps only the blocks that it has open. That keeps its page tables small, and protects
    the rest of the ring from a simulator's stray writes.
    """

    def __init__(self, fd: int, count: int, block_bytes: int) -> None:
        self._fd = fd
        room = _address_range(count * block_bytes, mmap.PROT_READ)
        self.words = room.view(np.int64).reshape(count, -1)

    def map_block(self, index: int, offset: int) -> None:
        place = self.words[index]
        flags = mmap.MAP_SHARED | libc.MAP_FIXED | libc.MAP_POPULATE
        libc.mmap(place.ctypes.data, place.nbytes, _READ_WRITE, flags, self._fd, offset)


def _address_range(size: int, protection: int) -> Array:
    """Reserves addresses to map into. They are unmapped when the array's last view is gone."""
    address = libc.mmap(0, size, protection, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    buffer = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(buffer, libc.munmap, address, size).atexit = False
    return np.frombuffer(memoryview(buffer), np.uint8)
