"""Reads the action that really ran from a step's `info`, where a person or a filter replaced it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ringrl.core.errors import RingrlError
from ringrl.core.spaces import Array, part_name, pick
from ringrl.core.specs import EnvSpec

_INTERVENTION, _TELEOPERATION = "intervene_action", "teleop_action"
EXECUTED_KEYS = dict.fromkeys(("executed_action", _INTERVENTION, _TELEOPERATION)).keys()
"""The keys of ringrl, HIL-SERL and gym-hil, in order of precedence."""
_ROUNDING = 1e-5
"""Two actions are the same if they differ by less than this fraction of their range."""


def overriding_action(info: Mapping[str, Any], chosen: Array, env: EnvSpec) -> Array | None:
    """Returns the action that ran in place of `chosen`, or None if the step was the policy's own.
    Both actions are in the policy's form."""
    given = [key for key in EXECUTED_KEYS if info.get(key) is not None]
    is_teleoperated = _TELEOPERATION in given and bool(info.get("is_intervention"))
    if not given or (given[0] == _TELEOPERATION and not is_teleoperated):
        return None
    executed = env.policy_actions(_checked(given[0], info[given[0]], env))[0]
    if not (_INTERVENTION in given or is_teleoperated):
        commanded = env.policy_actions(env.env_actions(chosen[None]))[0]
        if np.abs(executed - commanded).max() <= 2 * _ROUNDING:
            return None
    space = env.policy_action
    return np.asarray(executed).clip(*space.bounds()).astype(space.dtype)


def _checked(key: str, action: Any, env: EnvSpec) -> Array:
    """Returns the action as an array of one stored value, and refuses one outside the space."""
    stored = np.zeros(1, env.action.stored)
    for path, leaf in env.action.leaves():
        name, (low, high) = part_name(path, f"info[{key!r}]"), leaf.bounds()
        try:
            part = pick(action, path)
            values = np.asarray(part.detach().cpu() if hasattr(part, "detach") else part, float)
            values = values.reshape(leaf.shape)
        except (LookupError, TypeError, ValueError):
            raise RingrlError(
                f"The environment's {name} must be an action of the space {leaf}, with "
                f"{math.prod(leaf.shape)} numbers, but it gave {action!r:.100}."
            ) from None
        is_float = low.dtype.kind == "f"
        slack = _ROUNDING * (high.astype(float) - low) if is_float else 0
        is_inside = ((low - slack <= values) & (values <= high + slack)).all()
        if not is_inside or not (is_float or (values % 1 == 0).all()):
            raise RingrlError(
                f"The environment's {name} is {values.tolist()}, which is not in its action space, "
                f"from {low.tolist()} to {high.tolist()}. Give the action as it ran, after any "
                "clipping, in the units that step() takes."
            )
        pick(stored, path)[0] = values
    return stored
