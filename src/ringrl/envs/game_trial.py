"""Plays a few random games before a run, to learn whether self-play suits the environment."""

import contextlib

import numpy as np

from ringrl.core.action_masks import MASK_KEY
from ringrl.core.errors import RefusedError
from ringrl.core.spaces import Array, pick
from ringrl.envs.batched import Environments
from ringrl.envs.observations import ObservationStore
from ringrl.envs.random_play import play_randomly
from ringrl.envs.turns import TurnBasedEnvironments, cancel_out, other_way_to_train

_MOST_STEPS, _MOST_GAMES = 1_000, 30


def is_zero_sum(environments: Environments) -> bool:
    """Whether two agents that act together are paid, and always opposite amounts. It plays until
    they are paid otherwise, or until the end of the first episode with a reward."""
    is_paid = False
    with contextlib.closing(play_randomly(environments, _MOST_STEPS)) as steps:
        for _ in steps:
            returns = environments.seat_returns[0].tolist()
            if not cancel_out(*returns):
                return False
            is_paid |= any(returns)
            if is_paid and (environments.terminated | environments.truncated).all():
                break
    return is_paid


def require_open_game(game: TurnBasedEnvironments) -> None:
    """Refuses a game that is not zero-sum, or in which a player sees what the other cannot.

    Self-play takes a move's value from the next player's observation. If that lacks something which
    the mover knew, such as a card, the value is that of an average hand and not of the mover's. It
    shows as two positions that look the same to the player to move, but not to the waiting one.
    """
    env, space, rng = game.first, game.spec.observation, np.random.default_rng(0)
    store = ObservationStore(space, waiting := np.zeros(1, space.stored))
    paths = [path for path, _ in space.leaves() if path != (MASK_KEY,)]
    views: dict[tuple[int, bytes], bytes] = {}
    last_seen: dict[int, bytes] = {}

    def without_mask(observations: Array) -> bytes:
        return b"".join(pick(observations, path).tobytes() for path in paths)

    def compare_views() -> None:
        seat = game.seats.item(0)
        last_seen[seat] = seen = without_mask(game.observations)
        try:
            store.put(0, env.observe(env.possible_agents[1 - seat]))
        except Exception:  # A game need not show anything to the waiting player.
            return
        # Some games update an observation only at that player's turn.
        is_stale = last_seen.get(1 - seat, view := without_mask(waiting)) == view
        if not is_stale and views.setdefault((seat, seen), view) != view:
            raise RefusedError(
                "Self-play needs a game in which both players see the whole position, but two "
                f"positions that looked the same to {env.possible_agents[seat]} looked different "
                f"to the other player. {other_way_to_train(env)}"
            )

    games, is_over = 0, True
    for _ in range(_MOST_STEPS):
        if is_over:
            if (games := games + 1) > _MOST_GAMES:
                return
            game.reset_all([games])
            last_seen.clear()
        compare_views()
        # The adapter itself refuses rewards that are not zero-sum.
        is_over = game.step(game.random_actions(rng)).item(0)
