"""Handles stored files that cannot be read: each is named in one line, and never overwritten."""

import contextlib
import itertools
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from ringrl.core.errors import RefusedError, RingrlError
from ringrl.core.system.files import drafting, writing


class DamagedError(RefusedError):
    def __init__(self, path: Path, how: str, way_out: str = "") -> None:
        self.what = f"{path} is damaged: {how}."
        super().__init__(f"{self.what} {way_out}".rstrip())


def unused_name(wanted: Path) -> Path:
    """Returns `wanted`, or if that exists, the same name with -2, -3, ... before its suffix."""
    numbered = (wanted.with_stem(f"{wanted.stem}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([wanted], numbered) if not os.path.lexists(path))


def set_aside(path: Path, name: str | None = None) -> Path:
    """Renames a file that would otherwise be overwritten, and returns its new path.

    The default name is `damaged-NAME`. An existing file of that name is never replaced.
    """
    aside = unused_name(path.with_name(name or f"damaged-{path.name}"))
    with writing(aside):
        path.rename(aside)
    return aside


def keep_copy(path: Path, name: str | None = None) -> Path:
    """Copies a file that is about to lose some of its content, by default to NAME.TIME.old."""
    copy = unused_name(path.with_name(name or f"{path.stem}.{int(time.time())}.old"))
    with drafting(copy) as draft:
        shutil.copyfile(path, draft)
    return copy


@contextlib.contextmanager
def reading(path: Path, way_out: str = "") -> Iterator[None]:
    """Turns any error in the block into one that names `path`. Wrap only reading and parsing."""
    try:
        yield
    except (RingrlError, MemoryError):
        raise
    except (PermissionError, FileNotFoundError) as error:
        raise RefusedError(f"Cannot read {path}: {error.strerror or error}.") from None
    except OSError as error:
        raise DamagedError(path, str(error.strerror or error), way_out) from None
    except KeyError as error:
        raise DamagedError(path, f"it lacks {error}", way_out) from None
    except Exception as error:  # each parser has its own exception types
        raise DamagedError(path, " ".join(str(error).split())[:200], way_out) from None
