"""`ringrl export`, which writes a saved replay or a recording as a data set."""

import contextlib
import os
import re
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ringrl.core.errors import RefusedError
from ringrl.core.quantities import format_size
from ringrl.core.system.files import draft_of, writing
from ringrl.storage.datasets.minari_sets import EPISODE_OVERHEAD_BYTES, dataset_id_of, write_minari
from ringrl.storage.datasets.npz import write_npz
from ringrl.storage.datasets.transitions import Piece, columns_of, pieces_of
from ringrl.storage.replay_file import ReplayReader

_SAMPLED_PIECES = 64
_SIZE_MARGIN = 1.25


def is_dataset_name(out: Path) -> bool:
    """Whether `out` is an `.npz`, or a folder whose name and namespace make a valid Minari id."""
    minari_id = dataset_id_of(out) or out.name
    return out.suffix == ".npz" or bool(
        re.fullmatch(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+", minari_id)
    )


def nearest_existing(out: Path) -> Path:
    return next(filter(Path.exists, out.absolute().parents))


def export_replay(
    reader: ReplayReader,
    out: Path,
    waiting: Callable[[str, float], None],
    gymnasium_spec: Any = None,
) -> int:
    """Writes the data set, and returns its number of transitions.

    `out` is an `.npz`, or the folder of a Minari data set. Minari recovers the environment from
    `gymnasium_spec`.
    """
    is_npz, columns, began_s = out.suffix == ".npz", columns_of(reader.env), time.monotonic()

    def pieces() -> Iterator[Piece]:
        for piece in pieces_of(reader):
            waiting(f"{out} to be written", time.monotonic() - began_s)
            yield piece

    count, episodes, size = _survey(pieces(), columns)
    if not count:
        raise RefusedError("That run saved no transition.")
    needed = size * _SIZE_MARGIN + (0 if is_npz else episodes * EPISODE_OVERHEAD_BYTES)
    if needed > (free := shutil.disk_usage(nearest_existing(out)).free):
        raise RefusedError(
            f"{out} would take about {format_size(needed)}, but its disk has "
            f"{format_size(free)} free. Make room, or pass another --out."
        )
    with _drafting(out) as draft:
        if is_npz:
            write_npz(draft, pieces, columns, count)
        else:
            write_minari(
                draft, dataset_id_of(out) or out.name, pieces(), reader.env, gymnasium_spec
            )
    return count


def _survey(pieces: Iterator[Piece], columns: tuple[str, ...]) -> tuple[int, int, float]:
    """Counts the transitions and the episodes, and estimates their compressed size from evenly
    spaced samples."""
    count = episodes = 0
    samples: list[tuple[int, int]] = []
    stride = 1
    for index, piece in enumerate(pieces):
        count += len(piece)
        episodes += int((piece["terminated"] | piece["truncated"]).sum())
        if index % stride == 0:
            size = sum(len(zlib.compress(piece[column].tobytes(), 1)) for column in columns)
            samples.append((len(piece), size))
        if len(samples) == _SAMPLED_PIECES:
            samples, stride = samples[::2], 2 * stride
    sampled = sum(length for length, _ in samples)
    return count, episodes, count * sum(size for _, size in samples) / max(sampled, 1)


@contextlib.contextmanager
def _drafting(out: Path) -> Iterator[Path]:
    draft = draft_of(out.with_name(f"{out.name}.{os.getpid()}"))
    try:
        with writing(out):
            out.parent.mkdir(parents=True, exist_ok=True)
            yield draft
            draft.rename(out)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        elif draft.exists():
            draft.unlink()
