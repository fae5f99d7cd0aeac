"""Drawing windows from the ring into one preallocated buffer, and updating their priorities."""

import copy
import functools
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np

from ringrl.core.errors import diverged
from ringrl.core.spaces import Array
from ringrl.core.specs import EnvSpec, ReplaySpec
from ringrl.learner.interventions import Interventions
from ringrl.learner.ledger import Ledger
from ringrl.learner.rollouts import Rollouts
from ringrl.shm.kernel import Float, Floats32, Floats64, Int, Ints, kernel
from ringrl.shm.layout import CLOSED, WORD_BYTES, as_words, record_dtype
from ringrl.shm.memory import round_up
from ringrl.shm.windows import gather

LEAST_PRIORITY = 1e-3
"""Added to every priority, so that a transition with no error can still be drawn."""

_LARGEST_PRIORITY = float(np.finfo(np.float32).max)
_ZEROS = partial(np.zeros, dtype=np.uint8)


class Sample:
    """One batch of windows, in one piece of memory. Each draw overwrites it."""

    def __init__(
        self,
        env: EnvSpec,
        replay: ReplaySpec,
        batch_size: int,
        allocate: Callable[[int], Array] = _ZEROS,
    ) -> None:
        self.env, self.replay = env, replay
        self.slots = np.zeros(batch_size, np.int64)
        # The widest dtype comes first, so that every column is aligned.
        items = [self._window_dtype(), *map(np.dtype, (np.int64, np.float32, bool))]
        ends = np.cumsum([batch_size * item.itemsize for item in items])
        self.memory = allocate(round_up(int(ends[-1]), WORD_BYTES))
        self.windows, self.steps, self.weights, self.terminated = (
            part.view(item.base).reshape(batch_size, *item.shape)
            for part, item in zip(np.split(self.memory, ends), items, strict=False)
        )
        self.weights[:] = 1

    def part(self, rows: slice) -> Self:
        part = copy.copy(self)
        for name in ("slots", "windows", "steps", "weights", "terminated"):
            setattr(part, name, getattr(self, name)[rows])
        return part

    def _window_dtype(self) -> np.dtype[Any]:
        return np.dtype((record_dtype(self.env, self.replay), (self.replay.window,)))


