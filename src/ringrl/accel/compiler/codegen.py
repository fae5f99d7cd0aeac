"""Writes a loop as a function in LLVM IR. Every value is a vector of the schedule's width."""

import contextlib
import itertools
import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from ringrl.accel.compiler.ir import TYPES, Function, type_of
from ringrl.accel.compiler.loops import COMPARISONS, FUNCTIONS, KINDS, Loop, Node, View, kind_of
from ringrl.accel.compiler.schedule import LEAST_SHARED_CYCLES, Schedule, loop_order

_KIND_TYPES = {kind: "i1" if kind == torch.bool else TYPES[kind] for kind in KINDS}
_CASTS = {
    ("i1", "i64"): "zext",
    ("float", "double"): "fpext",
    ("double", "float"): "fptrunc",
    **dict.fromkeys([("i1", "float"), ("i1", "double")], "uitofp"),
    **dict.fromkeys([("i64", "float"), ("i64", "double")], "sitofp"),
}
_IDENTITIES = {"max": -torch.inf, "min": torch.inf}

Place = tuple[int, int]
"""A position in the register tile: the index of a row, and of a vector in that row."""


class Kernel(Function):
    def __init__(self, loop: Loop, plan: Schedule, is_part: bool) -> None:
        order, can_share = loop_order(loop, plan)
        super().__init__(
            loop.views, can_share and not is_part and plan.cycles >= LEAST_SHARED_CYCLES
        )
        self._loop, self._plan, self._order = loop, plan, order
        self._indices: dict[int, str] = {}
        self._totals: dict[Place, str] = {}
        self._tile = list(itertools.product(range(plan.rows), range(plan.vectors)))
        floats = self._vector("float")
        sums = {p: self._on_stack(floats) for p in self._tile if loop.reduction}
        with self._loops(order, self.is_shared):
            if loop.reduction:
                self._reduce(loop.reduction, sums)
            for place in self._tile:
                self._store_all(place)

    def _reduce(self, node: Node, sums: dict[Place, str]) -> None:
        floats, store = self._vector("float"), self._loop.stores[0]
        identity = self._constant(_IDENTITIES.get(node.op, 0.0), "float")
        self._lines += (f"store {identity}, {address}" for address in sums.values())
        reduced = [dim for dim, stride in enumerate(store.strides) if not stride]
        reduced.sort(key=lambda dim: -max((v.strides[dim] for v in self._loop.loads), default=0))
        with self._loops(reduced):
            for place, address in sums.items():
                terms = [self._value(term, place, torch.float32) for term in node.arguments]
                total = self._new(floats, f"load {floats}, {address}")
                if self._plan.vector_dim in reduced and (mask := self._mask(place)):
                    terms = [self._select(mask, term, identity) for term in terms]
                self._lines.append(f"store {self._combine(node.op, total, *terms)}, {address}")
        self._totals = {p: self._new(floats, f"load {floats}, {at}") for p, at in sums.items()}
        if self._plan.vector_dim in reduced:
            op, self._tile = (
                node.op if node.op in _IDENTITIES else "sum",
                self._tile[:: self._plan.vectors],
            )
            for row, _ in self._tile:
                total, lanes = self._totals[row, 0], range(self._plan.lanes)
                for vector in range(1, self._plan.vectors):
                    total = self._combine(op, total, self._totals[row, vector])
                for bit in range(len(lanes).bit_length() - 1):
                    other = self._shuffle(total, total, [lane ^ 1 << bit for lane in lanes])
                    total = self._combine(op, total, other)
                self._totals[row, 0] = total

    def _combine(self, op: str, total: str, *terms: str) -> str:
        floats = self._vector("float")
        if op == "dot_pairs":
            halves = f"<{2 * self._plan.lanes} x bfloat>"
            pairs = [self._do(halves, f"bitcast {term} to {halves}") for term in terms]
            name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * self._plan.lanes}"
            return self._call(floats, name, total, *pairs)
        if op in ("dot", "sparse_dot"):
            return self._call(floats, "llvm.fmuladd", *terms, total)
        if op == "sum":
            return self._binary("fadd", total, *terms)
        return self._call(floats, f"llvm.{op}imum", total, *terms)

    def _store_all(self, place: Place) -> None:
        pairs = zip(self._loop.stores, self._loop.values, strict=True)
        for view, value in [(view, self._stored(e, place, view.dtype)) for view, e in pairs]:
            address, stride = self._address(view, place), view.strides[self._plan.vector_dim]
            mask = self._mask(place)
            if not stride:
                value = self._do(TYPES[view.dtype], f"extractelement {value}, i64 0")
            if stride > 1 or (stride and mask):
                how = "llvm.masked.store" if stride == 1 else "llvm.masked.scatter"
                address = address if stride == 1 else self._spread(view, address)
                self._call("void", how, value, address, "i32 1", mask or self._constant(True, "i1"))
            else:
                self._lines.append(f"store {value}, {address}, align 1")

    def _value(self, value: Any, place: Place, kind: torch.dtype) -> str:
        wanted, own = _KIND_TYPES[kind], _KIND_TYPES[kind_of(value)]
        if not isinstance(value, View | Node):
            return self._constant(value, wanted)
        if (key := (value, place, *self._indices.values())) not in self._known:
            if isinstance(value, View):
                self._known[key] = self._widened(self._load(value, place), value.dtype)
            else:
                self._known[key] = self._node(value, place)
        result: str = self._known[key]
        if own == wanted:
            return result
        if wanted == "i1":
            return self._node(value.ne(0), place)
        return self._cast(_CASTS.get((own, wanted), "fptosi"), result, wanted)

    def _node(self, node: Node, place: Place) -> str:
        op, arguments = node.op, node.arguments
        if node is self._loop.reduction:
            return self._totals[place]
        if op == "cast":
            return self._widened(self._stored(arguments[0], place, arguments[1]), arguments[1])
        if op == "gather":
            return self._widened(self._gather(place, *arguments), arguments[0].dtype)
        if op == "pair":
            low, high = (self._stored(half, place, torch.bfloat16) for half in arguments)
            low, high = (self._cast("zext", half, "i32") for half in (low, high))
            high = self._binary("shl", high, self._constant(16, "i32"))
            return self._cast("bitcast", self._binary("or", low, high), "float")
        if op == "power_of_two":
            bits = self._cast("bitcast", self._value(arguments[0], place, torch.float32), "i32")
            bits = self._binary("add", bits, self._constant(127, "i32"))
            return self._cast(
                "bitcast", self._binary("shl", bits, self._constant(23, "i32")), "float"
            )
        if op == "where":
            condition = self._value(arguments[0], place, torch.bool)
            return self._select(
                condition, *(self._value(a, place, node.kind) for a in arguments[1:])
            )
        kind = node.operand_kind if op in COMPARISONS else node.kind
        operands, is_float = (
            [self._value(a, place, kind) for a in arguments],
            kind.is_floating_point,
        )
        if op in FUNCTIONS:
            return self._call(self._vector("float"), f"llvm.{op}", *operands)
        if op in COMPARISONS:
            for_floats = f"fcmp {'u' if op == 'ne' else 'o'}{op}"
            for_integers = f"icmp {'' if op in ('eq', 'ne') else 's'}{op}"
            return self._compare(for_floats if is_float else for_integers, *operands)
        return self._binary("f" * is_float + op, *operands)

    def _load(self, view: View, place: Place) -> str:
        plan, stride = self._plan, view.strides[self._plan.vector_dim]
        if self._loop.reduction or not plan.transposes(view.shape, view.strides):
            return self._read(view, self._address(view, place), stride, self._mask(place))
        if view not in self._known:
            first, lanes = self._address(view, (0, 0)), range(plan.lanes)
            starts = (self._element(TYPES[view.dtype], first, f"i64 {i * stride}") for i in lanes)
            rows, near = [self._read(view, start) for start in starts], min(plan.lanes, 4)
            # Shuffles among four neighbouring lanes are the cheap ones.
            for i in lanes[::near]:
                rows[i : i + near] = self._transposed(rows[i : i + near], unit=1)
            for i in range(near):
                rows[i::near] = self._transposed(rows[i::near], unit=near)
            self._known[view] = rows
        return self._known[view][place[0]]  # type: ignore[no-any-return]

    def _transposed(self, rows: list[str], unit: int) -> list[str]:
        """Transposes squares of `len(rows)` groups of `unit` lanes, by perfect shuffles."""
        half, lanes = len(rows) // 2, self._plan.lanes
        units = np.arange(2 * lanes).reshape(2, -1, len(rows), unit)
        zips = [units[:, :, at : at + half].transpose(1, 2, 0, 3).ravel() for at in (0, half)]
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [self._shuffle(*pair, picks.tolist()) for pair in pairs for picks in zips]
        return rows

    def _read(self, view: View, address: str, stride: int = 1, mask: str | None = None) -> str:
        element = TYPES[view.dtype]
        vector = self._vector(element)
        # Accumulated windows overlap, so an earlier load of one cannot be reused.
        do = self._new if view in self._loop.stores and self._loop.reduction else self._do
        if not stride:
            return self._splat(do(element, f"load {element}, {address}, align 1"))
        if stride == 1 and not mask:
            return do(vector, f"load {vector}, {address}, align 1")
        how, address = ("load", address) if stride == 1 else ("gather", self._spread(view, address))
        rest = "i32 1", mask or self._constant(True, "i1"), f"{vector} zeroinitializer"
        return self._call(vector, f"llvm.masked.{how}", address, *rest, do=do)

    def _gather(self, place: Place, view: View, index: Any, stride: int, size: int) -> str:
        along, mask = self._plan.vector_dim, self._mask(place)
        element, address = TYPES[view.dtype], self._address(view, place)
        if isinstance(index, View) and index.dtype == torch.int64 and not index.strides[along]:
            # All lanes have one index, so they read a row and need no gather instruction.
            row = self._do("i64", f"load i64, {self._address(index, place)}, align 1")
            is_bad = self._binary("icmp uge", row, f"i64 {size}", "i1")
            self._flag_if(is_bad)
            offset = self._binary("mul", self._select(is_bad, "i64 0", row), f"i64 {stride}")
            address = self._element(element, address, offset)
            return self._read(view, address, view.strides[along], mask)
        indices = self._value(index, place, torch.int64)
        is_bad = self._compare("icmp uge", indices, self._constant(size, "i64"))
        indices = self._select(is_bad, self._constant(0, "i64"), indices)
        is_bad = self._binary("and", is_bad, mask) if mask else is_bad
        self._flag_if(self._call("i1", "llvm.vector.reduce.or", is_bad))
        offsets = self._binary("mul", indices, self._constant(stride, "i64"))
        addresses = self._do(self._vector("ptr"), f"getelementptr {element}, {address}, {offsets}")
        return self._read(view, addresses, 2, mask)

    def _flag_if(self, is_out_of_range: str) -> None:
        with self._if(is_out_of_range):
            self._lines.append(f"store i8 1, {self._flag}")

    def _stored(self, value: Any, place: Place, dtype: torch.dtype) -> str:
        """Returns the value in the type in which `dtype` is stored in memory."""
        if isinstance(value, View) and value.dtype == dtype:
            return self._load(value, place)
        result = self._value(value, place, kind_of(dtype))
        if dtype == torch.bfloat16:  # Round to nearest, with ties to even.
            bits, sixteen = self._cast("bitcast", result, "i32"), self._constant(16, "i32")
            odd = self._binary("and", self._binary("lshr", bits, sixteen), self._constant(1, "i32"))
            bits = self._binary(
                "add", self._binary("add", bits, odd), self._constant(0x7FFF, "i32")
            )
            result = self._binary("lshr", bits, sixteen)
        if dtype in (torch.float32, torch.float64, torch.int64):
            return result
        return self._cast("zext" if dtype == torch.bool else "trunc", result, TYPES[dtype])

    def _widened(self, value: str, dtype: torch.dtype) -> str:
        if dtype == torch.bfloat16:
            bits = self._binary("shl", self._cast("zext", value, "i32"), self._constant(16, "i32"))
            return self._cast("bitcast", bits, "float")
        how = {torch.bool: "trunc", torch.uint8: "zext", torch.int32: "sext"}.get(dtype)
        return self._cast(how, value, _KIND_TYPES[kind_of(dtype)]) if how else value

    @contextlib.contextmanager
    def _loops(self, dims: list[int], is_shared: bool = False) -> Iterator[None]:
        if not dims:
            yield
            return
        dim, extent = dims[0], self._plan.extent(dims[0])
        with self._stepping(dim, -(-self._loop.shape[dim] // extent), is_shared) as index:
            self._indices[dim] = self._binary("mul", index, f"i64 {extent}")
            with self._loops(dims[1:]):
                yield
            del self._indices[dim]

    def _stepping(self, dim: int, count: int, is_shared: bool) -> AbstractContextManager[str]:
        return self._counting(count, is_shared)

    def _address(self, view: View, place: Place) -> str:
        plan, element, address = self._plan, TYPES[view.dtype], self._bases[view]
        for dim, index in self._indices.items():
            if stride := view.strides[dim]:
                address = self._element(
                    element, address, self._binary("mul", index, f"i64 {stride}")
                )
        offset = place[0] * view.strides[plan.row_dim]
        offset += place[1] * plan.lanes * view.strides[plan.vector_dim]
        return self._element(element, address, f"i64 {offset}") if offset else address

    def _spread(self, view: View, address: str) -> str:
        """Returns a vector with each lane's address."""
        offsets = self._ramp(0, view.strides[self._plan.vector_dim])
        return self._do(
            self._vector("ptr"), f"getelementptr {TYPES[view.dtype]}, {address}, {offsets}"
        )

    def _mask(self, place: Place) -> str | None:
        """Returns a mask of the lanes in bounds, or None if all are or the lanes were reduced."""
        plan = self._plan
        size, index = self._loop.shape[plan.vector_dim], self._indices.get(plan.vector_dim)
        if index is None or size % plan.lanes == 0 or place[1] < plan.vectors - 1:
            return None
        left = self._splat(self._binary("sub", f"i64 {size}", index))
        return self._compare("icmp slt", self._ramp(place[1] * plan.lanes, 1), left)

    def _vector(self, element: str) -> str:
        return f"<{self._plan.lanes} x {element}>"

    def _constant(self, value: float, element: str) -> str:
        if element in ("float", "double"):  # LLVM writes both types as the bits of a double.
            rounded = torch.tensor(value, dtype=getattr(torch, element)).item()
            text = "0x" + struct.pack(">d", rounded).hex()
        else:
            text = str(int(bool(value) if element == "i1" else value))
        return f"{self._vector(element)} splat ({element} {text})"

    def _ramp(self, start: int, step: int) -> str:
        items = ", ".join(f"i64 {start + lane * step}" for lane in range(self._plan.lanes))
        return f"{self._vector('i64')} <{items}>"

    def _splat(self, scalar: str) -> str:
        vector = self._vector(type_of(scalar))
        first = self._do(vector, f"insertelement {vector} poison, {scalar}, i64 0")
        return self._shuffle(first, first, [0] * self._plan.lanes)

    def _shuffle(self, one: str, other: str, picks: list[int]) -> str:
        lanes = f"{self._vector('i32')} <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self._do(type_of(one), f"shufflevector {one}, {other}, {lanes}")

    def _select(self, condition: str, one: str, other: str) -> str:
        return self._do(type_of(one), f"select {condition}, {one}, {other}")

    def _cast(self, how: str, value: str, element: str) -> str:
        return self._do(self._vector(element), f"{how} {value} to {self._vector(element)}")

    def _compare(self, op: str, one: str, other: str) -> str:
        return self._binary(op, one, other, self._vector("i1"))
