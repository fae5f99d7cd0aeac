"""The compiler's intermediate form: a nest of loops that stores expressions of strided views.

Every view in a loop has the loop's shape. A dimension along which the store's stride is 0 is
reduced. So a sum, a matrix product and a convolution are the same thing, with other strides.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import UnionType
from typing import Any

import torch

Shape = tuple[int, ...]
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
FUNCTIONS = ("sqrt", "floor", "copysign", "log", "pow")
PRODUCTS = ("dot", "sparse_dot", "dot_pairs")
"""`sparse_dot` expects many zeros in its first operand. `dot_pairs` takes pairs of bf16."""
REDUCTIONS = ("sum", "max", "min", *PRODUCTS)
KINDS = (torch.bool, torch.int64, torch.float32, torch.float64)
"""The dtypes in which arithmetic is done, in the order of promotion."""


@dataclass(frozen=True)
class Buffer:
    key: object = field(default_factory=object)
    nbytes: int = field(default=0, compare=False)
    storage: torch.UntypedStorage | None = field(default=None, compare=False)
    """The memory of a persistent buffer, which exists before the update. A temporary has None."""


def _operator(op: str) -> Any:
    return lambda *arguments: Node(op, arguments)


def _reflected(op: str) -> Any:
    return lambda *arguments: Node(op, arguments[::-1])


class Expr:
    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = map(_reflected, ("add", "sub", "mul", "div"))
    __lt__, __le__, __gt__, __ge__, eq, ne = map(_operator, COMPARISONS)
    __and__, __or__, where = map(_operator, ("and", "or", "where"))
    sqrt, floor, copysign, log, pow = map(_operator, FUNCTIONS)


@dataclass(frozen=True)
class View(Expr):
    buffer: Buffer
    offset_bytes: int
    shape: Shape
    strides: Shape
    dtype: torch.dtype

    @classmethod
    def new(cls, shape: Sequence[int], dtype: torch.dtype, order: Iterable[int] = ()) -> View:
        """A dense temporary. `order` lists its dimensions from the innermost."""
        strides, size = [0] * len(shape), 1
        for dim in list(order) or reversed(range(len(shape))):
            strides[dim], size = size, size * shape[dim]
        return cls(Buffer(nbytes=size * dtype.itemsize), 0, tuple(shape), tuple(strides), dtype)

    @property
    def size(self) -> int:
        """The number of distinct elements in the view, provided that it does not overlap itself."""
        return math.prod(n for n, stride in zip(self.shape, self.strides, strict=True) if stride)

    @property
    def order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda dim: (self.strides[dim], -dim))

    def is_apart(self, dim: int) -> bool:
        """Whether a step along `dim` clears everything that the inner dimensions span."""
        inside = self.order[: self.order.index(dim)]
        return self.strides[dim] > sum(self.strides[d] * (self.shape[d] - 1) for d in inside)

    @property
    def overlaps(self) -> bool:
        return not all(self.is_apart(dim) for dim, stride in enumerate(self.strides) if stride)

    def expand(self, shape: Shape) -> View:
        own = [stride * (n > 1) for n, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - len(own)), *own))

    def pick(self, dims: Iterable[int | None]) -> View:
        """Returns a view of `dims` in the given order. None inserts a dimension of size 1."""
        pairs = [(1, 0) if d is None else (self.shape[d], self.strides[d]) for d in dims]
        return replace(self, shape=tuple(n for n, _ in pairs), strides=tuple(s for _, s in pairs))

    def slice(self, dim: int, start: int, length: int, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset_bytes + start * strides[dim] * self.dtype.itemsize
        shape[dim], strides[dim] = length, strides[dim] * step
        return View(self.buffer, offset, tuple(shape), tuple(strides), self.dtype)


@dataclass(frozen=True, eq=False)
class Node(Expr):
    """An operation in an expression. Most are named in `Expr` or `REDUCTIONS`. The others are:

    - `cast(value, dtype)`.
    - `pair(low, high)`, which packs two bf16 values into the bits of a float32.
    - `power_of_two(x)`, which is 2 to the power of the integer in the lowest bits of x.
    - `gather(view, index, stride, size)`, which reads the view `index` strides further on.
    """

    op: str
    arguments: tuple[Any, ...]

    @cached_property
    def kind(self) -> torch.dtype:
        if self.op in ("cast", "gather"):
            return kind_of(self.arguments[self.op == "cast"])
        if self.op in ("div", *FUNCTIONS, *REDUCTIONS):
            return torch.float32
        return torch.bool if self.op in COMPARISONS else self.operand_kind

    @property
    def operand_kind(self) -> torch.dtype:
        least = torch.int64 if self.op in ("add", "sub", "mul", *COMPARISONS) else torch.bool
        return max(least, *map(kind_of, self.arguments), key=KINDS.index)


def kind_of(value: Any) -> torch.dtype:
    match value:
        case Node():
            return value.kind
        case View():
            return kind_of(value.dtype)
        case torch.dtype():
            return KINDS[(value != torch.bool) + value.is_floating_point + (value == torch.float64)]
    return KINDS[(bool, int, float).index(type(value))]


def walk(*roots: Any, skip: object = None) -> Iterator[Any]:
    """Yields each node and view once, except `skip` and whatever is reached only through it."""
    seen, waiting = {id(skip)}, list(roots)
    while waiting:
        if isinstance(value := waiting.pop(), Expr) and id(value) not in seen:
            seen.add(id(value))
            waiting += getattr(value, "arguments", ())
            yield value


def views_in(*roots: Any, skip: object = None) -> list[View]:
    return list({view: None for view in walk(*roots, skip=skip) if isinstance(view, View)})


def map_views(
    change: Callable[[View], Any], values: Iterable[Any], replaced: Mapping[Node, Node] = {}
) -> list[Any]:
    changed = dict(replaced)

    def visit(value: Any) -> Any:
        if isinstance(value, Node) and value not in changed:
            changed[value] = Node(value.op, tuple(map(visit, value.arguments)))
        return change(value) if isinstance(value, View) else changed.get(value, value)

    return list(map(visit, values))


@dataclass(eq=False)
class Loop:
    """Computes all `values`, and then writes them to `stores`. A loop has at most one reduction."""

    stores: list[View]
    values: list[Any]

    def __post_init__(self) -> None:
        self.shape, self.loads = self.stores[0].shape, views_in(*self.values)
        self.buffers_read = {view.buffer for view in self.loads}
        self.nodes = [node for node in walk(*self.values) if isinstance(node, Node)]
        self.reduction = next((node for node in self.nodes if node.op in REDUCTIONS), None)

    @cached_property
    def views(self) -> list[View]:
        return list(dict.fromkeys(self.stores + self.loads))

    @cached_property
    def form(self) -> str:
        """A key that is equal for loops which differ only in the addresses of their views."""
        names = {id(node): i for i, node in enumerate(self.nodes)}

        def name(value: Any) -> Any:
            if isinstance(value, View):
                return self.views.index(value), value.strides, value.dtype
            return [names[id(value)]] if isinstance(value, Node) else value

        parts = [self.stores, self.values, *((node.op, *node.arguments) for node in self.nodes)]
        return repr((self.shape, [list(map(name, part)) for part in parts]))

    def with_views(self, change: Callable[[View], View]) -> Loop:
        return Loop(list(map(change, self.stores)), map_views(change, self.values))

    def slice(self, dim: int, start: int, length: int) -> Loop:
        return self.with_views(lambda view: view.slice(dim, start, length))

    def coalesced(self) -> Loop:
        """Returns the loop with contiguous dimensions merged. At least one dimension remains."""
        views, shape = self.stores + self.loads, list(self.shape)
        for inner, outer in 2 * list(itertools.permutations(range(len(shape)), 2)):
            if shape[inner] > 1 and all(
                view.strides[outer] == view.strides[inner] * shape[inner] for view in views
            ):
                shape[inner], shape[outer] = shape[inner] * shape[outer], 1
        kept: list[Any] = [dim for dim, size in enumerate(shape) if size > 1] or [None]
        return self.with_views(lambda view: replace(view, shape=tuple(shape)).pick(kept))


@dataclass
class Call:
    """One of torch's operators, with views in place of tensors."""

    op: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    loads: list[View]
    changed: list[View]
    """The arguments that it changes in place."""
    results: list[View | None]
    """The operator's outputs. An output that is not a new tensor is None."""
    position: int
    """The call's index in its trace."""

    @property
    def operands(self) -> tuple[Any, ...]:
        return self.arguments, self.keywords, self.results

    @property
    def stores(self) -> list[View]:
        return self.changed + [view for view in self.results if view]

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.op.tags


Step = Loop | Call


def persistent_buffers(calls: list[Call], result: Any) -> list[Buffer]:
    """Returns a trace's buffers that are not temporaries, in the order of their first use."""
    views = [view for call in calls for view in call.loads] + find_nested(View, result)
    return list({view.buffer: None for view in views if view.buffer.storage is not None})


def map_nested(change: Callable[[Any], Any], kind: type | UnionType, value: Any) -> Any:
    """Applies `change` to each instance of `kind` in nested lists, tuples and dicts."""
    if isinstance(value, dict):
        return {key: map_nested(change, kind, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_nested(change, kind, item) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    return change(value) if isinstance(value, kind) else value


def find_nested(kind: type, value: Any) -> list[Any]:
    found: list[Any] = []
    map_nested(found.append, kind, value)
    return found
