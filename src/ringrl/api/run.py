"""Implements `ringrl.Run`, which reads the results in a run's folder."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ringrl.storage.history import read_history
from ringrl.storage.run_folder import RunFolder

HistoryKind = Literal["episodes", "evaluations", "metrics"]


@dataclass(frozen=True)
class Run:
    """The result of `train` and `open_run`. It is also path-like, so `load_policy(run)` works."""

    dir: Path
    summary: dict[str, Any]
    """The contents of `summary.json`, or of `status.json` if the run has not ended."""

    def history(self, kind: HistoryKind = "episodes") -> dict[str, list[Any]]:
        """Returns equal-length columns for `pandas.DataFrame`. A missing value is None."""
        return read_history(self.dir, kind)

    def __fspath__(self) -> str:
        return str(self.dir)

    def _repr_html_(self) -> str:
        from ringrl.reporting.report import report_html

        return report_html([self.dir])


def open_run(path: str | os.PathLike[str]) -> Run:
    """Opens the current state of a stored run. Raises RefusedError if the folder holds no run."""
    folder = RunFolder(path)
    folder.require_started()
    is_live, summary = folder.is_live(), folder.last_status()
    if summary.get("status") == "running" and not is_live:
        summary |= {"status": "failed", "error": "Its supervisor was killed."}
    return Run(folder.path, summary)
