"""Defaults for actors that run more environments than an agent's presets were tuned with.

At a fixed replay ratio, a wider actor's episodes span more updates, until a run ends before its
first episode does. So a wide run takes more steps for each update, and everything that counts steps
is stretched by the same factor. It then makes the same updates as a narrow run, on fresher data.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ringrl.core.run_defaults import RunDefaults
from ringrl.core.schedules import stretched
from ringrl.core.specs import ReplaySpec
from ringrl.supervisor.jobs import ProbeActor
from ringrl.supervisor.plan.actor_sizing import QUICK_UPDATE_S

NARROW_ENVS = 8
_MOST_STEPS_PER_UPDATE = 256
"""Even with an instant simulator, an actor needs about an update's time for this many steps."""
_LEAST_NARROW_STEPS = 50_000
"""A run with `--steps` keeps at least the updates of a narrow run of this length."""
_STEPS_PER_STREAM, _HEAVY_STEPS_PER_STREAM = 1024, 128
"""Environments that start together stay in step, so the ring should span an episode of each."""
_LARGEST_BATCH = 2048
"""A larger batch leaves a CPU's cache, and so is no quicker for each step."""
_COUNTING_STEPS = ("epsilon_steps", "random_steps")


@dataclass(frozen=True)
class Width:
    job: ProbeActor
    envs: int
    """The environments of one actor."""
    agents: int
    step_s: float
    """The time in which all of an actor's environments take a step."""

    def defaults(
        self, narrow: RunDefaults, replay: ReplaySpec, may_stretch: bool
    ) -> tuple[RunDefaults, int]:
        """Returns the defaults for this width, and the factor by which they stretch the run."""
        if self.envs <= NARROW_ENVS or self.job.dataset:
            return narrow, 1
        streams = (self.job.max_actors + self.job.remote_actors) * self.envs * self.agents
        each = _HEAVY_STEPS_PER_STREAM if narrow.heavy_update else _STEPS_PER_STREAM
        least = streams * max(each, 4 * replay.window)
        wide = replace(narrow, replay_capacity=max(narrow.replay_capacity, least))
        if not may_stretch:
            return wide, 1
        factor = self._factor(narrow)
        if replay.is_on_policy:
            # A rollout has a window of each stream. Its batches grow with it, and it gets half of
            # the epochs if the simulator is fast enough to wait for the learner.
            epochs = narrow.samples_per_insert / min(factor, 2)
            rollout = replay.rollout_steps(narrow.batch_size, self.envs * self.agents)
            factor = _power_of_two(rollout / replay.rollout_steps(narrow.batch_size, 1))
            batch_size = min(narrow.batch_size * factor, max(narrow.batch_size, _LARGEST_BATCH))
            wide = replace(wide, batch_size=batch_size, samples_per_insert=epochs)
        else:
            wide = replace(wide, samples_per_insert=narrow.samples_per_insert / factor)
        counts = ("learning_starts", "steps", "eval_every")
        return replace(wide, **{name: factor * getattr(wide, name) for name in counts}), factor

    def _factor(self, narrow: RunDefaults) -> int:
        job, actors = self.job, max(self.job.actors, 1)
        steps_per_update: float = _MOST_STEPS_PER_UPDATE
        if not job.serial:  # a serial run must not depend on the clock
            # Lowering the ratio further would only leave the learner waiting for the simulator.
            steps_per_s = actors * self.envs * self.agents / max(self.step_s, 1e-9)
            steps_per_update = min(actors * steps_per_update, steps_per_s * QUICK_UPDATE_S)
        return _power_of_two(
            min(
                actors * self.envs / NARROW_ENVS,
                steps_per_update * narrow.samples_per_insert / narrow.batch_size,
                (job.steps or math.inf) / _LEAST_NARROW_STEPS,
            )
        )


def stretched_settings(settings: Mapping[str, Any], factor: int) -> dict[str, Any]:
    """Returns those of an agent's settings that count steps, multiplied by `factor`."""
    counts = {name: factor * settings[name] for name in _COUNTING_STEPS if name in settings}
    return counts | stretched(settings, factor) if factor > 1 else {}


def _power_of_two(most: float) -> int:
    return 1 << max(math.floor(math.log2(most)), 0)
