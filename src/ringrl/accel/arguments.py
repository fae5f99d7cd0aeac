"""The arguments and the results of a user's function, taken apart into leaves and rebuilt.

Tuples, lists, dicts and dataclasses are containers. Every other object is a leaf.
"""

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from enum import Enum
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

FLOATS = (float, np.floating)
_CONSTANTS = (type(None), int, str, bytes, Enum, np.integer, np.bool_, torch.dtype, torch.device)


def flatten(value: Any) -> tuple[list[Any], tuple[Hashable, ...]]:
    """Returns the leaves and the signature. One replay can serve all calls with one signature.

    A tensor enters the signature by its shape, dtype and device, and a float by its type. An int,
    a bool or a string enters by its value. Any other leaf, such as a module, enters by identity.
    """
    leaves: list[Any] = []
    signature: list[Any] = []
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if is_input(item):
            signature.append((item.shape, item.dtype, item.device))
        elif isinstance(item, _CONSTANTS):
            signature.append((type(item), item))
        elif isinstance(item, FLOATS):
            signature.append(float)
        elif (children := _children(item)) is None:
            signature.append(id(item))
        else:
            signature.append((type(item), tuple(item) if isinstance(item, dict) else len(children)))
            waiting += reversed(children)
            continue
        leaves.append(item)
    return leaves, tuple(signature)


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Rebuilds `value` with each leaf changed. The order is that of `flatten`."""
    if isinstance(value, Tensor) or (children := _children(value)) is None:
        return change(value)
    children = [map_leaves(change, child) for child in children]
    kind: Any = type(value)
    if isinstance(value, dict):
        return kind(zip(value, children, strict=True))
    if isinstance(value, list | tuple):
        return getattr(kind, "_make", kind)(children)
    rebuilt = copy.copy(value)
    for name, child in zip(_field_names(kind) or (), children, strict=True):
        object.__setattr__(rebuilt, name, child)  # The dataclass may be frozen.
    return rebuilt


def with_leaves(value: Any, leaves: Iterable[Any]) -> Any:
    remaining = iter(leaves)
    return map_leaves(lambda _: next(remaining), value)


def is_input(leaf: Any) -> bool:
    """Whether the leaf is a tensor that a copy can stand in for. A parameter is not."""
    is_tensor = type(leaf) is Tensor
    return is_tensor and leaf.layout is torch.strided and not (leaf.requires_grad or leaf.is_nested)


def _children(value: Any) -> list[Any] | None:
    """The items of a container, or None for a leaf."""
    kind: Any = type(value)
    if kind in (dict, OrderedDict):
        return list(value.values())
    if kind in (tuple, list) or (isinstance(value, tuple) and hasattr(kind, "__match_args__")):
        return list(value)
    names = _field_names(kind)
    return None if names is None else [getattr(value, name, None) for name in names]


@lru_cache(256)
def _field_names(kind: Any) -> list[str] | None:
    if issubclass(kind, nn.Module) or not dataclasses.is_dataclass(kind):
        return None
    return [field.name for field in dataclasses.fields(kind)]
