"""Operations on sixteen numbers at once, for numba kernels.

numba vectorises only long loops. These become whatever vector instructions the processor has. They
check no bounds, and take contiguous arrays with flat indices.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

LANES = 16


def _lanes_at(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    vector = ir.VectorType(context.get_data_type(kind.dtype), LANES)
    return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())


def _add_scaled(_: Any, target: Any, at: Any, source: Any, start: Any, scale: Any) -> Any:
    """target[at : at + 16] += scale * source[start : start + 16]"""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        to = _lanes_at(context, builder, target, *values[:2])
        addends = builder.load(_lanes_at(context, builder, source, *values[2:4]), align=4)
        scales = addends.type(None)
        for lane in range(LANES):
            scales = builder.insert_element(scales, values[4], ir.IntType(32)(lane))
        products = builder.fmul(addends, scales, flags=["contract"])
        sums = builder.fadd(builder.load(to, align=4), products, flags=["contract"])
        builder.store(sums, to, align=4)

    return numba.void(target, numba.int64, source, numba.int64, numba.float32), build


def _differing(_: Any, one: Any, at: Any, other: Any, start: Any) -> Any:
    """A bit for each of one[at : at + 16] != other[start : start + 16], the first lowest."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        ones = builder.load(_lanes_at(context, builder, one, *values[:2]), align=4)
        others = builder.load(_lanes_at(context, builder, other, *values[2:]), align=4)
        bits = builder.bitcast(builder.icmp_unsigned("!=", ones, others), ir.IntType(LANES))
        return builder.zext(bits, ir.IntType(64))

    return numba.int64(one, numba.int64, other, numba.int64), build


def _lowest_bit(_: Any, bits: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], ir.IntType(1)(0))

    return numba.int64(numba.int64), build


add_scaled, differing, lowest_bit = map(intrinsic, (_add_scaled, _differing, _lowest_bit))
