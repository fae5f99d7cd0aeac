"""Overridden steps as demonstrations, which take their share of each batch (Luo et al. 2024).

They stay where their actor wrote them, marked by a flag. This index is derived from those flags, so
it needs no place in a checkpoint, and a new learner rebuilds it.
"""

import numpy as np

from ringrl.core.spaces import Array
from ringrl.core.specs import ReplaySpec
from ringrl.learner.ledger import Ledger


class Interventions:
    """The window starts in the ring at which the policy was overridden. With a stride, a start
    counts if any step before the next start was overridden."""

    def __init__(self, ledger: Ledger, replay: ReplaySpec) -> None:
        shape = ledger.layout.shape
        self._ledger, self._stride, self._rows_per_block = (
            ledger,
            replay.stride,
            shape.rows_per_block,
        )
        # Only the pages of blocks that hold an overridden step are ever touched.
        self._starts = np.zeros((shape.blocks, shape.rows_per_block), np.uint16)
        self._counts, self._ends = np.zeros((2, shape.blocks), np.int64)
        self._scanned = np.zeros((2, shape.blocks), np.int64)
        self.count = 0
        self.refresh()

    def refresh(self) -> None:
        """Scans the blocks that have changed. Call it after a change to the ledger, before the
        next draw."""
        entries = self._ledger.entries
        present = np.stack([entries["generation"], entries["frontier"]])
        if changed := np.flatnonzero((present != self._scanned).any(0)).tolist():
            for block in changed:
                starts = self._overridden_starts(block)
                self._starts[block, : len(starts)], self._counts[block] = starts, len(starts)
            self._scanned, self._ends = present, self._counts.cumsum()
            self.count = int(self._ends[-1])

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Returns the slots of `count` starts, drawn uniformly."""
        ranks = rng.integers(self.count, size=count)
        blocks = self._ends.searchsorted(ranks, "right")
        rows = self._starts[blocks, ranks - self._ends[blocks] + self._counts[blocks]]
        return np.asarray(blocks * self._rows_per_block + rows)

    def _overridden_starts(self, block: int) -> Array:
        ledger = self._ledger
        if not len(marked := ledger.overridden_rows(block)):
            return marked
        leaves = ledger.tree.leaves[block * self._rows_per_block :]
        starts = np.flatnonzero(leaves[: ledger.entries["rows"][block]])
        # A row holds the action that led to it, so its step was taken from an earlier row.
        before = starts.searchsorted(marked) - 1
        latest, marked = starts[before[before >= 0]], marked[before >= 0]
        return np.unique(latest[marked - latest <= self._stride])
