"""Which block is whose, and which of its rows may be sampled.

    FREE --lease--> LEASED --close or cut--> CLOSED --evict--> FREE

Invariants:
1. Only the learner writes the ledger, from one thread: the thread that samples.
2. Only committed rows are read, and they do not change within a generation.
3. A block leaves sampling before it is leased again.
4. A lease is recorded before it is granted.
5. A leased block is taken back only when its writer closes it or is confirmed dead.

All state is in the ring's memory. The queues and totals here are rebuilt from it.
"""

from collections import defaultdict, deque

import numpy as np

from ringrl.shm.codec import words_used
from ringrl.shm.layout import CLOSED, FREE, LEASED, WORD_BYTES, RingLayout
from ringrl.shm.priorities import PriorityTree
from ringrl.shm.windows import count_steps, frontier_of, mark_starts
from ringrl.specs import BlockRows, Lease, RingShape


class Ledger:
    def __init__(self, fd: int, shape: RingShape, lookahead: int) -> None:
        self.layout = RingLayout(shape)
        ring = self.layout.map(fd)
        self._lookahead = lookahead
        self.blocks = ring.blocks
        self._counters = ring.counters[0]
        self.entries = ring.ledger
        self.tree = PriorityTree(ring.priorities, ring.priority_sums)

        state = self.entries["state"]
        by_age = np.argsort(self.entries["order"], kind="stable")
        self._free = deque(np.flatnonzero(state == FREE).tolist())
        self._closed = deque(by_age[state[by_age] == CLOSED].tolist())
        self._leased: defaultdict[int, dict[int, Lease]] = defaultdict(dict)
        for block in np.flatnonzero(state == LEASED).tolist():
            entry = self.entries[block]
            self._leased[int(entry["owner"])][block] = Lease(block, int(entry["generation"]))
        self.transitions = int(self.entries["transitions"].sum())
        self.env_steps = int(self._counters["env_steps"])
        self.out_of_blocks = False

    @property
    def max_priority(self) -> float:
        """What a new start gets, so that it is likely to be seen soon."""
        return max(float(self._counters["max_priority"]), 1.0)

    def note_priority(self, priority: float) -> None:
        if priority > self._counters["max_priority"]:
            self._counters["max_priority"] = priority

    def owners(self) -> list[int]:
        return list(self._leased)

    def lease_up_to(self, owner: int, count: int) -> list[Lease]:
        """Tops the owner's leases up to `count`, as far as there are blocks, and lists them."""
        leased = self._leased[owner]
        while len(leased) < count and (self._free or self._closed):
            if not self._free:
                self._evict_oldest()
                self.out_of_blocks = True
            block = self._free.popleft()
            entry = self.entries[block]
            entry["generation"] += 1
            entry["owner"] = owner
            entry["state"] = LEASED
            leased[block] = Lease(block, int(entry["generation"]))
        return list(leased.values())

    def commit(self, owner: int, progress: list[BlockRows]) -> None:
        """Ignores whatever is not a live lease of this owner, or is known already."""
        leased = self._leased[owner]
        for block, generation, rows, closed in progress:
            if leased.get(block) != (block, generation) or rows > self.layout.shape.rows_per_block:
                continue
            if rows > self.entries[block]["rows"]:
                self._admit(block, rows, frontier_of(self.blocks[block], rows, self._lookahead))
            if closed:
                del leased[block]
                self._close(block)
        self._keep_to_capacity()

    def cut(self, owner: int) -> None:
        """Closes a dead actor's blocks. Their last committed rows act as truncations."""
        for block in self._leased.pop(owner, {}):
            entry = self.entries[block]
            rows = int(entry["rows"])
            self._admit(block, rows, max(rows - 1, int(entry["frontier"])))
            self._close(block)
        self._keep_to_capacity()

    def bytes_used(self) -> int:
        """The ring's bytes that no new row can have: closed blocks whole and open ones as far as
        they are written, each with its share of the ledger and the priorities."""
        shape = self.layout.shape
        per_block = self.layout.total_bytes / shape.blocks
        used = len(self._closed) * per_block
        for leased in self._leased.values():
            for block in leased:
                if rows := int(self.entries[block]["rows"]):
                    written = words_used(self.blocks[block], shape.rows_per_block, rows)
                    used += per_block - shape.block_bytes + written * WORD_BYTES
        return round(used)

    def _admit(self, block: int, rows: int, frontier: int) -> None:
        entry, words = self.entries[block], self.blocks[block]
        self.env_steps += count_steps(words, entry["rows"], rows)
        self._counters["env_steps"] = self.env_steps
        entry["rows"] = rows
        known = int(entry["frontier"])
        if frontier > known:
            base = block * self.layout.shape.rows_per_block
            starts = mark_starts(words, known, frontier, self.tree.leaves[base:], self.max_priority)
            self.tree.refresh(base + known, base + frontier)
            entry["frontier"] = frontier
            entry["transitions"] += starts
            self.transitions += starts

    def _close(self, block: int) -> None:
        entry = self.entries[block]
        if entry["rows"] == 0:
            entry["state"] = FREE
            self._free.append(block)
            return
        entry["order"] = self._counters["closed_blocks"]
        entry["state"] = CLOSED
        self._counters["closed_blocks"] += 1
        self._closed.append(block)

    def _keep_to_capacity(self) -> None:
        capacity = self.layout.shape.capacity
        while capacity is not None and self.transitions > capacity and self._closed:
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        block = self._closed.popleft()
        entry = self.entries[block]
        first = block * self.layout.shape.rows_per_block
        end = first + self.layout.shape.rows_per_block
        self.tree.leaves[first:end] = 0
        self.tree.refresh(first, end)
        self.transitions -= int(entry["transitions"])
        entry["rows"] = entry["frontier"] = entry["transitions"] = 0
        entry["state"] = FREE
        self._free.append(block)
