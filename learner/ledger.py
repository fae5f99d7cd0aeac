"""The ledger records who owns each block of the ring, and which of its rows may be sampled.

    FREE --lease--> LEASED --close or cut--> CLOSED --evict--> FREE

Invariants:
1. Only the learner writes the ledger, from one thread: the thread that samples.
2. Only committed rows are read, and they do not change within a generation.
3. A block leaves sampling before it is leased again.
4. A lease is recorded before it is granted.
5. A leased block is taken back only when its writer closes it or is confirmed dead, or when
   nothing will be leased again.
6. Each change takes effect with one write, of a block's `state` or `rows`. Whatever that write
   relies on is written before it. Whatever follows it can be redone by the next Ledger.

All state is in the ring's memory, so a learner may be killed at any instruction.
"""

import heapq
import itertools
from collections import defaultdict, deque
from collections.abc import Callable

import numba
import numpy as np
from numpy.typing import ArrayLike

from ringrl.core.spaces import Array
from ringrl.core.specs import BlockRows, RingShape
from ringrl.shm.codec import FLAGS_SHIFT, OVERRIDDEN, total_words_used
from ringrl.shm.kernel import Int, Ints2, kernel
from ringrl.shm.layout import CLOSED, FREE, LEASED, LEDGER_ENTRY, WORD_BYTES, RingLayout
from ringrl.shm.memory import release_mapping
from ringrl.shm.priorities import PriorityTree
from ringrl.shm.windows import NO_STEP, NO_TRANSITION, count_rows, frontiers_of, mark_starts

_COLUMNS = len(BlockRows._fields)
FirstPriorities = Callable[[int], Array] | None
"""Returns the priorities of the given number of new window starts. With None, each new start gets
the largest priority so far."""
_KEPT_FRACTION = 0.25
"""The most of the ring's transitions that stay past their time for their overridden steps."""


