"""Converts between Gymnasium's spaces and `Space`. The old `gym` package's spaces work too."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from ringrl.core.errors import RefusedError
from ringrl.core.spaces import Array, PartPath, Space, part_name

_KINDS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple")
_SUPPORTED = f"ringrl takes {', '.join(_KINDS)}. None may be empty, and Dict keys must be strings."
_MOST_BOUNDS = 1024
_MOST_SENT_BYTES = 170_000
_LARGEST_ACTION = 1e18
"""A bound this large means "unbounded", as does the maximum of a wide integer type."""


def read_observation_space(space: Any) -> Space:
    read = _read_parts(space, (), _read_observation_leaf)
    if _sent_bytes(read) > _MOST_SENT_BYTES:
        read = _with_widest_bounds(read)
    if _sent_bytes(read) > _MOST_SENT_BYTES:
        raise RefusedError(
            f"The observation has {sum(1 for _ in read.leaves()):,} parts, and ringrl takes about "
            "2,500. Join them into one Box: --wrapper gymnasium.wrappers:FlattenObservation."
        )
    return read


def read_action_space(space: Any) -> Space:
    return _read_parts(space, (), _read_action_leaf)


def _read_action_leaf(space: Any, path: PartPath) -> Space:
    kind = _kind_of(space)
    what = f"The space of the {part_name(path, 'action')}" if path else "The action space"
    if kind in (None, "Dict", "Tuple"):
        raise RefusedError(f"{what} is {space}, but {_SUPPORTED}")
    actions = _read_leaf(str(kind), space, what)
    low, high = actions.bounds()
    if kind == "Box":
        is_wide_integer = low.dtype.kind in "iu" and low.dtype.itemsize >= 4
        largest = min(np.iinfo(low.dtype).max if is_wide_integer else math.inf, _LARGEST_ACTION)
        if max(map(abs, actions.low + actions.high)) >= largest:
            raise RefusedError(
                f"{what} is {space}, but a Box of actions needs finite bounds: a "
                "policy's actions are scaled to them. Declare the range that the environment uses."
            )
        if not np.array_equal([low, high], [space.low, space.high]):
            raise RefusedError(
                f"{what} is {space}, but ringrl takes at most {_MOST_BOUNDS:,} dimensions "
                "with differing bounds. Wrap it in gymnasium.wrappers.RescaleAction."
            )
    elif low.size > _MOST_BOUNDS:
        raise RefusedError(
            f"{what} {space!s:.100} has {low.size:,} elements, and ringrl takes {_MOST_BOUNDS:,} "
            "at most. Wrap the environment to offer only those that matter."
        )
    if not _is_gymnasiums(space):
        _require_usual_meaning(space, actions)
    return actions


def to_gymnasium(space: Space, stack: int = 1) -> spaces.Space[Any]:
    """A `stack` above 1 gives every part a leading axis of that length."""
    parts = {name: to_gymnasium(part, stack) for name, part in space.parts.items()}
    if parts:
        return (
            spaces.Dict([*parts.items()]) if space.kind == "Dict" else spaces.Tuple(parts.values())
        )
    dtype: Any = np.dtype(space.dtype)
    low, high = space.bounds()
    if stack > 1:  # The bounds must include the zeros that pad an episode's start.
        zero = dtype.type(0)
        low, high = (
            np.stack([np.minimum(low, zero)] * stack),
            np.stack([np.maximum(high, zero)] * stack),
        )
    if space.kind == "Discrete" and stack == 1:
        return spaces.Discrete(int(high - low + 1), start=int(low))
    if space.is_categorical:
        return spaces.MultiDiscrete(high - low + 1, dtype, start=low)
    if space.kind == "MultiBinary":
        return spaces.MultiBinary(low.size if low.ndim == 1 else list(low.shape))
    return spaces.Box(low, high, low.shape, dtype)


def _sent_bytes(space: Space) -> int:
    """An upper bound on the space's size in the message that describes the run to each process."""
    own = 30 + 9 * (len(space.low) + len(space.high)) + 3 * len(space.shape)
    return own + sum(len(name.encode()) + _sent_bytes(part) for name, part in space.parts.items())


def _with_widest_bounds(space: Space) -> Space:
    if space.kind == "Box":
        return replace(space, low=(min(space.low),), high=(max(space.high),))
    return replace(space, parts={k: _with_widest_bounds(part) for k, part in space.parts.items()})


def _read_parts(space: Any, path: PartPath, read_leaf: Callable[[Any, PartPath], Space]) -> Space:
    kind = _kind_of(space)
    if kind and (parts := _parts_of(kind, space)):
        read = {name: _read_parts(part, (*path, name), read_leaf) for name, part in parts.items()}
        return Space((), "", kind, (), (), read)
    return read_leaf(space, path)


