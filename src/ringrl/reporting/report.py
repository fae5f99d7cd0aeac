"""`ringrl report`: a self-contained HTML page, with no JavaScript, about one run or several."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from ringrl.core.errors import RefusedError
from ringrl.core.system.files import WriteError, write_atomically, writing
from ringrl.reporting.html import page
from ringrl.reporting.html.comparison import comparison, comparison_title
from ringrl.reporting.html.run_data import RunData
from ringrl.reporting.html.run_report import run_report
from ringrl.storage.csv_table import Warn
from ringrl.storage.run_folder import CONFIG

REPORT = "report.html"


def report_html(paths: Sequence[Path]) -> str:
    """Returns the report as an HTML element, for a notebook."""
    return page.fragment(_report(paths, lambda _: None)[1])


def write_report(
    paths: Sequence[Path], out: Path | None, warn: Warn, show_kwargs: Collection[str] = ()
) -> Path:
    out = (out or (paths[0] if len(paths) == 1 else Path()) / REPORT).expanduser().absolute()
    text = page.document(*_report(paths, warn, show_kwargs))
    try:
        with writing(out):
            if out.exists() and out.suffix.lower() not in (".html", ".htm"):
                raise RefusedError(f"{out} exists, and is not a page. Pass --out FILE.html.")
            write_atomically(out, text.encode(errors="replace"))
    except WriteError as error:
        raise RefusedError(f"{error} Pass another --out.") from None
    return out


def _report(
    paths: Sequence[Path], warn: Warn, show_kwargs: Collection[str] = ()
) -> tuple[str, str]:
    """Returns the report's title and body. The body ends with notes on anything skipped."""
    notes: list[str] = []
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
    for note in (notes := list(dict.fromkeys(notes))):
        warn(note)
    first, *others = found = list(runs.values())
    title = comparison_title(found) if others else first.title
    body = comparison(found) if others else run_report(first)
    return title, body + "".join(map(page.note, notes))


def _runs_inside(path: Path) -> list[Path]:
    """Finds the runs up to two levels below a folder, with seed-2 sorted before seed-10."""
    if any(path.glob(CONFIG)):
        return []
    found = [config.parent for depth in ("*", "*/*") for config in path.glob(f"{depth}/{CONFIG}")]
    return sorted(found, key=lambda run: re.sub(r"\d+", lambda n: n[0].zfill(20), str(run)))