class Sampler:
    def __init__(
        self,
        ledger: Ledger,
        sample: Sample,
        rng: np.random.Generator,
        has_ages: bool = True,
        rollouts: Rollouts | None = None,
    ) -> None:
        """If `rollouts` is given, it chooses the windows, and priorities play no part."""
        self.sample, self._rollouts = sample, rollouts
        self.importance_exponent = sample.replay.importance_exponent
        self._rows_per_block = ledger.layout.shape.rows_per_block
        self._committed_rows = ledger.entries["rows"]
        self._generations = ledger.entries["generation"]
        self._ledger = ledger
        self._slots = sample.slots
        self._replay = sample.replay
        self._rng = rng
        recency = sample.replay.recency if has_ages else 1
        # The recent samples are spread through the batch, since a trainer may use only a part.
        recent = np.floor(np.arange(len(sample.slots) + 1) * sample.replay.recent_share)
        self._draws = np.where(np.diff(recent), recency, 1)
        self._points = np.zeros(self._draws.sum())
        self._candidates = np.zeros(len(self._points), np.int64)
        self._ages = ledger.entries["state"], ledger.entries["order"]
        self._sampled_generations = np.full(len(sample.slots), -1)
        self._new_leaves = np.zeros(len(sample.slots), np.float32)
        self._window_words = as_words(sample.windows)
        self._interventions: Interventions | None = None
        self._batch_size = len(sample.slots)
        self._overridden_rows: Array | None = None
        """The rows that overridden steps fill. With None, each row may be one, by chance."""

    def mix_in(self, interventions: Interventions) -> None:
        """Gives overridden steps the demonstrations' share of each batch from now on."""
        self._interventions = interventions

    def draw(self) -> None:
        """Draws window starts independently, in proportion to their priorities, and reads the
        windows. With `recency`, some starts are the newest of `recency` independent draws."""
        if not self._ledger.can_sample:
            raise ValueError("the ring holds no transition yet")
        if self._rollouts:
            self._rollouts.fill(self._slots, self.sample.weights)
            self.read()
            return
        tree = self._ledger.tree
        self._rng.random(out=self._points)
        self._points *= tree.total
        if len(self._points) == len(self._slots):
            tree.find(self._points, self._slots)
        else:
            tree.find(self._points, self._candidates)
            _keep_newest(
                *self._ages, self._rows_per_block, self._draws, self._candidates, self._slots
            )
        overridden = self._draw_overridden(self._interventions) if self._interventions else None
        self.read()
        if self._replay.priority_exponent:
            _importance_weights(
                tree.leaves,
                self._generations,
                self._rows_per_block,
                self._slots,
                self.importance_exponent,
                self._sampled_generations,
                self.sample.weights,
            )
            if overridden is not None:  # These were drawn uniformly.
                self.sample.weights[overridden] = 1

    def _draw_overridden(self, interventions: Interventions) -> Array | None:
        """Replaces some of the slots, and returns their rows. While there are few overridden
        steps, each is drawn about once in a batch at most."""
        if not interventions.count:
            return None
        if (rows := self._overridden_rows) is None:
            share = min(self._replay.demonstration_share, interventions.count / self._batch_size)
            rows = np.flatnonzero(self._rng.random(len(self._slots)) < share)
        self._slots[rows] = interventions.draw(len(rows), self._rng)
        return rows

    def read(self) -> None:
        """Reads the window at each of the sample's slots. Every slot must be a window start."""
        gather(
            self._ledger.blocks,
            self._committed_rows,
            self._rows_per_block,
            self._replay.past,
            self._slots,
            self._window_words,
            self.sample.steps,
            self.sample.terminated,
        )

    def require_one_each(self, shape: tuple[int, ...]) -> None:
        if shape != self._slots.shape:
            raise ValueError(f"need priorities of shape {self._slots.shape}, got {tuple(shape)}")

    def update_priorities(self, priorities: Array) -> None:
        """Sets the priorities of the last sample, except at starts that have since been evicted."""
        self.require_one_each(priorities.shape)
        if self._rollouts:
            return
        tree = self._ledger.tree
        largest = _rescale(
            tree.leaves,
            self._generations,
            self._rows_per_block,
            self._slots,
            self._replay.priority_exponent,
            self._sampled_generations,
            priorities.astype(float),
            self._new_leaves,
        )
        if largest < 0:
            raise diverged(
                f"An update gave priorities from {priorities.min()} to {priorities.max()}, but "
                "they must be finite and at least 0"
            )
        if self._replay.priority_exponent:
            tree.update(self._slots, self._new_leaves)
            self._ledger.note_priority(largest)


class BulkSampler(Sampler):
    """Draws several small uniform batches at once. An update pushes the sampler's code out of the
    CPU's caches, and fetching that code again costs more than running it."""

    def __init__(
        self, ledger: Ledger, sample: Sample, rng: np.random.Generator, batches: int
    ) -> None:
        super().__init__(ledger, sample, rng)
        bulk = Sample(sample.env, sample.replay, batches * len(sample.slots))
        self._bulk = Sampler(ledger, bulk, rng)
        size = len(sample.slots)
        self._batches = [
            _columns(bulk.part(slice(i * size, (i + 1) * size))) for i in range(batches)
        ]
        self._columns = _columns(sample)
        self._left = 0

    def mix_in(self, interventions: Interventions) -> None:
        self._bulk.mix_in(interventions)
        self._bulk._batch_size = self._batch_size

    def draw(self) -> None:
        if not self._left:
            self._bulk.draw()
            self._left = len(self._batches)
        windows, steps, terminated = self._columns
        windows[:], steps[:], terminated[:] = self._batches[-self._left]
        self._left -= 1


def _columns(sample: Sample) -> list[memoryview]:
    """Returns the columns as memoryviews, whose copying runs far less code than NumPy's."""
    columns = as_words(sample.windows), sample.steps, sample.terminated
    return [column.data.cast("B") for column in columns]


