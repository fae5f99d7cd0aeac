"""A large product, cut into blocks that stay in the first-level cache.

One block of the second operand is packed on the stack, in the order in which it is read, and serves
many rows of the first operand. The partial sums stay on the stack too. Packing, multiplying and
storing are each a small loop of their own, called a part.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ringrl.accel.compiler.ir import TYPES, WHOLE, Function
from ringrl.accel.compiler.loops import PRODUCTS, Buffer, Loop, Node, Shape, View, map_views
from ringrl.accel.compiler.schedule import LEAST_SHARED_CYCLES, MOST_SKIPPED, Target, schedule

_BLOCK_BYTES, _FIRST_CACHE_BYTES = 26 << 10, 32 << 10
_MOST_ROWS = 256
PANEL_VECTORS = (8, 4)
_UNCACHED_FACTOR, _COPY_FACTOR = 1.25, 2
"""Multipliers for the estimated cycles of a product that overflows the cache, and of a copy."""


@dataclass
class Blocks:
    """A loop split into blocks of size `extents`. In a part, a view either lies on the stack, or
    has as its buffer's key the whole loop's view that it is cut from."""

    loop: Loop
    extents: Shape
    before: list[Loop]
    each: list[Loop]
    """The parts that run once for each block along the reduced dimensions."""
    after: list[Loop]

    def trips(self, dims: Sequence[int]) -> int:
        return math.prod(self.loop.shape[dim] // self.extents[dim] for dim in dims)

    def cycles(self, target: Target) -> float:
        def of(parts: list[Loop]) -> float:
            return sum(
                schedule(part, target, is_part=True).cycles
                * (1 if part is self.each[-1] else _COPY_FACTOR)
                for part in parts
            )

        kept, reduced = _kept_and_reduced(self.loop)
        once = of(self.before + self.after)
        return self.trips(kept) * (once + self.trips(reduced) * of(self.each))


class Cost(NamedTuple):
    """The estimated cycles of one way to run a loop, and its blocks if it uses any."""

    cycles: float
    blocks: Blocks | None = None


def cheapest(loop: Loop, target: Target) -> Cost:
    """Chooses the fastest way to run a loop, which need not be a product."""
    cycles, product = schedule(loop, target).cycles, loop.reduction
    if not product or product.op not in PRODUCTS or cycles < LEAST_SHARED_CYCLES:
        return Cost(cycles)
    if not all(isinstance(operand, View) for operand in product.arguments):
        return Cost(cycles)
    if min(view.size * view.dtype.itemsize for view in product.arguments) > _FIRST_CACHE_BYTES:
        cycles *= _UNCACHED_FACTOR
    options = [Cost(blocks.cycles(target), blocks) for blocks in _options(loop, product, target)]
    return min([Cost(cycles), *options], key=lambda option: option.cycles)


def _options(loop: Loop, product: Node, target: Target) -> Iterator[Blocks]:
    (lanes, _), (kept, reduced) = target.lanes_and_registers(), _kept_and_reduced(loop)
    seen = set[Shape]()
    for first, second in (product.arguments, product.arguments[::-1]):
        rows = [dim for dim in kept if not second.strides[dim]]
        columns = [dim for dim in kept if loop.stores[0].strides[dim] == 1 > first.strides[dim]]
        terms = sorted(reduced, key=first.strides.__getitem__)
        for column, vectors in itertools.product(columns, PANEL_VECTORS):
            for multiple in (lanes, 1):  # A copy transposes quickly only in whole squares.
                extents = [1] * len(loop.shape)
                width = _fill(extents, loop.shape, [column], vectors * lanes, lanes)
                depth = min(_BLOCK_BYTES // (4 * width), MOST_SKIPPED)
                _fill(extents, loop.shape, terms, depth, multiple)
                # There must be at least two blocks, so that two threads can share them.
                most_rows = min(_MOST_ROWS, loop.stores[0].size // width // 2)
                _fill(extents, loop.shape, rows, most_rows)
                if width >= lanes and second.strides[column] and tuple(extents) not in seen:
                    seen.add(tuple(extents))
                    yield _cut(loop, tuple(extents), second, column, terms)


def _fill(extents: list[int], shape: Shape, dims: list[int], most: int, multiple: int = 1) -> int:
    """Sets `extents` to whole dimensions while their product is within `most`, and then to a
    divisor of the next dimension. Returns the product."""
    taken = 1
    for dim in dims:
        fitting = [n for n in range(1, max(most // taken, 1) + 1) if shape[dim] % n == 0]
        extents[dim] = max(fitting, key=lambda n: (n == shape[dim] or n % multiple == 0, n))
        taken *= extents[dim]
        if extents[dim] < shape[dim]:
            break
    return taken


def _cut(loop: Loop, extents: Shape, second: View, column: int, terms: list[int]) -> Blocks:
    product, (kept, reduced) = loop.reduction, _kept_and_reduced(loop)
    assert product

    def piece(view: View) -> View:
        return View(Buffer(view), 0, extents, view.strides, view.dtype)

    def on_stack(dims: list[int]) -> View:
        dense = View.new([extents[dim] for dim in reversed(dims)], torch.float32)
        strides = dict(zip(reversed(dims), dense.strides, strict=True))
        own = tuple(strides.get(dim, 0) for dim in range(len(extents)))
        return replace(dense, shape=extents, strides=own)

    def over(dims: list[int], stores: list[View], values: list[object]) -> Loop:
        return Loop(stores, values).with_views(lambda view: view.pick(dims)).coalesced()

    def finishing(total: Node, dims: list[int]) -> Loop:
        values = map_views(piece, loop.values, {product: total})
        return over(dims, list(map(piece, loop.stores)), values)

    block = on_stack([column, *terms])
    copying = over([column, *terms], [block], [piece(second)])
    part = Node(product.op, tuple(block if f is second else piece(f) for f in product.arguments))
    if all(extents[dim] == loop.shape[dim] for dim in reduced):
        return Blocks(loop, extents, [], [copying, finishing(part, kept + reduced)], [])
    sums = on_stack(kept)
    adding = over(kept + reduced, [sums], [sums + part])
    before, after = over(kept, [sums], [0.0]), finishing(Node("sum", (sums,)), kept)
    return Blocks(loop, extents, [before], [copying, adding], [after])


def _kept_and_reduced(loop: Loop) -> tuple[list[int], list[int]]:
    """Returns the loop's kept and reduced dimensions, each with the innermost first."""
    store = loop.stores[0]
    kept = [dim for dim in store.order if store.strides[dim]]
    return kept, [dim for dim in store.order if dim not in kept]


