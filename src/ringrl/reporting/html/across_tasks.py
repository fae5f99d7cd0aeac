"""The sections of a report that cover several tasks."""

import statistics
from collections.abc import Sequence

from ringrl.reporting.aggregates import Estimate
from ringrl.reporting.html import page
from ringrl.reporting.html.charts import Interval, intervals
from ringrl.reporting.scoreboard import Scoreboard


def aggregates(board: Scoreboard) -> str:
    """Shows each agent's interquartile mean over tasks, as charts and as a table."""
    if not board.aggregates:
        return ""
    colours = [board.agents.index(each.agent) for each in board.aggregates]

    def draw(title: str, estimates: Sequence[Estimate | None], note: str) -> str:
        rows = [
            Interval(each.agent, colour, found.value, *(found.interval or [found.value] * 2))
            for each, colour, found in zip(board.aggregates, colours, estimates, strict=True)
            if found
        ]
        return intervals(title, rows, note)

    scale = "from a task's lowest run to its highest"
    scale = "by --score-range" if board.has_given_ranges else scale
    charts = [
        draw("IQM of returns", [each.iqm for each in board.aggregates], "in the tasks' own units"),
        draw("Normalised IQM", [each.normalized_iqm for each in board.aggregates], scale),
    ]
    rows = [
        [each.agent, str(len(each.tasks)), str(each.runs)]
        + [_text(found) for found in (each.iqm, each.mean, each.normalized_iqm) if found]
        for each in board.aggregates
    ]
    head = ["Agent", "Tasks", "Runs", "IQM", "Mean", "Normalised IQM"][: len(rows[0])]
    note = page.note(
        "The interquartile mean (IQM) is the mean of the middle half of all runs' final scores, "
        "with the same weight for every task. The 95% intervals resample each task's seeds."
    )
    return page.section("Over tasks", charts) + note + page.table(head, rows, colours)


def scores_by_task(board: Scoreboard) -> str:
    def cell(scores: Sequence[float]) -> str:
        if len(scores) < 2:
            return page.number(scores[0] if scores else None)
        median, low, high = map(page.number, (statistics.median(scores), min(scores), max(scores)))
        return f"{median} ({low} to {high})"

    rows = []
    for task, groups in board.tasks.items():
        scores = {group.agent: board.scores(group) for group in groups}
        rows.append([task, *(cell(scores.get(agent, ())) for agent in board.agents)])
    title = "Final greedy return" if board.is_greedy else "Last training return"
    head = ["Median (lowest to highest)", *board.agents]
    return f'<h2>{title} by task</h2><div class="scores">{page.table(head, rows)}</div>'


def _text(estimate: Estimate) -> str:
    if estimate.interval is None:
        return page.number(estimate.value)
    return "{} ({} to {})".format(*map(page.number, (estimate.value, *estimate.interval)))
