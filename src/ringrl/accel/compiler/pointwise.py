"""torch's elementwise operators as expressions. Each also serves its in-place and foreach forms."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ringrl.accel.compiler.loops import COMPARISONS, FUNCTIONS, Node, kind_of

_ROUNDS_TO_WHOLE = 1.5 * 2**23
_LN2_SHORT = 355 / 512
"""An approximation of log(2) with few enough bits that its multiples are exact."""


def where(condition: Any, one: Any, other: Any) -> Any:
    return Node("where", (condition, one, other))


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    """Gives NaN if the value or a bound is NaN, as torch does."""
    for bound, beyond in ((min, "lt"), (max, "gt")):
        if bound is not None:
            x = where(Node(beyond, (x, bound)) | Node("ne", (bound, bound)), bound, x)
    return x


def exp(x: Any) -> Any:
    """Computes 2 ** n times a Taylor series in the remainder, to about float32's last bit."""
    x = where(x < -104.0, -104.0, where(x > 89.0, 89.0, x))  # The bounds give 0 and infinity.
    # At either end 2 ** n is not a normal float32, so a part of it is multiplied in last.
    is_large = x > 0.0
    offset = where(is_large, _ROUNDS_TO_WHOLE - 1, _ROUNDS_TO_WHOLE + 25)
    rounded = x * math.log2(math.e) + offset
    n = rounded - offset
    rest, series = x - n * _LN2_SHORT - n * (math.log(2) - _LN2_SHORT), 1 / math.factorial(6)
    for power in reversed(range(6)):
        series = rest * series + 1 / math.factorial(power)
    return series * Node("power_of_two", (rounded,)) * where(is_large, 2.0, 2.0**-25)


def _tanh(x: Any) -> Any:
    """Uses the Taylor series near 0, where the usual formula loses precision by cancellation."""
    square, series = x * x, 62 / 2835
    for factor in (-17 / 315, 2 / 15, -1 / 3, 1):
        series = square * series + factor
    return where(square < 0.09, x * series, 1 - 2 / (exp(x * 2) + 1))


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _abs(x: Any) -> Any:
    return x.copysign(1.0) if kind_of(x) == torch.float32 else where(x <= 0, 0 - x, x)


def _log1p(x: Any) -> Any:
    """The last factor undoes the rounding of 1 + x (Goldberg 1991, theorem 4)."""
    rounded = 1 + x
    return where(rounded.eq(1) | x.eq(math.inf), x, rounded.log() * (x / (rounded - 1)))


def _pow(x: Any, y: Any) -> Any:
    """Has the same special cases as torch, because they differ from `pow` at minus infinity."""
    if y in (1, 2, 3):
        return math.prod([x] * (int(y) - 1), start=x)
    if y in (0.5, -0.5):
        return x.sqrt() if y > 0 else 1 / x.sqrt()
    return Node("pow", (x, y))


def _lerp(x: Any, y: Any, weight: Any) -> Any:
    """Starts from the nearer end, so that a weight of 1 gives y however large x is."""
    from_x, from_y = x + (y - x) * weight, y - (y - x) * (1 - weight)
    if isinstance(weight, int | float):
        return from_x if abs(weight) < 0.5 else from_y
    return where(_abs(weight) < 0.5, from_x, from_y)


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
    if op in ("sqrt", "floor", "log"):
        return lambda x: Node(op, (x,))
    return lambda x, y: Node(op, (x, y))


POINTWISE: dict[str, Callable[..., Any]] = {op: _named(op) for op in COMPARISONS + FUNCTIONS} | {
    **dict.fromkeys(("clone", "_to_copy", "scalar_tensor"), lambda x: x),
    **dict.fromkeys(("zero", "zeros", "zeros_like"), lambda like: 0),
    **dict.fromkeys(("ones", "ones_like"), lambda like: 1),
    **dict.fromkeys(("fill", "full", "full_like"), lambda like, value: value),
    "new_zeros": lambda like, shape: 0,
    "new_ones": lambda like, shape: 1,
    "copy": lambda like, source, non_blocking=False: source,
    "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "rsub": lambda x, y, alpha=1: y - _scaled(x, alpha),
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "neg": lambda x: x * -1,
    "abs": _abs,
    "sgn": lambda x: (x > 0) - (x < 0),
    "pow": _pow,
    "exp": exp,
    "log1p": _log1p,
    "tanh": _tanh,
    "sigmoid": lambda x: 1 / (1 + exp(x * -1)),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "addcmul": lambda x, y, z, value=1: x + _scaled(y, value) * z,
    "addcdiv": lambda x, y, z, value=1: x + _scaled(y, value) / z,
    "lerp": _lerp,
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
        x * beta > threshold, x, _log1p(exp(x * beta)) / beta
    ),
    "softplus_backward": lambda gradient, x, beta, threshold: where(
        x * beta > threshold, gradient, gradient * (rise := exp(x * beta)) / (1 + rise)
    ),
    "huber_loss": _huber,
    "huber_loss_backward": _huber_backward,
}
