"""`episodes.csv` and `evaluations.csv`: numeric tables whose size on disk is bounded.

Rows are numbered from 1. The last column is the format's version, so a row that a crash has cut
short is never mistaken for a complete one.
"""

import contextlib
import csv
import io
import math
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from ringrl.core.errors import RefusedError, refuse_newer_format
from ringrl.core.system.files import drafting
from ringrl.storage.damage import keep_copy, set_aside

FORMAT_VERSION = 1
MOST_BYTES = 16 << 20
MOST_INFO_COLUMNS = 32
COLUMNS = ("number", "env_steps", "elapsed_s", "return", "length")

Row = dict[str, float]
"""A row's values by column name. Empty cells are left out."""
Warn = Callable[[str], object]

_VERSION = "format_version"
_RESERVED = {"number", "env_steps", "elapsed_s", _VERSION}
_FIRST_VALUE = COLUMNS.index("return")
_END = f",{FORMAT_VERSION}\n"
_NUMBERS = "[-+,.0-9einf]*"
_WHOLE_LINE = re.compile(rf"[0-9]{{1,18}},{_NUMBERS}{_END}")
_CUT_LINE = re.compile(_NUMBERS)
_NOT_A_NUMBER = re.compile("nan|[TFN]")
"""Matches the text of NaN, True, False and None, which need converting before they are written."""
_MOST_UNWRITTEN_ROWS = 100_000
_FORMULA = re.compile(r"^(?=[\s=+\-@'])|(?<=;)(?=[\s=+\-@'])")
"""Matches where a spreadsheet could see a formula begin. Some split cells at semicolons too."""


def read_rows(
    path: Path, warn: Warn, on_unread: Callable[[], object] = lambda: None
) -> Iterator[Row]:
    """Yields the table's rows. It skips damaged rows, and warns of their number.

    An unfinished last row and a user's column of notes do not count as damage. `on_unread` is
    called whenever the file holds text that the yielded rows lack.
    """
    damaged = 0
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        names = _parse_header(path, file.readline())
        if len(set(names)) < len(names):
            on_unread()
        for line in file:
            try:
                row = _parse_row(names, line.rstrip(), on_unread)
                version = row.pop(_VERSION)
                if not all(isinstance(row[name], int) for name in ("number", "env_steps")):
                    raise ValueError
            except (ValueError, KeyError, csv.Error):
                if line.strip() and (line.endswith("\n") or not _CUT_LINE.fullmatch(line)):
                    damaged += line.endswith("\n")
                    on_unread()
                continue
            if version != FORMAT_VERSION:
                refuse_newer_format(path, math.ceil(min(version, 1e9)), FORMAT_VERSION)
            yield row
    if damaged:
        warn(f"Skipped {damaged:,} damaged {'line' if damaged == 1 else 'lines'} of {path}.")


