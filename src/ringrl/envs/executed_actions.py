"""Reads the action that really ran from a step's `info`, where a person or a filter replaced it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ringrl.core.actions import ActionLeaf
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
    coding, executed = env.action_coding, np.empty(1, env.action.stored)
    for leaf in coding.leaves:
        pick(executed, leaf.path).flat = _checked(given[0], info[given[0]], leaf)
    if not (_INTERVENTION in given or is_teleoperated):
        commanded = coding.for_env(chosen[None])
        if all(_is_same(executed, commanded, leaf) for leaf in coding.leaves):
            return None
    action: Array = coding.for_policy(executed).astype(chosen.dtype)[0]
    return action


# These two work on lists. Between a robot's steps the caches are cold, and NumPy is then slower.


def _checked(key: str, action: Any, leaf: ActionLeaf) -> list[float]:
    """Returns one part's values without rounding errors at its bounds. Refuses any outside them."""
    lows, highs = leaf.low.ravel().tolist(), leaf.high.ravel().tolist()
    rounding = _ROUNDING if "float" in leaf.space.dtype else 0
    try:
        part = pick(action, leaf.path)
        values = np.ravel(part.detach().cpu() if hasattr(part, "detach") else part).tolist()
        if all(
            low - rounding * (high - low) <= value <= high + rounding * (high - low)
            and (rounding or value % 1 == 0)
            for value, low, high in zip(values, lows, highs, strict=True)
        ):
            return list(map(min, map(max, values, lows), highs))
    except (LookupError, TypeError, ValueError):
        pass
    raise RingrlError(
        f"The environment's {part_name(leaf.path, f'info[{key!r}]')} must lie in its action space, "
        f"from {lows} to {highs}, but it gave {action!r:.200}. Give the action as it ran, after "
        "any clipping, in the units that step() takes."
    )


def _is_same(one: Array, other: Array, leaf: ActionLeaf) -> bool:
    lists = (
        x.ravel().tolist() for x in (pick(one, leaf.path), pick(other, leaf.path), leaf.widths)
    )
    rounding = _ROUNDING if "float" in leaf.space.dtype else 0
    return all(abs(a - b) <= rounding * width for a, b, width in zip(*lists, strict=True))
