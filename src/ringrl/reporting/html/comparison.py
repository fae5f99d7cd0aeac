"""The report of several runs. Runs that differ only in their seed share one curve and band."""

import dataclasses
import json
import os
import statistics
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

import numpy as np

from ringrl.core.config import FREE, Flags, RunConfig
from ringrl.core.quantities import format_duration
from ringrl.reporting.html import page
from ringrl.reporting.html.charts import Series, chart
from ringrl.reporting.html.run_data import BY_STEPS, Axis, Points, RunData, time_axis
from ringrl.reporting.sharing import Numbering, shared_flags, task_state
from ringrl.storage.csv_table import COLUMNS

Settings = dict[str, str]

_NOT_COMPARED = ("seed", "quiet", "track", "show_kwarg", "send_env", "checkpoint_every")
_GRID_POINTS = 300
_WORTH_A_TAIL = 1.03
_UNSET = "default"


@dataclasses.dataclass
class Group:
    settings: Settings
    runs: list[RunData]
    label: str = ""


def comparison(runs: Sequence[RunData]) -> str:
    groups = group_by_settings(runs)
    by_time = time_axis(max(run.status["elapsed_s"] for run in runs))

    def draw(title: str, name: str, axis: Axis, *, greedy: bool = False) -> str:
        series: list[Series] = []
        for colour, group in enumerate(groups):
            curves = [
                (run.evaluations.points if greedy else run.training)(axis.column, name)
                for run in group.runs
            ]
            series += over_seeds(group.label, list(map(axis.scaled, curves)), colour)
        x_end = max(run.status[axis.column] for run in runs) / axis.unit
        return chart(title, series, axis.name, x_end=x_end)

    axes = {"": BY_STEPS, " by time": by_time}
    returns = [draw(f"Training return{by}", "return", axis) for by, axis in axes.items()]
    returns += [
        draw(f"Greedy return{by}", "return", axis, greedy=True) for by, axis in axes.items()
    ]
    infos = {name: None for run in runs for name in run.episodes.columns if name not in COLUMNS}
    others = [draw("Length", "length", BY_STEPS), *(draw(name, name, BY_STEPS) for name in infos)]
    return "".join(
        [
            f"<h1>{escape(comparison_title(runs))}</h1>",
            page.note(
                "Runs that differ only in their seed make one curve: the line is their mean, and "
                "the band goes from the lowest to the highest. Where one has ended, the others go "
                "on as thin lines. The last return is over a run's last 20 training episodes."
            ),
            _results(groups),
            page.section("Returns", returns) or page.note("No episode has ended."),
            _differences(groups),
            page.section("Training episodes", others),
            _runs(groups),
        ]
    )


def comparison_title(runs: Sequence[RunData]) -> str:
    titles = {run.title for run in runs}
    envs = {title.partition(" on ")[2] for title in titles}
    if len(titles) == 1:
        return f"{len(runs)} runs of {titles.pop()}"
    return f"{len(runs)} runs" + (f" on {envs.pop()}" if len(envs) == 1 else "")


def group_by_settings(runs: Sequence[RunData]) -> list[Group]:
    """Groups runs by their chosen settings. Defaults that depend on the machine are ignored."""
    found: dict[frozenset[tuple[str, str]], Group] = {}
    numbering = Numbering()
    for run in runs:
        flags: Flags = run.chosen_flags | {"versions": {}}
        flags["script_state"] = task_state(flags["script_state"])
        shown = _settings(shared_flags(flags, numbering))
        found.setdefault(frozenset(_settings(flags).items()), Group(shown, [])).runs.append(run)
    groups = list(found.values())

    # A label has only the settings that it takes to tell the groups apart.
    labels: list[tuple[str, ...]] = [() for _ in groups]
    for key in _differing([group.settings for group in groups]):
        name = "" if key in ("env", "algo") else f"{key}="
        longer = [
            (*label, f"{name}{group.settings.get(key, _UNSET)}")
            for label, group in zip(labels, groups, strict=True)
        ]
        pairs = set(zip(labels, longer, strict=True))
        ambiguous = [label for label, _ in pairs]
        labels = [b if ambiguous.count(a) > 1 else a for a, b in zip(labels, longer, strict=True)]
    for group, label in zip(groups, labels, strict=True):
        group.label = ", ".join(label) or group.runs[0].title
    return groups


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


