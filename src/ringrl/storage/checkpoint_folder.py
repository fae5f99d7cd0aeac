"""A run's `checkpoints/` folder: how its files are named, verified and rotated.

    model-000007-9a3f01bc.safetensors    the name ends in the file's CRC-32
    replay-000007.ring
    frozen.safetensors                   any frozen weights, which all the models share

A file gets its final name only once it is on the disk, and only then is an older one removed.
Neither a crash nor a full disk can therefore lose a checkpoint.
"""

import contextlib
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors

from ringrl.core.errors import refuse_newer_format
from ringrl.core.system.files import drafting, writing
from ringrl.storage.damage import DamagedError, reading, set_aside
from ringrl.storage.migrations import FORMAT_VERSION, upgrade_model

KEPT = 2
"""The number of models, and of replays, to keep: the newest, and one to fall back on."""

_NAME = re.compile(r"(model|replay)-(\d+)(?:-([0-9a-f]{8})\.safetensors|\.ring)")
_DRAFT = re.compile(r"(\..*)?\.partial|\.tmp\w+")
"""Matches the temporary files of ringrl and of safetensors."""


@dataclass(frozen=True, kw_only=True)
class ModelNote:
    """A model file's content other than tensors. It is JSON under the metadata key "ringrl"."""

    env_steps: int
    """The run's step count, from which a resume continues."""
    updates: int
    """The number of updates that the stored state has had."""
    episodes: int
    recent_returns: list[float]
    fixed: dict[str, Any]
    """The spaces and shapes that a resumed run cannot change."""
    state: Any
    """The nested state, with names in place of its tensors."""
    trained_steps: int = 0
    """The run's step count when the state was last trained."""
    frozen: dict[str, str] = field(default_factory=dict)
    """The digest of each tensor that is in the file of frozen weights, and not in this one."""

    def as_metadata(self) -> dict[str, str]:
        return {"ringrl": json.dumps({"format_version": FORMAT_VERSION} | asdict(self))}


class CheckpointFolder:
    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / "checkpoints"

    def models(self) -> list[Path]:
        return self._newest_first("model")

    def replays(self) -> list[Path]:
        return self._newest_first("replay")

    def whole_models(
        self, on_damaged: Callable[[Path, DamagedError], object]
    ) -> Iterator[tuple[Path, ModelNote]]:
        """Yields the intact models, newest first, and calls `on_damaged` for each damaged one."""
        for path in self.models():
            try:
                note = _read_note(path)
            except DamagedError as error:
                on_damaged(path, error)
            else:
                yield path, note

    def next_number(self) -> int:
        """Prepares the folder for a new checkpoint, and returns that checkpoint's number."""
        with writing(self.path):
            self.path.mkdir(exist_ok=True)
            for path in self._files():
                if _DRAFT.fullmatch(path.name) and path.is_file():  # left by a killed save
                    path.unlink()
        return max(map(_number_of, self.models() + self.replays()), default=0) + 1

    def add_model(self, number: int, write: Callable[[Path], None]) -> None:
        without_crc = self.path / f"model-{number:06}.safetensors"

        def with_crc(draft: Path) -> Path:
            return without_crc.with_stem(f"{without_crc.stem}-{_checksum(draft)}")

        with drafting(without_crc, name_for=with_crc) as draft:
            write(draft)
        self._remove_old()

    def add_replay(self, number: int, write: Callable[[Path], None]) -> None:
        with drafting(self.path / f"replay-{number:06}.ring") as draft:
            write(draft)
        self._remove_old()

    def set_aside(self, damaged: Path) -> Path:
        """Renames a damaged file, so that it no longer counts as one of the kept checkpoints."""
        kind = damaged.name if damaged.is_dir() else damaged.name.partition("-")[0]
        return set_aside(damaged, f"damaged-{kind}")

    def _remove_old(self) -> None:
        for old in self.models()[KEPT:] + self.replays()[KEPT:]:
            with contextlib.suppress(OSError):
                old.unlink()

    def _files(self) -> list[Path]:
        with reading(self.path), contextlib.suppress(FileNotFoundError):
            return [self.path / name for name in os.listdir(self.path)]  # noqa: PTH208 (HeldPath)
        return []

    def _newest_first(self, kind: str) -> list[Path]:
        paths = (p for p in self._files() if p.name.startswith(kind) and _NAME.fullmatch(p.name))
        return sorted(paths, key=_number_of, reverse=True)


def _number_of(path: Path) -> int:
    return int(path.stem.split("-")[1])


def _checksum(path: Path) -> str:
    crc = 0
    with path.open("rb") as file:
        while data := file.read(1 << 16):
            crc = zlib.crc32(data, crc)
    return f"{crc:08x}"


def _read_note(path: Path) -> ModelNote:
    with reading(path):
        if not path.stem.endswith(_checksum(path)):
            raise ValueError("its checksum is wrong")
        with safetensors.safe_open(path, "numpy") as file:
            note = json.loads(file.metadata()["ringrl"])
        refuse_newer_format(path, version := note.pop("format_version"), FORMAT_VERSION)
        return ModelNote(**upgrade_model(note, version))
