"""Extracts one environment's info from a vector environment's info."""

import contextlib
from collections.abc import Collection, Mapping, Set
from typing import Any

from ringrl.core.errors import RingrlError


def info_of(info: Any, index: int, count: int) -> dict[str, Any]:
    """Returns the info of environment `index` out of `count`.

    Stable-Baselines3 gives a list of dicts. Gymnasium gives an array per key, and marks its valid
    entries under "_key". A value without one entry per environment describes the whole vector, and
    is left out.
    """
    if not isinstance(info, Mapping):
        return dict(info[index]) if len(info) else {}
    own = {}
    for key, values in info.items():
        is_valid = info.get(f"_{key}")
        if str(key)[:1] == "_" or (_has_one_each(is_valid, count) and not is_valid[index]):  # type: ignore[index]
            continue
        if isinstance(values, Mapping):
            own[key] = info_of(values, index, count)
        elif _has_one_each(values, count):
            own[key] = values[index]
    return own


def has_any_key(info: Any, keys: Set[str]) -> bool:
    """Whether any environment's info has one of the keys, be it in a final info."""
    if not isinstance(info, Mapping):
        return any(isinstance(each, Mapping) and not keys.isdisjoint(each) for each in info)
    return not keys.isdisjoint(info) or has_any_key(info.get("final_info", ()), keys)


def only_masks(info: Any, keys: Collection[str], count: int) -> Any:
    """Reduces an info to its masks, if any. Splitting the whole info at every step is slow."""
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
    with contextlib.suppress(TypeError):  # A scalar or a 0-d array has no length.
        is_sequence = hasattr(values, "__getitem__") and not isinstance(values, str | bytes)
        return is_sequence and len(values) == count
    return False
