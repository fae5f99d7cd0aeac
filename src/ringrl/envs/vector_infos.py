"""One environment's part of a vector environment's info."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

from ringrl.core.errors import RingrlError


def info_of(info: Any, index: int, count: int) -> dict[str, Any]:
    """Stable-Baselines3 gives a list of dicts. Gymnasium keeps an array for each key, and under
    "_key" which of its entries are real. A value that has no entry for each of the `count`
    environments is about the vector as a whole, and is left out."""
    if not isinstance(info, Mapping):
        return dict(info[index]) if len(info) else {}
    own = {}
    for key, values in info.items():
        is_real = info.get(f"_{key}")
        if str(key)[:1] == "_" or (_has_one_each(is_real, count) and not is_real[index]):  # type: ignore[index]
            continue
        if isinstance(values, Mapping):
            own[key] = info_of(values, index, count)
        elif _has_one_each(values, count):
            own[key] = values[index]
    return own


def only_masks(info: Any, keys: Collection[str], count: int) -> Any:
    """Splitting a whole info at every step would be slow. Gives an empty one if it has no mask."""
    if not isinstance(info, Mapping):
        return info if any(key in each for each in info for key in keys) else {}
    masks = {name: info[name] for key in keys for name in (key, f"_{key}") if name in info}
    for key in masks.keys() & keys:
        if not (isinstance(masks[key], Mapping | None) or _has_one_each(masks[key], count)):
            raise RingrlError(
                f"The vector environment's info[{key!r}] must have a mask for each of its {count} "
                "environments, along its first axis."
            )
    return masks


def _has_one_each(values: Any, count: int) -> bool:
    with contextlib.suppress(TypeError):  # a number, or an array with no axis
        is_sequence = hasattr(values, "__getitem__") and not isinstance(values, str | bytes)
        return is_sequence and len(values) == count
    return False
