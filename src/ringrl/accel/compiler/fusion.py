"""Fuses loops: a temporary that is read once is computed where it is read."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

from ringrl.accel.compiler.loops import Buffer, Call, Loop, Node, Step, View, map_views

_MOST_NODES, _MOST_EPILOGUE_NODES = 64, 12
"""Limits on a fused loop's size. The code after a reduction, its epilogue, has a lower limit
because it is repeated for each register of a tile."""
_WORTH_RECOMPUTING = 16
"""A temporary this many times the size of its inputs costs more to store than to recompute."""


def fuse(steps: list[Step], results: list[View]) -> list[Step]:
    steps = _without_unused(steps, results)
    writers = Counter(view.buffer for step in steps for view in step.stores)
    readers = Counter(
        view.buffer for views in (results, *(s.loads for s in steps)) for view in views
    )
    producers: dict[Buffer, Loop] = {}
    made_from, fused = defaultdict[Buffer, list[Buffer]](list), []
    for step in steps:
        if isinstance(step, Loop):
            for buffer in [view.buffer for view in step.loads if view.buffer in producers]:
                step = _inlined(producers[buffer], step, readers[buffer] == 1) or step
            step = step.coalesced()
        for store in step.stores:  # A loop that read the old value cannot move past this store.
            if store.buffer.storage is not None or writers[store.buffer] > 1:
                for stale in made_from.pop(store.buffer, ()):
                    producers.pop(stale, None)
            elif isinstance(step, Loop) and len(step.stores) == 1:
                producers[store.buffer] = step
                for buffer in step.buffers_read:
                    made_from[buffer].append(store.buffer)
        fused.append(step)
    return _without_unused(fused, results)


def _without_unused(steps: list[Step], results: list[View]) -> list[Step]:
    needed, kept = {view.buffer for view in results}, []
    for step in reversed(steps):
        is_seen = any(v.buffer.storage is not None or v.buffer in needed for v in step.stores)
        if is_seen or (isinstance(step, Call) and (step.is_random or not step.stores)):
            needed |= {view.buffer for view in step.loads}
            kept.append(step)
    return kept[::-1]


def _inlined(
    producer: Loop, consumer: Loop, is_sole_reader: bool, may_reshape: bool = True
) -> Loop | None:
    (made,) = producer.stores
    read = next((view for view in consumer.loads if view.buffer == made.buffer), None)
    if read is None or not _pays(producer, consumer, read, is_sole_reader):
        return None
    if (mapping := index_mapping(made, read)) is None:
        reshaped = _reshaped(consumer.coalesced(), made) if may_reshape else None
        return reshaped and _inlined(producer, reshaped, is_sole_reader, may_reshape=False)
    starts, _, steps = mapping
    reduced = [dim for dim, stride in enumerate(made.strides) if not stride]
    shape = (*consumer.shape, *(made.shape[dim] for dim in reduced))

    def moved(view: View) -> View:
        offset = sum(start * view.strides[dim] for dim, start in starts.items())
        strides = [view.strides[dim] * step for dim, step in steps]
        strides += (view.strides[dim] for dim in reduced)
        offset_bytes = view.offset_bytes + offset * view.dtype.itemsize
        return View(view.buffer, offset_bytes, shape, tuple(strides), view.dtype)

    def widened(view: View) -> View:
        return replace(view, shape=shape, strides=view.strides + (0,) * len(reduced))

    value = Node("cast", (*map_views(moved, producer.values), made.dtype))
    values = map_views(lambda view: value if view == read else widened(view), consumer.values)
    return Loop(list(map(widened, consumer.stores)), values)


def _reshaped(loop: Loop, like: View) -> Loop | None:
    """Gives a flat loop the dimensions of `like`, if both have the same number of elements."""
    like = like.pick(dim for dim, stride in enumerate(like.strides) if stride)
    if (
        loop.shape != (like.size,)
        or not like.shape
        or like.size * like.dtype.itemsize != like.buffer.nbytes
    ):
        return None
    return loop.with_views(
        lambda v: replace(
            v, shape=like.shape, strides=tuple(s * v.strides[0] for s in like.strides)
        )
    )


def _pays(producer: Loop, consumer: Loop, read: View, is_sole_reader: bool) -> bool:
    (made,), nodes = producer.stores, len(producer.nodes) + len(consumer.nodes)
    if any(store.buffer in producer.buffers_read for store in consumer.stores) or any(
        node.op == "gather" and node.arguments[0] == read for node in consumer.nodes
    ):
        return False
    if producer.reduction:
        return (
            is_sole_reader
            and not consumer.reduction
            and nodes <= _MOST_EPILOGUE_NODES
            and [read.strides] == [store.strides for store in consumer.stores]
        )
    is_cheap = _WORTH_RECOMPUTING * sum(view.size for view in producer.loads) <= made.size
    is_read_once = math.prod(consumer.shape) <= made.size
    return not producer.loads or (
        is_read_once and (is_sole_reader or is_cheap) and nodes <= _MOST_NODES
    )


class IndexMapping(NamedTuple):
    starts: dict[int, int]
    ends: dict[int, int]
    """The first and the last index that is read, along each dimension of the producer's view."""
    steps: list[tuple[int, int]]
    """The producer's dimension that each of the reader's dimensions steps along, and the step."""


def index_mapping(made: View, read: View) -> IndexMapping | None:
    """Maps `read` onto `made`. Returns None if it would wrap from one dimension into the next."""
    rest, misaligned = divmod(read.offset_bytes - made.offset_bytes, made.dtype.itemsize)
    dims, starts = [dim for dim in reversed(made.order) if made.strides[dim]], {}
    for dim in dims:
        starts[dim], rest = divmod(rest, made.strides[dim])
    ends, steps = dict(starts), []
    for size, stride in zip(read.shape, read.strides, strict=True):
        if size == 1 or not stride:
            steps.append((0, 0))
            continue
        along = next((dim for dim in dims if stride % made.strides[dim] == 0), None)
        if along is None:
            return None
        steps.append((along, stride // made.strides[along]))
        ends[along] += steps[-1][1] * (size - 1)
    is_inside = all(0 <= starts[dim] <= end < made.shape[dim] for dim, end in ends.items())
    is_alike = read.dtype == made.dtype and not (rest or misaligned)
    return IndexMapping(starts, ends, steps) if is_inside and is_alike else None
