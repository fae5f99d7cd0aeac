"""An opponent for PettingZoo's Connect Four: alpha-beta search, four plies deep.

It knows only wins and losses, and breaks ties at random. A position is two bitboards, in which the
cell of column c and row r from the bottom is bit 7 c + r.
"""

import random
from typing import Any

import numpy as np

DEPTH = 4
_BITS = 1 << (7 * np.arange(7) + np.arange(6)[::-1, None])
_BOTTOMS = [1 << 7 * column for column in range(7)]
_COLUMNS = [0b111111 * bottom for bottom in _BOTTOMS]


def has_four(stones: int) -> bool:
    for step in (1, 6, 7, 8):
        pairs = stones & stones >> step
        if pairs & pairs >> 2 * step:
            return True
    return False


def value_of_move(own: int, other: int, cell: int, depth: int, alpha: int, beta: int) -> int:
    """The mover's value of filling `cell`: positive for a win, and larger if it comes sooner."""
    if has_four(own := own | cell):
        return depth
    if depth == 1:
        return 0
    worst = None
    for reply in free_cells(own | other).values():
        value = -value_of_move(other, own, reply, depth - 1, -beta, -alpha)
        worst = value if worst is None else min(worst, value)
        if (beta := min(beta, value)) <= alpha:
            break
    return worst or 0


def free_cells(filled: int) -> dict[int, int]:
    """The lowest free cell of each column that has one."""
    cells = ((filled + bottom) & column for bottom, column in zip(_BOTTOMS, _COLUMNS, strict=True))
    return {column: cell for column, cell in enumerate(cells) if cell}


def move_values(observation: Any, depth: int = DEPTH) -> dict[int, int]:
    own, other = (int((observation["observation"][..., n] * _BITS).sum()) for n in range(2))
    return {
        column: value_of_move(own, other, cell, depth, -depth, depth)
        for column, cell in free_cells(own | other).items()
    }


def alpha_beta(observation: Any, mask: Any) -> int:
    values = move_values(observation)
    return random.choice([move for move in values if values[move] == max(values.values())])
