"""This CPU's peak GFLOP/s in a matrix product, with torch's kernel or the compiler's."""

import functools
from collections.abc import Callable

import torch

from ringrl.accel.compiler.program import compiled
from ringrl.accel.trace import Trace
from ringrl.bench.timing import calls_per_s

_ROWS, _TERMS, _COLUMNS = 1024, 256, 256
"""The product is large enough to hide a call's overhead, and small enough to fit in cache."""


@functools.cache
def _products(precision: str) -> list[Callable[[], object]]:
    dtype = torch.float32 if precision == "fp32" else torch.bfloat16
    left, right = (
        torch.randn(_ROWS, _TERMS, dtype=dtype),
        torch.randn(_TERMS, _COLUMNS, dtype=dtype),
    )
    trace = Trace(by_torch := functools.partial(torch.mm, left, right))
    return [by_torch, compiled(trace.calls, trace.result)]


def product_gflop_per_s(precision: str, threads: int, time_s: float) -> float:
    torch.set_num_threads(threads)
    rate = max(calls_per_s(product, time_s / 2) for product in _products(precision))
    return rate * 2 * _ROWS * _TERMS * _COLUMNS / 1e9
