"""torch's elementwise operators as expressions. Each also serves its in-place and foreach forms."""

import math
from collections.abc import Callable
from typing import Any

from ringrl.accel.compiler.loops import COMPARISONS, FUNCTIONS, Node

_ROUNDS_TO_WHOLE = 1.5 * 2**23
_LN2_SHORT = 355 / 512
"""It has so few bits that its multiples are exact."""


def where(condition: Any, one: Any, other: Any) -> Any:
    return Node("where", (condition, one, other))


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    """A NaN stays, from either side."""
    for bound, beyond in ((min, "lt"), (max, "gt")):
        if bound is not None:
            x = where(Node(beyond, (x, bound)) | Node("ne", (bound, bound)), bound, x)
    return x


def exp(x: Any) -> Any:
    """2 ** n times a Taylor series in what is left, to about a float32's last bit."""
    x = where(x < -88.0, -88.0, where(x > 89.0, 89.0, x))  # which give 0 and infinity
    rounded = x * math.log2(math.e) + _ROUNDS_TO_WHOLE
    n = rounded - _ROUNDS_TO_WHOLE
    rest, series = x - n * _LN2_SHORT - n * (math.log(2) - _LN2_SHORT), 1 / math.factorial(6)
    for power in reversed(range(6)):
        series = rest * series + 1 / math.factorial(power)
    return series * Node("power_of_two", (rounded,))


def _tanh(x: Any) -> Any:
    """Near 0 from its Taylor series, since the usual form cancels there."""
    square, series = x * x, 62 / 2835
    for factor in (-17 / 315, 2 / 15, -1 / 3, 1):
        series = square * series + factor
    return where(square < 0.09, x * series, 1 - 2 / (exp(x * 2) + 1))


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _abs(x: Any) -> Any:
    return where(x < 0, x * -1, x)


def _huber(x: Any, target: Any, reduction: int = 1, delta: float = 1.0) -> Any:
    if reduction:
        raise NotImplementedError
    capped = clamp(size := _abs(x - target), max=delta)
    return capped * (size - capped * 0.5)


def _huber_backward(gradient: Any, x: Any, target: Any, reduction: int, delta: float) -> Any:
    if reduction:
        raise NotImplementedError
    return gradient * clamp(x - target, -delta, delta)


def _named(op: str) -> Callable[..., Any]:
    return lambda *arguments: Node(op, arguments)


POINTWISE: dict[str, Callable[..., Any]] = {op: _named(op) for op in COMPARISONS + FUNCTIONS} | {
    **dict.fromkeys(("clone", "_to_copy"), lambda x, **_: x),
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), lambda *_, **__: 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *_, **__: 1),
    **dict.fromkeys(("copy", "fill", "full", "full_like"), lambda _, value, *__, **___: value),
    "scalar_tensor": lambda value, **_: value,
    "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "rsub": lambda x, y, alpha=1: y - _scaled(x, alpha),
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "neg": lambda x: x * -1,
    "abs": _abs,
    "sgn": lambda x: (x > 0) - (x < 0),
    "pow": lambda x, y: x * x if y == 2 else x if y == 1 else Node("pow", (x, y)),
    "exp": exp,
    "tanh": _tanh,
    "sigmoid": lambda x: 1 / (1 + exp(x * -1)),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "addcmul": lambda x, y, z, value=1: x + _scaled(y, value) * z,
    "addcdiv": lambda x, y, z, value=1: x + _scaled(y, value) / z,
    "lerp": lambda x, y, weight: x + (y - x) * weight,
    "bitwise_and": lambda x, y: x & y,
    "bitwise_or": lambda x, y: x | y,
    "logical_and": lambda x, y: x.ne(0) & y.ne(0),
    "logical_not": lambda x: x.eq(0),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "clamp": clamp,
    **dict.fromkeys(("clamp_min", "maximum"), clamp),
    **dict.fromkeys(("clamp_max", "minimum"), lambda x, y: clamp(x, max=y)),
    "relu": lambda x: where(x < 0, 0, x),
    "threshold_backward": lambda gradient, x, threshold: where(x <= threshold, 0, gradient),
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "sigmoid_backward": lambda gradient, y: gradient * y * (1 - y),
    "softplus": lambda x, beta=1, threshold=20: where(
        x * beta > threshold, x, (1 + exp(x * beta)).log() / beta
    ),
    "softplus_backward": lambda gradient, x, beta, threshold: where(
        x * beta > threshold, gradient, gradient * (rise := exp(x * beta)) / (1 + rise)
    ),
    "huber_loss": _huber,
    "huber_loss_backward": _huber_backward,
}
