"""The chart of `ringrl bench --chart`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ringrl.core.errors import needing_extra

DOTS_PER_INCH = 110


def require_matplotlib() -> Any:
    """Returns matplotlib's `Figure` class."""
    with needing_extra("bench", "Drawing"):
        from matplotlib.figure import Figure

    return Figure


def draw_ratios(title: str, ratios: Mapping[str, float], path: Path) -> None:
    """Draws a bar for each ratio of ringrl's rate to another library's."""
    figure = require_matplotlib()((8, 1.1 + 0.36 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2563eb" if ratio >= 1 else "#ea580c" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), list(ratios.values()), 0.65, color=colours)
    axes.bar_label(bars, fmt=" %.1f times")
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="ringrl's rate, relative to the fastest other library (the line)")
    axes.margins(x=0.15)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(path, format="png", dpi=DOTS_PER_INCH)
