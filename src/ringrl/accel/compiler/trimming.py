"""Cuts loops down to the part of a result that is read, and splits them into whole vectors."""

from collections import Counter, defaultdict

from ringrl.accel.compiler.blocks import PANEL_VECTORS, cheapest
from ringrl.accel.compiler.fusion import index_mapping
from ringrl.accel.compiler.loops import Buffer, Loop, Step, View
from ringrl.accel.compiler.schedule import Target, schedule

_LEAST_PEELED_CYCLES, _LEAST_PEELED_VECTORS = 4_000, 4


def narrowed(steps: list[Step], results: list[View]) -> list[Step]:
    """Narrows each loop to the part of its result that is read. For example, a policy's loss reads
    only the action's columns of the gradient for a critic's input."""
    writers = Counter(view.buffer for step in steps for view in step.stores)
    reads, kept = defaultdict[Buffer, list[View]](list), []
    read_anywhere = {view.buffer for view in results}
    for step in reversed(steps):
        if isinstance(step, Loop):
            made = step.stores[0].buffer
            is_own = made.storage is None and writers[made] == len(step.stores) == 1
            if is_own and made not in read_anywhere:
                step = _covering(step, reads[made])
            read_anywhere.update(n.arguments[0].buffer for n in step.nodes if n.op == "gather")
        else:
            read_anywhere.update(view.buffer for view in step.loads)
        for view in step.loads:
            reads[view.buffer].append(view)
        kept.append(step)
    return kept[::-1]


def _covering(loop: Loop, reads: list[View]) -> Loop:
    spans = defaultdict[int, list[int]](list)
    for read in reads:
        if (mapping := index_mapping(loop.stores[0], read)) is None:
            return loop
        for dim, start in mapping.starts.items():
            spans[dim] += start, mapping.ends[dim]
    part = loop
    for dim, span in spans.items():
        if (length := max(span) + 1 - min(span)) < loop.shape[dim]:
            part = part.slice(dim, min(span), length)
    return loop if part is loop else part.coalesced()


def peeled(step: Step, target: Target) -> list[Step]:
    """Splits a loop over ragged rows, such as 365 floats, into whole vectors and a remainder.

    Otherwise each store would be masked, which is slow on AMD's AVX2, and no block size would
    divide a product."""
    if not isinstance(step, Loop):
        return [step]
    plan = schedule(step, target)
    dim, size = plan.vector_dim, step.shape[plan.vector_dim]
    is_ragged = size % plan.lanes and size > _LEAST_PEELED_VECTORS * plan.lanes
    if not (is_ragged and step.stores[0].strides[dim] and plan.cycles >= _LEAST_PEELED_CYCLES):
        return [step]
    rests = {size % (vectors * plan.lanes) for vectors in (1, min(PANEL_VECTORS))}
    options = [
        [
            step.slice(dim, 0, size - rest).coalesced(),
            step.slice(dim, size - rest, rest).coalesced(),
        ]
        for rest in sorted(rests)
    ]
    return [*min(options, key=lambda loops: sum(cheapest(loop, target).cycles for loop in loops))]
