"""Keeps executables on disk, so that a restarted learner or a later run need not compile."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from llvmlite import binding as llvm

from ringrl.accel.compiler.linking import Executable, link
from ringrl.accel.compiler.loops import Buffer, Call, View, map_nested
from ringrl.accel.compiler.plan import Plan
from ringrl.accel.compiler.schedule import Target
from ringrl.accel.torch_internals import openmp_functions
from ringrl.core.source_hash import hash_sources
from ringrl.core.system.files import held_path, write_atomically

_MOST_CACHED = 256
_SOURCES = hash_sources("ringrl.accel.compiler")
_COMPILER_BYTES, _COMPILER_BYTES_PER_BYTE = 4 << 20, 128
"""The memory that compiling takes: a constant, and a multiple of the executable's size. Both are
fitted to the built-in agents, whose executables have up to about 400 kB."""
_loaded_sizes: set[int] = set()


def spared_bytes() -> int:
    """Estimates the extra memory that this process would use if its cache hits had been misses."""
    sizes = (_COMPILER_BYTES + _COMPILER_BYTES_PER_BYTE * size for size in _loaded_sizes)
    return max(sizes, default=0)


def executable_for(calls: list[Call], result: Any, target: Target) -> Executable:
    key = _key(calls, result, target)
    with _private_folder() as folder:  # Without a folder, every start compiles.
        if folder and (packed := _read(folder / key)):
            _loaded_sizes.add(len(packed))
        else:
            code, *data = link(Plan(calls, result, target))
            packed = json.dumps(data, separators=(",", ":")).encode() + b"\n" + code
            if folder:
                _write(folder / key, packed)
    text, _, code = packed.partition(b"\n")
    return Executable(code, *json.loads(text))


@contextlib.contextmanager
def _private_folder() -> Iterator[Path | None]:
    """The cache holds machine code, so no other user may be able to write to it. The folder is
    held open from the check on, so that nobody can put another in its place."""
    with contextlib.ExitStack() as stack:
        folder = None
        with contextlib.suppress(OSError, RuntimeError):  # A missing home is a RuntimeError.
            given = Path(os.environ.get("XDG_CACHE_HOME", ""))
            home = given if given.is_absolute() else Path.home() / ".cache"
            for path in (home, home / "ringrl", home / "ringrl/updates"):
                path.mkdir(mode=0o700, parents=True, exist_ok=True)
            fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, fd)
            if os.fstat(fd).st_uid == os.geteuid():
                os.fchmod(fd, 0o700)
                folder = held_path(fd)
        yield folder


def _read(path: Path) -> bytes | None:
    """Returns None if the file is missing, damaged or another user's."""
    try:
        if path.lstat().st_uid != os.geteuid():
            return None
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, packed = stored[:32], stored[32:]
    return packed if checksum == _checksum(path, packed) else None


def _write(path: Path, packed: bytes) -> None:
    with contextlib.suppress(OSError):
        write_atomically(path, _checksum(path, packed) + packed, durable=False)
        for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-_MOST_CACHED]:
            old.unlink()


def _checksum(path: Path, packed: bytes) -> bytes:
    """Covers the file's name too, because another trace's code would write out of bounds."""
    return hashlib.sha256(path.name.encode() + packed).digest()


def _key(calls: list[Call], result: Any, target: Target) -> str:
    """Hashes all that a plan depends on. Buffers count by order of first use, not by address."""
    numbers: dict[Buffer, int] = {}

    def described(value: View | torch.Generator) -> object:
        if isinstance(value, torch.Generator):  # A generator's repr contains its address.
            return type(value)
        buffer = value.buffer
        number, size = numbers.setdefault(buffer, len(numbers)), buffer.nbytes
        own_size = size if buffer.storage is None else None
        return number, own_size, value.offset_bytes, value.shape, value.strides, value.dtype

    trace = [(call.op, call.is_random, call.operands, call.changed) for call in calls], result
    tools = _SOURCES, torch.__version__, llvm.llvm_version_info, bool(openmp_functions())
    text = repr((map_nested(described, View | torch.Generator, trace), target, tools))
    return hashlib.sha256(text.encode()).hexdigest()
