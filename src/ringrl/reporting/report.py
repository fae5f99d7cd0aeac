"""`ringrl report`: a self-contained HTML page with no JavaScript, or its scores as JSON."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from ringrl.core.errors import RefusedError
from ringrl.core.system.files import WriteError, write_atomically, writing
from ringrl.reporting.html import page
from ringrl.reporting.html.comparison import comparison, comparison_title
from ringrl.reporting.html.run_report import run_report
from ringrl.reporting.run_data import GreedyScore, RunData
from ringrl.reporting.scoreboard import Scoreboard, ScoreRanges
from ringrl.storage.csv_table import Warn
from ringrl.storage.run_folder import CONFIG

REPORT = "report.html"


class Report:
    def __init__(
        self,
        paths: Sequence[Path],
        warn: Warn,
        show_kwargs: Collection[str] = (),
        ranges: ScoreRanges | None = None,
        play: Callable[[Path], GreedyScore] | None = None,
    ) -> None:
        """`play` scores a run's final policy now, in place of the run's last evaluation."""
        notes: list[str] = []
        self._paths, self._runs = paths, _read_runs(paths, notes, show_kwargs)
        if play:
            Scoreboard(self._runs, ranges or {})  # Bad ranges are refused before the long wait.
            for run in self._runs:
                try:
                    run.greedy = play(run.path)
                except RefusedError as error:
                    run.greedy = None
                    notes.append(f"Could not play {run.path}: {error}")
        self._board = Scoreboard(self._runs, ranges or {})
        self._notes = list(dict.fromkeys(notes))
        for note in self._notes:
            warn(note)

    def to_json(self) -> dict[str, Any]:
        return self._board.to_json() | {"notes": [*self._board.caveats(), *self._notes]}

    def body(self) -> str:
        """Returns the page's body, which ends with notes on anything skipped."""
        body = comparison(self._board) if self._runs[1:] else run_report(self._runs[0])
        return body + "".join(map(page.note, self._notes))

    def write(self, out: Path | None) -> Path:
        folder = self._paths[0] if len(self._paths) == 1 else Path()
        out = (out or folder / REPORT).expanduser().absolute()
        title = comparison_title(self._board) if self._runs[1:] else self._runs[0].title
        try:
            with writing(out):
                if out.exists() and out.suffix.lower() not in (".html", ".htm"):
                    raise RefusedError(f"{out} exists, and is not a page. Pass --out FILE.html.")
                write_atomically(out, page.document(title, self.body()).encode(errors="replace"))
        except WriteError as error:
            raise RefusedError(f"{error} Pass another --out.") from None
        return out


def report_html(paths: Sequence[Path]) -> str:
    """Returns the report as an HTML element, for a notebook."""
    return page.fragment(Report(paths, lambda _: None).body())


def write_report(
    paths: Sequence[Path], out: Path | None, warn: Warn, show_kwargs: Collection[str] = ()
) -> Path:
    return Report(paths, warn, show_kwargs).write(out)


def _read_runs(
    paths: Sequence[Path], notes: list[str], show_kwargs: Collection[str]
) -> list[RunData]:
    runs: dict[Path, RunData] = {}
    for path in (Path(path).expanduser().resolve() for path in paths):
        inner = _runs_inside(path)
        for folder in inner:
            try:
                runs[folder] = RunData(folder, notes.append, show_kwargs)
            except RefusedError as error:
                notes.append(f"Left out {folder}: {error}")
        if not inner:
            runs[path] = RunData(path, notes.append, show_kwargs)
    if not runs:
        raise RefusedError("\n".join(notes))
    return list(runs.values())


def _runs_inside(path: Path) -> list[Path]:
    """Finds the runs up to two levels below a folder, with seed-2 sorted before seed-10."""
    if any(path.glob(CONFIG)):
        return []
    found = [config.parent for depth in ("*", "*/*") for config in path.glob(f"{depth}/{CONFIG}")]
    return sorted(found, key=lambda run: re.sub(r"\d+", lambda n: n[0].zfill(20), str(run)))
