"""A report's HTML and CSS. The CSS is scoped to one element, so a notebook can embed it."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape

from ringrl.reporting.html.charts import COLOURS, swatch

# Greys are translucent, so that they suit a light page and a dark one.
_RULES = f"""
{{ font: 15px/1.45 system-ui, sans-serif; max-width: 1120px; --faint: #8883; --dim: #7b8494; }}
h1 {{ font-size: 1.6em; font-weight: 650; margin: 0; overflow-wrap: anywhere; }}
h2 {{ font-size: 1.15em; font-weight: 650; margin: 1.8em 0 .7em; }}
:is(dt, small, th, .legend, .note) {{ color: var(--dim); font-size: .87em; font-weight: 400; }}
:is(.legend, .note, figcaption) {{ overflow-wrap: anywhere; }}
dl {{ display: flex; flex-wrap: wrap; gap: .7em 2em; margin: 1.2em 0; }}
:is(dt, dd) {{ float: none; width: auto; margin: 0; padding: 0; white-space: nowrap; }}
dd {{ font-size: 1.25em; font-variant-numeric: tabular-nums; }}
progress {{ width: 100%; margin-bottom: .6em; accent-color: {COLOURS[0]}; }}
.charts {{ display: grid; gap: 1em;
           grid-template-columns: repeat(auto-fill, minmax(min(400px, 100%), 1fr)); }}
figure {{ margin: 0; padding: .8em 1em; border: 1px solid var(--faint); border-radius: 8px; }}
figure > svg {{ display: block; width: 100%; height: auto; margin-top: .4em; }}
figcaption {{ font-weight: 600; }}
small {{ margin-left: .4em; }}
text {{ fill: var(--dim); font-size: 12px; }}
path:not(.band) {{ fill: none; stroke-linejoin: round; stroke-linecap: round; }}
.grid {{ stroke: var(--faint); }}
.restart {{ stroke: #dc2626; stroke-dasharray: 3 3; }}
.line {{ stroke-width: 2; }}
.thin {{ stroke-width: 1; opacity: .55; }}
.dots {{ stroke-width: 3; opacity: .28; }}
.markers {{ stroke-width: 6; }}
path.interval:not(.band) {{ stroke-width: 12; stroke-linecap: butt; opacity: .3; }}
.band {{ opacity: .16; }}
.legend span {{ display: inline-block; margin-right: 1.3em; }}
.swatch {{ display: inline; width: 24px; height: 8px; margin-right: .5em; }}
.table {{ overflow-x: auto; }}
table {{ border-collapse: collapse; margin: 0; font-size: 1em;
         font-variant-numeric: tabular-nums; }}
:is(td, th) {{ text-align: left; vertical-align: top; padding: .35em 1.6em .35em 0;
               border-bottom: 1px solid var(--faint); }}
.scores td + td {{ white-space: nowrap; }}
details > summary + .table {{ margin-top: .7em; }}
summary {{ cursor: pointer; margin-top: 1.8em; font-weight: 600; }}
pre {{ background: #8881; padding: 1em; border-radius: 8px; white-space: pre-wrap;
       overflow-wrap: anywhere; }}
"""
_STYLE = "".join(f".ringrl {' '.join(rule.split())}}}" for rule in _RULES.split("}")[:-1])


def fragment(body: str) -> str:
    return f'<div class="ringrl"><style>{_STYLE}</style>{body}</div>'


def document(title: str, body: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f'<meta name="color-scheme" content="light dark"><title>{escape(title)}</title>\n'
        f'<body style="max-width: 1120px; margin: 2em auto; padding: 0 1em">{fragment(body)}'
        "</body></html>\n"
    )


def facts(values: Mapping[str, str | None]) -> str:
    items = (f"<div><dt>{k}</dt><dd>{escape(v)}</dd></div>" for k, v in values.items() if v)
    return f"<dl>{''.join(items)}</dl>"


def section(title: str, charts: Iterable[str]) -> str:
    heading = f"<h2>{escape(title)}</h2>" if title else ""
    return f'{heading}<div class="charts">{shown}</div>' if (shown := "".join(charts)) else ""


def details(summary: str, body: str) -> str:
    return f"<details><summary>{escape(summary)}</summary>{body}</details>"


def note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def table(head: Sequence[str], rows: Iterable[Sequence[str]], colours: Sequence[int] = ()) -> str:
    """Returns a table. If `colours` is given, each row begins with its curve's swatch."""
    lines = ["".join(f"<th>{escape(name)}</th>" for name in head)]
    for index, row in enumerate(rows):
        cells = [escape(cell) for cell in row]
        if colours:
            cells[0] = swatch(colours[index]) + cells[0]
        lines.append("".join(f"<td>{cell}</td>" for cell in cells))
    return f'<div class="table"><table><tr>{"</tr><tr>".join(lines)}</tr></table></div>'


def number(value: float | None) -> str:
    if value is None or value != value:
        return ""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
