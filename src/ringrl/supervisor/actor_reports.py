"""A run's totals of overridden and dropped steps, and its robot's step times."""

from collections.abc import Iterable, Mapping
from typing import Any

from ringrl.protocol.actor_report import ActorReport, StepTimes

_LARGEST_ADDED_FRACTION = 0.25


class ActorReports:
    def __init__(self, earlier_status: Mapping[str, Any]) -> None:
        self._earlier = earlier_status
        self._reports: dict[int, ActorReport] = {}

    @property
    def newest(self) -> ActorReport:
        """The report of the actor that started last, which in a real-time run is the robot."""
        return self._reports[max(self._reports)] if self._reports else ActorReport(actor=0)

    @property
    def overridden_steps(self) -> int:
        since = sum(report.overridden_steps for report in self._reports.values())
        return int(self._earlier.get("overridden_steps", 0)) + since

    def has_stopped(self, epoch: int) -> bool:
        """A robot that has just joined has no report yet, and the one before it does not count."""
        return self.newest.epoch == epoch and self.newest.has_stopped

    def take(self, reports: Iterable[ActorReport]) -> None:
        self._reports |= {report.actor: report for report in reports}

    def real_time(self, *, has_ended: bool = False) -> dict[str, Any]:
        """Steps that still wait in an actor are lost when that actor or the run ends."""
        robot, earlier = self.newest, self._earlier.get("real_time") or {}
        times, waiting = robot.times or StepTimes(), 0 if has_ended else robot.waiting_steps
        missing = sum(each.dropped_steps + each.waiting_steps for each in self._reports.values())
        missing += earlier.get("dropped_steps", 0) + earlier.get("waiting_steps", 0)
        return {
            **{
                f"{name}_ms": round(1000 * getattr(times, f"{name}_s"), 3)
                for name in ("period", "worst_period", "added", "worst_added", "worst_added_cpu")
            },
            "has_priority": times.has_priority,
            "waiting_steps": waiting,
            "dropped_steps": missing - waiting,
        }

    def caveats(self) -> list[str]:
        caveats, times = [], self.newest.times
        if dropped := self.real_time(has_ended=True)["dropped_steps"]:
            caveats.append(
                f"{dropped:,} of the robot's steps were dropped before they reached the replay "
                "buffer. A larger --actor-buffer bridges a longer wait for the learner."
            )
        if times and times.worst_added_s > (most_s := _LARGEST_ADDED_FRACTION * times.period_s) > 0:
            cause = "Use a smaller network or a longer period."
            if times.worst_added_cpu_s <= most_s:
                cause = "The system ran other work meanwhile; see docs/robots.md."
            caveats.append(
                f"The robot once waited {1000 * times.worst_added_s:.3g} ms for its next action, "
                f"in a period of {1000 * times.period_s:.3g} ms. {cause}"
            )
        return caveats
