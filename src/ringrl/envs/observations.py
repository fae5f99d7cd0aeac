"""Copies an environment's observations into arrays, and checks them against their space."""

import math
from typing import Any

import numpy as np

from ringrl.core.errors import RingrlError
from ringrl.core.spaces import Array, PartPath, Space, part_name, pick


class ObservationStore:
    def __init__(self, space: Space, observations: Array) -> None:
        self._parts = [(path, leaf, pick(observations, path)) for path, leaf in space.leaves()]
        for _, leaf, stored in self._parts:
            # The policy also sees streams that have not begun, so their values must be valid.
            if leaf.is_categorical:
                stored[...] = leaf.bounds()[0]

    def put(self, index: int | slice, observation: Any) -> None:
        """Stores one observation, or a batch of them if `index` is a slice."""
        for path, leaf, stored in self._parts:
            try:
                value = pick(observation, path)
            except (LookupError, TypeError, ValueError):
                raise RingrlError(
                    f"The environment's space declares {part_name(path)}, but the "
                    f"{type(observation).__name__} that it returned has no such part."
                ) from None
            _put_part(path, leaf, stored[index, ...], value)

    def check_values(self) -> None:
        """Checks for NaN, infinity and invalid categories. Checking the whole batch is cheaper."""
        for path, leaf, stored in self._parts:
            if stored.dtype.kind == "f" and np.count_nonzero(np.isfinite(stored)) < stored.size:
                raise RingrlError(
                    f"The environment returned an {part_name(path)} with NaN or infinity in it."
                )
            if leaf.is_categorical:
                flat = stored.reshape(len(stored), -1)
                if (outside := ((flat < leaf.low) | (flat > leaf.high)).any(1)).any():
                    raise _mismatch(path, leaf, str(stored[outside][0].tolist()))


def _put_part(path: PartPath, leaf: Space, target: Array, value: Any) -> None:
    if hasattr(value, "detach"):  # A tensor may be on a simulator's GPU.
        value = value.detach().cpu()
    try:
        returned = np.asarray(value)
    except ValueError:
        raise _mismatch(path, leaf, f"a {type(value).__name__} of uneven shape") from None
    fits = returned.shape == target.shape or (
        returned.size == target.size and math.prod(leaf.shape) == 1
    )
    if fits and returned.dtype.kind in "biuf":
        target[...] = returned = returned.reshape(target.shape)
        # Rounding to a narrower float is allowed, but truncation and overflow are not.
        if returned.dtype == target.dtype or target.dtype.kind == "f" or (target == returned).all():
            return
    values = (
        f" from {returned.min()} to {returned.max()}"
        if fits and returned.dtype.kind in "iuf"
        else ""
    )
    raise _mismatch(path, leaf, f"{returned.dtype} {list(returned.shape)}{values}")


def _mismatch(path: PartPath, leaf: Space, returned: str) -> RingrlError:
    return RingrlError(
        f"The environment's space declares {part_name(path)} as {leaf}, but it returned "
        f"{returned}. Correct the space or the observation."
    )
