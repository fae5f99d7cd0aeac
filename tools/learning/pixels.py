"""dm_control's tasks as a camera shows them, which is how DrQ-v2 (Yarats et al. 2022) saw them.

Without a GPU or a display, install OSMesa and set `MUJOCO_GL=osmesa`.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from ringrl.core.spaces import Array
from tools.learning.tasks import Step

_SIDE = 84


class FromPixels(gymnasium.Env[Array, Array]):
    """`draw_every` should be the run's `--action-repeat`, since the pictures between two actions
    are never seen. Shadows and anti-aliasing are off: on a CPU they take 80% of the time."""

    def __init__(self, task: str, draw_every: int = 1) -> None:
        from dm_control import suite

        self._env, self._draw_every, self._steps = suite.load(*task.split("-")), draw_every, 0
        visuals = self._env.physics.model.vis
        visuals.quality.shadowsize = visuals.quality.offsamples = 0
        visuals.global_.offwidth = visuals.global_.offheight = _SIDE
        self.observation_space = spaces.Box(0, 255, (_SIDE, _SIDE, 3), np.uint8)
        self.action_space = spaces.Box(-1, 1, self._env.action_spec().shape, np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self._env.task.random.seed(seed)
        self._env.reset()
        self._steps = 0
        return self._picture(), {}

    def step(self, action: Array) -> Step:
        step = self._env.step(action)
        self._steps += 1
        return self._picture(), float(step.reward), False, step.last(), {}

    def close(self) -> None:
        self._env.physics.free()

    def _picture(self) -> Array:
        if self._steps % self._draw_every == 0:
            self._drawn: Array = self._env.physics.render(_SIDE, _SIDE, camera_id=0)
        return self._drawn.copy()
