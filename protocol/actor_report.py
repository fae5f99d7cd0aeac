"""What an actor tells the supervisor beside its rows: overridden steps, and a robot's step times.

A report travels in commits, and then in the learner's progress. It holds totals since the actor
started, so losing or repeating one does no harm.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class StepTimes:
    """A period runs from the start of a step to the start of the next in the same episode. Added
    time runs from the return of any step or reset to the next call, and is ringrl's part."""

    period_s: float = 0.0
    worst_period_s: float = 0.0
    added_s: float = 0.0
    worst_added_s: float = 0.0
    worst_added_cpu_s: float = 0.0
    """This leaves out the time in which the system ran other work."""
    has_priority: bool = False


@dataclass(frozen=True, kw_only=True)
class ActorReport:
    actor: int
    """The actor's first epoch. A remote robot gets a new epoch if it must join again."""
    epoch: int = 0
    """The epoch of the commit that carried the report. The learner fills it in."""
    overridden_steps: int = 0
    waiting_steps: int = 0
    dropped_steps: int = 0
    times: StepTimes | None = None
    has_all_steps: bool = False
    """Whether a robot has taken the run's `--steps`, though some may have been dropped."""
    has_stopped: bool = False
    """Whether a robot has taken its last step, and the rows of all its steps precede the report."""
