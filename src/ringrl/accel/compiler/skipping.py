"""A matrix product that skips the terms whose first operand is 0.

After a ReLU, and in its gradient, at least about half of the terms are 0.
"""

import contextlib
from collections.abc import Iterator

from ringrl.accel.compiler.codegen import Kernel
from ringrl.accel.compiler.schedule import MOST_SKIPPED

_BITS = f"i{MOST_SKIPPED}"


class SkippingKernel(Kernel):
    """Iterates over a bit mask of each row's nonzero terms. The next row's mask is computed early,
    so it is ready when the processor mispredicts the end of the present row."""

    def _stepping(
        self, dim: int, count: int, is_shared: bool
    ) -> contextlib.AbstractContextManager[str]:
        if dim == self._plan.skipping_dim:
            return self._nonzeros(count)
        if dim == self._order[-1]:
            self._coming = self._on_stack(_BITS)
            self._mark_row("i64 0")
        return super()._stepping(dim, count, is_shared)

    @contextlib.contextmanager
    def _nonzeros(self, count: int) -> Iterator[str]:
        rows, bits = self._order[-1], self._new(_BITS, f"load {_BITS}, {self._coming}")
        following = self._binary("add", self._indices[rows], "i64 1")
        last = f"i64 {self._loop.shape[rows] - 1}"
        self._mark_row(self._call("i64", "llvm.umin", following, last))
        with self._counting(-(-count // 64)) as word:
            first = self._binary("mul", word, "i64 64")
            shifted = self._binary("lshr", bits, self._do(_BITS, f"zext {first} to {_BITS}"))
            without_lowest = "%less = sub i64 %now, 1", "%next = and i64 %now, %less"
            start = self._do("i64", f"trunc {shifted} to i64")
            with self._until("i64 0", start, *without_lowest) as left:
                yield self._binary("add", first, self._call("i64", "llvm.cttz", left, "i1 true"))

    def _mark_row(self, row: str) -> None:
        assert self._loop.reduction
        assert self._plan.skipping_dim is not None
        count, indices = self._loop.shape[self._plan.skipping_dim], self._indices
        self._indices = indices | {self._order[-1]: row}
        address, self._indices = self._address(self._loop.reduction.arguments[0], (0, 0)), indices
        values = self._do(f"<{count} x float>", f"load <{count} x float>, {address}, align 1")
        flags = self._do(f"<{count} x i1>", f"fcmp une {values}, zeroinitializer")
        bits = self._do(f"i{count}", f"bitcast {flags} to i{count}")
        if count < MOST_SKIPPED:
            bits = self._do(_BITS, f"zext {bits} to {_BITS}")
        # The store is volatile, because LLVM would otherwise delay it.
        self._lines.append(f"store volatile {bits}, {self._coming}")
