"""Compiles numba kernels at import, so that forked processes share them, and caches them.

The first run after installing waits for every kernel. So kernels avoid numpy's functions, and
assigning an array or a tuple to a slice: one such line can take numba several seconds.
"""

import contextlib
import os
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy.ma  # noqa: F401 (otherwise numba imports it again in every forked process)
from llvmlite import ir
from numba.extending import intrinsic

from ringrl.core.source_hash import hash_sources
from ringrl.core.system.files import write_atomically

Function = TypeVar("Function", bound=Callable[..., Any])

Int = numba.int64
Float = numba.float64
Ints = Int[::1]
Ints2 = Int[:, ::1]
Ints3 = Int[:, :, ::1]
Bools = numba.boolean[::1]
Bools3 = numba.boolean[:, :, ::1]
Floats32 = numba.float32[::1]
Floats32_2 = numba.float32[:, ::1]
Floats64 = Float[::1]
ReadOnlyInts = Ints.copy(readonly=True)
ReadOnlyInts2 = Ints2.copy(readonly=True)

# numba notices a change to a kernel's own file, but not to a kernel or a constant that it takes
# from another file. So this whole package is part of every cache key.
_SOURCES = hash_sources("ringrl.shm")
_CHECKSUM_BYTES = 4


def kernel(*argument_types: Any, allocates: bool = True) -> Callable[[Function], Function]:
    """A kernel that makes no new array should say so. numba then counts no references to its views,
    and those atomic counts would take most of the time of writing a small row."""

    def compile_now(function: Function) -> Function:
        function.__qualname__ += f"_{_SOURCES}"
        compiled = numba.njit(function, _nrt=allocates, no_cfunc_wrapper=True)
        # If the cache cannot be written, the kernel is compiled at each start.
        with contextlib.suppress(RuntimeError, OSError):
            _enable_caching(compiled, function)
            _remove_damaged(Path(compiled.stats.cache_path), function)
            _copy_installed(Path(compiled.stats.cache_path), function)
        with contextlib.suppress(OSError):
            compiled.compile(argument_types)
        if compiled.stats.cache_path and compiled.stats.cache_misses:
            with contextlib.suppress(OSError):
                _add_checksums(Path(compiled.stats.cache_path), function)
        compiled.disable_compile()
        return cast(Function, compiled)

    return compile_now


def _enable_caching(compiled: Any, function: Callable[..., Any]) -> None:
    """Enables numba's cache, in a temporary folder if need be.

    numba reads only a cache that it can also write: beside the source, or in the home folder. A
    read-only install may have neither, even though it came with compiled kernels.
    """
    try:
        compiled.enable_caching()
    except RuntimeError:
        folder = Path(tempfile.gettempdir(), f"ringrl-kernels-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():  # another user could plant code in the cache
            raise
        vars(numba.config)["CACHE_DIR"] = str(folder)
        compiled.enable_caching()


def _copy_installed(cache: Path, function: Callable[..., Any]) -> None:
    installed = Path(function.__code__.co_filename).with_name("__pycache__")
    for file in _files_of(installed, function):
        if not (copy := cache / file.name).exists() and _is_intact(data := file.read_bytes()):
            write_atomically(copy, data, durable=False)


def _remove_damaged(cache: Path, function: Callable[..., Any]) -> None:
    """Deletes damaged cache files. numba does not check them, and would fail or run wrong code."""
    for file in _files_of(cache, function):
        with contextlib.suppress(FileNotFoundError):  # another process deleted it first
            if not _is_intact(file.read_bytes()):
                file.unlink()


def _add_checksums(cache: Path, function: Callable[..., Any]) -> None:
    """Appends a checksum to each file that numba has just written. The files are pickles, whose
    reader ignores trailing bytes."""
    for file in _files_of(cache, function):
        with file.open("r+b") as opened:
            if not _is_intact(data := opened.read()):
                opened.write(_checksum(data))


def _files_of(folder: Path, function: Callable[..., Any]) -> Iterator[Path]:
    return folder.glob(f"*.{function.__qualname__}-*.nb[ic]")


def _is_intact(data: bytes) -> bool:
    content, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
    return bool(content) and checksum == _checksum(content)


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Prefetches `array[index]` into the L2 cache. An index out of range is safe."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data = context.make_array(array)(context, builder, values[0]).data
        address = builder.bitcast(builder.gep(data, [values[1]]), ir.IntType(8).as_pointer())
        for_reading, second_level, as_data = map(ir.IntType(32), (0, 2, 1))
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[ir.IntType(32)] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(function, [address, for_reading, second_level, as_data])

    return numba.void(array, Int), build


def inline(function: Function) -> Function:
    """Marks a function that only kernels call, and that numba inlines into them."""
    return cast(Function, numba.njit(inline="always")(function))
