"""Charts as inline SVG, with no script. Every text is escaped."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Literal, NamedTuple

import numpy as np

from ringrl.reporting.run_data import Numbers

COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#64748b")
_WIDTH, _HEIGHT = 520, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 16, 10, 40
_MOST_LINE_POINTS, _MOST_DOTS, _MOST_MARKERS = 600, 1500, 40
_LARGEST = 1e300
_ROW_HEIGHT, _LONGEST_ROW_NAME = 40, 70


@dataclass(frozen=True)
class Series:
    name: str
    x: Numbers
    y: Numbers
    colour: int = 0
    style: Literal["line", "markers", "thin", "dots"] = "line"
    """`markers` is a line with a dot at each point. `thin` and `dots` are not in the legend."""
    band: tuple[Numbers, Numbers] | None = None

    def finite(self) -> "Series":
        keep = np.all(np.abs([self.x, self.y, *(self.band or ())]) < _LARGEST, axis=0)
        band = self.band and (self.band[0][keep], self.band[1][keep])
        return Series(self.name, self.x[keep], self.y[keep], self.colour, self.style, band)


class Interval(NamedTuple):
    name: str
    colour: int
    value: float
    low: float
    high: float


def short_number(value: float, digits: int = 4) -> str:
    for size, letter in ((1e12, ""), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size if letter else value:.{digits}g}{letter}"
    return f"{value:.{digits}g}"


def swatch(colour: int) -> str:
    return f'<svg class="swatch" viewBox="0 0 24 8">{_line("0 4H24", colour, "line")}</svg>'


def chart(
    title: str,
    series: Sequence[Series],
    x_name: str,
    *,
    note: str = "",
    from_zero: bool = False,
    x_end: float = 0,
    restarts: Sequence[tuple[float, str]] = (),
) -> str:
    """Returns a figure, or "" if there are no points. A restart is drawn as a vertical line."""
    series = [finite for one in series if len((finite := one.finite()).x)]
    if not series:
        return ""
    x_end = max(x_end, *(one.x.max() for one in series)) or 1
    ys = np.concatenate([y for one in series for y in (one.y, *(one.band or ()))])
    y_ticks = _ticks(min(ys.min(), 0) if from_zero else ys.min(), ys.max())
    to_x = _scale(0, x_end, _LEFT, _WIDTH - _RIGHT)
    to_y = _scale(y_ticks[0], y_ticks[-1], _HEIGHT - _BOTTOM, _TOP)

    def places(xs: Numbers, ys: Numbers) -> list[str]:
        return [f"{to_x(x)} {to_y(y)}" for x, y in zip(xs.tolist(), ys.tolist(), strict=True)]

    shapes = []
    for tick in y_ticks:
        shapes.append(f'<path class="grid" d="M{_LEFT} {to_y(tick)}H{_WIDTH - _RIGHT}"/>')
        shapes.append(_label(_LEFT - 7, to_y(tick) + 4, "end", short_number(tick, 5)))
    for tick in (tick for tick in _ticks(0, x_end) if tick <= x_end):
        shapes.append(_label(to_x(tick), _HEIGHT - _BOTTOM + 17, "middle", short_number(tick)))
    shapes.append(_label((_LEFT + _WIDTH - _RIGHT) / 2, _HEIGHT - 4, "middle", x_name))
    for x, text in restarts:
        line = f"M{to_x(x)} {_TOP}V{_HEIGHT - _BOTTOM}"
        shapes.append(f'<path class="restart" d="{line}"><title>{escape(text)}</title></path>')

    for one in series:
        if one.band:
            outline = places(one.x, one.band[0]) + places(one.x, one.band[1])[::-1]
            fill = COLOURS[one.colour % len(COLOURS)]
            shapes.append(f'<path class="band" fill="{fill}" d="M{"L".join(outline)}Z"/>')
    for one in series:
        if one.style == "dots":
            every = math.ceil(len(one.x) / _MOST_DOTS)
            dots = "h0M".join(places(one.x[::every], one.y[::every]))
            shapes.append(_line(dots, one.colour % len(COLOURS), "dots", one.name))
            continue
        kept = _extremes(one.y)
        points = places(one.x[kept], one.y[kept])
        kind = "thin" if one.style == "thin" else "line"
        shapes.append(_line("L".join(points), one.colour, kind, one.name))
        if len(points) <= (_MOST_MARKERS if one.style == "markers" else 1):
            shapes.append(_line("h0M".join(points), one.colour % len(COLOURS), "markers", one.name))

    named = [one for one in series if one.style in ("line", "markers") and one.name]
    legend = "".join(f"<span>{swatch(one.colour)}{escape(one.name)}</span>" for one in named)
    return _figure(title, note, _HEIGHT, shapes, legend)


def intervals(title: str, rows: Sequence[Interval], note: str = "") -> str:
    """Returns a figure with a named bar for each interval, or "" if there are none."""
    if not (rows := [row for row in rows if max(map(abs, row[2:])) < _LARGEST]):
        return ""
    ticks = _ticks(min(min(row[2:]) for row in rows), max(max(row[2:]) for row in rows))
    to_x = _scale(ticks[0], ticks[-1], _RIGHT, _WIDTH - _RIGHT)
    bottom, shapes = _ROW_HEIGHT * len(rows) + _TOP, []
    for tick in ticks:
        shapes.append(f'<path class="grid" d="M{to_x(tick)} {_TOP}V{bottom}"/>')
        shapes.append(_label(to_x(tick), bottom + 15, "middle", short_number(tick)))
    for index, row in enumerate(rows):
        y, colour = _ROW_HEIGHT * (index + 1) - 4, row.colour % len(COLOURS)
        name = row.name[:_LONGEST_ROW_NAME] + "…" * (len(row.name) > _LONGEST_ROW_NAME)
        shapes.append(_label(_RIGHT + 4, y - 12, "start", name))
        shapes.append(_line(f"{to_x(row.low)} {y}H{to_x(row.high)}", colour, "interval", row.name))
        shapes.append(_line(f"{to_x(row.value)} {y - 6}v12", colour, "line", row.name))
    return _figure(title, note, bottom + 20, shapes)


def _figure(title: str, note: str, height: int, shapes: Sequence[str], legend: str = "") -> str:
    return (
        f"<figure><figcaption>{escape(title)} <small>{escape(note)}</small></figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(title)}">'
        f'{"".join(shapes)}</svg><div class="legend">{legend}</div></figure>'
    )


def _line(path: str, colour: int, kind: str, name: str = "") -> str:
    """Returns an SVG path. When the colours run out, they repeat with dashes."""
    lap, index = divmod(colour, len(COLOURS))
    dashes = f' stroke-dasharray="{max(10 - 4 * lap, 1)} 5"' if lap else ""
    tooltip = f"<title>{escape(name)}</title>" if name else ""
    return f'<path class="{kind}" stroke="{COLOURS[index]}"{dashes} d="M{path}h0">{tooltip}</path>'


def _label(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _scale(low: float, high: float, begin: float, end: float) -> Callable[[float], float]:
    return lambda value: round(begin + (value - low) / (high - low) * (end - begin), 1)


def _ticks(low: float, high: float) -> list[float]:
    """Returns round numbers that span the range."""
    if math.isclose(low, high, rel_tol=1e-6, abs_tol=1 / _LARGEST):
        margin = abs(low) / 2 if abs(low) > 1 / _LARGEST else 1
        low, high = low - margin * (low != 0), low + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(power * size for size in (1, 2, 5, 10, 20) if power * size >= (high - low) / 6)
    return [step * n for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _extremes(y: Numbers) -> list[int]:
    """Picks the indices to draw: both ends, and each bucket's extremes, so that spikes show."""
    size = math.ceil(2 * len(y) / _MOST_LINE_POINTS)
    kept = {0, len(y) - 1}
    for first in range(0, len(y), size):
        bucket = y[first : first + size]
        kept |= {first + int(bucket.argmin()), first + int(bucket.argmax())}
    return sorted(kept)
