"""Drawing windows from the ring into one preallocated buffer, and taking their priorities back."""

import numpy as np

from ringrl.errors import diverged
from ringrl.learner.ledger import Ledger
from ringrl.shm.layout import as_words, record_dtype
from ringrl.shm.windows import gather
from ringrl.spaces import Array
from ringrl.specs import EnvSpec, ReplaySpec

LEAST_PRIORITY = 1e-3
"""Added to every priority, so that a transition with no error can still be drawn."""
_LARGEST_PRIORITY = float(np.finfo(np.float32).max)


class Sample:
    """One batch of windows. It is allocated once, and each draw overwrites it."""

    def __init__(self, env: EnvSpec, replay: ReplaySpec, batch_size: int) -> None:
        self.env, self.replay = env, replay
        self.slots = np.zeros(batch_size, np.int64)
        self.windows = np.zeros((batch_size, replay.window), record_dtype(env, replay))
        self.steps = np.zeros(batch_size, np.int64)
        self.terminated = np.zeros(batch_size, bool)
        self.weights = np.ones(batch_size, np.float32)


class Sampler:
    def __init__(self, ledger: Ledger, sample: Sample, rng: np.random.Generator) -> None:
        self._rows_per_block = ledger.layout.shape.rows_per_block
        self._committed_rows = ledger.entries["rows"]
        self._generations = ledger.entries["generation"]
        self._ledger = ledger
        self._sample = sample
        self._slots = sample.slots
        self._replay = sample.replay
        self._rng = rng
        self._points = np.zeros(len(sample.slots))
        self._sampled_generations = np.full(len(sample.slots), -1)
        self._window_words = as_words(sample.windows)

    def draw(self) -> None:
        """Draws starts independently, in proportion to their priorities, and reads them."""
        if not self._ledger.transitions:
            raise ValueError("the ring holds no transition yet")
        tree = self._ledger.tree
        self._rng.random(out=self._points)
        self._points *= tree.total
        tree.find(self._points, self._slots)
        self.read()
        if self._replay.priority_exponent:
            self._sampled_generations[:] = self._generations[self._slots // self._rows_per_block]
            # (N P) ** -beta, over the largest in the batch: Schaul et al. 2016, section 3.4.
            drawn = tree.leaves[self._slots]
            self._sample.weights[:] = (drawn.min() / drawn) ** self._replay.importance_exponent

    def read(self) -> None:
        """Reads the windows of the sample's slots, which must all be starts."""
        gather(
            self._ledger.blocks,
            self._committed_rows,
            self._rows_per_block,
            self._replay.history,
            self._slots,
            self._window_words,
            self._sample.steps,
            self._sample.terminated,
        )

    def update_priorities(self, priorities: Array) -> None:
        """For the last sample. Skips any start that has been evicted since."""
        if priorities.shape != self._slots.shape:
            raise ValueError(
                f"need priorities of shape {self._slots.shape}, got {priorities.shape}"
            )
        least, most = priorities.min(), priorities.max()
        if not 0 <= least <= most <= _LARGEST_PRIORITY:
            raise diverged(
                f"An update gave priorities from {least} to {most}, but they must be finite and "
                "at least 0"
            )
        if not self._replay.priority_exponent:
            return
        tree = self._ledger.tree
        scaled = (priorities.astype(np.float32) + LEAST_PRIORITY) ** self._replay.priority_exponent
        same = self._generations[self._slots // self._rows_per_block] == self._sampled_generations
        same &= tree.leaves[self._slots] > 0
        tree.update(self._slots[same], scaled[same])
        self._ledger.note_priority(float(scaled.max()))
