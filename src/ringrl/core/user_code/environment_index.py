"""Telling a factory which of a run's environments it is making."""

import contextlib
from collections.abc import Iterator

_index = 0


def env_index() -> int:
    """The index of the environment that is being made: call it in a factory or a constructor.

    No two of a run's live environments have the same one, and an actor's successor gets the same
    ones. The evaluator's come after the actors'. Outside a run it is 0.
    """
    return _index


@contextlib.contextmanager
def making(index: int) -> Iterator[None]:
    global _index
    _index = index
    try:
        yield
    finally:
        _index = 0
