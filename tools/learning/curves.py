"""Plots of the learning targets' curves."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ringrl.bench.figures import DOTS_PER_INCH, require_matplotlib


class Curve(NamedTuple):
    points: list[tuple[int, float, float | None]]
    """Each point has the steps, the seconds, and the recent training episodes' mean return."""
    score: float


def draw_curves(panels: Mapping[tuple[str, float | None], Sequence[Curve]], path: Path) -> None:
    """Draws a column for each (title, target). A target adds a dashed line and the scores."""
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
    figure.savefig(path, dpi=DOTS_PER_INCH)
