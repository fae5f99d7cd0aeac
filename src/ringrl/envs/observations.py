"""Taking what an environment returned into an array of its space, or saying why it does not fit."""

import math
from typing import Any

import numpy as np

from ringrl.core.errors import RingrlError
from ringrl.core.spaces import Array, PartPath, Space, part_name, pick


class ObservationStore:
    def __init__(self, space: Space, observations: Array) -> None:
        self._parts = [(path, leaf, pick(observations, path)) for path, leaf in space.leaves()]
        for _, leaf, stored in self._parts:
            if leaf.is_categorical:  # a stream that has not begun is shown to the policy too
                stored[...] = leaf.bounds()[0]

    def put(self, index: int | slice, observation: Any) -> None:
        """With a slice, the observation is a batch."""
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
        """Of all environments at once, which is cheaper."""
        for path, leaf, stored in self._parts:
            if stored.dtype.kind == "f" and not np.isfinite(stored).all():
                raise RingrlError(
                    f"The environment returned an {part_name(path)} with NaN or infinity in it."
                )
            if leaf.is_categorical:
                flat = stored.reshape(len(stored), -1)
                if (outside := ((flat < leaf.low) | (flat > leaf.high)).any(1)).any():
                    raise _mismatch(path, leaf, str(stored[outside][0].tolist()))


def _put_part(path: PartPath, leaf: Space, target: Array, value: Any) -> None:
    if hasattr(value, "detach"):  # a tensor, perhaps on a simulator's GPU
        value = value.detach().cpu()
    try:
        came = np.asarray(value)
    except ValueError:
        raise _mismatch(path, leaf, f"a {type(value).__name__} of uneven shape") from None
    fits = came.shape == target.shape or (came.size == target.size and math.prod(leaf.shape) == 1)
    if fits and came.dtype.kind in "biuf":
        target[...] = came = came.reshape(target.shape)
        # Rounding to a narrower float is expected. Losing a fraction or wrapping is not.
        if came.dtype == target.dtype or target.dtype.kind == "f" or (target == came).all():
            return
    values = f" from {came.min()} to {came.max()}" if fits and came.dtype.kind in "iuf" else ""
    raise _mismatch(path, leaf, f"{came.dtype} {list(came.shape)}{values}")


def _mismatch(path: PartPath, leaf: Space, came: str) -> RingrlError:
    return RingrlError(
        f"The environment's space declares {part_name(path)} as {leaf}, but it returned {came}. "
        "Correct the space or the observation."
    )
