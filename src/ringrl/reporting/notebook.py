"""A notebook's progress bar and return curve, which are redrawn in place."""

import sys
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from ringrl.core.config import RunConfig
from ringrl.core.events import RunEvent
from ringrl.core.quantities import format_duration
from ringrl.reporting.curves import EpisodeMeans
from ringrl.reporting.html import page
from ringrl.reporting.html.charts import Series, chart
from ringrl.reporting.run_data import mean_window, moving_mean

_REDRAW_EVERY_S = 1.0
_MOST_EVALUATIONS = 2000


class NotebookProgress:
    @staticmethod
    def wanted() -> bool:
        """Whether this is a notebook. IPython in a terminal has no kernel, and gets the panel."""
        ipython = sys.modules.get("IPython")
        return ipython is not None and hasattr(ipython.get_ipython(), "kernel")

    def __init__(self, config: RunConfig) -> None:
        from IPython.display import display

        self._limits = {"env_steps": config.steps, "elapsed_s": config.time}
        self._latest: dict[str, Any] = {"status": "running", "env_steps": 0, "elapsed_s": 0}
        self._episode_means = EpisodeMeans()
        self._episodes = 0
        self._training: list[tuple[float, float]] = []
        self._greedy: list[tuple[float, float]] = []
        self._next_redraw_s = 0.0
        self._display = display(self._output(), raw=True, display_id=True)

    def publish(self, event: RunEvent) -> None:
        if event.kind == "metrics":
            self._latest |= event.values
        elif event.kind == "evaluation":
            self._latest["eval_return"] = event.values["return"]
            self._greedy.append((event.env_steps, event.values["return"]))
            if len(self._greedy) > _MOST_EVALUATIONS:
                self._greedy = self._greedy[::2]
        elif event.kind == "episode":
            self._latest |= {"env_steps": event.env_steps, "elapsed_s": event.elapsed_s}
            self._episodes += 1
            if means := self._episode_means.add(self._episodes, event.values):
                self._training.append((event.env_steps, means["return/episodes"]))
        if time.monotonic() >= self._next_redraw_s:
            self._redraw()

    def close(self, summary: Mapping[str, Any]) -> None:
        self._latest |= {"status": "ended", **summary}
        self._redraw()

    def _redraw(self) -> None:
        self._display.update(self._output(), raw=True)
        self._next_redraw_s = time.monotonic() + _REDRAW_EVERY_S

    def _output(self) -> dict[str, str]:
        latest, steps = self._latest, self._limits["env_steps"]
        fractions = [latest[key] / limit for key, limit in self._limits.items() if limit]
        done = 1 if latest["status"] == "finished" else max(fractions, default=None)
        is_endless = done is None and latest["status"] == "running"
        bar = "<progress>" if is_endless else f'<progress value="{min(done or 0, 1):.3f}">'
        trainer = latest.get("trainer", {})
        facts = {
            "Status": latest["status"],
            "Steps": f"{latest['env_steps']:,}" + (f" of {steps:,}" if steps else ""),
            "Time": format_duration(latest["elapsed_s"]),
            "Steps/s": page.number(latest.get("steps_per_s")),
            "Return": page.number(latest.get("mean_return")),
            "Greedy": page.number(latest.get("eval_return")),
            "Length": page.number(latest.get("mean_length")),
            "Loss": page.number(trainer.get("loss")),
            "Epsilon": page.number(trainer.get("epsilon")),
        }
        x, y = np.array(self._training, float).reshape(-1, 2).T
        x, y = x[np.isfinite(y)], y[np.isfinite(y)]
        greedy = np.array(self._greedy, float).reshape(-1, 2)
        series = [
            Series("", x, y, style="dots"),
            Series("training", x, moving_mean(y, mean_window(len(y)))),
            Series("greedy", greedy[:, 0], greedy[:, 1], 1, "markers"),
        ]
        curve = chart("Return", series, "steps", x_end=steps or 0)
        body = f'<div style="max-width: 720px">{page.facts(facts)}{bar}</progress>{curve}</div>'
        text = ", ".join(f"{name.lower()} {value}" for name, value in facts.items() if value)
        return {"text/html": page.fragment(body), "text/plain": text}