class BlockedKernel(Function):
    """Iterates over the blocks. `name_of_kernel` returns the function that runs a part."""

    def __init__(self, blocks: Blocks, name_of_kernel: Callable[[Loop], str]) -> None:
        store, (kept, reduced) = blocks.loop.stores[0], _kept_and_reduced(blocks.loop)
        # A convolution's overlapping windows must all be written by one thread.
        shared = list(itertools.takewhile(store.is_apart, reversed(kept)))[::-1]
        super().__init__(blocks.loop.views, blocks.trips(shared) > 1)
        self._blocks, self._name_of_kernel = blocks, name_of_kernel
        self._indices: dict[int, str] = {}
        parts = blocks.before + blocks.each + blocks.after
        self._table = self._on_stack(f"[{1 + max(len(part.views) for part in parts)} x ptr]")
        self._scratch = {
            buffer: self._on_stack(f"[{buffer.nbytes} x i8]")
            for buffer in dict.fromkeys(view.buffer for part in parts for view in part.views)
            if not isinstance(buffer.key, View)
        }
        self._lines.append(f"store {self._flag}, {self._table}")
        terms = sorted(reduced, key=lambda dim: max(v.strides[dim] for v in blocks.loop.loads))
        with self._through(shared, self.is_shared), self._through(kept[: -len(shared) or None]):
            self._run(blocks.before)
            with self._through(terms):
                self._run(blocks.each)
            self._run(blocks.after)

    @contextlib.contextmanager
    def _through(self, dims: list[int], is_shared: bool = False) -> Iterator[None]:
        """Iterates over all of `dims` in one flat loop, so that threads get equal work."""
        with self._counting(self._blocks.trips(dims), is_shared) as index:
            for dim in dims:
                trips = f"i64 {self._blocks.trips([dim])}"
                self._indices[dim] = self._binary("urem", index, trips)
                index = self._binary("udiv", index, trips)
            yield
        for dim in dims:
            del self._indices[dim]

    def _run(self, parts: list[Loop]) -> None:
        for part in parts:
            for i, view in enumerate(part.views, start=1):
                entry = self._element("ptr", self._table, f"i64 {i}")
                self._lines.append(f"store {self._address(view.buffer)}, {entry}")
            self._lines.append(f"call void {self._name_of_kernel(part)}({self._table}, {WHOLE})")

    def _address(self, buffer: Buffer) -> str:
        if not isinstance(whole := buffer.key, View):
            return self._scratch[buffer]
        address = self._bases[whole]
        for dim, index in self._indices.items():
            step = f"i64 {whole.strides[dim] * self._blocks.extents[dim]}"
            address = self._element(TYPES[whole.dtype], address, self._binary("mul", index, step))
        return address
