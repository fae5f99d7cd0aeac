"""Chooses how a loop runs on this CPU: its vector dimension, register tile and loop order.

The choice follows a cost model and never a clock, and threads never split one result's sum. So an
update rounds the same way every time, on any number of threads.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from llvmlite import binding as llvm

from ringrl.accel.compiler.loops import Loop, Shape, View, views_in

_GATHER_CYCLES, _TRANSPOSE_CYCLES, _LANE_SUM_CYCLES = 32, 5, 8
_BUSY_ACCUMULATORS = 8
"""Each addition waits for the one before if a tile has fewer accumulators than this."""
_LARGEST_CACHED_BYTES = 1 << 19
_NONZERO_FRACTION, _SKIPPING_CYCLES = 0.45, 60
LEAST_SHARED_CYCLES = 20_000
"""In a loop with fewer cycles than this, a second thread costs what it saves."""
MOST_SKIPPED = 128
"""The most terms in a row whose zeros can be skipped. Their bit mask fills two registers."""


class Target(NamedTuple):
    cpu: str
    features: str
    rounds_factors: bool = False
    """Whether a wide float32 product has its operands rounded to bf16. Its sums never are."""

    @classmethod
    def host(cls, may_round: bool = False) -> "Target":
        own = cls(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
        return own._replace(rounds_factors=may_round and own.multiplies_pairs)

    def machine(self) -> llvm.TargetMachine:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        triple = llvm.Target.from_default_triple()
        return triple.create_target_machine(self.cpu, self.features, opt=2, jit=True)

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def multiplies_pairs(self) -> bool:
        """Whether to use the CPU's dot product of bf16 pairs. With AMX, torch's is faster."""
        return self.has("avx512bf16") and not self.has("amx-bf16")

    @functools.cache  # noqa: B019 (a process has only a few targets)
    def lanes_and_registers(self) -> tuple[int, int]:
        return (16, 32) if self.has("avx512f") else (8, 16)


class Schedule(NamedTuple):
    cycles: float
    lanes: int
    vector_dim: int
    vectors: int
    row_dim: int
    rows: int
    """A tile is `rows` along `row_dim` by `vectors` along `vector_dim`."""
    skipping_dim: int | None = None
    """The dimension along which terms are skipped where the first operand is 0."""

    def extent(self, dim: int) -> int:
        """Returns the tile's size along `dim`."""
        is_vector = dim == self.vector_dim
        return self.lanes * self.vectors if is_vector else self.rows if dim == self.row_dim else 1

    def transposes(self, shape: Shape, strides: Shape) -> bool:
        """Whether a square tile can be read along its rows, and transposed in registers."""
        is_square = self.rows == self.lanes and shape[self.vector_dim] % self.lanes == 0
        return is_square and strides[self.row_dim] == 1 < strides[self.vector_dim]


def schedule(loop: Loop, target: Target, is_part: bool = False) -> Schedule:
    inner = views_in(loop.reduction) if loop.reduction else []
    outer = views_in(*loop.values, skip=loop.reduction)
    strides = (tuple(view.strides for view in views) for views in (loop.stores, inner, outer))
    plan = _best(loop.shape, *strides, *target.lanes_and_registers())
    return min([plan, *_skipping(loop, target)], key=lambda each: each.cycles) if is_part else plan


