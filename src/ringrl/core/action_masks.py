"""Reads action masks in their common formats, and refuses a mask whose format is ambiguous."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ringrl.core.errors import RingrlError
from ringrl.core.spaces import Array, PartPath, Space, part_name, pick
from ringrl.core.specs import EnvSpec

MASK_KEY = "action_mask"
"""The mask's key in an `info` dict or a Dict observation."""


class MaskReader:
    """Converts an environment's mask to the flat boolean mask that a policy takes.

    The result has one entry per option of each of the policy's choices (see `ActionCoding`). If the
    policy chooses among all combinations, they are in row-major order.
    """

    def __init__(self, env: EnvSpec, *, is_end_to_end: bool = False) -> None:
        """Some flat masks have a length that fits two formats: the parts' masks concatenated, as in
        sb3-contrib, or one entry per combination. `is_end_to_end` selects the first. Without it,
        those masks are refused.
        """
        coding = env.action_coding
        self._in_observation = env.observation.parts.get(MASK_KEY)
        self._is_one_choice = coding.is_one_choice
        self._leaves = {
            path: _LeafReader(leaf, is_end_to_end) for path, leaf in coding.discrete.items()
        }
        self._options = coding.options if env.action.kind == "Discrete" else None

    @property
    def is_in_observation(self) -> bool:
        return self._in_observation is not None

    def read_observation(self, stored: Any) -> Array | bool:
        """Reads the mask from one stored Dict observation."""
        assert self._in_observation is not None
        return self.read(self._in_observation.unpack(stored[MASK_KEY]))

    def read(self, mask: Any) -> Array | bool:
        """A missing mask allows every action.

        An all-false mask does too, since environments often give one at the end of an episode.
        """
        if mask is None:
            return True
        if (plain := self.read_plain(mask)) is not None:
            return plain
        masks = []
        for path, leaf in self._leaves.items():
            masks += leaf.read(_part_of(mask, path), may_combine=self._is_one_choice)
        if self._is_one_choice:
            return np.ravel(functools.reduce(np.logical_and.outer, masks))
        return np.concatenate(masks)

    def read_plain(self, masks: Any, *count: int) -> Array | None:
        """Quickly reads the usual form, an array of zeros and ones for a Discrete action.

        It takes one mask, or `count` of them. For any other form it returns None.
        """
        if type(masks) is not np.ndarray or masks.shape != (*count, self._options):
            return None
        if masks.dtype.kind not in "biuf":
            return None
        allowed = masks.astype(bool)
        if masks.dtype != bool and np.count_nonzero(allowed != masks):
            return None
        if count:
            allowed[~allowed.any(1)] = True
        return allowed if np.count_nonzero(allowed) else ~allowed


def _part_of(mask: Any, path: PartPath) -> Any:
    try:
        for name in path:
            if not isinstance(mask, Mapping | tuple | list | None):
                raise TypeError
            mask = None if mask is None else pick(mask, (name,))
    except (LookupError, TypeError, ValueError):
        raise RingrlError(
            f"The environment's action mask has no mask for {part_name(path, 'action')}. "
            "Nest the mask like the actions, with None for a part that is not masked."
        ) from None
    return mask


class _LeafReader:
    def __init__(self, actions: Space, is_end_to_end: bool) -> None:
        self._space, self._is_end_to_end = actions, is_end_to_end
        self._sizes = actions.sizes()
        self._count = math.prod(self._sizes)

    def read(self, mask: Any, may_combine: bool) -> list[Array]:
        """Returns one mask per element, or a single mask over their combinations."""
        if mask is None:
            return [np.ones(size, bool) for size in self._sizes]
        if (parts := self._split(mask)) is None and len(self._sizes) > 1 and not may_combine:
            raise RingrlError(
                "The environment's action mask is over combinations, but the policy chooses each "
                f"part of an action independently. {self._advice()}"
            )
        return list(map(_allowed, parts or [mask]))

    def _split(self, mask: Any) -> list[Any] | None:
        """Returns one mask per element, or None if `mask` is over combinations."""
        sizes = self._sizes
        if len(sizes) > 1 and (rows := list(_rows(mask))):
            lengths = [len(row) for row in rows]
            if isinstance(mask, tuple):  # Gymnasium's tuple format always has one mask per part.
                if lengths != sizes:
                    raise RingrlError(
                        f"The environment's action mask has parts of lengths {lengths}. "
                        + self._advice()
                    )
                return rows
            # A table over two parts, the first of size 2, has the shape of two padded rows.
            if len(sizes) == 2 == sizes[0] and lengths == [sizes[1]] * 2:
                raise self._ambiguous("a row for each part, or a table of combinations")
            if lengths == sizes:
                return rows
        shape = _shape_of(mask)
        size = math.prod(shape) if shape else 0
        if self._space.kind == "MultiBinary" and shape == self._space.shape and _is_int8(mask):
            # In Gymnasium's format, 0 and 1 force that value, and 2 allows both.
            return [[value != 1, value != 0] for value in mask.flat]
        if len(sizes) > 1 and shape == (sum(sizes),):
            if size == self._count and not self._is_end_to_end:
                raise self._ambiguous("the parts' masks end to end, or one for each combination")
            return np.split(np.asarray(mask), np.cumsum(sizes)[:-1])
        if size == self._count:
            return None
        found = f"has {size} entries" if shape else f"is {mask!r:.80}"
        by_part = f" {self._advice()}" if len(sizes) > 1 else ""
        raise RingrlError(
            f"The environment's action mask {found}, but it has {self._count} actions." + by_part
        )

    def _ambiguous(self, meanings: str) -> RingrlError:
        return RingrlError(
            f"The environment's action mask could be {meanings}. {self._advice()} To "
            f"forbid single combinations, make the actions a Discrete({self._count})."
        )

    def _advice(self) -> str:
        return f"Give it as a tuple with one mask for each part, of lengths {self._sizes}."


def _rows(mask: Any) -> Iterator[Any]:
    """Yields the innermost rows of a nested mask. A flat mask yields nothing."""
    if isinstance(mask, tuple | list) or np.ndim(mask) > 1:
        for item in mask:
            shape = _shape_of(item)
            if shape is not None and len(shape) == 1:
                yield item
            elif shape == ():
                return
            else:
                yield from _rows(item)


def _shape_of(mask: Any) -> tuple[int, ...] | None:
    try:
        return tuple(np.shape(mask))
    except ValueError:  # The rows differ in length.
        return None


def _is_int8(mask: Any) -> bool:
    return isinstance(mask, np.ndarray) and mask.dtype == np.int8


def _allowed(mask: Any) -> Array:
    values = np.asarray(mask).ravel()
    allowed = values.astype(bool)
    if values.dtype != bool and (allowed != values).any():
        raise RingrlError(
            f"The environment's action mask holds {values[allowed != values][0]}. Give "
            "true or 1 for each allowed action, and false or 0 for each other one."
        )
    return allowed if allowed.any() else ~allowed
