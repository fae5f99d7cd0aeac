"""Settings that move with the run's steps: `linear:START:END`, or `linear:START:END:STEPS`.

A number or a schedule may be followed by `,cooldown`, which lowers it towards 0 as the run ends.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from ringrl.core.errors import RefusedError
from ringrl.core.quantities import parse_count, parse_number

_SCHEDULED_SETTINGS = ("lr", "gamma", "importance_exponent", "beta", "epsilon")
_COOLDOWN = ",cooldown"
_COOLING_FRACTION = 0.5
"""A cooldown lasts for this final fraction of the run."""
_COLDEST = 0.005
"""The factor at which a cooldown ends."""


class Schedule(NamedTuple):
    """A value that moves linearly from `start` to `end`, and then stays there."""

    start: float
    end: float
    steps: int | None = None
    """The line's length. None stands for the run's steps, which `over_steps` fills in."""
    cold_at: int | None = None
    """The step at which a cooldown ends. A run with no limit on its steps has none."""

    @classmethod
    def parse(cls, name: str, value: float | str) -> Self:
        course, _, last_step = str(value).replace(" ", "").partition(_COOLDOWN)
        try:
            cold_at = parse_count(last_step.partition(":")[2]) if last_step else None
            match course.split(":"):
                case [constant]:
                    return cls(parse_number(constant), parse_number(constant), None, cold_at)
                case ["linear", start, end]:
                    return cls(parse_number(start), parse_number(end), None, cold_at)
                case ["linear", start, end, steps]:
                    return cls(parse_number(start), parse_number(end), parse_count(steps), cold_at)
        except ValueError:
            pass
        raise RefusedError(
            f"--set {name} got {value!r}, but takes a number or a schedule: linear:START:END over "
            "the run's steps, or linear:START:END:STEPS, such as linear:3e-4:0:100k. Each may "
            f"be followed by {_COOLDOWN}."
        )

    @property
    def is_constant(self) -> bool:
        return self.start == self.end and self.cold_at is None

    def at(self, env_steps: int) -> float:
        done = 0 if self.steps is None else min(env_steps / self.steps, 1)
        return ((1 - done) * self.start + done * self.end) * self.cooldown_factor(env_steps)

    def cooldown_factor(self, env_steps: int) -> float:
        """The factor by which a cooldown lowers the value. It falls quadratically, which leaves
        many small updates in which the noise of earlier ones can average out."""
        if self.cold_at is None:
            return 1.0
        left = (1 - env_steps / self.cold_at) / _COOLING_FRACTION
        return max(min(max(left, 0), 1) ** 2, _COLDEST)


def stretched(settings: Mapping[str, Any], factor: int) -> dict[str, str]:
    """Returns the schedules that have a length of their own, with `factor` times that length."""
    longer = {}
    for name in _SCHEDULED_SETTINGS:
        course, cooldown, _ = str(settings.get(name)).replace(" ", "").partition(_COOLDOWN)
        if course.startswith("linear:") and (steps := Schedule.parse(name, course).steps):
            longer[name] = f"{course.rpartition(':')[0]}:{factor * steps}{cooldown}"
    return longer


def over_steps(settings: Mapping[str, Any], run_steps: int | None) -> dict[str, Any]:
    """Writes the run's steps into each schedule that has no length of its own.

    A stored schedule then keeps its slope when the run is resumed with more steps. Only its
    cooldown moves to the new end."""
    settings = dict(settings)
    for name in _SCHEDULED_SETTINGS:
        course, cooldown, _ = str(settings.get(name)).replace(" ", "").partition(_COOLDOWN)
        if course.startswith("linear:") and Schedule.parse(name, course).steps is None:
            if run_steps is None:
                raise RefusedError(
                    f"--set {name}={course} runs over the run's steps, but this run has no limit "
                    f"on them. Pass --steps, or give the schedule its own, such as {course}:100k."
                )
            settings[name] = course = f"{course}:{run_steps}"
        if cooldown:
            settings[name] = course + cooldown + (f":{run_steps}" if run_steps else "")
    return settings