class TableWriter:
    """Buffers rows until `flush`. If a flush raises OSError, the next flush tries them again."""

    def __init__(self, path: Path, warn: Warn, most_bytes: int = MOST_BYTES) -> None:
        self.path = path
        self.last_number = 0
        self._warn = warn
        self._most_bytes = most_bytes
        self._names = list(COLUMNS)
        self._names_written = 0
        self._old_lines: Callable[[], Iterable[str]] = list
        """Returns the file's lines that a rewrite keeps."""
        self._has_too_many_names = self._has_unread = False
        self._header = ""
        self._unwritten: deque[str] = deque(maxlen=_MOST_UNWRITTEN_ROWS)

    def resume(self, env_steps: float = math.inf) -> None:
        """Continues the existing file, and drops its rows after `env_steps`."""

        def kept_rows() -> Iterator[Row]:
            rows = read_rows(self.path, self._warn, self._note_unread)
            return (row for row in rows if row["env_steps"] <= env_steps)

        names = dict.fromkeys(COLUMNS, 0.0)
        try:
            for row in kept_rows():
                names |= row
        except FileNotFoundError:
            return
        except (RefusedError, OSError) as error:
            aside = set_aside(self.path, f"{self.path.stem}.{int(time.time())}.old")
            self._warn(f"{str(error).rstrip('.')}. It is now {aside.name}, and a new one begins.")
            self._has_unread = False
            return
        self._names, self.last_number = list(names), int(names["number"])
        self._old_lines = lambda: map(self._format, kept_rows())

    def add(self, env_steps: int, elapsed_s: float, values: Mapping[str, float | None]) -> Row:
        self.last_number += 1
        row = {"number": self.last_number, "env_steps": env_steps, "elapsed_s": elapsed_s}
        for name, value in values.items():
            name = _on_one_line(name)
            while name in _RESERVED or name in row:
                name = f"info.{name}"
            if (name in self._names or self._add_column(name)) and value is not None:
                row[name] = value
        self._unwritten.append(self._format(row))
        return row

    def extend(self, elapsed_s: float, rows: Iterable[tuple[int, Mapping[str, float]]]) -> None:
        """Adds many (step, values) rows, faster than `add`. Every step may end an episode."""
        names, when = self._names[_FIRST_VALUE:], str(elapsed_s)
        for env_steps, values in rows:
            cells = ",".join(map(str, values.values()))
            if list(values) != names or _NOT_A_NUMBER.search(cells):
                self.add(env_steps, elapsed_s, values)
                names = self._names[_FIRST_VALUE:]
            else:
                self.last_number += 1
                self._unwritten.append(f"{self.last_number},{env_steps},{when},{cells}{_END}")

    def flush(self) -> None:
        if not self.path.exists():
            self._rewrite([])
        elif self._names_written != len(self._names):
            self._rewrite(self._old_lines())
        data = "".join(self._unwritten).encode()
        with self.path.open("ab", buffering=0) as file:
            size = file.tell()
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                file.truncate(size)
                raise
            size = file.tell()
        self._unwritten.clear()
        if size > self._most_bytes:
            self._thin()

    def _add_column(self, name: str) -> bool:
        if len(self._names) < len(COLUMNS) + MOST_INFO_COLUMNS:
            self._names.append(name)
            self._unwritten = deque(map(self._widened, self._unwritten), _MOST_UNWRITTEN_ROWS)
            return True
        if not self._has_too_many_names:
            self._has_too_many_names = True
            self._warn(
                f"{self.path.name} keeps the first {MOST_INFO_COLUMNS} numbers of `info`, so it "
                f"leaves out {name!r} and any other new one."
            )
        return False

    def _own_lines(self) -> Iterator[str]:
        """Yields the lines that this writer wrote. Parsing them would stall the run."""
        with self.path.open(encoding="utf-8", errors="replace") as file:
            header = file.readline()
            if header == self._header:
                for line in file:
                    if _WHOLE_LINE.match(line):
                        yield line
                    else:
                        self._note_unread()
                return
        self._note_unread()  # a user has changed the columns while the run is live
        with contextlib.suppress(RefusedError):
            yield from map(self._format, read_rows(self.path, self._warn))

    def _note_unread(self) -> None:
        self._has_unread = True

    def _rewrite(self, lines: Iterable[str]) -> None:
        header = io.StringIO()
        names = [_FORMULA.sub("'", name) for name in self._names]
        csv.writer(header, lineterminator="\n").writerow([*names, _VERSION])
        with (
            drafting(self.path) as draft,
            draft.open("w", encoding="utf-8", errors="replace", newline="") as file,
        ):
            file.write(header.getvalue())
            file.writelines(lines)
            if self._has_unread and self.path.exists():
                kept = keep_copy(self.path).name
                self._warn(f"The notes or damaged lines of {self.path.stem} are kept in {kept}.")
        self._header, self._has_unread = header.getvalue(), False
        self._names_written = len(self._names)
        self._old_lines = lambda: map(self._widened, self._own_lines())

    def _thin(self) -> None:
        """Keeps the newest quarter of the rows, and every 4th, 8th, 16th... of the older ones.

        Choosing by row number is unbiased. A grid of steps or of time would favour long episodes.
        """
        quarter = max(sum(1 for _ in self._own_lines()) // 4, 1)
        newest = self.last_number - quarter
        stride = 2 ** math.ceil(math.log2(max(newest / quarter, 4)))
        numbered = ((int(line.partition(",")[0]), line) for line in self._own_lines())
        self._rewrite(line for number, line in numbered if number > newest or number % stride == 0)

    def _format(self, row: Row) -> str:
        return ",".join(_cell(row.get(name, math.nan)) for name in self._names) + _END

    def _widened(self, line: str) -> str:
        return line.removesuffix(_END) + "," * (len(self._names) - line.count(",")) + _END


def _parse_header(path: Path, line: str) -> list[str]:
    try:
        names = [re.sub(r"(^|;)'", r"\1", name) for name in next(csv.reader([line]))]
    except csv.Error:
        names = []
    if missing := [name for name in (*COLUMNS, _VERSION) if name not in names]:
        raise RefusedError(f"{path} is damaged: its first line has no column {missing[0]!r}.")
    return names


def _parse_row(names: list[str], line: str, on_unread: Callable[[], object]) -> Row:
    """Parses one row. It may be short, as when a user has added a last column to some rows only."""
    cells = next(csv.reader([line])) if '"' in line else line.split(",")
    if len(cells) > len(names):
        raise ValueError
    row = {}
    for name, cell in zip(names, cells, strict=False):
        try:
            if cell:
                row[name] = _number(cell)
        except ValueError:
            if name in COLUMNS:
                raise
            on_unread()
    return row


def _on_one_line(name: str) -> str:
    if name.isprintable() and name:
        return name[:200]
    return "".join(c if c.isprintable() else " " for c in name[:200]) or " "


def _cell(value: float) -> str:
    return "" if value != value else str(value + 0)  # `+ 0` turns a bool into an int


def _number(cell: str) -> float:
    return int(cell) if cell.isdecimal() and len(cell) < 19 else float(cell)
