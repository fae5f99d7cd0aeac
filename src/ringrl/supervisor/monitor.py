"""Monitoring a run: its events, its status file, its display and its stop criteria."""

import contextlib
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from ringrl.core.events import EventKind, RunEvent
from ringrl.protocol.episodes import EpisodeCounts, Episodes
from ringrl.protocol.messages import (
    ACTOR,
    EVALUATOR,
    GATEWAY,
    LEARNER,
    Evaluation,
    Notice,
    Progress,
    RemoteActor,
    RemoteLoss,
    RemoteReport,
    Saved,
)
from ringrl.reporting.console import Console
from ringrl.reporting.display import bottleneck, progress_line, progress_panel
from ringrl.reporting.sinks import Sinks
from ringrl.shm.weights import weights_memory_bytes
from ringrl.storage.policy_file import BEST_POLICY
from ringrl.storage.run_folder import RunFolder
from ringrl.supervisor.actor_reports import ActorReports
from ringrl.supervisor.plan.plan import Plan
from ringrl.supervisor.processes.footprint import Family, Footprint, MemoryMeter
from ringrl.supervisor.resume import Past
from ringrl.supervisor.scores import EvaluationScores, TrainingScores
from ringrl.supervisor.stored_calls import StoredCalls
from ringrl.supervisor.subscriber import Subscriber

METRICS_EVERY_S = 2.0
DISPLAY_EVERY_S = 0.5
_PROGRESS_PATIENCE_S = 1.0
_RATE_SAMPLES = 10
_RESTARTS_KEPT = 50
_SHORT_RING_FRACTION = 0.9
_ROLES = (ACTOR, LEARNER, EVALUATOR)