class MixedSampler(Sampler):
    """Draws the end of each batch from the demonstrations, as RLPD does (Ball et al. 2023).
    Overridden steps join those as equals, and take the first of their rows."""

    def __init__(
        self, ledger: Ledger, sample: Sample, rng: np.random.Generator, demonstrations: Ledger
    ) -> None:
        super().__init__(ledger, sample, rng)
        count = len(sample.slots)
        self._own = min(max(round(count * (1 - sample.replay.demonstration_share)), 1), count - 1)
        self._demonstrations = demonstrations
        self._parts_for = functools.cache(self._split)
        self._parts = self._parts_for(0)

    def draw(self) -> None:
        if self._interventions:
            count = self._interventions.count
            share = count / (count + self._demonstrations.transitions)
            self._parts = self._parts_for(self._rng.binomial(len(self._slots) - self._own, share))
        for sampler, _ in self._parts:
            sampler.importance_exponent = self.importance_exponent
            sampler.draw()

    def update_priorities(self, priorities: Array) -> None:
        self.require_one_each(priorities.shape)
        for sampler, rows in self._parts:
            sampler.update_priorities(priorities[rows])

    def _split(self, overridden: int) -> list[tuple[Sampler, slice]]:
        """Returns each ring's sampler and rows, for a batch with so many overridden steps."""
        end, sample, rng = self._own + overridden, self.sample, self._rng
        own = Sampler(self._ledger, sample.part(slice(end)), rng)
        if overridden:
            own._interventions, own._overridden_rows = (
                self._interventions,
                np.arange(self._own, end),
            )
        if end == len(self._slots):
            return [(own, slice(end))]
        rest = Sampler(self._demonstrations, sample.part(slice(end, None)), rng, has_ages=False)
        return [(own, slice(end)), (rest, slice(end, None))]


@kernel(Int[:], Int[:], Int, Ints, Ints, Ints)
def _keep_newest(
    states: Array, orders: Array, rows_per_block: int, draws: Array, candidates: Array, slots: Array
) -> None:
    """Keeps the newest candidate of each group of `draws[i]`. Blocks are ordered by when they
    closed, and open blocks are the newest."""
    end = 0
    for i, count in enumerate(draws):
        newest, end = (-np.inf, 0), end + count
        for slot in candidates[end - count : end]:
            block, row = divmod(slot, rows_per_block)
            when = (float(orders[block]) if states[block] == CLOSED else np.inf, row)
            if when > newest:
                newest, slots[i] = when, slot


@kernel(Floats32, Int[:], Int, Ints, Float, Ints, Floats32)
def _importance_weights(
    leaves: Array,
    generations: Array,
    rows_per_block: int,
    slots: Array,
    beta: float,
    sampled_generations: Array,
    weights: Array,
) -> None:
    """Computes (N P) ** -beta, divided by the batch's largest (Schaul et al. 2016, section 3.4)."""
    least = leaves[slots[0]]
    for slot in slots:
        least = min(least, leaves[slot])
    for i, slot in enumerate(slots):
        sampled_generations[i] = generations[slot // rows_per_block]
        weights[i] = (least / leaves[slot]) ** np.float32(beta)


@kernel(Floats32, Int[:], Int, Ints, Float, Ints, Floats64, Floats32)
def _rescale(
    leaves: Array,
    generations: Array,
    rows_per_block: int,
    slots: Array,
    alpha: float,
    sampled_generations: Array,
    priorities: Array,
    new_leaves: Array,
) -> float:
    """Turns priorities into the tree's leaves. An evicted slot keeps its leaf. Returns the largest
    new leaf, or -1 if a priority is negative or not finite."""
    largest = 0.0
    for i, slot in enumerate(slots):
        if not 0 <= priorities[i] <= _LARGEST_PRIORITY:
            return -1
        if alpha:
            scaled = np.float32(priorities[i] + LEAST_PRIORITY) ** np.float32(alpha)
            is_same = generations[slot // rows_per_block] == sampled_generations[i]
            new_leaves[i] = scaled if is_same and leaves[slot] > 0 else leaves[slot]
            largest = max(largest, float(scaled))
    return largest
