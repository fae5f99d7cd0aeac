"""Runs the parts of `ringrl bench`, and formats its tables."""

import contextlib
from collections.abc import Collection, Mapping
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from ringrl.bench.parts import PARTS, own_env
from ringrl.bench.results import Bench
from ringrl.core.config import Flags
from ringrl.core.system import machine
from ringrl.reporting.console import Console

_OWN_PACKAGES = ("ringrl", "torch", "numba", "numpy", "gymnasium", "ale-py")
_PEERS = ("stable-baselines3", "sb3-contrib", "sbx-rl", "rejax", "rltools", "cpprb")


def run_benchmark(
    parts: Collection[str], own_flags: Flags, time_s: float, repeats: int, console: Console
) -> dict[str, Any]:
    """`own_flags` describe the user's environment, and are empty without `--env`."""
    bench = Bench(time_s, repeats, console)
    own = own_env.OwnEnv(own_flags) if own_flags else None  # refuses bad flags before measuring
    for name in PARTS:
        if name in parts:
            import_module(f"ringrl.bench.parts.{name}").measure(bench)
    if own:
        own.measure(bench)
    versions = {}
    for name in _OWN_PACKAGES + _PEERS:
        with contextlib.suppress(PackageNotFoundError):
            versions[name] = version(name)
    if missing := [name for name in _PEERS if name not in versions]:
        bench.notes.append(f"Not installed: {', '.join(missing)}. The `bench` extra has them.")
    return {
        "processor": machine.processor_name(),
        "cores": machine.available_cores(),
        "bf16": machine.has_bf16(),
        "versions": versions,
        "repeats": repeats,
    } | bench.as_json()


def describe_machine(report: Mapping[str, Any]) -> str:
    bf16 = "with" if report["bf16"] else "without"
    return f"{report['processor']}, {report['cores']} cores, {bf16} bf16"


def format_report(report: Mapping[str, Any]) -> str:
    tables: dict[str, dict[str, dict[str, str]]] = {}
    for result in report["results"]:
        row = tables.setdefault(result["part"], {}).setdefault(result["name"], {})
        row[result["unit"]] = _with_spread(result)
    for ratio in report["ratios"]:
        row = tables.setdefault("Ratios, round by round", {}).setdefault(ratio["name"], {})
        row["times"] = _with_spread(ratio, digits=2)
        row["target"] = "" if ratio["least"] is None else f"{ratio['least']:g}"
        row[""] = _verdict(ratio)
    lines = [
        describe_machine(report),
        ", ".join(f"{name} {number}" for name, number in report["versions"].items()),
        f"Medians of {report['repeats']} rounds, ± half the range.",
    ]
    for title, rows in tables.items():
        lines += ["", title, *_grid(rows)]
    return "\n".join([*lines, "", *report["notes"]]).rstrip()


def _verdict(ratio: Mapping[str, Any]) -> str:
    median, peer = ratio["median"], ratio["peer"]
    is_missed = ratio["least"] is not None and median < ratio["least"]
    beside = peer and (f"{peer} WINS" if median < 1 else f"beside {peer}")
    return ", ".join(filter(None, ["MISSED" if is_missed else None, beside]))


def _with_spread(result: Mapping[str, Any], digits: int | None = None) -> str:
    median, values = result["median"], result["values"]
    figure = f"{median:,.{int(median < 100) + int(median < 1) if digits is None else digits}f}"
    if len(values) == 1 or not median:
        return figure
    return f"{figure} {f'±{(max(values) - min(values)) / 2 / median:.0%}':>4}"


def _grid(rows: Mapping[str, Mapping[str, str]]) -> list[str]:
    columns = list({column: None for row in rows.values() for column in row})
    cells = [["", *columns]]
    cells += ([name, *(row.get(column, "") for column in columns)] for name, row in rows.items())
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = ["<", *(">" if column else "<" for column in columns)]  # an unnamed column has text
    return [
        "".join(f"  {c:{s}{w}}" for c, s, w in zip(row, sides, widths, strict=True)).rstrip()
        for row in cells
    ]
