"""Errors that are shown without a traceback, because their message is all that the user needs."""

import contextlib
from collections.abc import Iterable, Iterator

from ringrl.core.names import nearest_name


class RingrlError(Exception):
    """The run failed."""

    exit_code = 1


class RefusedError(RingrlError):
    """The run cannot start, because its input is invalid or it does not fit in memory."""

    exit_code = 2


class RingrlWarning(UserWarning):
    """The run continues, but may not do what the user expects.

    Workers forward these to the user.
    """


def refuse_newer_format(path: object, found: int, known: int) -> None:
    if found > known:
        raise RefusedError(f"{path} was written by a newer ringrl. Upgrade ringrl to open it.")


def diverged(symptom: str) -> RingrlError:
    return RingrlError(f"{symptom}. If training has diverged, try a lower learning rate.")


@contextlib.contextmanager
def needing_extra(extra: str, purpose: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise RefusedError(
            f"{purpose} needs a package that is missing ({error}). Install ringrl with its "
            f"`{extra}` extra. In ringrl's checkout, that is: pip install '.[{extra}]'."
        ) from None


def unknown_name(kind: str, name: str, known: Iterable[str]) -> RefusedError:
    """Builds the error for an unknown name, and suggests the nearest known name if one is close."""
    nearest = nearest_name(name, known)
    hint = f" The nearest is {nearest!r}." if nearest else ""
    return RefusedError(f"Unknown {kind} {name!r}.{hint}")
