"""Reading an action mask in each of its usual forms, and refusing what could mean two."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ringrl.core.errors import RingrlError
from ringrl.core.spaces import Array, PartPath, Space, part_name, pick
from ringrl.core.specs import EnvSpec

MASK_KEY = "action_mask"
"""The mask's name in an `info`, and in a Dict observation."""


class MaskReader:
    """Gives a flag for each option of each of the policy's choices. Where it has one choice among
    combinations, the last element changes fastest."""

    def __init__(self, env: EnvSpec, *, is_end_to_end: bool = False) -> None:
        """`is_end_to_end` says that a flat mask is in sb3-contrib's form, where its length would
        also fit one flag for each combination."""
        coding = env.action_coding
        self._in_observation = env.observation.parts.get(MASK_KEY)
        self._is_one_choice = coding.is_one_choice
        self._leaves = {
            path: _LeafReader(leaf, is_end_to_end) for path, leaf in coding.discrete.items()
        }

    @property
    def is_in_observation(self) -> bool:
        return self._in_observation is not None

    def read_observation(self, stored: Any) -> Array | bool:
        """The mask that is a part of one stored Dict observation."""
        assert self._in_observation is not None
        return self.read(self._in_observation.unpack(stored[MASK_KEY]))

    def read(self, mask: Any) -> Array | bool:
        """No mask, or one that allows nothing, as at an episode's end, allows everything."""
        if mask is None:
            return True
        masks = []
        for path, leaf in self._leaves.items():
            masks += leaf.read(_part_of(mask, path), may_combine=self._is_one_choice)
        if self._is_one_choice:
            return np.ravel(functools.reduce(np.logical_and.outer, masks))
        return np.concatenate(masks)


def _part_of(mask: Any, path: PartPath) -> Any:
    try:
        for name in path:
            if not isinstance(mask, Mapping | tuple | list | None):
                raise TypeError
            mask = None if mask is None else pick(mask, (name,))
    except (LookupError, TypeError, ValueError):
        raise RingrlError(
            f"The environment's action mask has no mask for {part_name(path, 'action')}. "
            "Nest it as the actions are, with None for a part that is free."
        ) from None
    return mask


class _LeafReader:
    def __init__(self, actions: Space, is_end_to_end: bool) -> None:
        self._space, self._is_end_to_end = actions, is_end_to_end
        self._sizes = actions.sizes()
        self._count = math.prod(self._sizes)

    def read(self, mask: Any, may_combine: bool) -> list[Array]:
        """A mask for each element, or one for their combinations."""
        if mask is None:
            return [np.ones(size, bool) for size in self._sizes]
        if (parts := self._split(mask)) is None and len(self._sizes) > 1 and not may_combine:
            raise RingrlError(
                "The environment's action mask is one of combinations, but here each part "
                f"of an action is chosen on its own. {self._advice()}"
            )
        return list(map(_allowed, parts or [mask]))

    def _split(self, mask: Any) -> list[Any] | None:
        """The mask of each part, or None if it is a mask of combinations."""
        sizes = self._sizes
        if len(sizes) > 1 and (rows := list(_rows(mask))):
            lengths = [len(row) for row in rows]
            if isinstance(mask, tuple):  # as in Gymnasium, always one for each part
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
            # Gymnasium's form: 0 and 1 fix a switch, and 2 leaves it free.
            return [[value != 1, value != 0] for value in mask.flat]
        if len(sizes) > 1 and shape == (sum(sizes),):
            if size == self._count and not self._is_end_to_end:
                raise self._ambiguous("the parts' masks end to end, or one for each combination")
            return np.split(np.asarray(mask), np.cumsum(sizes)[:-1])
        if size == self._count:
            return None
        came = f"has {size} entries" if shape else f"is {mask!r:.80}"
        by_part = f" {self._advice()}" if len(sizes) > 1 else ""
        raise RingrlError(
            f"The environment's action mask {came}, but it has {self._count} actions." + by_part
        )

    def _ambiguous(self, meanings: str) -> RingrlError:
        return RingrlError(
            f"The environment's action mask could be {meanings}. {self._advice()} To "
            f"forbid single combinations, make the actions a Discrete({self._count})."
        )

    def _advice(self) -> str:
        return f"Give it as a tuple with one mask for each part, of lengths {self._sizes}."


def _rows(mask: Any) -> Iterator[Any]:
    """The innermost sequences of nested ones. None for a flat mask."""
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
    except ValueError:  # rows of uneven length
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
