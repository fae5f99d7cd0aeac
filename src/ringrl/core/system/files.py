"""Writing a file atomically: a reader, even after a crash, finds the old file or the new one."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path, PosixPath

from ringrl.core.errors import RingrlError


class WriteError(RingrlError, OSError):
    """A failed write, in one line that names the file. Callers that can go on catch it as
    OSError."""


class HeldPath(PosixPath):
    """A path through a folder's descriptor, /proc/PID/fd/N/... It follows the folder when that is
    moved, and never leads into another folder of the same name. `str` gives the file's present
    name, for messages."""

    def __fspath__(self) -> str:
        return os.path.join(*self.parts)  # noqa: PTH118

    def __str__(self) -> str:
        return os.path.realpath(self)


def held_path(folder_fd: int) -> HeldPath:
    """The path also works in this user's other processes, for as long as the descriptor is open."""
    return HeldPath(os.path.realpath("/proc/self"), "fd", str(folder_fd))


@contextlib.contextmanager
def writing(path: Path | str) -> Iterator[None]:
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        raise WriteError(f"Cannot write {path}: {error.strerror or error}.") from None


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


@contextlib.contextmanager
def drafting(
    path: Path, *, durable: bool = True, name_for: Callable[[Path], Path] | None = None
) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the block raises no error. `name_for` takes
    the finished draft, and returns the name to use in place of `path`."""
    draft = draft_of(path)
    with writing(path):
        draft.touch()
        try:
            mode = draft.stat().st_mode
            yield draft
            if draft.stat().st_mode != mode:  # safetensors makes its files owner-only
                draft.chmod(mode)
            if durable:
                _sync(draft)
            draft.replace(name_for(draft) if name_for else path)
            if durable:
                _sync(path.parent)
        finally:
            draft.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes, *, durable: bool = True) -> None:
    with drafting(path, durable=durable) as draft:
        draft.write_bytes(data)
