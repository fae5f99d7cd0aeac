"""`ringrl eval --opponent human`: a person plays a trained policy in the terminal."""

import contextlib
import sys
from typing import Any

import numpy as np

from ringrl.actors.evaluation import Played
from ringrl.actors.opponents import Moves, Opponent
from ringrl.core.action_masks import MASK_KEY
from ringrl.core.algorithm import PolicyInputs
from ringrl.core.errors import RefusedError
from ringrl.core.spaces import Array
from ringrl.envs.batched import Environments
from ringrl.envs.turns import TurnBasedEnvironments


class Human(Opponent):
    """Plays in a single environment. It writes to stderr, which leaves stdout to the result."""

    def __init__(self, environments: Environments) -> None:
        if environments.spec.action.kind != "Discrete":
            raise RefusedError(
                f"--opponent human needs Discrete actions, but they are {environments.spec.action}."
            )
        self._environments, self._seat = environments, 1
        self._numbers = environments.spec.env_actions(np.arange(environments.spec.action_count))
        self.has_left = False

    def move(
        self,
        environments: Environments,
        inputs: PolicyInputs,
        turns: Array,
        rng: np.random.Generator,
    ) -> Moves:
        stream, actions = int(turns.argmax()), environments.random_actions(rng)
        allowed = {str(self._numbers[a]): a for a in environments.action_masks[stream].nonzero()[0]}
        self._show(environments.spec.observation.unpack(environments.observations[stream]))
        while not self.has_left:
            _say(f"Your move ({' '.join(allowed)}, or q to quit): ", end="")
            line = sys.stdin.readline()
            self.has_left = not line or line.strip() == "q"
            if (typed := line.strip()) in allowed:
                actions[stream] = allowed[typed]
                break
            _say("" if self.has_left else f"{typed!r:.40} is not one of those.")
        return actions, None

    def announce(self, game: Played) -> None:
        """Shows a game's last position, and says who won."""
        if isinstance(environments := self._environments, TurnBasedEnvironments):
            env = environments.first
            with contextlib.suppress(Exception):  # A finished game need not show anything.
                self._show(env.observe(env.possible_agents[self._seat]))
        _say("You lose." if game.info["wins"] else "A draw." if game.info["draws"] else "You win.")
        self._seat = 1 - self._seat

    def _show(self, observation: Any) -> None:
        _say("\n" + (self._text_of_game() or draw(observation, self._numbers.tolist())))

    def _text_of_game(self) -> str | None:
        """The game's own picture, if it can render as text."""
        env = self._environments.layers()[-1]
        if "ansi" not in getattr(env, "metadata", {}).get("render_modes", ()):
            return None
        with contextlib.suppress(AttributeError):
            env.render_mode = getattr(env, "render_mode", None) or "ansi"
        return str(env.render()) if getattr(env, "render_mode", None) == "ansi" else None


def draw(observation: Any, actions: list[int]) -> str:
    """Draws PettingZoo's usual board, whose two planes hold the player's and the other's pieces.
    Any other observation is printed as it is."""
    if isinstance(observation, dict):
        parts = {name: part for name, part in observation.items() if name != MASK_KEY}
        label = "{}:\n" if len(parts) > 1 else ""
        return "\n".join(label.format(name) + draw(parts[name], actions) for name in parts)
    if np.shape(board := observation)[2:] != (2,) or not np.isin(board, (0, 1)).all():
        return str(observation)
    height, width = board.shape[:2]
    cells = np.full((height, width), ".", object)
    if len(actions) - cells.size in (0, 1):
        cells.flat[:] = actions[: cells.size]
    cells[board[..., 0] > 0], cells[board[..., 1] > 0] = "X", "O"
    rows, size = [*cells, *[actions] * (len(actions) == width)], len(str(actions[-1]))
    lines = [" ".join(f"{cell:>{size}}" for cell in row) for row in rows]
    return "\n".join([*lines, "You are X."])


def _say(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)
