"""Hindsight experience replay (Andrychowicz et al. 2017), applied to each batch as it is drawn.

A window reaches `her_horizon` steps ahead, so it holds goals that its episode achieved later. One
of them replaces the original goal, and the window is then shortened to `n_step` steps.
"""

from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch

from ringrl.agents.parts.settings import AgentSettings
from ringrl.core.batch import Batch
from ringrl.core.errors import RefusedError
from ringrl.core.spaces import Array, map_parts
from ringrl.core.specs import ACHIEVED, DESIRED, EnvSpec
from ringrl.core.transfers import download, upload


class Rules(Protocol):
    """The part of a goal environment that hindsight replay needs."""

    def relabel(
        self, achieved: Array, given: Array, new: Array, paid: Array, terminated: Array
    ) -> tuple[Array, Array]:
        """The rewards and terminations that N steps would have had with the new goals."""

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Calls a method of the environment, which may change its rules."""


def require_goals(env: EnvSpec) -> None:
    achieved, desired = map(env.observation.parts.get, (ACHIEVED, DESIRED))
    if not (achieved and desired) or achieved.parts or achieved.shape != desired.shape:
        raise RefusedError(
            f"--set her needs a Dict observation whose {ACHIEVED} and {DESIRED} are arrays of one "
            f"shape, but it is {env.observation}."
        )
    if env.action_repeat > 1:
        raise RefusedError(
            "--set her cannot go with --action-repeat: a new goal changes the reward of each "
            "repeated step, and replay has only the last step's achieved goal. Leave one out."
        )
    if env.frame_stack > 1:
        raise RefusedError(
            "--set her cannot go with --frame-stack: each frame would need its own goal. Stack "
            "only the other parts, in a wrapper."
        )


class Hindsight:
    def __init__(self, agent: AgentSettings, rules: Rules) -> None:
        self._agent, self.rules = agent, rules
        self._cut: tuple[Batch, Batch] | None = None

    def __call__(self, batch: Batch) -> Batch:
        """Relabels the batch in place. It returns the same views each time, as capturing needs."""
        if self._cut is None or self._cut[0] is not batch:
            self._cut = batch, _first_steps(batch, self._agent.n_step)
        short = self._cut[1]
        # The environment's rules take numpy arrays. On a CPU, these share the batch's memory.
        changed = short.frames[DESIRED], short.rewards, batch.steps, batch.terminated
        achieved, *arrays = download([batch.frames[ACHIEVED], *changed])
        self._relabel(achieved, *arrays)
        if not batch.steps.is_cpu:
            for tensor, array in zip(changed, arrays, strict=True):
                tensor.copy_(upload(torch.from_numpy(array), tensor.device))
        return short

    def _relabel(
        self, achieved: Array, desired: Array, rewards: Array, steps: Array, terminated: Array
    ) -> None:
        agent, n = self._agent, self._agent.n_step
        draws = torch.rand(2, len(steps)).numpy()
        rows = np.flatnonzero(draws[0] * (agent.her_goals + 1) >= 1)
        ahead = steps[rows]
        if agent.her == "future":
            ahead = np.minimum((draws[1, rows] * ahead).astype(int) + 1, ahead)
        goals = achieved[rows, ahead].astype(desired.dtype)
        terminated &= steps <= n
        np.minimum(steps, n, out=steps)
        if not len(rows):
            return

        places, counts = np.arange(n), steps[rows]
        happened = places < counts[:, None]
        reached, given = (each[rows, 1 : 1 + n][happened] for each in (achieved, desired))
        paid, ends = rewards[rows], (places == counts[:, None] - 1) & terminated[rows, None]
        paid[happened], ends[happened] = self.rules.relabel(
            reached, given, goals.repeat(counts, 0), paid[happened], ends[happened]
        )
        terminated[rows] = ends.any(1)
        steps[rows] = np.where(ends, places + 1, counts[:, None]).min(1)
        rewards[rows] = paid * (places < steps[rows, None])
        desired[rows] = goals[:, None]


def _first_steps(batch: Batch, n: int) -> Batch:
    return replace(
        batch,
        frames=map_parts(lambda frames: frames[:, : 1 + n], batch.frames),
        actions=batch.actions[:, :n],
        rewards=batch.rewards[:, :n],
        action_masks=None if batch.action_masks is None else batch.action_masks[:, : 1 + n],
    )
