"""Telling which setting made a run too large: the one that lies furthest above its default."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ringrl.core.config import flag_name
from ringrl.core.errors import RefusedError

Raised = dict[str, float]
"""Sizes that the user raised, each as they would write it, with how many times its default."""

_WORTH_NAMING_FACTOR = 4
_NO_SIZES = ("_steps", "_every", "seed")


class TooLargeError(RefusedError):
    """Something does not fit, and a raised size may be why."""


def beyond_ring(key: str, value: int, transitions: int) -> TooLargeError:
    return TooLargeError(
        f"{flag_name(key)} {value} is more than the {transitions} transitions that the replay "
        "buffer holds. Lower it, or raise --replay-capacity or --replay-memory."
    )


def raised_sizes(values: Mapping[str, Any], defaults: Mapping[str, Any], form: str) -> Raised:
    """`form` writes one, from its key and its value. A list of widths counts as their sum."""
    raised = {}
    for key, value in values.items():
        size, usual = _size(value), _size(defaults.get(key))
        if usual and size >= _WORTH_NAMING_FACTOR * usual and not key.endswith(_NO_SIZES):
            shown = ",".join(map(str, value)) if isinstance(value, list) else value
            raised[form.format(key, shown)] = size / usual
    return raised


def blame(raised: Raised) -> str:
    """A sentence to add to a refusal, or nothing."""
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
