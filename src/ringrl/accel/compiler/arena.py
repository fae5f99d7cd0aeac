"""Lays out the temporaries in one buffer. They reuse its memory, which keeps it in the cache."""

from collections.abc import Sequence

from ringrl.accel.compiler.forks import Fork
from ringrl.accel.compiler.loops import Buffer, Step

_ALIGNMENT = 64


def plan_arena(planned: list[Step | Fork], kept: list[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Returns each temporary's offset, and the arena's size. The `kept` buffers are never reused.

    Each thread of a fork has its own region, so neither overwrites what the other still uses, and
    they share no cache lines."""
    uses = [kept]
    makers, last_use = dict.fromkeys(kept, 0), dict[Buffer, int]()
    for step in planned:
        runs: Sequence[Sequence[Step]] = step if isinstance(step, Fork) else [[step]]
        end = len(uses) + sum(map(len, runs)) - 1
        for thread, run in enumerate(runs):
            for each in run:
                uses.append([view.buffer for view in each.loads + each.stores])
                for buffer in uses[-1]:
                    # A buffer that the other thread uses must live until the fork's end.
                    until = len(uses) - 1 if makers.setdefault(buffer, thread) == thread else end
                    last_use[buffer] = max(until, last_use.get(buffer, 0))
    last_use |= dict.fromkeys(kept, len(uses))
    offsets, size = dict[Buffer, int](), 0
    for thread in (0, 1):
        base, taken = size, dict[Buffer, tuple[int, int]]()
        for i, buffers in enumerate(uses):
            for buffer in buffers:
                if buffer.storage is None and makers[buffer] == thread and buffer not in offsets:
                    taken[buffer] = _first_gap(buffer, base, sorted(taken.values()))
                    offsets[buffer], size = taken[buffer][0], max(size, taken[buffer][1])
            taken = {buffer: span for buffer, span in taken.items() if last_use[buffer] > i}
    return offsets, size


def _first_gap(buffer: Buffer, start: int, taken: list[tuple[int, int]]) -> tuple[int, int]:
    length = -(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT
    for other_start, other_end in taken:
        if start + length <= other_start:
            break
        start = max(start, other_end)
    return start, start + length
