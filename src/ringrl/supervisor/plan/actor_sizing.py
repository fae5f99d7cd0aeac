"""Choosing how many environments an actor runs, and how many actors are of use."""

import math

from ringrl.core.config import FREE
from ringrl.core.errors import RefusedError
from ringrl.core.run_defaults import RunDefaults
from ringrl.core.specs import EnvSpec, ReplaySpec
from ringrl.supervisor.jobs import ActorSizing, ProbeActor

_SLOW_STEP_S = 0.01
"""Beside a step this long, batched inference saves nothing, and each copy may take much memory."""
QUICK_UPDATE_S = 0.001
_COSTLY_STEP_S = 15e-6
"""A step this long takes several times as long as a small network's epochs over it."""


def leaves_learner_idle(env: EnvSpec, replay: ReplaySpec, step_s: float) -> bool:
    """`step_s` is the time of one stream's step."""
    has_cnn = env.observation.has_image or env.observation.has_grid
    return replay.is_on_policy and not has_cnn and step_s > _COSTLY_STEP_S


def size_actors(
    job: ProbeActor, defaults: RunDefaults, step_s: float, vector_envs: int | None = None
) -> ActorSizing:
    """`step_s` is the time of one environment's step. `vector_envs` is the width of the user's
    vector environment, if the environment is one."""
    envs = job.envs_per_actor
    if vector_envs is not None:
        if job.is_width_given and envs != vector_envs:
            raise RefusedError(
                f"--envs-per-actor is {envs}, but each actor makes one vector environment, and "
                f"that has {vector_envs}. Leave the flag out."
            )
        return ActorSizing(vector_envs)
    if job.is_width_given:
        return ActorSizing(envs)
    if step_s > _SLOW_STEP_S and not job.serial:  # a serial run must not depend on the clock
        envs = 1
    ratio = job.samples_per_insert or defaults.samples_per_insert
    if not defaults.few_envs or ratio == FREE or job.listen:
        return ActorSizing(envs)
    # An actor gets one environment for each step between two updates, and there are enough
    # actors to take those steps in the time of a fast update.
    steps_per_update = (job.batch_size or defaults.batch_size) / ratio
    actors = max(math.ceil(steps_per_update * step_s / QUICK_UPDATE_S), 1)
    return ActorSizing(min(math.ceil(steps_per_update), envs), actors)
