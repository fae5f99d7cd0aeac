"""A sum tree over the ring's slots, which draws each slot in proportion to its priority.

Invariants:
1. A slot's priority is above 0 exactly when it is a start that can be sampled.
2. A node is recomputed from its children, never adjusted, so rounding errors do not add up.

Uniform sampling is the case in which every start has the priority 1.
"""

import numpy as np

from ringrl.core.spaces import Array
from ringrl.shm.kernel import Floats32, Floats64, Int, Ints, inline, kernel, prefetch
from ringrl.shm.layout import FANOUT, tree_levels


class PriorityTree:
    def __init__(self, leaves: Array, sums: Array) -> None:
        self.leaves = leaves
        """Each slot's priority. After writing to a range of leaves, call `refresh` for it."""
        self._sums = sums
        self._level_starts = np.cumsum([0, *tree_levels(len(leaves))[1:-1]])

    @property
    def total(self) -> float:
        return float(self._sums[-1])

    def refresh(self, first: int, end: int) -> None:
        _refresh(self.leaves, self._sums, self._level_starts, first, end)

    def refresh_ranges(self, firsts: Array, ends: Array) -> None:
        _refresh_ranges(self.leaves, self._sums, self._level_starts, firsts, ends)

    def update(self, slots: Array, priorities: Array) -> None:
        _update(self.leaves, self._sums, self._level_starts, slots, priorities)

    def find(self, points: Array, slots: Array) -> None:
        """Fills `slots` with the slot in whose interval of cumulative priority each point lies."""
        _find(self.leaves, self._sums, self._level_starts, points.copy(), slots)


@inline
def _sum_of_children(level: Array, parent: int) -> float:
    total = 0.0
    for child in level[parent * FANOUT : (parent + 1) * FANOUT]:
        total += child
    return total


@inline
def _child_under(level: Array, parent: int, point: float, before: Array) -> tuple[int, float]:
    """Returns the child that holds `point`, and the point's offset within that child.

    The child is never empty: a point that rounding has pushed past the end goes to the last child
    with a priority. `before` is scratch space for the prefix sums.
    """
    first = chosen = parent * FANOUT
    total = 0.0
    for i in range(FANOUT - 1):  # a branch here would often be mispredicted
        total += level[np.uint64(first + i)]
        before[i + 1] = total
        chosen += total <= point
    point -= before[np.uint64(chosen - first)]
    while level[chosen] == 0 and chosen > first:
        chosen -= 1
        point += level[chosen]
    return chosen, point


@kernel(Floats32, Floats64, Ints, Int, Int, allocates=False)
def _refresh(leaves: Array, sums: Array, level_starts: Array, first: int, end: int) -> None:
    last = end - 1
    for level in range(len(level_starts)):
        first, last = first // FANOUT, last // FANOUT
        for node in range(first, last + 1):
            if level == 0:
                total = _sum_of_children(leaves, node)
            else:
                total = _sum_of_children(sums[level_starts[level - 1] :], node)
            sums[level_starts[level] + node] = total


@kernel(Floats32, Floats64, Ints, Ints, Ints, allocates=False)
def _refresh_ranges(
    leaves: Array, sums: Array, level_starts: Array, firsts: Array, ends: Array
) -> None:
    for i, first in enumerate(firsts):
        if ends[i] > first:
            _refresh(leaves, sums, level_starts, first, ends[i])


@kernel(Floats32, Floats64, Ints, Ints, Floats32, allocates=False)
def _update(
    leaves: Array, sums: Array, level_starts: Array, slots: Array, priorities: Array
) -> None:
    for i, slot in enumerate(slots):
        leaves[slot] = priorities[i]
        _refresh(leaves, sums, level_starts, slot, slot + 1)


@kernel(Floats32, Floats64, Ints, Floats64, Ints)
def _find(leaves: Array, sums: Array, level_starts: Array, within: Array, slots: Array) -> None:
    # The whole batch descends one level at a time, so that its cache misses overlap.
    slots[:], before = 0, np.zeros(FANOUT)
    for level in range(len(level_starts) - 2, -1, -1):
        nodes = sums[level_starts[level] :]
        for i in range(len(slots)):
            slots[i], within[i] = _child_under(nodes, slots[i], within[i], before)
            if level:
                prefetch(sums, level_starts[level - 1] + slots[i] * FANOUT)
                prefetch(sums, level_starts[level - 1] + slots[i] * FANOUT + FANOUT // 2)
            else:
                prefetch(leaves, slots[i] * FANOUT)
    for i in range(len(slots)):
        slots[i], _ = _child_under(leaves, slots[i], within[i], before)