def _skipping(loop: Loop, target: Target) -> Iterator[Schedule]:
    """Yields the schedules that skip zeros. Each row has its own zeros, so a tile is one row, and
    loads a vector for each addition."""
    if not loop.reduction or loop.reduction.op != "sparse_dot":
        return
    (lanes, _), (store, *_) = target.lanes_and_registers(), loop.stores
    sparse, dense = loop.reduction.arguments
    reduced = [dim for dim, stride in enumerate(store.strides) if not stride]
    if (
        len(reduced) != 1
        or len(loop.shape) < 3
        or not isinstance(sparse, View)
        or not isinstance(dense, View)
    ):
        return
    terms = loop.shape[reduced[0]]
    if sparse.strides[reduced[0]] != 1 or sparse.dtype != torch.float32 or terms > MOST_SKIPPED:
        return
    for v, size in enumerate(loop.shape):
        vectors = -(-size // lanes)
        is_whole_row = dense.strides[v] == store.strides[v] == 1 and not sparse.strides[v]
        if is_whole_row and store.order[1] == v and vectors <= _BUSY_ACCUMULATORS:
            step = max(_BUSY_ACCUMULATORS * 1.4, 1.5 * (vectors + 1))
            row = terms * _NONZERO_FRACTION * step + _SKIPPING_CYCLES
            yield Schedule(store.size / size * row, lanes, v, vectors, v, 1, *reduced)


@functools.lru_cache(4096)
def _best(
    shape: Shape,
    stores: tuple[Shape, ...],
    inner: tuple[Shape, ...],
    outer: tuple[Shape, ...],
    most_lanes: int,
    registers: int,
) -> Schedule:
    """Returns the cheapest schedule. `stores` has the strides of the stores, `inner` those of the
    loads inside the reduction, and `outer` those of the other loads."""
    kept = [dim for dim in range(len(shape)) if stores[0][dim]]
    results, options = math.prod(shape[dim] for dim in kept), []
    for v, size in enumerate(shape):
        lanes = min(most_lanes, 1 << (size - 1).bit_length())
        count = -(-size // lanes)
        vectors_per_item = count / size
        for m in [dim for dim in kept if dim != v] or [v]:
            heights = [n for n in range(1, lanes + 1 if m != v else 2) if shape[m] % n == 0]
            widths = [n for n in range(1, 9) if count % n == 0]
            tiles = itertools.product(heights, widths) if inner else [(1, 1), (heights[-1], 1)]
            for rows, vectors in tiles:
                if (rows + 1) * vectors >= registers:
                    continue
                plan, gather = Schedule(0, lanes, v, vectors, m, rows), _GATHER_CYCLES * lanes / 16
                loads = sum(
                    (rows if s[m] else 1) * (vectors if s[v] else 1) * (gather if s[v] > 1 else 1)
                    for s in inner
                ) / (rows * vectors)
                step = max(loads, 1, _BUSY_ACCUMULATORS / (rows * vectors)) + loads / 2
                finish = sum(2 * gather if s[v] > 1 else 1 for s in stores) + sum(
                    1 if s[v] < 2 else _TRANSPOSE_CYCLES if plan.transposes(shape, s) else gather
                    for s in outer
                )
                finish += 2 / rows if lanes < most_lanes else 0  # A short loop has more overhead.
                finish = finish * vectors_per_item if v in kept else finish + _LANE_SUM_CYCLES
                cycles = results * finish + bool(inner) * math.prod(shape) * vectors_per_item * step
                # A tie goes to the schedule whose rows lie closest together.
                options.append((cycles, rows * stores[0][m] * (rows > 1), plan))
    cycles, _, plan = min(options)
    return plan._replace(cycles=cycles)


def loop_order(loop: Loop, plan: Schedule) -> tuple[list[int], bool]:
    """Returns the kept dimensions, outermost first, and whether threads can split the first."""
    store = loop.stores[0]
    dims = [dim for dim in reversed(store.order) if store.strides[dim]]
    if plan.skipping_dim is not None:  # One tile spans the whole vector dimension.
        return [plan.vector_dim, *dims[:-1]], False
    if not dims or store.overlaps:  # Overlapping windows must be accumulated in order.
        return dims, bool(dims) and store.is_apart(dims[0])
    in_lanes = [view for view in views_in(loop.reduction) if not view.strides[plan.row_dim]]
    if sum(view.size * view.dtype.itemsize for view in in_lanes) > _LARGEST_CACHED_BYTES:
        dims.sort(key=lambda dim: dim != plan.vector_dim)  # The large operand is then read once.
    trips = {dim: -(-loop.shape[dim] // plan.extent(dim)) for dim in dims}
    first = next((dim for dim in dims if trips[dim] % 2 == 0 or trips[dim] > 8), dims[0])
    return sorted(dims, key=lambda dim: dim != first), True
