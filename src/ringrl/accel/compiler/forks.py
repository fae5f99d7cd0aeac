"""Finds work that two threads can do independently, such as one twin critic each.

Threads that share a loop wait for each other at its end, and the next loop reads what the other
core wrote. In a fork, each thread keeps its weights in its own cache, and loops that are too small
to share run in parallel too.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ringrl.accel.compiler.blocks import Cost
from ringrl.accel.compiler.loops import Buffer, Loop, Step
from ringrl.accel.compiler.schedule import LEAST_SHARED_CYCLES

_CALL_CYCLES, _WAIT_CYCLES = 300, 3_000
_SHARED_FACTOR = 0.6
"""A loop's time on two threads, as a fraction of its time on one."""
_MOST_LOOPS = 128
"""The most loops that one thread runs in one fork. This bounds the search."""
_LARGEST_TEMPORARY_BYTES = 2 << 20
"""A fork holds both threads' temporaries at once, and larger ones would not stay cached anyway."""


class Fork(NamedTuple):
    """Two runs of loops, one for each thread. Neither run touches what the other writes."""

    first: list[Loop]
    second: list[Loop]


def with_forks(steps: list[Step], costs: Mapping[str, Cost]) -> list[Step | Fork]:
    """`costs` has the cost of each form of loop."""
    cycles = {form: cost.cycles + _CALL_CYCLES for form, cost in costs.items()}
    planned: list[Step | Fork] = []
    for may_fork, run in itertools.groupby(steps, _may_fork):
        own: list[Any] = list(run)
        planned += _quickest(own, [cycles[loop.form] for loop in own]) if may_fork else own
    return list(_with_cache_affinity(planned))


def _may_fork(step: Step) -> bool:
    return isinstance(step, Loop) and all(
        view.buffer.storage is not None or view.buffer.nbytes <= _LARGEST_TEMPORARY_BYTES
        for view in step.views
    )


def _quickest(loops: list[Loop], cycles: list[float]) -> list[Loop | Fork]:
    """Finds the shortest path from the first loop to the last, through single loops and forks.

    A module's loops follow each other, so only two adjacent runs of loops are tried as a fork."""
    count, conflicts, elapsed = len(loops), _conflicts(loops), np.cumsum([0, *cycles])
    least, came_from = [0.0] + [np.inf] * count, dict[int, tuple[int, int]]()

    def offer(total: float, start: int, middle: int, end: int) -> None:
        if total < least[end]:
            least[end], came_from[end] = total, (start, middle)

    for middle, own in enumerate(cycles):
        alone = own if own < LEAST_SHARED_CYCLES else _SHARED_FACTOR * own + _WAIT_CYCLES
        offer(least[middle] + alone, middle, middle, middle + 1)
        before, earliest = np.array(least[:middle]), max(middle - _MOST_LOOPS, 0)
        for last in range(middle, min(middle + _MOST_LOOPS, count)):
            earliest = max([earliest, *(i + 1 for i in conflicts[last] if i < middle)])
            if earliest == middle:
                break
            first = elapsed[middle] - elapsed[earliest:middle]
            totals = before[earliest:] + np.maximum(first, elapsed[last + 1] - elapsed[middle])
            best = int(totals.argmin())
            offer(totals[best] + 2 * _WAIT_CYCLES, earliest + best, middle, last + 1)
    path, end = list[Loop | Fork](), count
    while end:
        start, middle = came_from[end]
        path.append(
            Fork(loops[start:middle], loops[middle:end]) if start < middle else loops[start]
        )
        end = start
    return path[::-1]


def _conflicts(loops: list[Loop]) -> list[set[int]]:
    """Lists the earlier loops that each loop must follow. Indirect ones may be left out."""
    writer, readers, conflicts = dict[Buffer, int](), defaultdict[Buffer, list[int]](list), []
    for i, loop in enumerate(loops):
        conflicts.append({writer[view.buffer] for view in loop.views if view.buffer in writer})
        for view in loop.loads:
            readers[view.buffer].append(i)
        for view in loop.stores:
            conflicts[i].update(readers.pop(view.buffer, ()))
            writer[view.buffer] = i
    return conflicts


def _with_cache_affinity(planned: list[Step | Fork]) -> Iterator[Step | Fork]:
    """Swaps a fork's halves where that keeps data on the core that last used it. A backward pass,
    for example, meets twin critics in the opposite order."""
    cores: dict[Buffer, int] = {}

    def cached_bytes(fork: Fork) -> int:
        views = ((core, v) for core, loops in enumerate(fork) for loop in loops for v in loop.views)
        return sum(view.buffer.nbytes for core, view in views if cores.get(view.buffer) == core)

    for step in planned:
        if isinstance(step, Fork):
            step = max(step, Fork(step.second, step.first), key=cached_bytes)
            first, second = ({v.buffer for loop in loops for v in loop.views} for loops in step)
            cores |= dict.fromkeys(first - second, 0) | dict.fromkeys(second - first, 1)
        yield step


def in_order(planned: list[Step | Fork]) -> list[Any]:
    """Returns the steps in the order in which a single thread would run them."""
    runs = (step.first + step.second if isinstance(step, Fork) else [step] for step in planned)
    return [step for run in runs for step in run]
