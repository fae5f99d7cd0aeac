"""A stored run's episodes, evaluations and metrics, as rows or as columns."""

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ringrl.core.errors import RefusedError, RingrlWarning
from ringrl.storage.csv_table import COLUMNS, Row, Warn, read_rows
from ringrl.storage.metrics_file import read_lines
from ringrl.storage.migrations import evaluations_from_metrics

FILES = {"episodes": "episodes.csv", "evaluations": "evaluations.csv", "metrics": "metrics.jsonl"}


def read_history(folder: Path, kind: str) -> dict[str, list[Any]]:
    """Returns columns of equal length, with None for missing values."""
    if kind not in FILES:
        raise RefusedError(f"A run has no history {kind!r}. It has: {', '.join(FILES)}.")
    notes: list[str] = []
    if kind == "episodes" and not (folder / FILES[kind]).exists():
        notes.append(
            f"{folder} has no {FILES[kind]}; older versions of ringrl wrote none. "
            'history("metrics") has the mean return.'
        )
    columns = read_columns(folder, kind, notes.append)
    for note in notes:
        warnings.warn(note, RingrlWarning, stacklevel=3)
    return columns


def read_columns(folder: Path, kind: str, warn: Warn) -> dict[str, list[Any]]:
    names = ("env_steps", "elapsed_s") if kind == "metrics" else COLUMNS
    columns: dict[str, list[Any]] = {name: [] for name in names}
    for count, row in enumerate(history_rows(folder, kind, warn)):
        for name in row:
            if name not in columns:
                columns[name] = [None] * count
        for name, column in columns.items():
            column.append(row.get(name))
    return columns


def history_rows(folder: Path, kind: str, warn: Warn) -> Iterator[Row]:
    path = folder / FILES[kind]
    try:
        if kind == "metrics":
            yield from (dict(flattened(line)) for line in read_lines(path, warn))
        elif path.exists():
            yield from read_rows(path, warn)
        elif kind == "evaluations":
            yield from evaluations_from_metrics(history_rows(folder, "metrics", warn))
    except OSError as error:
        raise RefusedError(f"Cannot read {path}: {error.strerror}.") from None


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yields the numeric values of a nested dict, under dotted names such as `trainer.loss`."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        elif isinstance(value, int | float) and prefix + name != "format_version":
            yield prefix + name, value
