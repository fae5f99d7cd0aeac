"""Following a run: its metrics, its display, when to evaluate, and when it is done."""

import os
import time
from collections import deque
from typing import Any

from ringrl.launcher.console import Console
from ringrl.launcher.display import progress_line, progress_panel
from ringrl.launcher.plan import Plan
from ringrl.launcher.process_tree import tree_bytes
from ringrl.launcher.run_folder import RunFolder
from ringrl.protocol.messages import Evaluation, Progress
from ringrl.shm.weights import weights_memory_bytes

METRICS_EVERY_S = 2.0
DISPLAY_EVERY_S = 0.5
_RATE_SAMPLES = 10
_WORTH_A_NOTE = 0.9


class Monitor:
    def __init__(self, plan: Plan, folder: RunFolder, console: Console) -> None:
        self._plan = plan
        self._config = plan.run.config
        self._folder = folder
        self._console = console
        self._began_s = time.monotonic()
        self._next_metrics_s = self._next_display_s = 0.0
        self._next_evaluation_steps = self._config.eval_every
        self._recent: deque[tuple[float, Progress]] = deque(maxlen=_RATE_SAMPLES)
        self._shared_bytes = plan.memory.replay_bytes + weights_memory_bytes(plan.run.weights)
        self._memory_bytes = self._peak_bytes = 0
        self._noted_short_ring = False
        self._last_evaluation: Evaluation | None = None
        self._best_evaluation: Evaluation | None = None

        self.progress = Progress()
        self.actor_pids: list[int] = []
        """Those of other commands too, which are no descendants of this process."""

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._began_s

    @property
    def reached(self) -> str | None:
        """The stop criterion that has been met, by its flag's name."""
        config, best = self._config, self._best_evaluation
        if best and config.stop_return is not None and best.mean_return >= config.stop_return:
            return "stop_return"
        if self.progress.reached:
            return self.progress.reached
        if config.time is not None and self.elapsed_s >= config.time:
            return "time"
        return None

    def begin_evaluation(self, env_steps: int, updates: int) -> bool:
        """True if one is due. Those that a slow evaluator missed are skipped."""
        every = self._config.eval_every
        if not every or not updates or env_steps < self._next_evaluation_steps:
            return False
        self._next_evaluation_steps = (env_steps // every + 1) * every
        return True

    def take_evaluation(self, evaluation: Evaluation) -> None:
        self._last_evaluation = evaluation
        best = self._best_evaluation
        if best is None or evaluation.mean_return >= best.mean_return:
            self._best_evaluation = evaluation
        self._console.log(
            f"Evaluation at {evaluation.env_steps:,} steps: {evaluation.mean_return:.2f}"
        )

    def tick(self, *, last: bool = False) -> None:
        elapsed_s = self.elapsed_s
        if elapsed_s < self._next_display_s and not last:
            return
        self._next_display_s = elapsed_s + DISPLAY_EVERY_S
        self._recent.append((elapsed_s, self.progress))
        is_line_due = last or elapsed_s >= self._next_metrics_s
        if is_line_due:
            self._next_metrics_s = elapsed_s + METRICS_EVERY_S
            self.measure_memory()
        metrics = self._metrics(elapsed_s)
        if is_line_due:
            self._folder.append_metrics(metrics)
        self._note_short_ring()
        self._console.show_progress(progress_panel(metrics, self._plan), progress_line(metrics))

    def measure_memory(self) -> None:
        self._memory_bytes = self._shared_bytes + tree_bytes(os.getpid(), *self.actor_pids)
        self._peak_bytes = max(self._peak_bytes, self._memory_bytes)

    def summary(self) -> dict[str, Any]:
        progress, best = self.progress, self._best_evaluation
        return {
            "env_steps": progress.env_steps,
            "updates": progress.updates,
            "episodes": progress.episodes,
            "mean_return": progress.mean_return,
            "best_eval_return": best.mean_return if best else None,
            "best_eval_steps": best.env_steps if best else None,
            "elapsed_s": round(self.elapsed_s, 3),
            "actor_restarts": 0,
            "learner_restarts": 0,
            "dropped_messages": progress.dropped_messages,
            "replay": self._replay(),
            "memory": {
                "planned_bytes": self._plan.memory.planned_bytes,
                "peak_bytes": self._peak_bytes,
            },
        }

    def _metrics(self, elapsed_s: float) -> dict[str, Any]:
        progress, evaluation = self.progress, self._last_evaluation
        then_s, then = self._recent[0]
        span_s = elapsed_s - then_s
        return {
            "elapsed_s": round(elapsed_s, 3),
            "env_steps": progress.env_steps,
            "updates": progress.updates,
            "episodes": progress.episodes,
            "mean_return": progress.mean_return,
            "eval_return": evaluation.mean_return if evaluation else None,
            "eval_steps": evaluation.env_steps if evaluation else None,
            "steps_per_s": round((progress.env_steps - then.env_steps) / span_s, 1)
            if span_s
            else None,
            "updates_per_s": round((progress.updates - then.updates) / span_s, 1)
            if span_s
            else None,
            "memory_bytes": self._memory_bytes,
            "replay": self._replay(),
            "trainer": progress.metrics,
        }

    def _replay(self) -> dict[str, int]:
        return {
            "transitions": self.progress.transitions,
            "bytes_used": self.progress.bytes_used,
            "bytes_reserved": self._plan.memory.replay_bytes,
        }

    def _note_short_ring(self) -> None:
        held, planned = self.progress.transitions, self._plan.transitions
        is_short = self.progress.out_of_blocks and held < _WORTH_A_NOTE * planned
        if is_short and not self._noted_short_ring:
            self._noted_short_ring = True
            self._console.say(
                f"The ring is full at {held:,} transitions, not the {planned:,} planned: they take "
                "more room than in the probe. It does not grow; --replay-memory gives it more."
            )
