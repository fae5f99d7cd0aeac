"""The layout of the ring's memory.

    | counters | ledger | priorities | their sums | block 0 | block 1 | ...

Only the learner writes the tables before the blocks, and only actors write the blocks.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ringrl.core.errors import RefusedError
from ringrl.core.spaces import Array
from ringrl.core.specs import SEAT, EnvSpec, ReplaySpec, RingShape
from ringrl.shm.memory import PAGE_BYTES, map_bytes, round_up

WORD_BYTES = 8
MOST_ROWS_PER_BLOCK = 2**16
FANOUT = 16
"""The children per node of the sum tree. Sixteen float32 leaves fill one cache line."""

LEASES_PER_STREAM = 2
"""A stream holds the block that it writes and a spare, so that no actor waits for a lease."""

FREE, LEASED, CLOSED = 0, 1, 2

COUNTERS = np.dtype(
    [
        ("is_restored", "i8"),  # the first learner has loaded any saved replay or data set
        ("is_sealed", "i8"),  # the run is over, so no block may be leased again
        ("next_order", "i8"),
        ("max_priority", "f8"),
        ("step_offset", "i8"),  # the run's steps minus the sum of the ledger's `steps`
        ("first_recorded_stream", "i8"),  # the first stream id that the recording has not used
        ("updates", "i8"),
        ("earlier_updates", "i8"),  # the highest update count that an earlier learner reached
        ("next_model_s", "f8"),  # when the next checkpoint is due, by the monotonic clock
        ("next_replay_s", "f8"),  # the time from which a checkpoint includes the replay
    ]
)
LEDGER_ENTRY = np.dtype(
    [
        ("state", "i8"),
        ("generation", "i8"),  # how often the block has been leased
        ("owner", "i8"),  # the epoch of the actor that has or had the lease
        ("stream", "i8"),  # the index of the stream within that actor
        ("serial", "i8"),  # how many blocks that actor opened before this one
        ("order", "i8"),  # the block with the lowest order is evicted first
        ("rows", "i8"),  # the committed rows
        ("frontier", "i8"),  # the starts before this row can be sampled
        ("transitions", "i8"),  # the transitions before the frontier
        ("steps", "i8"),  # the committed steps, over all of the block's generations
        ("earlier_steps", "i8"),  # the part of `steps` from earlier generations
        ("precedes_gap", "i8"),  # the block has outlasted the next one of its stream
    ]
)


def record_dtype(env: EnvSpec, replay: ReplaySpec) -> np.dtype[np.void]:
    """Returns the dtype of one row, padded to whole words. The codec sees only the words."""
    columns: dict[str, np.dtype[Any]] = {
        "observation": env.observation.stored,
        "action": env.policy_action.stored,
        "reward": np.dtype("float64"),
    }
    if clash := {*columns, "action_mask", SEAT} & replay.extras.keys():
        raise RefusedError(f"An extra column cannot be called {clash.pop()!r}.")
    if env.has_action_masks:
        columns["action_mask"] = np.dtype((bool, (env.action_coding.options,)))
    if env.takes_turns:
        columns[SEAT] = np.dtype(bool)
    columns |= {name: np.dtype((spec.dtype, spec.shape)) for name, spec in replay.extras.items()}
    # The float64 reward aligns the whole record to a word.
    return np.dtype(list(columns.items()), align=True)


def as_words(records: Array) -> Array:
    """Views records of any shape [...] as words [..., words]."""
    return records[..., None].view(np.int64)


def tree_levels(slots: int) -> list[int]:
    """Returns the padded length of each level of the sum tree, from the leaves up."""
    levels = [round_up(slots, FANOUT)]
    while levels[-1] > FANOUT:
        levels.append(round_up(levels[-1] // FANOUT, FANOUT))
    return [*levels, 1]


@dataclass(frozen=True)
class RingViews:
    counters: Array
    ledger: Array
    priorities: Array
    priority_sums: Array
    blocks: Array
    """A read-only array of [blocks, words]."""
    mappings: tuple[Array, Array]


class RingLayout:
    def __init__(self, shape: RingShape) -> None:
        if shape.block_bytes % PAGE_BYTES or shape.rows_per_block > MOST_ROWS_PER_BLOCK:
            raise ValueError(f"blocks must be whole pages, of {MOST_ROWS_PER_BLOCK} rows at most")
        self.shape = shape
        leaves, *sums = tree_levels(shape.blocks * shape.rows_per_block)
        self._tables: list[tuple[int, int, np.dtype[np.generic]]] = []
        end = 0
        for count, dtype in [
            (1, COUNTERS),
            (shape.blocks, LEDGER_ENTRY),
            (leaves, np.dtype("f4")),
            (sum(sums), np.dtype("f8")),
        ]:
            start = round_up(end, 64)
            end = start + count * dtype.itemsize
            self._tables.append((start, end, dtype))
        self._tables_bytes = round_up(end, PAGE_BYTES)
        self.total_bytes = self._tables_bytes + shape.blocks * shape.block_bytes

    def block_offset(self, block: int) -> int:
        return self.shape.offset + self._tables_bytes + block * self.shape.block_bytes

    def map(self, fd: int) -> RingViews:
        """Maps the whole ring for the learner, with writable tables and read-only blocks."""
        tables = map_bytes(fd, self.shape.offset, self._tables_bytes, writable=True)
        counters, ledger, priorities, sums = (
            tables[start:end].view(dtype) for start, end, dtype in self._tables
        )
        blocks_bytes = self.total_bytes - self._tables_bytes
        blocks = map_bytes(fd, self.block_offset(0), blocks_bytes, writable=False, whole=True)
        words = blocks.view(np.int64).reshape(self.shape.blocks, -1)
        return RingViews(counters, ledger, priorities, sums, words, (tables, blocks))
