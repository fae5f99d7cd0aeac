"""Plays a few random games before a run, to learn whether self-play suits the environment."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ringrl.core.action_masks import MASK_KEY
from ringrl.core.errors import RefusedError
from ringrl.core.spaces import Array, pick
from ringrl.envs.batched import Environments
from ringrl.envs.observations import ObservationStore
from ringrl.envs.random_play import play_randomly
from ringrl.envs.turns import TurnBasedEnvironments, cancel_out, other_way_to_train

_MOST_STEPS, _MOST_GAMES = 1_000, 200
_ENOUGH_REPEATS = 10
"""A game counts as free of chance once this many repeated moves have all had the same result."""


def is_zero_sum(environments: Environments, patience_s: float = math.inf) -> bool:
    """Whether two agents that act together are paid, and always opposite amounts. It plays until
    they are paid otherwise, or until the end of the first episode with a reward."""
    is_paid, deadline_s = False, time.monotonic() + patience_s
    with contextlib.closing(play_randomly(environments, _MOST_STEPS)) as steps:
        for _ in steps:
            returns = environments.seat_returns[0].tolist()
            if not cancel_out(*returns):
                return False
            is_paid |= any(returns)
            is_over = (environments.terminated | environments.truncated).all()
            if (is_paid and is_over) or time.monotonic() > deadline_s:
                break
    return is_paid


class _Move(NamedTuple):
    seat: int
    seen: bytes
    seen_by_other: bytes | None
    """What the waiting player saw, if the game shows that player the present position."""
    action: bytes
    result: tuple[bytes, float] | None
    """The next observation and the mover's reward. It is None for a game's last move."""


def require_open_game(game: TurnBasedEnvironments, patience_s: float = math.inf) -> None:
    """Refuses a game that is not zero-sum, or whose observation does not give the position."""
    moves = list(_random_moves(game, time.monotonic() + patience_s))
    _require_nothing_hidden(moves, game)
    _require_known_seat(moves)


def _require_nothing_hidden(moves: list[_Move], game: TurnBasedEnvironments) -> None:
    """Self-play takes a move's value from the next player's observation. If that lacks something
    which the mover knew, such as a card, the value is that of an average hand."""
    views: dict[tuple[int, bytes], bytes] = {}
    for seat, seen, other, _, _ in moves:
        if other is not None and views.setdefault((seat, seen), other) != other:
            raise RefusedError(
                "Self-play needs a game in which both players see the whole position, but two "
                f"positions that looked the same to {game.first.possible_agents[seat]} looked "
                f"different to the other player. {other_way_to_train(game.first)}"
            )


def _require_known_seat(moves: list[_Move]) -> None:
    """One policy plays both seats, so a move must mean the same in both. If the results of a move
    differ between the seats but never within one, the observation does not say who is to move."""
    results, repeats = dict[tuple[int, bytes, bytes], object](), Counter[tuple[bool, bool]]()
    for seat, seen, _, action, result in moves:
        for earlier_seat in range(2):
            if earlier := result and results.get((earlier_seat, seen, action)):
                repeats[earlier_seat == seat, earlier == result] += 1
        if result:
            results[seat, seen, action] = result
    has_no_chance = repeats[True, True] >= _ENOUGH_REPEATS and not repeats[True, False]
    if has_no_chance and repeats[False, False] >= _ENOUGH_REPEATS:
        raise RefusedError(
            "One policy plays both seats, but the same move on the same observation has different "
            "results in the two. Show each player the position from its own side, or add its seat "
            "to the observation."
        )


def _random_moves(game: TurnBasedEnvironments, deadline_s: float) -> Iterator[_Move]:
    env, space, rng = game.first, game.spec.observation, np.random.default_rng(0)
    store = ObservationStore(space, waiting := np.zeros(1, space.stored))
    paths = [path for path, _ in space.leaves() if path != (MASK_KEY,)]

    def without_mask(observations: Array) -> bytes:
        return b"".join(pick(observations, path).tobytes() for path in paths)

    games, is_over = 0, True
    for _ in range(_MOST_STEPS):
        games += is_over
        if games > _MOST_GAMES or time.monotonic() > deadline_s:
            return
        if is_over:
            game.reset_all([games])
            last_seen: dict[int, bytes] = {}
        seat, other = game.seats.item(0), None
        last_seen[seat] = without_mask(game.observations)
        with contextlib.suppress(Exception):  # A game need not show the waiting player anything.
            store.put(0, env.observe(env.possible_agents[1 - seat]))
            # Some games update an observation only at that player's turn.
            if last_seen.get(1 - seat, view := without_mask(waiting)) != view:
                other = view
        seen, actions = game.observations.tobytes(), game.random_actions(rng)
        is_over = game.step(actions).item(0)  # This refuses rewards that are not zero-sum.
        result = None if is_over else (game.observations.tobytes(), game.rewards.item(0))
        yield _Move(seat, seen, other, actions.tobytes(), result)
