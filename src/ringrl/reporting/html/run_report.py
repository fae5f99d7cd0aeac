"""The report of one run."""

from collections.abc import Iterator
from html import escape

import tomli_w

from ringrl.core.quantities import format_duration, format_size
from ringrl.reporting.html import page
from ringrl.reporting.html.charts import Series, chart
from ringrl.reporting.run_data import BY_STEPS, STEPS, TIME, Axis, RunData, time_axis
from ringrl.reporting.sharing import shared_flags
from ringrl.storage.config_file import as_written
from ringrl.storage.csv_table import COLUMNS

_MOST_PROCESS_LINES = 8
_MIB = 2**20


def run_report(run: RunData) -> str:
    status, memory = run.status, run.status["memory"]
    by_time = time_axis(status["elapsed_s"])
    headline = {
        "Status": status["status"],
        "Time": format_duration(status["elapsed_s"]),
        "Steps": f"{status['env_steps']:,}",
        "Updates": f"{status['updates']:,}",
        "Episodes": f"{status['episodes']:,}",
        "Mean return": page.number(status["mean_return"]),
        "Final greedy return": page.number(run.greedy.mean_return if run.greedy else None),
        "Best greedy return": page.number(status["best_eval_return"]),
        "Peak memory, of planned": (
            f"{format_size(memory['peak_bytes'])} of {format_size(memory['planned_bytes'])}"
        ),
    }
    trainer = (
        chart(name, [Series("", *run.metrics.points(STEPS, f"trainer.{name}"))], "steps")
        for name in run.metrics.names("trainer.")
    )
    config = tomli_w.dumps(as_written(shared_flags(run.flags)))
    return "".join(
        [
            f'<h1>{escape(run.title)}</h1><div class="note">{escape(run.path.name)}</div>',
            page.facts(headline),
            f"<pre>{escape(status['error'])}</pre>" if status["error"] else "",
            page.section("Episodes", _episode_charts(run, by_time))
            or page.note("No episode has ended."),
            page.section("Training", trainer),
            page.section("Speed and memory", _system_charts(run, by_time)),
            _remote_actors(run),
            _restarts(run),
            page.details("Settings", f"<pre>{escape(config)}</pre>"),
        ]
    )


def _episode_charts(run: RunData, by_time: Axis) -> Iterator[str]:
    def draw(title: str, name: str, axis: Axis) -> str:
        episodes = axis.scaled(run.episodes.points(axis.column, name))
        series = [
            Series("", *episodes, style="dots"),
            Series("training", *axis.scaled(run.training(axis.column, name))),
            Series("greedy", *axis.scaled(run.evaluations.points(axis.column, name)), 1, "markers"),
        ]
        is_mean = len(episodes[0]) and run.window > 1
        note = f"episodes, and the mean of the last {run.window:,}" if is_mean else ""
        return chart(title, series, axis.name, note=note)

    yield draw("Return", "return", BY_STEPS)
    yield draw("Return by time", "return", by_time)
    yield draw("Length", "length", BY_STEPS)
    infos = [*run.episodes.columns, *run.evaluations.columns, *run.metrics.names("episode_info.")]
    yield from (draw(name, name, BY_STEPS) for name in dict.fromkeys(infos) if name not in COLUMNS)


def _system_charts(run: RunData, by_time: Axis) -> Iterator[str]:
    restarts = [
        (restart["elapsed_s"] / by_time.unit, f"{restart['name']} {restart['reason']}")
        for restart in run.status["restarts"]
    ]

    def draw(title: str, columns: dict[str, str], unit: float = 1, note: str = "") -> str:
        series = []
        for colour, (name, column) in enumerate(columns.items()):
            x, y = by_time.scaled(run.metrics.points(TIME, column))
            series.append(Series(name, x, y / unit, colour))
        return chart(title, series, by_time.name, note=note, from_zero=True, restarts=restarts)

    yield draw("Throughput", {"steps/s": "steps_per_s", "updates/s": "updates_per_s"})
    whole = {"whole run": "memory_bytes", "ring in use": "replay.bytes_used"}
    planned = format_size(run.status["memory"]["planned_bytes"])
    yield draw("Memory, MiB", whole, _MIB, f"{planned} planned")

    sizes = {name: f"private_bytes.{name}" for name in run.metrics.names("private_bytes.")}
    by_size = sorted(sizes, key=lambda n: -run.metrics.points(TIME, sizes[n])[1].max(initial=0))
    shown = {name: sizes[name] for name in sizes if name in by_size[:_MOST_PROCESS_LINES]}
    largest = f"the {len(shown)} largest processes" if len(shown) < len(sizes) else ""
    yield draw("Private memory by process, MiB", shown, _MIB, largest)

    hosts = dict.fromkeys(name.rpartition(".")[0] for name in run.metrics.names("remote_hosts."))
    for title, key, unit in [("steps/s", "steps_per_s", 1), ("private MiB", "private_bytes", _MIB)]:
        columns = {host: f"remote_hosts.{host}.{key}" for host in hosts}
        yield draw(f"Remote actors by host, {title}", columns, unit)


def _remote_actors(run: RunData) -> str:
    rows = [
        (
            f"actor {actor['seat']}",
            actor["host"],
            f"{actor['steps']:,}",
            f"{actor['steps_per_s']:,.0f}",
            format_size(actor["private_bytes"]),
        )
        for actor in run.status.get("remote_actors", [])
    ]
    head = ("Actor", "Host", "Steps", "Steps/s", "Memory")
    return f"<h2>Remote actors</h2>{page.table(head, rows)}" if rows else ""


def _restarts(run: RunData) -> str:
    rows = [
        (format_duration(r["elapsed_s"]), f"{r['env_steps']:,}", r["name"], r["reason"])
        for r in run.status["restarts"]
    ]
    if not rows:
        return ""
    total = sum(count for key, count in run.status.items() if key.endswith("_restarts"))
    return (
        f"<h2>Restarts</h2><p>{total} in all. The red lines above mark the latest ones:</p>"
        f"{page.table(('Time', 'Step', 'Process', 'Why'), rows)}"
    )
