"""Checks that environments which share one simulator object do not affect each other."""

import contextlib
from collections.abc import Iterator

from ringrl.core.errors import RefusedError
from ringrl.core.system import global_generators
from ringrl.envs.batched import Environments
from ringrl.envs.random_play import outcomes_of_play, play_randomly

_STEPS = 8


def require_independent(first: Environments, second: Environments, simulator: str) -> None:
    """Refuses if stepping `second` changes the outcomes of `first`.

    The check is skipped if `first` is not reproducible on its own.
    """
    if (alone := outcomes_of_play(first, _STEPS)) != outcomes_of_play(first, _STEPS):
        return

    def step_other(other: Iterator[None]) -> None:
        with global_generators.preserved():
            next(other)

    with global_generators.preserved(), contextlib.closing(play_randomly(second, _STEPS)) as other:
        in_turn = outcomes_of_play(first, _STEPS, between=lambda: step_other(other))
    if in_turn != alone:
        raise RefusedError(
            f"An actor's environments share one {simulator} instance, and a step of one changes "
            "what another sees. Make it inside the factory, or pass --envs-per-actor 1."
        )
