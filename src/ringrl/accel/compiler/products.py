"""Matrix products and convolutions as loops, with their operands laid out to suit the CPU.

An operand names its dimensions as einsum does. A dimension with two letters is a convolution's:
"yi" is row `y * stride + i`. A result with one of those overlaps itself, so it is accumulated.
"""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from ringrl.accel.compiler.blocks import cheapest
from ringrl.accel.compiler.loops import Loop, Node, View
from ringrl.accel.compiler.schedule import Target, schedule

_RELAYOUT_FACTOR = 2
"""A copy in another layout counts this many times its cycles, for the cache misses that it adds."""
_LEAST_ROUNDED_SIDE = 32
"""In a product with a shorter side, rounding the operands to bf16 would cost what it saves."""


class Operand(NamedTuple):
    view: View
    dims: tuple[str, ...]
    is_sparse: bool = False
    """Whether the operand is likely to have many zeros."""

    def stride(self, letter: str) -> int:
        return self.view.strides[self.dims.index(letter)] if letter in self.dims else 0

    def with_innermost(self, *letters: str) -> "Operand":
        """Returns the operand itself if one of `letters` is its innermost dimension. Otherwise
        returns an unfilled temporary in which they all are innermost."""
        if not any(self.stride(letter) for letter in letters) or 1 in map(self.stride, letters):
            return self
        order = sorted(self.view.order, key=lambda dim: self.dims[dim] not in letters)
        return self._replace(view=View.new(self.view.shape, self.view.dtype, order))


def product(
    like: Operand, left: Operand, right: Operand, target: Target, steps: Mapping[str, int] = {}
) -> tuple[View, list[Loop]]:
    """Returns a float32 temporary of the shape of `like`, and the loops that fill it."""
    loops: list[Loop] = []
    op, operands = "dot", [left, right]
    is_wide = min(left.view.shape + right.view.shape) >= _LEAST_ROUNDED_SIDE
    if left.view.dtype == torch.bfloat16 or (target.rounds_factors and is_wide and not steps):
        op, operands = "dot_pairs", _in_pairs(like, operands, target, loops)
    plain = like._replace(view=View.new(like.view.shape, torch.float32, like.view.order))
    sizes = {
        dim: size
        for view, dims, _ in (plain, *operands)
        for dim, size in zip(dims, view.shape, strict=True)
        if len(dim) == 1
    }
    overlaps = any(len(dim) > 1 for dim in like.dims)

    def spread(operand: Operand) -> View:
        strides = dict.fromkeys(sizes, 0)
        for dim, stride in zip(operand.dims, operand.view.strides, strict=True):
            strides |= (
                {dim[0]: stride * steps[dim[0]], dim[1]: stride} if dim[1:] else {dim: stride}
            )
        return replace(operand.view, shape=(*sizes.values(),), strides=(*strides.values(),))

    def as_loop(option: list[Operand]) -> Loop:
        result, *inputs = map(spread, option)
        sparse = [i for i, operand in enumerate(option[1:]) if operand.is_sparse]
        total = Node("sparse_dot" if sparse else op, tuple(inputs[:: -1 if sparse == [1] else 1]))
        return Loop([result], [result + total if overlaps else total])

    def cycles(option: list[Operand]) -> float:
        pairs = zip(given, option, strict=True)
        copies = [Loop([new.view], [old.view]) for old, new in pairs if new.view != old.view]
        copying = sum(schedule(copy.coalesced(), target).cycles for copy in copies)
        return cheapest(as_loop(option).coalesced(), target).cycles + _RELAYOUT_FACTOR * copying

    given = [plain, *(operand._replace(is_sparse=False) for operand in operands)]
    options = [[operand.with_innermost(dim) for operand in given] for dim in like.dims]
    summed = [letter for letter in sizes if letter not in "".join(like.dims)]
    for dim, (first, second) in itertools.product(like.dims, [(1, 2), (2, 1)]):
        if dim in given[second].dims:  # Blocking repacks this operand, so it needs no copy.
            options.append([plain.with_innermost(dim), *given[1:]])
            if operands[first - 1].is_sparse:
                options.append(options[-1].copy())
                options[-1][first] = operands[first - 1].with_innermost(*summed)
    best = min(options, key=cycles)
    loops += (
        Loop([new.view], [old.view])
        for old, new in zip(operands, best[1:], strict=True)
        if new.view != old.view
    )
    zeros = [Loop([best[0].view], [0.0])] if overlaps else []
    main = as_loop(best)
    if op == "dot_pairs" and schedule(main.coalesced(), target).lanes < 4:
        raise NotImplementedError  # No bf16 instruction has fewer than four lanes.
    return best[0].view, [*loops, *zeros, main]


def _in_pairs(
    like: Operand, operands: list[Operand], target: Target, loops: list[Loop]
) -> list[Operand]:
    """Packs adjacent bf16 terms into 32-bit words, because the CPU multiplies them in pairs."""
    left, right = operands
    sizes = dict(zip(left.dims, left.view.shape, strict=True))
    summed = [dim for dim in sizes if dim in right.dims and dim not in "".join(like.dims)]
    if not target.multiplies_pairs:
        raise NotImplementedError
    letter = max(
        summed,
        key=lambda dim: (
            sizes[dim] % 2 == 0,
            sum(o.view.size for o in operands if o.stride(dim) == 1),
        ),
    )
    if sizes[letter] % 2 and left.view.dtype == torch.bfloat16:
        raise NotImplementedError  # With a few odd channels, torch can be twice as fast.
    paired = []
    for view, dims, _ in operands:
        dim = dims.index(letter)
        if sizes[letter] % 2 or (view.strides[dim] == 1 and view.dtype == torch.float32):
            view = _evened(view, dim, loops)
        even, odd = (view.slice(dim, start, view.shape[dim] // 2, step=2) for start in (0, 1))
        if view.strides[dim] == 1 and not any(stride % 2 for stride in even.strides):
            pairs = replace(even, strides=tuple(s // 2 for s in even.strides), dtype=torch.float32)
        else:
            pairs = View.new(even.shape, torch.float32, view.order)
            loops.append(Loop([pairs], [Node("pair", (even, odd))]))
        paired.append(Operand(pairs, dims))
    return paired


def _evened(view: View, dim: int, loops: list[Loop]) -> View:
    """Returns a bf16 copy, padded with a zero along `dim` if its size there is odd."""
    size = view.shape[dim]
    copy = View.new(view.slice(dim, 0, size + size % 2).shape, torch.bfloat16, view.order)
    loops.append(Loop([copy.slice(dim, 0, size)], [view]))
    if size % 2:
        loops.append(Loop([copy.slice(dim, size, 1)], [0.0]))
    return copy
