"""The benchmark's pictures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ringrl.core.errors import needing_extra

_DOTS_PER_INCH = 110


class Curve(NamedTuple):
    points: list[tuple[int, float, float | None]]
    """Steps, seconds, and the mean return of recent training episodes if there were any."""
    score: float


def require_matplotlib() -> Any:
    with needing_extra("bench", "Drawing"):
        from matplotlib.figure import Figure

    return Figure


def draw_curves(panels: Mapping[tuple[str, float | None], Sequence[Curve]], path: Path) -> None:
    """A column for each title. With a target, it also shows that and a dot for each score."""
    figure = require_matplotlib()((2.6 * len(panels), 4.8), layout="constrained")
    rows = figure.subplots(2, len(panels), squeeze=False)
    for index, (unit, label) in enumerate([(1000, "thousand steps"), (60, "minutes")]):
        for axes, ((title, target), curves) in zip(rows[index], panels.items(), strict=True):
            for seed, (points, score) in enumerate(curves):
                xs = [(steps, seconds)[index] / unit for steps, seconds, _ in points]
                axes.plot(xs, [point[2] for point in points], lw=1)
                if target is not None:
                    axes.plot(xs[-1], score, "o", color=f"C{seed}", markersize=4)
            if target is not None:
                axes.axhline(target, color="grey", linestyle="--", linewidth=1)
            axes.set(title="" if index else title, xlabel=label)
            axes.spines[["top", "right"]].set_visible(False)
        rows[index][0].set_ylabel("return")
    figure.savefig(path, dpi=_DOTS_PER_INCH)


def draw_ratios(title: str, ratios: Mapping[str, float], path: Path) -> None:
    """Bars of ringrl's rate over a peer's."""
    figure = require_matplotlib()((8, 1.1 + 0.36 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2563eb" if ratio >= 1 else "#ea580c" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), list(ratios.values()), 0.65, color=colours)
    axes.bar_label(bars, fmt=" %.1f times")
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="ringrl's rate over the best peer's; the line is that peer")
    axes.margins(x=0.15)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(path, format="png", dpi=_DOTS_PER_INCH)