def _read_observation_leaf(space: Any, path: PartPath) -> Space:
    kind = _kind_of(space)
    if kind and not (kind in ("Dict", "Tuple") and hasattr(space, "spaces")):
        return _read_leaf(kind, space, f"The space of the {part_name(path)}")
    way_out = (
        f"Drop {path[0]!r} with gymnasium.wrappers.FilterObservation (for MiniGrid, pass --wrapper "
        "minigrid.wrappers:ImgObsWrapper), or turn it into numbers with TransformObservation."
        if path
        else "Wrap the environment, such as in gymnasium.wrappers.TransformObservation."
    )
    raise RefusedError(
        f"The space of the {part_name(path)} is {space!s:.100}, which has no fixed layout in "
        f"memory. {_SUPPORTED} {way_out}"
    )


def _parts_of(kind: str, space: Any) -> dict[str, Any]:
    if kind not in ("Dict", "Tuple") or not hasattr(space, "spaces"):
        return {}
    parts = space.spaces if kind == "Dict" else {str(i): s for i, s in enumerate(space.spaces)}
    return dict(parts) if all(isinstance(name, str) and name for name in parts) else {}


def _kind_of(space: object) -> str | None:
    return next((kind.__name__ for kind in type(space).__mro__ if kind.__name__ in _KINDS), None)


def _is_gymnasiums(space: object) -> bool:
    return type(space).__module__.partition(".")[0] in ("gymnasium", "gym")


def _read_leaf(kind: str, space: Any, what: str) -> Space:
    """Also validates the space. Gymnasium checks little, and never a subclass or a later edit."""
    try:
        shape, dtype = tuple(map(int, space.shape)), np.dtype(space.dtype)
        if kind == "Box":
            low, high = np.asarray(space.low), np.asarray(space.high)
        elif kind == "MultiBinary":
            low, high = np.zeros(shape, int), np.ones(shape, int)
        else:
            sizes = np.asarray(space.n if kind == "Discrete" else space.nvec)
            low = np.zeros_like(sizes, int) + getattr(space, "start", 0)
            high = low + sizes.astype(int, casting="same_kind") - 1
        faults = {
            "it is not one of Gymnasium's spaces": not callable(getattr(space, "contains", None))
            and not _is_gymnasiums(space),
            "it is empty": not math.prod(shape),
            f"ringrl cannot store {dtype}": dtype.kind not in "biuf" or dtype.itemsize > 8,
            "its bounds do not have its shape": not low.shape == high.shape == shape,
            "a bound is NaN": np.isnan(low).any() or np.isnan(high).any(),
            "it holds no value: a lower bound is above the upper one": low.shape == high.shape
            and np.any(low > high),
        }
    except (AttributeError, TypeError, ValueError) as error:
        faults = {f"it is not Gymnasium's {kind} ({error})": True}
    for fault in filter(faults.get, faults):
        raise RefusedError(
            f"{what} is a {type(space).__name__}, but {fault}. Declare it with gymnasium.spaces."
        )
    return Space(shape, dtype.name, kind, _compact(low, min), _compact(high, max))


def _require_usual_meaning(space: Any, actions: Space) -> None:
    """Refuses a subclass that adds constraints, such as a simplex or a one-hot vector."""
    low, high = actions.bounds()
    rng = np.random.default_rng(0)
    between = low + rng.random((64, *low.shape)) * (high.astype(float) - low)
    between = between if low.dtype.kind == "f" else between.round()
    try:
        tried = [value[()] for value in (low, high, *between.astype(low.dtype).clip(low, high))]
        outside = [value for value in tried if not space.contains(value)]
        sample = np.asarray(copy.deepcopy(space).sample()) if hasattr(space, "sample") else low
        if outside:
            fault = f"it does not contain {outside[0]}"
        elif sample.shape != low.shape or not np.all((low <= sample) & (sample <= high)):
            fault = f"its sample() gives {sample}"
        else:
            return
    except Exception as error:
        fault = f"trying it raised {error!r}"
    raise RefusedError(
        f"The action space is a {type(space).__name__}, which ringrl reads as a {actions.kind} "
        f"that allows every value between its bounds, but {fault}. Declare a plain space, and "
        "convert its actions in a gymnasium.ActionWrapper or mask them with info['action_mask']."
    )


def _compact(bounds: Array, widest: Any) -> tuple[float, ...]:
    """Returns one bound per element, or only the widest if they are all equal or too many."""
    ends = (bounds.min().item() + 0, bounds.max().item() + 0)  # Adding 0 turns a bool into an int.
    if ends[0] == ends[1] or bounds.size > _MOST_BOUNDS:
        return (widest(ends),)
    return tuple(bound + 0 for bound in bounds.ravel().tolist())
