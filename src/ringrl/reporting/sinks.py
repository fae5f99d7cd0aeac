"""Writing a run's events to the CSV files, TensorBoard and the trackers.

No failure here stops a run. A failed write gives one warning, and is tried again later.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ringrl.core.config import RunConfig
from ringrl.core.errors import RefusedError
from ringrl.core.events import RunEvent
from ringrl.core.quantities import format_size
from ringrl.core.system.files import WriteError, writing
from ringrl.reporting.console import Console
from ringrl.reporting.curves import EpisodeMeans, evaluation_scalars, metrics_scalars
from ringrl.reporting.trackers import Tracker, close_trackers
from ringrl.storage.csv_table import Row, TableWriter
from ringrl.storage.history import FILES, flattened, history_rows
from ringrl.storage.run_folder import RunFolder
from ringrl.storage.tensorboard import Scalars, append_events, write_events

_FLUSH_EVERY_EPISODES = 10_000
_TENSORBOARD_GROWTH_BYTES = 8 << 20
_SLOW_TO_READ_BYTES = 2 << 20


class Sinks:
    def __init__(
        self, config: RunConfig, folder: RunFolder, console: Console, env_steps: int
    ) -> None:
        """`env_steps` is the step at which the run starts or resumes. Stored episodes after that
        step are dropped, as they are from the run's counts. Evaluations and the best policy
        stay."""
        self._folder = folder
        self._console = console
        self._episodes = TableWriter(folder.path / FILES["episodes"], self._warn)
        self._evaluations = TableWriter(folder.path / FILES["evaluations"], self._warn)
        self._episode_means = EpisodeMeans()
        self._points: list[Scalars] = []
        self._events: Path | None = None
        self._most_event_bytes = 0
        self.trackers = [Tracker(name, folder.path, console) for name in sorted(set(config.track))]

        with contextlib.suppress(OSError):
            if (size := self._episodes.path.stat().st_size) >= _SLOW_TO_READ_BYTES:
                console.say(f"Reading the run's {format_size(size)} of earlier episodes.")
        with self._surviving(FILES["episodes"]):
            self._episodes.resume(env_steps)
        with self._surviving(FILES["evaluations"]):
            if self._evaluations.path.exists():
                self._evaluations.resume()
            else:  # older runs stored their evaluations only in the metrics
                for row in history_rows(folder.path, "evaluations", self._warn):
                    values = {"return": row["return"]}
                    self._evaluations.add(int(row["env_steps"]), row["elapsed_s"], values)
        self._flush()

    def publish(self, event: RunEvent) -> None:
        """Writes an event. A metrics event must already be in `metrics.jsonl`."""
        elapsed_s, scalars = round(event.elapsed_s, 3), {}
        if event.kind == "episode":
            self.publish_episodes(elapsed_s, [(event.env_steps, event.values)])
            return
        if event.kind == "evaluation":
            row = self._evaluations.add(event.env_steps, elapsed_s, event.values)
            scalars = evaluation_scalars(row)
        elif event.kind == "metrics":
            scalars = metrics_scalars(dict(flattened(event.values)))
        if scalars:
            self._points.append(Scalars(event.env_steps, time.time(), scalars))
        self._flush()

    def publish_episodes(self, elapsed_s: float, episodes: Sequence[tuple[int, Row]]) -> None:
        """Writes episodes, each given as its step and its values."""
        before = self._episodes.last_number
        self._episodes.extend(round(elapsed_s, 3), episodes)
        for number, (env_steps, values) in enumerate(episodes, before + 1):
            if scalars := self._episode_means.add(number, values):
                self._points.append(Scalars(env_steps, time.time(), scalars))
        if before // _FLUSH_EVERY_EPISODES != self._episodes.last_number // _FLUSH_EVERY_EPISODES:
            self._flush()

    def close(self, summary: dict[str, Any]) -> None:
        self._flush()
        close_trackers(self.trackers, summary)

    def _flush(self) -> None:
        for table in (self._episodes, self._evaluations):
            with self._surviving(table.path.name):
                table.flush()
        points, self._points = self._points, []
        for tracker in self.trackers:
            tracker.send(points)
        with self._surviving("events.out"):
            # The events file is rebuilt from the other files whenever it has grown too much or a
            # write has failed. So it is as bounded and as complete as they are.
            events, self._events = self._events, None
            if events is None or append_events(events, points) > self._most_event_bytes:
                events = write_events(self._folder.path, self._stored_points())
                self._most_event_bytes = events.stat().st_size + _TENSORBOARD_GROWTH_BYTES
            self._events = events

    def _stored_points(self) -> Iterator[Scalars]:
        began_s, means = time.time(), EpisodeMeans()
        curves: dict[str, Callable[[Row], dict[str, float] | None]] = {
            "metrics": metrics_scalars,
            "evaluations": evaluation_scalars,
            "episodes": lambda row: means.add(row["number"], row),
        }
        for kind, scalars_of in curves.items():
            with self._surviving(FILES[kind]):
                for row in history_rows(self._folder.path, kind, self._warn):
                    elapsed_s = row.get("elapsed_s", 0)
                    began_s = row.get("time_s", began_s + elapsed_s) - elapsed_s
                    if scalars := scalars_of(row):
                        yield Scalars(int(row["env_steps"]), began_s + elapsed_s, scalars)

    @contextlib.contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        try:
            with writing(self._folder.path / name):
                yield
        except RefusedError as error:
            self._warn(str(error))
        except WriteError as error:
            self._warn(f"{error} The run goes on, and writes again once it can.")

    def _warn(self, text: str) -> None:
        self._console.warn(text, once=True)
