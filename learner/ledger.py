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
from collections import defaultdict, deque
from collections.abc import Callable

import numpy as np

from ringrl.core.spaces import Array
from ringrl.core.specs import BlockRows, Lease, RingShape
from ringrl.shm.codec import words_used
from ringrl.shm.layout import CLOSED, FREE, LEASED, WORD_BYTES, RingLayout
from ringrl.shm.memory import release_mapping
from ringrl.shm.priorities import PriorityTree
from ringrl.shm.windows import count_steps, count_transitions, frontier_of, mark_starts

FirstPriorities = Callable[[int], Array] | None
"""Returns the priorities of the given number of new window starts. With None, each new start gets
the largest priority so far."""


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
        return [block for _, block in sorted(self._closed)] + still_open

    def lease_up_to(self, owner: int, count: int) -> list[Lease]:
        """Leases blocks to `owner` until it has `count` or none are left. Returns its leases."""
        leased = self._leased[owner]
        while len(leased) < count and (self._free or self._closed):
            if not self._free:
                self._evict_oldest()
                self.out_of_blocks = True
            block = self._free.popleft()
            entry = self.entries[block]
            entry["generation"] += 1
            entry["owner"] = owner
            entry["earlier_steps"] = entry["steps"]
            entry["state"] = LEASED
            leased[block] = Lease(block, int(entry["generation"]))
        return list(leased.values())

    def commit(self, owner: int, progress: list[BlockRows], first: FirstPriorities = None) -> None:
        """Admits new rows. Ignores rows that are known, or are not in a live lease of `owner`."""
        leased, most_rows = self._leased[owner], self.layout.shape.rows_per_block
        live = [
            new for new in progress if leased.get(new.block) == new[:2] and new.rows <= most_rows
        ]
        for new in live:
            entry = self.entries[new.block]
            if new.rows > entry["rows"]:
                entry["stream"], entry["serial"] = new.stream, new.serial
                self._admit(new.block, new.rows, first)
        # Blocks close only now, when each one's successor holds its unfinished windows.
        for new in live:
            if new.closed and new.block in leased:
                del leased[new.block]
                self._close(new.block)
        self._keep_to_capacity()

    def cut(self, owner: int, first: FirstPriorities = None) -> None:
        """Closes a dead actor's blocks. Each stream's last committed row acts as a truncation."""
        begun = self._begun(owner)
        for block in {self.entries[block]["stream"]: block for block in begun}.values():
            self._advance(block, int(self.entries[block]["rows"]) - 1, first)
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
        used = len(self._closed) * per_block
        for leased in self._leased.values():
            for block in leased:
                if rows := int(self.entries[block]["rows"]):
                    written = words_used(self.blocks[block], shape.rows_per_block, rows)
                    used += per_block - shape.block_bytes + written * WORD_BYTES
        return round(used)

    def rebuild(self) -> None:
        """Recomputes everything that follows from the blocks' states and row counts."""
        entries = self.entries
        free, leased, closed = (
            np.flatnonzero(entries["state"] == state).tolist() for state in (FREE, LEASED, CLOSED)
        )
        self._free = deque(free)
        self._closed = sorted(zip(entries["order"][closed].tolist(), closed, strict=True))
        self._leased: defaultdict[int, dict[int, Lease]] = defaultdict(dict)
        for block in free:
            self._empty(block)
        self.tree.refresh(0, len(self.tree.leaves))
        for block in leased:
            entry = entries[block]
            self._leased[int(entry["owner"])][block] = Lease(block, int(entry["generation"]))
            steps = count_steps(self.blocks[block], 0, entry["rows"])
            entry["steps"] = entry["earlier_steps"] + steps
            entry["transitions"] = count_transitions(self.blocks[block], 0, entry["frontier"])
            self._admit(block, int(entry["rows"]), None)
        self.transitions = int(entries["transitions"].sum())
        self.env_steps = int(self.counters["step_offset"] + entries["steps"].sum())

    def _begun(self, owner: int) -> list[int]:
        """The owner's blocks that have committed rows, in the order in which it opened them."""
        blocks = (block for block in self._leased[owner] if self.entries[block]["rows"])
        return sorted(blocks, key=lambda block: self.entries[block]["serial"])

    def _admit(self, block: int, rows: int, first: FirstPriorities) -> None:
        entry, words = self.entries[block], self.blocks[block]
        steps = count_steps(words, entry["rows"], rows)
        entry["rows"] = rows
        entry["steps"] += steps
        self.env_steps += steps
        self._advance(block, frontier_of(words, rows, self._lookahead), first)

    def _advance(self, block: int, frontier: int, first: FirstPriorities) -> None:
        entry, priorities = self.entries[block], self._priorities[block]
        known = int(entry["frontier"])
        if frontier <= known:
            return
        starts = mark_starts(self.blocks[block], known, frontier, priorities, self.max_priority)
        if first is not None:
            new = priorities[known:frontier]
            new[new > 0] = first(starts)
        base = block * len(priorities)
        self.tree.refresh(base + known, base + frontier)
        entry["frontier"] = frontier
        transitions = count_transitions(self.blocks[block], known, frontier)
        entry["transitions"] += transitions
        self.transitions += transitions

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
        while capacity is not None and self.transitions > capacity and self._closed:
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        _, block = heapq.heappop(self._closed)
        entry = self.entries[block]
        entry["state"] = FREE
        self.transitions -= int(entry["transitions"])
        self._empty(block)
        slots = self.layout.shape.rows_per_block
        self.tree.refresh(block * slots, (block + 1) * slots)
        self._free.append(block)

    def _empty(self, block: int) -> None:
        entry = self.entries[block]
        entry["rows"] = entry["frontier"] = entry["transitions"] = 0
        self._priorities[block] = 0
