"""Converts an environment's rewards and infos to the values that a run keeps."""

import itertools
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ringrl.core.errors import RingrlError, RingrlWarning
from ringrl.envs.executed_actions import EXECUTED_KEYS

MOST_INFO_NUMBERS, LONGEST_INFO_NAME = 16, 64
LARGEST_REWARD = float(np.finfo(np.float32).max)

FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation", "terminal_observation")
"""The keys used by Gymnasium, by Gymnasium before 1.0, and by Stable-Baselines3."""

_DEEPEST_INFO = 3


def final_observation(info: Mapping[str, Any], otherwise: Any = None) -> Any:
    """Returns the final observation that a same-step autoreset left in `info`, or `otherwise`."""
    found = (info.get(key) for key in FINAL_OBSERVATION_KEYS)
    return next((value for value in found if value is not None), otherwise)


def numbers_in(info: Mapping[str, Any]) -> dict[str, float]:
    """Returns the first finite numbers in `info`, with nested ones under dotted names.

    `info["episode"]` goes first, because RecordEpisodeStatistics and Monitor put the raw return
    there when a wrapper changes the reward.
    """
    if isinstance(episode := info.get("episode"), Mapping):
        # "t" is wall-clock time, which would make a serial run's results irreproducible.
        info = {"episode": None, **info} | {"episode": {k: episode[k] for k in episode if k != "t"}}
    found = dict(itertools.islice(_named_numbers(info, ""), MOST_INFO_NUMBERS + 1))
    if len(found) > MOST_INFO_NUMBERS:
        warnings.warn(
            f"Only the first {MOST_INFO_NUMBERS} numbers of an episode's last info are reported: "
            f"{found.popitem()[0]!r} and those after it are left out.",
            RingrlWarning,
            stacklevel=1,
        )
    return found


def _named_numbers(
    info: Mapping[str, Any], prefix: str, depth: int = _DEEPEST_INFO
) -> Iterator[tuple[str, float]]:
    for name, value in info.items():
        if name in EXECUTED_KEYS:  # An action is not a result.
            continue
        if isinstance(value, Mapping) and depth > 1:
            yield from _named_numbers(value, f"{prefix}{name}.", depth - 1)
            continue
        is_one = hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1
        number = value.item() if is_one else value
        if isinstance(number, int | float) and abs(number) <= LARGEST_REWARD:
            yield f"{prefix}{name}"[:LONGEST_INFO_NAME], float(number)


def as_reward(reward: Any) -> float:
    try:
        number = float(reward.item() if isinstance(reward, np.ndarray) else reward)
        if abs(number) <= LARGEST_REWARD:
            return number
    except (TypeError, ValueError, RuntimeError):
        pass
    raise RingrlError(f"The environment returned the reward {reward!r}, not one finite number.")
