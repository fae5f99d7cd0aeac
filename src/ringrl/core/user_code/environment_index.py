"""Tells an environment factory which of the run's environments it is making."""

import contextlib
from collections.abc import Iterator

_index = 0


def env_index() -> int:
    """Returns the index of the environment being made. Call it in a factory or a constructor.

    Each live environment of a run has a unique index, and a restarted actor reuses the indices of
    the actor it replaces. The evaluator's indices follow the actors'. Outside a run the index is 0.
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