def _settings(flags: Flags) -> Settings:
    """Flattens flags to text, with names such as `steps`, `lr`, `env_kwargs.size`."""
    values = {"env": flags["env"], "algo": flags["algo"]}
    for name, value in flags.items():
        if name == "set":
            values |= {f"set.{key}" if key in flags else key: v for key, v in value.items()}
        elif isinstance(value, dict):
            values |= {f"{name}.{key}": inner for key, inner in value.items()}
        elif name not in _NOT_COMPARED:
            values[name] = "free" if value == FREE else value
    return {key: _text(value) for key, value in values.items()}


def _text(value: object) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _differing(settings: Sequence[Settings]) -> list[str]:
    """Returns the keys whose values differ, ignoring algorithms that lack the setting."""
    flags = {flag.name for flag in dataclasses.fields(RunConfig)}
    differing = []
    for key in {key: None for one in settings for key in one}:
        algos = {one["algo"] for one in settings if key in one}
        is_flag = key.partition(".")[0] in flags
        if len({one.get(key) for one in settings if is_flag or one["algo"] in algos}) > 1:
            differing.append(key)
    return differing


def _results(groups: Sequence[Group]) -> str:
    def spread(group: Group, key: str) -> str:
        values = [run.status[key] for run in group.runs if run.status[key] is not None]
        if len(values) < 2:
            return page.number(values[0] if values else None)
        deviation = float(f"{statistics.stdev(values):.2g}")
        return f"{page.number(statistics.fmean(values))} ± {page.number(deviation)}"

    rows = [
        (
            group.label,
            str(len(group.runs)),
            spread(group, "mean_return"),
            spread(group, "best_eval_return"),
            f"{statistics.fmean(run.status['env_steps'] for run in group.runs):,.0f}",
            format_duration(statistics.fmean(run.status["elapsed_s"] for run in group.runs)),
        )
        for group in groups
    ]
    head = ("Mean ± standard deviation", "Runs", "Last return", "Best greedy", "Steps", "Time")
    return page.table(head, rows, range(len(groups)))


def _differences(groups: Sequence[Group]) -> str:
    keys = _differing([group.settings for group in groups])
    rows = [(g.label, *(g.settings.get(key, _UNSET) for key in keys)) for g in groups]
    table = page.table(("", *keys), rows, range(len(groups)))
    return f"<h2>Settings that differ</h2>{table}" if keys else ""


def _runs(groups: Sequence[Group]) -> str:
    """Tabulates the runs, with the defaults, versions and changes that differ within a group."""
    runs = [(colour, run) for colour, group in enumerate(groups) for run in group.runs]
    shown = {run: _settings(shared_flags(run.flags)) for _, run in runs}
    keys = {k: None for g in groups for k in _differing([shown[run] for run in g.runs])}
    root = Path(os.path.commonpath([run.path.parent for _, run in runs]))
    rows = [
        (
            str(run.path.relative_to(root)),
            str(run.flags["seed"]),
            run.status["status"],
            page.number(run.status["mean_return"]),
            page.number(run.status["best_eval_return"]),
            f"{run.status['env_steps']:,}",
            format_duration(run.status["elapsed_s"]),
            *(shown[run].get(key, "") for key in keys),
        )
        for _, run in runs
    ]
    head = ("Folder", "Seed", "Status", "Last return", "Best greedy", "Steps", "Time", *keys)
    return f"<h2>Runs</h2>{page.table(head, rows, [colour for colour, _ in runs])}"
