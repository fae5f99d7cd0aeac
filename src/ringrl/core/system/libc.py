"""Linux calls that Python lacks, or that some builds of it (conda's, uv's) leave out."""

import ctypes
import os
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t

MAP_FIXED = 0x10
MAP_POPULATE = 0x8000
_MADV_COLLAPSE = 25
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def _call(name: str, *arguments: Any) -> int:
    # ctypes would cut a bare Python int to 32 bits.
    widened = (ctypes.c_long(item) if isinstance(item, int) else item for item in arguments)
    result: int = getattr(_libc, name)(*widened)
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result


def memfd_create(name: str) -> int:
    return _call("memfd_create", name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)


def mmap(address: int, size: int, protection: int, flags: int, fd: int, offset: int) -> int:
    return _call("mmap", address, size, protection, flags, fd, offset)


def munmap(address: int, size: int) -> None:
    _call("munmap", address, size)


def make_huge_pages(address: int, size: int) -> None:
    """Collapses a range into huge pages, even if shared memory gets none by default. It needs Linux
    6.1 or later."""
    _call("madvise", address, size, _MADV_COLLAPSE)


def signal_when_parent_dies(signal: int) -> None:
    _call("prctl", _PR_SET_PDEATHSIG, signal, 0, 0, 0)


def adopt_orphans() -> None:
    """Makes this process the parent of any descendant whose own parent dies."""
    _call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def set_process_name(name: str) -> None:
    """Sets the name that `top` and the kernel's out-of-memory report show, cut to 15 bytes."""
    _call("prctl", _PR_SET_NAME, name.encode()[:15], 0, 0, 0)


def keep_freed_memory() -> None:
    """Stops glibc from returning an update's temporaries to the kernel, which would then have to
    fault them in again on every update. It also lets the probe see an update's peak."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_MAX, 0)
        _libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never trim


def return_freed_memory() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def flush_streams() -> None:
    """Writes out what C code has printed but still holds in its buffers."""
    _libc.fflush(None)
