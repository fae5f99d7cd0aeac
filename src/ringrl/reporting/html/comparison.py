"""The report of several runs. Runs that differ only in their seed share one curve and band."""

import os
import statistics
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

import numpy as np

from ringrl.core.quantities import format_duration
from ringrl.reporting.grouping import differing, flat_settings, is_flag
from ringrl.reporting.html import across_tasks, page
from ringrl.reporting.html.charts import Series, chart
from ringrl.reporting.run_data import BY_STEPS, Axis, Points, RunData, time_axis
from ringrl.reporting.scoreboard import Scoreboard
from ringrl.reporting.sharing import shared_flags
from ringrl.storage.csv_table import COLUMNS

_GRID_POINTS = 300
_WORTH_A_TAIL = 1.03
_RETURNS = ("Final greedy", "Best greedy", "Last return")
_ABOUT_CURVES = (
    "Runs that differ only in their seed make one curve: the line is their mean, and the band goes "
    "from the lowest to the highest. Where one has ended, the others go on as thin lines. The last "
    "return is over a run's recent training episodes."
)


def comparison(board: Scoreboard) -> str:
    tasks = [_Task(board, name) for name in board.tasks]
    parts = [f"<h1>{escape(comparison_title(board))}</h1>"]
    if len(tasks) == 1:
        return "".join([*parts, page.note(_ABOUT_CURVES), tasks[0].whole(), _runs(board)])
    parts += [*map(page.note, board.caveats())]
    parts += [across_tasks.aggregates(board), across_tasks.scores_by_task(board)]
    for title, greedy in {"Greedy return": True, "Training return": False}.items():
        panels = (task.draw(task.name, "return", BY_STEPS, greedy=greedy) for task in tasks)
        parts.append(page.section(title, panels))
    parts += [page.note(_ABOUT_CURVES), "<h2>Each task in full</h2>"]
    parts += [page.details(task.name, task.whole()) for task in tasks]
    return "".join([*parts, _runs(board)])


def comparison_title(board: Scoreboard) -> str:
    algos = {run.title.partition(" on ")[0] for run in board.runs}
    of = f" of {algos.pop()}" if len(algos) == 1 else ""
    on = next(iter(board.tasks)) if len(board.tasks) == 1 else f"{len(board.tasks)} tasks"
    return f"{len(board.runs)} runs{of} on {on}"


class _Task:
    """Draws the groups of one task. An agent has the same colour in every task."""

    def __init__(self, board: Scoreboard, name: str) -> None:
        self.name, self._groups = name, board.tasks[name]
        self._runs = [run for group in self._groups for run in group.runs]
        self._colours = [board.agents.index(group.agent) for group in self._groups]

    def whole(self) -> str:
        axes = {"": BY_STEPS, " by time": time_axis(self._longest("elapsed_s"))}
        returns = [
            self.draw(f"{kind} return{by}", "return", axis, greedy=kind == "Greedy")
            for kind in ("Training", "Greedy")
            for by, axis in axes.items()
        ]
        names = {name: name for run in self._runs for name in run.episodes.columns}
        names = {"Length": "length"} | {name: name for name in names if name not in COLUMNS}
        others = [self.draw(title, name, BY_STEPS) for title, name in names.items()]
        return "".join(
            [
                self._results(),
                page.section("Returns", returns) or page.note("No episode has ended."),
                self._differences(),
                page.section("Training episodes", others),
            ]
        )

    def draw(self, title: str, name: str, axis: Axis, *, greedy: bool = False) -> str:
        series: list[Series] = []
        for colour, group in zip(self._colours, self._groups, strict=True):
            curves = [
                (run.evaluations.points if greedy else run.training)(axis.column, name)
                for run in group.runs
            ]
            series += over_seeds(group.agent, list(map(axis.scaled, curves)), colour)
        return chart(title, series, axis.name, x_end=self._longest(axis.column) / axis.unit)

    def _longest(self, column: str) -> float:
        return float(max(run.status[column] for run in self._runs))

    def _results(self) -> str:
        rows = [
            (
                group.agent,
                str(len(group.runs)),
                *map(_spread, zip(*map(_returns_of, group.runs), strict=True)),
                f"{statistics.fmean(run.status['env_steps'] for run in group.runs):,.0f}",
                format_duration(statistics.fmean(run.status["elapsed_s"] for run in group.runs)),
            )
            for group in self._groups
        ]
        head = ("Mean ± standard deviation", "Runs", *_RETURNS, "Steps", "Time")
        return page.table(head, rows, self._colours)

    def _differences(self) -> str:
        """Tabulates the settings that differ. A cell is empty if the agent has no such setting."""
        keys = differing([group.settings for group in self._groups])
        rows = [
            (group.agent, *(group.settings.get(key, "unset" * is_flag(key)) for key in keys))
            for group in self._groups
        ]
        table = page.table(("", *keys), rows, self._colours)
        return f"<h2>Settings that differ</h2>{table}" if keys else ""


def over_seeds(label: str, curves: Sequence[Points], colour: int) -> Iterator[Series]:
    """Yields the seeds' mean and range, only where every seed has data. Beyond that a mean would
    mislead, because with --stop-return the seeds that run longest are the worst."""
    curves = [(x, y) for x, y in curves if len(x)]
    if len(curves) < 2:
        yield from (Series(label, x, y, colour) for x, y in curves)
        return
    begin, end = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    if begin > end:
        yield from (Series("" if n else label, *xy, colour) for n, xy in enumerate(curves))
        return
    grid = np.unique(np.linspace(begin, end, _GRID_POINTS))
    ys = np.array([np.interp(grid, x, y) for x, y in curves])
    yield Series(label, grid, ys.mean(0), colour, band=(ys.min(0), ys.max(0)))
    for (x, y), last in zip(curves, ys[:, -1], strict=True):
        if x[-1] > end * _WORTH_A_TAIL:
            yield Series(label, np.r_[end, x[x > end]], np.r_[last, y[x > end]], colour, "thin")


def _returns_of(run: RunData) -> tuple[float | None, ...]:
    final = run.greedy.mean_return if run.greedy else None
    return final, run.status["best_eval_return"], run.status["mean_return"]


def _spread(found: Iterable[float | None]) -> str:
    values = [value for value in found if value is not None]
    if len(values) < 2:
        return page.number(values[0] if values else None)
    deviation = float(f"{statistics.stdev(values):.2g}")
    return f"{page.number(statistics.fmean(values))} ± {page.number(deviation)}"


def _runs(board: Scoreboard) -> str:
    """Tabulates the runs, with the defaults, versions and changes that differ within a group."""
    runs = [(group, run) for group in board.groups for run in group.runs]
    shown = {run: flat_settings(shared_flags(run.flags)) for run in board.runs}
    keys = {k: None for g in board.groups for k in differing([shown[run] for run in g.runs])}
    root = Path(os.path.commonpath([run.path.parent for run in board.runs]))
    has_tasks = len(board.tasks) > 1
    rows = [
        (
            str(run.path.relative_to(root)),
            *[group.task] * has_tasks,
            str(run.flags["seed"]),
            run.status["status"],
            *map(page.number, _returns_of(run)),
            f"{run.status['env_steps']:,}",
            format_duration(run.status["elapsed_s"]),
            *(shown[run].get(key, "") for key in keys),
        )
        for group, run in runs
    ]
    head = ("Folder", *["Task"] * has_tasks, "Seed", "Status", *_RETURNS, "Steps", "Time", *keys)
    colours = [board.agents.index(group.agent) for group, _ in runs]
    return f"<h2>Runs</h2>{page.table(head, rows, colours)}"