class Ledger:
    def __init__(self, fd: int, shape: RingShape, lookahead: int) -> None:
        self.fd = fd
        self.layout = RingLayout(shape)
        ring = self.layout.map(fd)
        self._lookahead = lookahead
        self._mappings = ring.mappings
        self.blocks = ring.blocks
        self.counters = ring.counters[0]
        self.entries = ring.ledger
        self.tree = PriorityTree(ring.priorities, ring.priority_sums)
        self._priorities = ring.priorities[: shape.blocks * shape.rows_per_block].reshape(
            shape.blocks, -1
        )
        self.out_of_blocks = False
        self.keeps_overridden = False
        """Whether blocks with overridden steps outlast the others, as demonstrations do."""
        self.before_closing: Callable[[int], None] = lambda block: None
        self.transitions = self.env_steps = 0
        self.rebuild()

    @property
    def can_sample(self) -> bool:
        return self.tree.total > 0

    @property
    def max_priority(self) -> float:
        """The priority of a new window start: the largest so far, so that it is sampled soon."""
        return max(float(self.counters["max_priority"]), 1.0)

    def note_priority(self, priority: float) -> None:
        if priority > self.counters["max_priority"]:
            self.counters["max_priority"] = priority

    def owners(self) -> list[int]:
        return list(self._leased)

    def blocks_by_age(self) -> list[int]:
        """The blocks that hold rows, oldest first."""
        still_open = [block for owner in self._leased for block in self._begun(owner)]
        return [block for _, block in sorted(self._kept + self._closed)] + still_open

    def overridden_rows(self, block: int) -> Array:
        """The block's rows whose action was overridden, as by a person."""
        headers = self.blocks[block][: self.entries["rows"][block]]
        return np.flatnonzero((headers >> FLAGS_SHIFT) & OVERRIDDEN)

    def lease_up_to(self, owner: int, count: int) -> Array:
        """Leases blocks to `owner` until it has `count` or none are left. Returns its leases, as a
        table with the columns of `Lease`."""
        leased = self._leased[owner]
        while len(leased) < count and (self._free or self._closed or self._kept):
            if not self._free:
                self._evict_oldest()
                self.out_of_blocks = True
            block = self._free.popleft()
            entry = self.entries[block]
            entry["generation"] += 1
            entry["owner"] = owner
            entry["earlier_steps"] = entry["steps"]
            entry["state"] = LEASED
            leased[block] = None
        blocks = np.fromiter(leased, np.int64, len(leased))
        return np.array([blocks, self.entries["generation"][blocks]]).T

    def commit(self, owner: int, progress: ArrayLike, first: FirstPriorities = None) -> None:
        """Admits new rows. `progress` is a table with the columns of `BlockRows`. Ignores rows that
        are known, or are not in a live lease of `owner`."""
        table, entries = np.array(progress, np.int64).reshape(-1, _COLUMNS), self.entries
        is_new, is_closing = _sort_progress(entries, owner, self.layout.shape.rows_per_block, table)
        blocks, _, rows, _, streams, serials = table[is_new].T.copy()
        entries["stream"][blocks], entries["serial"][blocks] = streams, serials
        self._admit(blocks, rows, first)
        # Blocks close only now, when each one's successor holds its unfinished windows.
        for block in table[is_closing, 0].tolist():
            del self._leased[owner][block]
            self._close(block)
        self._keep_to_capacity()

    def cut(self, owner: int, first: FirstPriorities = None) -> None:
        """Closes a dead actor's blocks. Each stream's last committed row acts as a truncation."""
        begun = self._begun(owner)
        newest = {self.entries[block]["stream"]: block for block in begun}
        blocks = np.fromiter(newest.values(), np.int64)
        self._advance(blocks, self.entries["rows"][blocks] - 1, first)
        for block in [*begun, *self._leased.pop(owner).keys() - begun]:
            self._close(block)
        self._keep_to_capacity()

    def set_clock(self, order: int) -> None:
        """Sets the eviction order of the next block to close. Lower orders are evicted first."""
        self.counters["next_order"] = order

    def set_env_steps(self, env_steps: int) -> None:
        self.counters["step_offset"] += env_steps - self.env_steps
        self.env_steps = env_steps

    def clear(self) -> None:
        """Forgets every row. No actor may hold a lease."""
        self.entries["state"] = FREE
        self.counters["max_priority"] = 0
        self.rebuild()

    def close(self) -> None:
        """Unmaps the ring, even if something like a notebook's traceback keeps the ledger alive."""
        for mapped in self._mappings:
            release_mapping(mapped)

    def bytes_used(self) -> int:
        """The bytes of the ring that are in use. Closed blocks count in full, and open ones as far
        as they are written. Each block also counts its part of the ledger and the priorities."""
        shape = self.layout.shape
        per_block = self.layout.total_bytes / shape.blocks
        blocks = np.fromiter(itertools.chain(*self._leased.values()), np.int64)
        blocks = blocks[self.entries["rows"][blocks] > 0]
        written = WORD_BYTES * total_words_used(self.blocks, blocks, self.entries["rows"][blocks])
        tables = len(blocks) * (per_block - shape.block_bytes)
        return round((len(self._closed) + len(self._kept)) * per_block + tables + written)

    def rebuild(self) -> None:
        """Recomputes everything that follows from the blocks' states and row counts."""
        entries = self.entries
        free, leased, closed = (
            np.flatnonzero(entries["state"] == state).tolist() for state in (FREE, LEASED, CLOSED)
        )
        self._free = deque(free)
        self._closed = sorted(zip(entries["order"][closed].tolist(), closed, strict=True))
        self._kept: list[tuple[int, int]] = []
        """The closed blocks that eviction has passed over, as a heap like `_closed`."""
        self._leased: defaultdict[int, dict[int, None]] = defaultdict(dict)
        """Each owner's blocks, in the order in which it got them."""
        for block in free:
            self._empty(block)
        self.tree.refresh(0, len(self.tree.leaves))
        for block in leased:
            self._leased[int(entries["owner"][block])][block] = None
        blocks = np.array(leased, np.int64)
        rows, frontiers, zeros = entries["rows"][blocks], entries["frontier"][blocks], 0 * blocks
        steps = count_rows(self.blocks, blocks, zeros, rows, NO_STEP)
        entries["steps"][blocks] = entries["earlier_steps"][blocks] + steps
        transitions = count_rows(self.blocks, blocks, zeros, frontiers, NO_TRANSITION)
        entries["transitions"][blocks] = transitions
        self._admit(blocks, rows, None)
        self.transitions = int(entries["transitions"].sum())
        self.env_steps = int(self.counters["step_offset"] + entries["steps"].sum())

    def _begun(self, owner: int) -> list[int]:
        """The owner's blocks that have committed rows, in the order in which it opened them."""
        blocks = (block for block in self._leased[owner] if self.entries[block]["rows"])
        return sorted(blocks, key=lambda block: self.entries[block]["serial"])

    def _admit(self, blocks: Array, rows: Array, first: FirstPriorities) -> None:
        steps = count_rows(self.blocks, blocks, self.entries["rows"][blocks], rows, NO_STEP)
        self.entries["rows"][blocks] = rows
        self.entries["steps"][blocks] += steps
        self.env_steps += int(steps.sum())
        self._advance(blocks, frontiers_of(self.blocks, blocks, rows, self._lookahead), first)

    def _advance(self, blocks: Array, frontiers: Array, first: FirstPriorities) -> None:
        known = self.entries["frontier"][blocks]
        frontiers = np.maximum(frontiers, known)
        mark_starts(self.blocks, blocks, known, frontiers, self._priorities, self.max_priority)
        if first is not None:
            for block, start, end in zip(blocks, known, frontiers, strict=True):
                new = self._priorities[block, start:end]
                new[new > 0] = first(int(np.count_nonzero(new)))
        bases = blocks * self.layout.shape.rows_per_block
        self.tree.refresh_ranges(bases + known, bases + frontiers)
        self.entries["frontier"][blocks] = frontiers
        transitions = count_rows(self.blocks, blocks, known, frontiers, NO_TRANSITION)
        self.entries["transitions"][blocks] += transitions
        self.transitions += int(transitions.sum())

    def _close(self, block: int) -> None:
        entry = self.entries[block]
        if entry["rows"] == 0:
            entry["state"] = FREE
            self._free.append(block)
            return
        self.before_closing(block)
        entry["order"] = order = int(self.counters["next_order"])
        self.counters["next_order"] = order + 1
        entry["state"] = CLOSED
        heapq.heappush(self._closed, (order, block))

    def _keep_to_capacity(self) -> None:
        capacity = self.layout.shape.capacity
        while capacity is not None and self.transitions > capacity and (self._closed or self._kept):
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        block = self._next_to_evict()
        entry = self.entries[block]
        entry["state"] = FREE
        self.transitions -= int(entry["transitions"])
        self._empty(block)
        slots = self.layout.shape.rows_per_block
        self.tree.refresh(block * slots, (block + 1) * slots)
        self._free.append(block)

    def _next_to_evict(self) -> int:
        entries = self.entries
        while self._closed:
            order, block = heapq.heappop(self._closed)
            kept = [each for _, each in self._kept]
            if not (self.keeps_overridden and len(self.overridden_rows(block))):
                self._note_gap_before(block, kept)
                return block
            heapq.heappush(self._kept, (order, block))
            if entries["transitions"][[*kept, block]].sum() > _KEPT_FRACTION * self.transitions:
                break
        return heapq.heappop(self._kept)[1]

    def _note_gap_before(self, block: int, kept: list[int]) -> None:
        names = self.entries[["owner", "stream"]]
        if kept and len(earlier := np.array(kept)[names[kept] == names[block]]):
            self.entries["precedes_gap"][earlier[self.entries["serial"][earlier].argmax()]] = 1

    def _empty(self, block: int) -> None:
        entry = self.entries[block]
        entry["precedes_gap"] = 0
        entry["rows"] = entry["frontier"] = entry["transitions"] = 0
        self._priorities[block] = 0


@kernel(numba.from_dtype(LEDGER_ENTRY)[::1], Int, Int, Ints2)
def _sort_progress(entries: Array, owner: int, most_rows: int, table: Array) -> tuple[Array, Array]:
    """Returns which lines of a commit have new rows, and which close their blocks."""
    is_new, is_closing = np.zeros(len(table), np.bool_), np.zeros(len(table), np.bool_)
    for i in range(len(table)):
        block, generation, rows, closed, _, _ = table[i]
        if 0 <= block < len(entries) and rows <= most_rows:
            entry = entries[block]
            if entry.state == LEASED and entry.owner == owner and entry.generation == generation:
                is_new[i], is_closing[i] = rows > entry.rows, closed != 0
    return is_new, is_closing
