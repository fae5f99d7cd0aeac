"""Sampling and pacing for an on-policy algorithm, such as PPO.

A rollout is the windows that the ring has gained since the rollout before. Each epoch draws every
one of them once, in a new order. The actors collect the next rollout meanwhile, and then wait, so
the data lags the learner by about one rollout at most.

None of this state is shared. A new learner ignores the rows that it finds in the ring, since they
come from weights that it may not have.
"""

import math

import numpy as np

from ringrl.core.config import RunConfig
from ringrl.core.spaces import Array
from ringrl.core.specs import ReplaySpec
from ringrl.learner.flow import FlowControl
from ringrl.learner.ledger import Ledger
from ringrl.shm.kernel import Floats32, Int, Ints, Ints2, kernel

_OVERRUN = 0.25
"""The fraction of its quota by which an actor may run into the next rollout."""


class Rollouts:
    """Chooses the window starts of each batch. `epochs` need not be a whole number."""

    def __init__(
        self, ledger: Ledger, batch_windows: int, epochs: float, rng: np.random.Generator
    ) -> None:
        self._ledger, self._batch_windows = ledger, batch_windows
        self._epochs, self._rng = epochs, rng
        self._rows_per_block = ledger.layout.shape.rows_per_block
        self._generations = ledger.entries["generation"]
        self._frontiers = ledger.entries["frontier"]
        self._seen = self._generations.copy(), self._frontiers.copy()
        # Each row of these holds a start's slot, and the generation that its block had.
        self._rollout = self._epoch = self._left_over = np.zeros((0, 2), np.int64)
        self._batches_owed = 0.0

    @property
    def batches_left(self) -> int:
        return math.floor(self._batches_owed)

    def begin(self) -> None:
        """Makes a rollout of the fresh windows. Any that do not fill a batch go to the next one."""
        ring = self._ledger.tree.leaves, self._generations, self._frontiers
        fresh = _take_fresh_starts(*ring, self._rows_per_block, *self._seen)
        starts = np.concatenate([self._left_over, self._shuffled(fresh)])
        batches = len(starts) // self._batch_windows
        self._rollout, self._left_over = np.split(starts, [batches * self._batch_windows])
        self._epoch = self._rollout[:0]
        self._batches_owed += self._epochs * batches

    def fill(self, slots: Array, weights: Array) -> None:
        """Writes the next batch's starts. If a start has been evicted, which takes a ring far
        smaller than planned, another stands in for it with a weight of 0."""
        if not len(self._epoch):
            self._epoch = self._shuffled(self._rollout)
        batch, self._epoch = self._epoch[: len(slots)], self._epoch[len(slots) :]
        self._batches_owed -= 1
        slots[:], tree = batch[:, 0], self._ledger.tree
        if _weigh_starts(tree.leaves, self._generations, self._rows_per_block, batch, weights):
            tree.find(np.zeros(1), stand_in := np.zeros(1, np.int64))
            slots[weights == 0] = stand_in

    def _shuffled(self, starts: Array) -> Array:
        return starts.take(self._rng.permutation(len(starts)), 0)


class RolloutFlow(FlowControl):
    """Begins a rollout once the last one is used up and the actors have taken its steps."""

    def __init__(
        self, config: RunConfig, replay: ReplaySpec, env_steps: int, rollouts: Rollouts
    ) -> None:
        super().__init__(config, env_steps)
        self._rollouts = rollouts
        self._steps = replay.rollout_steps(config.batch_size, config.streams_per_actor)
        self._began_at = env_steps
        self._due_at = max(env_steps + self._steps, config.learning_starts)

    def follow(self, env_steps: int, transitions: int) -> None:
        if not self._rollouts.batches_left and self._is_rollout_due(env_steps):
            self._rollouts.begin()
            self._began_at, self._due_at = env_steps, env_steps + self._steps

    def ignore_steps(self, steps: int) -> None:
        self._due_at += steps

    def may_update(self, env_steps: int) -> bool:
        return self._rollouts.batches_left > 0 or self._is_rollout_due(env_steps)

    def updates_owed(self, env_steps: int) -> float:
        return self._rollouts.batches_left

    def may_grant(self, env_steps: int) -> bool:
        return env_steps < self._due_at

    def updates_until_grant(self, env_steps: int) -> float:
        return 0 if self.may_grant(env_steps) else self._rollouts.batches_left

    def limits(self, actor_steps: int, quota: int) -> tuple[int, int | None]:
        """An actor commits at its share of the rollout, and may go on while the learner answers."""
        is_near_end = self.has_all_steps(self._due_at + self._steps * self._config.action_repeat)
        overrun = 0 if is_near_end else int(quota * _OVERRUN)
        return actor_steps + quota + overrun, actor_steps + quota

    def _wanted_steps(self, env_steps: int, actors: int) -> float:
        width = self._config.streams_per_actor
        return width * math.ceil((self._due_at - env_steps) / actors / width)

    def _is_rollout_due(self, env_steps: int) -> bool:
        is_last = self.has_all_steps(env_steps) and env_steps > self._config.learning_starts
        return env_steps >= self._due_at or (is_last and env_steps > self._began_at)


@kernel(Floats32, Int[:], Int, Ints2, Floats32, allocates=False)
def _weigh_starts(
    leaves: Array, generations: Array, rows_per_block: int, starts: Array, weights: Array
) -> int:
    """Gives each start a weight of 1, or of 0 if it has been evicted. Counts the evicted ones."""
    evicted = 0
    for i in range(len(starts)):
        slot, generation = starts[i]
        weights[i] = generations[slot // rows_per_block] == generation and leaves[slot] > 0
        evicted += weights[i] == 0
    return evicted


@kernel(Floats32, Int[:], Int[:], Int, Ints, Ints)
def _take_fresh_starts(
    leaves: Array,
    generations: Array,
    frontiers: Array,
    rows_per_block: int,
    seen_generations: Array,
    seen_rows: Array,
) -> Array:
    """Returns the slot and the generation of each start that has not been seen, and notes them."""
    most = 0
    for block in range(len(frontiers)):
        if generations[block] != seen_generations[block]:
            seen_generations[block], seen_rows[block] = generations[block], 0
        most += max(frontiers[block] - seen_rows[block], 0)
    starts, count = np.empty((most, 2), np.int64), 0
    for block in range(len(frontiers)):
        for row in range(seen_rows[block], frontiers[block]):
            slot = block * rows_per_block + row
            if leaves[slot] > 0:
                starts[count, 0], starts[count, 1] = slot, generations[block]
                count += 1
        seen_rows[block] = frontiers[block]
    return starts[:count]
