"""The chart of `ringrl bench --chart`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ringrl.core.errors import needing_extra

DOTS_PER_INCH = 110


def require_matplotlib() -> Any:
    """Returns matplotlib's `Figure` class."""
    with needing_extra("bench", "Drawing"):
        from matplotlib.figure import Figure

    return Figure


def draw_ratios(title: str, ratios: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Draws a bar for each of a report's ratios that is to a peer, and names that peer."""
    rows = [ratio for ratio in ratios if ratio["peer"]]
    figure = require_matplotlib()((9, 1.1 + 0.36 * len(rows)), layout="constrained")
    axes, medians = figure.subplots(), [row["median"] for row in rows]
    colours = ["#2563eb" if median >= 1 else "#ea580c" for median in medians]
    bars = axes.barh([row["name"] for row in rows], medians, 0.65, color=colours)
    axes.bar_label(bars, list(map(_label, rows)))
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="ringrl's rate, relative to the fastest other library (the line)")
    axes.margins(x=0.5)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(path, format="png", dpi=DOTS_PER_INCH)


def _label(ratio: Mapping[str, Any]) -> str:
    median, peer = ratio["median"], ratio["peer"].partition(",")[0]
    return f" {median:.1f} times {peer}" if median >= 1 else f" {median:.2f}: {peer} is faster"
