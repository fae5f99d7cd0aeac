"""Naming the setting that made a run too large: the one that is furthest above its default."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ringrl.core.config import flag_name
from ringrl.core.errors import RefusedError

Raised = dict[str, float]
"""Maps each size that the user raised, as the user would write it, to its multiple of the
default."""

_LEAST_RAISED_FACTOR = 4
_NON_SIZE_SUFFIXES = ("_steps", "_every", "seed")


class TooLargeError(RefusedError):
    """Something does not fit, possibly because the user raised a size."""


def beyond_ring(key: str, value: int, transitions: int) -> TooLargeError:
    return TooLargeError(
        f"{flag_name(key)} {value} is more than the {transitions} transitions that the replay "
        "buffer holds. Lower it, or raise --replay-capacity or --replay-memory."
    )


def raised_sizes(values: Mapping[str, Any], defaults: Mapping[str, Any], form: str) -> Raised:
    """`form` formats a size from its key and its value. A list of widths counts as its sum."""
    raised = {}
    for key, value in values.items():
        size, usual = _size(value), _size(defaults.get(key))
        if usual and size >= _LEAST_RAISED_FACTOR * usual and not key.endswith(_NON_SIZE_SUFFIXES):
            shown = ",".join(map(str, value)) if isinstance(value, list) else value
            raised[form.format(key, shown)] = size / usual
    return raised


def blame(raised: Raised) -> str:
    """Returns lines for a refusal that name the most raised sizes. It is empty if there are
    none."""
    most = max(raised.values(), default=0)
    named = sorted((size for size in raised if raised[size] >= most**0.5), key=raised.__getitem__)
    return "".join(
        f"\n{size} is {raised[size]:,.0f} times its default." for size in reversed(named)
    )


@contextlib.contextmanager
def blaming(raised: Raised) -> Iterator[None]:
    try:
        yield
    except TooLargeError as error:
        raise RefusedError(f"{error}{blame(raised)}") from None


def _size(value: object) -> int:
    return sum(map(_size, value)) if isinstance(value, list) else value if type(value) is int else 0