class Monitor:
    def __init__(self, plan: Plan, folder: RunFolder, console: Console, past: Past) -> None:
        self.plan = plan
        self._config = plan.run.config
        self._folder = folder
        self._console = console
        self._began_s: float = time.monotonic() - past.status.get("elapsed_s", 0.0)
        self._next_metrics_s = self._next_display_s = 0.0
        self._recent: deque[tuple[float, Progress]] = deque(maxlen=_RATE_SAMPLES)
        self._recent_overrides: deque[tuple[int, int]] = deque(maxlen=_RATE_SAMPLES)
        self._has_noted_short_ring = False

        self._meter = MemoryMeter()
        self._footprints: list[Footprint] = []
        weights_bytes = weights_memory_bytes(plan.run.weights) * (2 if self._config.serial else 1)
        self._shared_bytes = plan.memory.rings_bytes + weights_bytes
        self.memory_bytes = self._peak_bytes = self._shared_bytes + plan.memory.snapshot_bytes

        earlier = past.status.get
        self._restarts = deque(earlier("restarts", []), maxlen=_RESTARTS_KEPT)
        self._restart_counts = Counter({role: earlier(f"{role}_restarts", 0) for role in _ROLES})

        self.next_epoch = past.first_epoch(self._config.envs_per_actor)
        self.remote = RemoteReport([], rejected=0)
        self.actors = ActorReports(past.status)
        self._has_ended = False
        self.progress, counts = Progress(), EpisodeCounts()
        if note := past.checkpoint:
            self.progress = Progress(env_steps=note.env_steps, updates=note.updates)
            counts = EpisodeCounts(note.episodes, [*note.recent_returns])
        self._at_start = self.progress, counts.total
        self._recent_overrides.append((self.env_steps, self.actors.overridden_steps))
        self.training = TrainingScores(self._config, counts)
        self.evaluations = EvaluationScores(self._config, self.env_steps, folder.path / BEST_POLICY)
        self.subscriber = Subscriber(past.adjustments)
        self._calls = StoredCalls(folder)
        self.sinks = Sinks(self._config, folder, console, self.env_steps)
        self._write_status(self._metrics())
        self.store_adjustments()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._began_s

    @property
    def env_steps(self) -> int:
        return self.progress.env_steps

    @property
    def reached(self) -> str | None:
        """The stop criterion that has been met, by its flag's name, or "callback"."""
        if self.subscriber.wants_stop:
            return "callback"
        if self.training.has_reached_goal or self.evaluations.has_reached_goal:
            return "stop_return"
        if self.progress.reached:
            return self.progress.reached
        if (
            self._config.real_time
            and self.actors.newest.has_stopped
            and self.actors.newest.has_all_steps
        ):
            return "steps"  # The learner never gets there if any were dropped.
        if self._config.time is not None and self.elapsed_s >= self._config.time:
            return "time"
        return None

    def take_epoch(self) -> int:
        self.next_epoch += 1
        return self.next_epoch - 1

    def take(self, report: object) -> None:
        """Takes any message from the run's processes, except Progress."""
        match report:
            case Episodes():
                elapsed_s, episodes = self.elapsed_s, list(self.training.add(report))
                self.sinks.publish_episodes(elapsed_s, episodes)
                for env_steps, values in episodes if self.subscriber.wants_events else ():
                    self.subscriber.publish(RunEvent("episode", env_steps, elapsed_s, values))
            case Evaluation(env_steps, values, _, warning):
                self.evaluations.add(report)
                self._console.log(f"Evaluation at {env_steps:,} steps: {values['return']:.2f}")
                if warning:
                    self._console.warn(warning, once=True)
                self._publish("evaluation", env_steps, values)
            case Saved(env_steps, updates):
                self._publish("checkpoint", env_steps, {"updates": updates})
            case Notice(text, is_warning):
                (self._console.warn if is_warning else self._console.say)(text)
            case RemoteReport():
                self.remote = report
            case RemoteLoss(actor, reason):
                name = f"{ACTOR} {actor.slot} on {actor.host}"
                self._console.warn(f"Lost {name}: {reason}.")
                self.count_restart(name, ACTOR, f"was lost: {reason}.")

    def count_restart(self, name: str, role: str, reason: str) -> None:
        self._restart_counts[role] += 1
        env_steps = max(self.env_steps, self.training.env_steps)
        values = {"name": name, "role": role, "reason": reason}
        when = {"elapsed_s": round(self.elapsed_s, 3), "env_steps": env_steps}
        self._restarts.append(when | values)
        self._publish("restart", env_steps, values)
        if role == GATEWAY:  # the gateway's sessions ended with it
            lost, self.remote = self.remote.actors, RemoteReport([], self.remote.rejected)
            for actor in lost:
                self.take(RemoteLoss(actor, "the gateway ended"))

    def caveats(self) -> list[str]:
        """Returns warnings about what was cut short, skipped or never done since this start."""
        (first, first_episodes), config, caveats = self._at_start, self._config, []
        steps = self.env_steps - first.env_steps
        if steps and self.progress.updates == first.updates:
            caveats.append(
                f"No update was made in these {steps:,} steps, so nothing was learnt. Updates "
                f"begin once --learning-starts {config.learning_starts:,} transitions can be "
                f"sampled, and there are {self.progress.transitions:,}."
            )
        if steps and self.training.counts.total == first_episodes and self.plan.data.has_actors:
            caveats.append(
                f"No training episode ended in these {steps:,} steps, so they have no return. "
                "Train for longer, or end episodes with --max-episode-steps."
            )
        elif steps and not self.training.recent.returns() and self.plan.data.has_actors:
            caveats.append(
                "Some environments have yet to end an episode, so there is no mean return: it "
                "would count only the shortest episodes. Train for longer, or see episodes.csv."
            )
        caveats += self.evaluations.caveats(self.env_steps)
        caveats += self.actors.caveats()
        if dropped := self._dropped_messages():
            caveats.append(f"Messages that were malformed, and so were dropped: {dropped:,}.")
        return caveats

    def measure(self, families: list[Family], snapshot_bytes: int = 0) -> list[Footprint]:
        before = [footprint.family.pid for footprint in self._footprints]
        self._footprints = self._meter.measure(families)
        private_bytes = sum(footprint.private_bytes for footprint in self._footprints)
        self.memory_bytes = self._shared_bytes + snapshot_bytes + private_bytes
        self._peak_bytes = max(self._peak_bytes, self.memory_bytes)
        if before != [family.pid for family in families]:
            self._write_status(self._metrics())  # the status must not list a process that is gone
        return self._footprints

    def store_adjustments(self, *, at_once: bool = False) -> bool:
        """Writes callbacks' changes to disk, so that they survive a kill of the supervisor.
        Returns whether they may take effect: they are written, or the disk has refused them."""
        with self.surviving_a_full_disk():
            return self._calls.store(self.subscriber.adjustments, at_once=at_once)
        return True

    def tick(self, *, last: bool = False) -> None:
        self.store_adjustments(at_once=last)
        elapsed_s = self.elapsed_s
        # Metrics wait briefly for counts as new as the latest episode, to keep events in order.
        patience_s = _PROGRESS_PATIENCE_S if self.training.env_steps > self.env_steps else 0
        if elapsed_s < self._next_display_s + patience_s and not last:
            return
        self._next_display_s = elapsed_s + DISPLAY_EVERY_S
        if self.progress.is_serving:
            self._recent.append((elapsed_s, self.progress))
            self._recent_overrides.append((self.env_steps, self.actors.overridden_steps))
        metrics = self._metrics()
        if last or elapsed_s >= self._next_metrics_s:
            self._write_status(metrics)
            # Skipping lines lets a callback catch up even if it is slower than they come.
            if last or not self.subscriber.is_behind:
                self._next_metrics_s = elapsed_s + METRICS_EVERY_S
                with self.surviving_a_full_disk():
                    self._folder.append_metrics(metrics)
                self._publish("metrics", self.env_steps, metrics)
        self._note_short_ring()
        self._console.show_progress(
            progress_panel(
                metrics, self._config, self.plan.transitions, self.plan.memory.planned_bytes
            ),
            progress_line(metrics, self._config),
        )

    def finish(self, status: str, reached: str | None, error: str | None) -> dict[str, Any]:
        self._has_ended = True
        self.evaluations.read_best()
        self.tick(last=True)
        with self.surviving_a_full_disk():
            if forgotten := self._calls.forget_failed(self.subscriber.adjustments, error or ""):
                self._console.warn(forgotten)
        summary = self._summary() | {"status": status, "reached": reached, "error": error}
        with self.surviving_a_full_disk():
            self._folder.write_summary(summary)
        self.sinks.close(summary)
        return summary

    @contextlib.contextmanager
    def surviving_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._console.warn(f"{error} The run goes on, and writes again once it can.", once=True)

    def _publish(self, kind: EventKind, env_steps: int, values: dict[str, Any]) -> None:
        event = RunEvent(kind, env_steps, self.elapsed_s, values)
        self.sinks.publish(event)
        self.subscriber.publish(event)

    def _dropped_messages(self) -> int:
        return self.progress.dropped_messages + self.remote.rejected

    def _write_status(self, metrics: dict[str, Any]) -> None:
        rates = {key: metrics[key] for key in ("steps_per_s", "updates_per_s")}
        rates["bottleneck"] = bottleneck(metrics, self._config)
        processes = [
            {
                "role": footprint.family.role,
                "name": footprint.family.name,
                "pid": footprint.family.pid,
                "private_bytes": footprint.private_bytes,
            }
            for footprint in self._footprints
        ]
        with self.surviving_a_full_disk():
            self._folder.write_status(self._summary() | rates | {"processes": processes})

    def _summary(self) -> dict[str, Any]:
        return {
            "status": "running",
            "reached": None,
            "error": None,
            **self._counts(),
            "best_eval_return": self.evaluations.best_return,
            "best_eval_steps": self.evaluations.best_steps,
            "changed_settings": self.subscriber.adjustments.settings,
            **{f"{role}_restarts": self._restart_counts[role] for role in _ROLES},
            "restarts": list(self._restarts),
            "dropped_messages": self._dropped_messages(),
            "remote_actors": list(map(_as_stored, self.remote.actors)),
            "seeds_used": self.next_epoch * self._config.envs_per_actor,
            "memory": {
                "planned_bytes": self.plan.memory.planned_bytes,
                "peak_bytes": self._peak_bytes,
            },
        }

    def _metrics(self) -> dict[str, Any]:
        evaluation = self.evaluations.last
        return {
            **self._counts(),
            "time_s": round(time.time(), 3),
            "eval_return": evaluation.values["return"] if evaluation else None,
            "eval_steps": evaluation.env_steps if evaluation else None,
            "steps_per_s": self._rate("env_steps"),
            "updates_per_s": self._rate("updates"),
            "learner_idle": self._time_fraction("idle_s"),
            "learner_serving": self._time_fraction("serving_s"),
            "overridden_share": self._overridden_share(),
            "memory_bytes": self.memory_bytes,
            "private_bytes": {f.family.name: f.private_bytes for f in self._footprints},
            "remote_hosts": self._remote_hosts(),
            "trainer": self.progress.metrics,
        }

    def _remote_hosts(self) -> dict[str, dict[str, int]]:
        hosts: dict[str, Counter[str]] = {}
        for actor in self.remote.actors:
            sums = hosts.setdefault(actor.host, Counter())
            sums.update(
                actors=1, steps_per_s=round(actor.steps_per_s), private_bytes=actor.private_bytes
            )
        return {host: dict(sums) for host, sums in hosts.items()}

    def _counts(self) -> dict[str, Any]:
        progress, real_time = self.progress, self.actors.real_time(has_ended=self._has_ended)
        return {
            "elapsed_s": round(self.elapsed_s, 3),
            "env_steps": progress.env_steps,
            "updates": progress.updates,
            **self.training.summary(),
            "overridden_steps": self.actors.overridden_steps,
            **({"real_time": real_time} if self._config.real_time else {}),
            "replay": {
                "transitions": progress.transitions,
                "bytes_used": progress.bytes_used,
                "bytes_reserved": self.plan.memory.replay_bytes,
            },
        }

    def _rate(self, count: str, digits: int = 1) -> float | None:
        if len(self._recent) < 2:
            return None
        (then_s, then), (now_s, now) = self._recent[0], self._recent[-1]
        change: float = getattr(now, count) - getattr(then, count)
        return round(max(change, 0) / (now_s - then_s), digits)

    def _overridden_share(self) -> float | None:
        """The fraction of recent steps that were overridden, or None if none ever was."""
        (steps_then, then), (steps, now) = self._recent_overrides[0], self._recent_overrides[-1]
        if not now or steps <= steps_then:
            return None
        return round(min((now - then) / (steps - steps_then), 1.0), 4)

    def _time_fraction(self, seconds: str) -> float | None:
        """Returns the fraction of recent time that went to the Progress field `seconds`. Time is
        reported in lumps, which can exceed the window, so the fraction is capped at 1."""
        fraction = self._rate(seconds, digits=3)
        return fraction and min(fraction, 1.0)

    def _note_short_ring(self) -> None:
        held, planned = self.progress.transitions, self.plan.transitions
        is_short = self.progress.out_of_blocks and held < _SHORT_RING_FRACTION * planned
        if is_short and not self._has_noted_short_ring:
            self._has_noted_short_ring = True
            self._console.warn(
                f"The ring is full at {held:,} transitions, not the {planned:,} planned: they take "
                "more room than in the probe. It does not grow; --replay-memory gives it more."
            )


def _as_stored(actor: RemoteActor) -> dict[str, Any]:
    """The released format calls a slot a seat."""
    return {"seat" if key == "slot" else key: value for key, value in asdict(actor).items()}
