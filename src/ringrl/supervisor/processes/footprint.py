"""Measuring the memory of each of a run's processes, cheaply enough to do twice a second.

A process's resident size includes the ring, and every page that it shares with its fork siblings.
Its proportional share of those pages takes a walk of its page tables. So that walk is made seldom,
and in between the share is assumed to change as much as the resident anonymous memory does.
"""

import time
from dataclasses import dataclass

from ringrl.core.system.process_memory import process_memory

_EXACT_EVERY_S = 2.0
_EXACT_TIME_FRACTION = 0.01


@dataclass(frozen=True)
class Family:
    """A process, with the processes that it started."""

    name: str
    role: str
    pid: int
    pids: list[int]
    is_warm: bool = False


@dataclass(frozen=True)
class Footprint:
    family: Family
    heap_bytes: int
    page_table_bytes: int

    @property
    def private_bytes(self) -> int:
        return self.heap_bytes + self.page_table_bytes


class MemoryMeter:
    def __init__(self) -> None:
        self._others_shares: dict[int, int] = {}
        self._next_exact_s = self._changed_s = 0.0

    def measure(self, families: list[Family]) -> list[Footprint]:
        began_s, spent_s = time.monotonic(), time.process_time()
        pids = {pid for family in families for pid in family.pids}
        if has_changed := pids != self._others_shares.keys():
            self._changed_s = began_s
        exact = has_changed or began_s >= self._next_exact_s
        sizes = {pid: process_memory(pid, exact=exact) for pid in pids}
        if exact:
            self._others_shares = {pid: size.resident - size.share for pid, size in sizes.items()}
            took_s = time.process_time() - spent_s
            wait_s = max(_EXACT_EVERY_S, took_s / _EXACT_TIME_FRACTION)
            # A young process is walked more often, since copying a shared page changes its share
            # but not its resident size.
            self._next_exact_s = began_s + min(wait_s, (began_s - self._changed_s) / 2)
        return [
            Footprint(
                family,
                sum(max(sizes[pid].resident - self._others_shares[pid], 0) for pid in family.pids),
                sum(sizes[pid].page_tables for pid in family.pids),
            )
            for family in families
        ]
