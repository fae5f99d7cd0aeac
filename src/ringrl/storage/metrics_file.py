"""`metrics.jsonl`: one JSON object a line, in a file whose size is bounded."""

import contextlib
import errno
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ringrl.core.errors import refuse_newer_format
from ringrl.core.system.files import drafting
from ringrl.storage.damage import keep_copy

FORMAT_VERSION = 2
MOST_BYTES = 8 << 20
_NEWEST_FRACTION = _OLDER_FRACTION = 0.25
_CUT_LINE = re.compile(rb'\{("[^\r]*)?')


def append_line(path: Path, line: str, most_bytes: int = MOST_BYTES) -> bool:
    """Appends a line. Returns True if the file had outgrown `most_bytes`, and was thinned."""
    with path.open("a+b", buffering=0) as file:
        size = file.seek(0, 2)
        # A crash may have left half a line.
        if size and file.seek(size - 1) >= 0 and file.read(1) != b"\n":
            file.seek(0)
            whole, newline, last = file.read().rpartition(b"\n")
            if _parse(last) or not _CUT_LINE.fullmatch(last):  # a user edited it, so keep it
                line = "\n" + line
            else:
                size = file.truncate(len(whole + newline))
        data = line.encode() + b"\n"
        if file.write(data) < len(data):  # the disk is full
            file.truncate(size)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
    if size > most_bytes:
        _thin(path, size)
    return size > most_bytes


def read_lines(
    path: Path, warn: Callable[[str], object] = lambda _: None
) -> Iterator[dict[str, Any]]:
    """Yields the file's lines. It skips damaged lines, and warns of their number. An unfinished
    last line does not count as damage."""
    damaged = 0
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for text in file:
            if (line := _parse(text)) is not None:
                refuse_newer_format(path, line["format_version"], FORMAT_VERSION)
                yield line
            else:
                damaged += text.endswith(b"\n") and bool(text.strip())
    if damaged:
        warn(f"Skipped {damaged:,} damaged {'line' if damaged == 1 else 'lines'} of {path}.")


def _parse(text: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, TypeError, KeyError, OverflowError, RecursionError):
        line: dict[str, Any] = {"format_version": FORMAT_VERSION} | json.loads(text)
        counts = line["format_version"], line["env_steps"]
        is_whole = all(isinstance(count, int) for count in counts)
        if is_whole and all(0 <= number < 2**63 for number in (*counts, line["elapsed_s"])):
            return line
    return None


def _thin(path: Path, size: int) -> None:
    """Keeps the newest lines, and a subset of the older ones that is evenly spread over time."""
    count, span_s = 0, 0.0
    for line in read_lines(path):
        count, span_s = count + 1, max(span_s, line["elapsed_s"])
    # The interval is a power of two, so that each thinning's grid is a subset of the previous one.
    interval_s = 2.0 ** math.ceil(math.log2(max(span_s, 1) / max(count * _OLDER_FRACTION, 1)))
    with drafting(path) as draft, path.open("rb") as old, draft.open("wb") as new:
        last_interval, has_unread = None, False
        for text in old:
            if parsed := _parse(text):
                interval = parsed["elapsed_s"] // interval_s
                if interval != last_interval or old.tell() > size * (1 - _NEWEST_FRACTION):
                    new.write(text)
                last_interval = interval
            else:
                has_unread |= bool(text.strip())
        if has_unread:
            keep_copy(path)
