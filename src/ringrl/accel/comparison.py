"""Tells a wrong replay from one that only rounds differently from eager PyTorch.

No fixed tolerance can do that. Rounding decides a near tie in an argmax and a ReLU's gradient near
0, and Adam turns a gradient of pure rounding error into a whole step. So where the replay differs
by more than a little, the eager function runs again with the operands of its sums disturbed by a
few rounding errors. A difference counts only if it is far larger than what that noise causes.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringrl.accel.compiler.loops import find_nested, map_nested
from ringrl.accel.journal import Journal
from ringrl.accel.torch_internals import changed_arguments, watching_operators

_TOLERANCE = 2e-4
"""The allowed distance, relative to the norm of a result or of a persistent tensor's change."""
_DISTURBED_RUNS, _NOISE_FACTOR = 10, 4
_FLOAT32_NOISE, _BF16_NOISE = 2**-18, 2**-8
_PRODUCTS = {"mm", "addmm", "bmm"}
_ROUNDING = _PRODUCTS | {
    *("mv", "convolution", "sum", "mean", "norm", "linalg_vector_norm", "foreach_norm"),
    *("softmax", "log_softmax", "native_layer_norm", "native_batch_norm"),
    *("exp", "tanh", "sigmoid", "softplus"),
}
"""A replay may round these operators, and their gradients, differently from torch."""
_aten = torch.ops.aten
_SATURATING = (_aten.tanh.default, _aten.sigmoid.default, _aten._softmax.default)
"""Near 1, noise in the operand does not reach the result of these operators, so the result's last
bit is disturbed too. A tanh-squashed policy's `log(1 - y**2)` magnifies that bit, and so does the
gradient of a cross-entropy that is nearly zero."""
_SKETCH_SIZE = 1021
"""The number of buckets. It is prime, so a tensor's row length is unlikely to be a multiple."""


class _Sketch(NamedTuple):
    """A tensor's elements, added up in buckets. Two sketches are about as far apart as their
    tensors, so a comparison needs no second copy of a network."""

    name: str
    buckets: Tensor
    not_finite: list[int]
    """How many elements are NaN, infinity and minus infinity."""
    resolution: float
    """The distance that a change in the last bit of each stored value would cause."""

    def distance(self, other: "_Sketch") -> float:
        if self.not_finite != other.not_finite or self.buckets.shape != other.buckets.shape:
            return math.inf
        return float((self.buckets - other.buckets).norm())


def compare(
    expected: Any,
    journal: Journal,
    eager: Callable[[], Any],
    replay: Callable[[], Any],
    rounds_factors: bool,
) -> tuple[Any, str | None]:
    """Undoes the eager call that has just returned `expected`, and repeats it as a replay.

    `journal` holds what the eager call changed. Returns the replay's result, and a description of
    the difference if there is one."""
    reference = [_sketch(*part) for part in _outcome(expected, journal)]
    journal.undo()
    result = replay()
    found = [_sketch(*part) for part in _outcome(result, journal)]
    excess = [
        each.distance(other) - _TOLERANCE * float(each.buckets.norm()) - each.resolution
        for each, other in zip(reference, found, strict=True)
    ]
    suspects = [index for index, amount in enumerate(excess) if amount > 0]
    if not suspects:
        return result, None
    for seed in range(_DISTURBED_RUNS):
        journal.undo()
        with watching_operators(_disturbing(seed, rounds_factors)):
            disturbed = eager()
        parts = _outcome(disturbed, journal)
        noise = {index: reference[index].distance(_sketch(*parts[index])) for index in suspects}
        suspects = [i for i in suspects if not excess[i] <= _NOISE_FACTOR * noise[i] < math.inf]
        if not suspects:
            journal.undo()
            return replay(), None
    return None, _described(reference[suspects[0]], found[suspects[0]])


def _described(expected: _Sketch, found: _Sketch) -> str:
    if math.isinf(distance := expected.distance(found)):
        return f"{expected.name} is NaN or infinite in other places"
    size = max(float(expected.buckets.norm()), float(found.buckets.norm()))
    return f"{expected.name} is {distance / size:.2%} off"


def _outcome(result: Any, journal: Journal) -> list[tuple[str, Tensor, Tensor | None]]:
    """Lists each tensor that a call returns or changes, with a name and its earlier values."""
    return [
        *((name, tensor.detach(), None) for name, tensor in _named(result, "the result")),
        *(
            (f"the change to a tensor of shape {list(tensor.shape)}", tensor, before)
            for tensor, before in journal.written.values()
        ),
    ]


def _named(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _named(item, f"`{key}`")
    else:
        yield from ((name, tensor) for tensor in find_nested(Tensor, value))


def _sketch(name: str, tensor: Tensor, before: Tensor | None) -> _Sketch:
    not_finite, resolution = [0, 0, 0], 0.0
    if tensor.is_floating_point():
        if not math.isfinite(size := float(tensor.norm())):
            kinds = tensor.isnan(), tensor.isposinf(), tensor.isneginf()
            not_finite = [int(kind.sum()) for kind in kinds]
            size = float(tensor.nan_to_num(0, 0, 0).double().norm())
        limits = torch.finfo(tensor.dtype)
        resolution = limits.eps * size + limits.tiny * tensor.numel()
    else:
        tensor, before = tensor.long(), None if before is None else before.long()
    values = (tensor if before is None else tensor - before).float().nan_to_num(0, 0, 0).flatten()
    whole = len(values) - len(values) % _SKETCH_SIZE
    buckets = torch.cat([values[:whole].view(-1, _SKETCH_SIZE).sum(0), values[whole:]])
    return _Sketch(name, buckets.nan_to_num().double().cpu(), not_finite, resolution)


def _disturbing(seed: int, rounds_factors: bool) -> Callable[[Any, Any, Any], Any]:
    """Returns an operator hook that adds rounding noise. The noise has its own generators, so the
    function's random draws stay the same."""
    generators: dict[torch.device, torch.Generator] = {}

    def on_call(op: Any, arguments: Any, keywords: Any) -> Any:
        name = op.__name__.partition(".")[0].lstrip("_").partition("_backward")[0]
        if name not in _ROUNDING:
            return op(*arguments, **keywords)
        changed = find_nested(Tensor, changed_arguments(op, arguments, keywords))

        def noise(like: Tensor, low: float, high: float) -> Tensor:
            if like.device not in generators:
                generators[like.device] = torch.Generator(like.device).manual_seed(seed)
            return torch.empty_like(like).uniform_(low, high, generator=generators[like.device])

        def disturbed(x: Tensor) -> Tensor:
            if not x.is_floating_point() or any(x is each for each in changed):
                return x
            is_coarse = x.element_size() == 2 or (rounds_factors and name in _PRODUCTS)
            size = _BF16_NOISE if is_coarse else _FLOAT32_NOISE
            return noise(x, -size, size).mul_(x).nan_to_num_(0, 0, 0).add_(x)

        result = op(*map_nested(disturbed, Tensor, arguments), **keywords)
        if op in _SATURATING:
            result.sub_(noise(result, 0, torch.finfo(result.dtype).eps / 2).mul_(result))
        elif op is _aten._log_softmax.default:  # This is that same bit, as a logarithm.
            result.sub_(noise(result, 0, torch.finfo(result.dtype).eps))
        return result

    return on_call
