"""Turns torch's operators into loops. Each `aten_` method is the rule for the operator it names.

An operator stays a call to torch if it has no rule, or if its rule raises NotImplementedError. The
same holds if it has an argument that the rule does not name, since that may change the result.
"""

import inspect
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ringrl.accel.compiler.ir import TYPES
from ringrl.accel.compiler.loops import (
    Buffer,
    Call,
    Loop,
    Node,
    Step,
    View,
    map_nested,
    map_views,
    views_in,
)
from ringrl.accel.compiler.pointwise import POINTWISE, exp, where
from ringrl.accel.compiler.products import Operand, product
from ringrl.accel.compiler.schedule import Target

_MOST_LIBM_CALLS = 2048
"""`log` and `pow` run one lane at a time. Over more elements than this, torch is faster."""
_MOST_COUNTED_BOUNDS = 256
_LEAST_REDUCED_IN_ROWS = 1 << 18
_LIBM = ("log", "pow")
_IN_FLOAT64 = ("_to_copy", "add", "clone", "copy", "index_select", "sub", "where")
"""The operators that are compiled in float64. They suffice to centre and convert observations."""
_PLACING = ("layout", "device", "pin_memory", "memory_format", "non_blocking")
"""These options say where a result lies, which its view already tells."""
_CONVERTING = ("_to_copy", "scalar_tensor", "empty", "zeros", "ones", "full")
"""In these operators and their `new_` and `_like` forms, `dtype` applies only to the result."""
_ADAM_OPTIONS = {"lr", "beta1", "beta2", "weight_decay", "eps", "amsgrad", "maximize"}
_MAPS, _FILTERS, _OUTPUTS = ("b", "c", "yi", "xj"), ("o", "c", "i", "j"), ("b", "o", "y", "x")


class Lowering:
    def __init__(self, target: Target) -> None:
        self.steps: list[Step] = []
        self._target = target
        self._renamed: dict[Buffer, Buffer] = {}
        self._results: list[Any] = []
        self._sparse: set[Buffer] = set()

    def current(self, value: Any) -> Any:
        """Renames the views in `value` to their present buffers. A temporary that is overwritten
        whole gets a new buffer, so that each buffer has one writer."""

        def rename(view: View) -> View:
            return replace(view, buffer=self._renamed.get(view.buffer, view.buffer))

        return map_nested(rename, View, value)

    def add(self, call: Call) -> None:
        lowered, renamed = len(self.steps), dict(self._renamed)
        try:
            self._lower(call)
        except NotImplementedError:
            self.steps[lowered:], self._renamed = [], renamed
            self.steps.append(Call(**self.current(vars(call))))

    def _lower(self, call: Call) -> None:
        namespace, name, overload = str(call.op).split(".")
        arguments, keywords = self.current((call.arguments, call.keywords))
        is_foreach, views = name.startswith("_foreach_"), call.loads + call.stores
        name = name.removeprefix("_foreach_").removesuffix("_")
        rule = POINTWISE.get(name) or getattr(self, f"aten_{name.lstrip('_')}", None)
        if not rule or namespace != "aten" or "out" in keywords:
            raise NotImplementedError
        views = [view for view in views if all(view.shape) or "batch_norm" not in name]
        if not all(view.dtype in TYPES and all(view.shape) for view in views):
            raise NotImplementedError
        is_exact = name in _IN_FLOAT64 and "alpha" not in keywords
        if not is_exact and any(view.dtype == torch.float64 for view in views):
            raise NotImplementedError
        if is_foreach and name in ("addcmul", "addcdiv") and overload == "Tensor":
            raise NotImplementedError  # This overload has a tensor with one scalar for each item.
        self._results = call.results if any(call.results) else call.changed
        if name in ("pow", "floor") and not all(v.dtype.is_floating_point for v in call.stores):
            raise NotImplementedError  # The rules compute in float32, which rounds large integers.
        family = name.removeprefix("new_").removesuffix("_like").removesuffix("_strided")
        ignored = (*_PLACING, "dtype") if family in _CONVERTING else _PLACING
        keywords = {key: value for key, value in keywords.items() if key not in ignored}
        for i in range(len(arguments[0]) if is_foreach else 1):
            own = [a[i] if is_foreach and isinstance(a, list) else a for a in arguments]
            try:
                inspect.signature(rule).bind(*own, **keywords)
            except TypeError:  # The call has an option that the rule does not take.
                raise NotImplementedError from None
            values = rule(*own, **keywords)
            values = values if isinstance(values, tuple) else (values,)
            for result, value in zip(self._results[i:], values, strict=False):
                if result and all(result.shape) and value is not None:
                    self._assign(self._overwritten(result), value)

    def _overwritten(self, view: View) -> View:
        buffer = view.buffer
        if buffer.storage is None and view.size * view.dtype.itemsize == buffer.nbytes:
            self._renamed[buffer] = Buffer(nbytes=buffer.nbytes)
        return self.current(view)  # type: ignore[no-any-return]

    def _assign(self, stores: View | list[View], *values: Any) -> None:
        stores = stores if isinstance(stores, list) else [stores]
        loop = Loop(stores, map_views(lambda view: view.expand(stores[0].shape), values))
        if math.prod(loop.shape) > _MOST_LIBM_CALLS and any(n.op in _LIBM for n in loop.nodes):
            raise NotImplementedError
        self.steps.append(loop)
        if any(map(self._is_sparse, values)):
            self._sparse.add(stores[0].buffer)

    def _is_sparse(self, value: Any) -> bool:
        """Whether the value is likely to have many zeros, as a ReLU and its gradient do."""
        if isinstance(value, View):
            return value.dtype == torch.bool or value.buffer in self._sparse
        if isinstance(value, Node) and value.op == "where":
            return any(isinstance(case, int | float) and not case for case in value.arguments)
        return (
            isinstance(value, Node)
            and value.op == "mul"
            and any(map(self._is_sparse, value.arguments))
        )

    def _kept(self, value: Any) -> View:
        """Stores the value in a temporary, so that a larger loop does not recompute it."""
        self._assign(view := View.new(_shape_of(value), torch.float32), value)
        return view

    def _reduce(self, op: str, value: Any, dims: Any, keepdim: bool = True) -> View:
        shape = _shape_of(value)
        dims = [dims] if isinstance(dims, int) else dims or range(len(shape))
        kept = [
            dim for dim in range(len(shape)) if dim not in dims and dim - len(shape) not in dims
        ]
        if not kept and len(shape) > 1 and math.prod(shape) >= _LEAST_REDUCED_IN_ROWS:
            value = self._reduce(op, value, range(1, len(shape)))  # Threads can share the rows.
            shape = value.shape
        total = View.new([size if d in kept else 1 for d, size in enumerate(shape)], torch.float32)
        self._assign(total.expand(shape), Node(op, (value,)))
        return total if keepdim else total.pick(kept)

    def _mean(self, value: Any, dims: Any, keepdim: bool = True) -> View:
        total = self._reduce("sum", value, dims, keepdim)
        return self._kept(total / (math.prod(_shape_of(value)) // total.size))

    def _positions(self, like: View, dim: int) -> View:
        """Returns a view that counts 0, 1, 2 and so on along `dim`."""
        storage = torch.arange(like.shape[dim]).untyped_storage()
        ramp = View(Buffer(storage=storage), 0, (like.shape[dim],), (1,), torch.int64)
        return _along(ramp, dim, like)

    def _product(self, like: View, equation: Any, *operands: View, **steps: int) -> View:
        sparse = False, *map(self._is_sparse, operands)
        output, left, right = map(Operand, (like, *operands), map(tuple, equation), sparse)
        result, loops = product(output, left, right, self._target, steps)
        self.steps += loops
        return result

    # ----------------------------------------------------------------------------------------------

    def aten_empty(self, like: Any, shape: Any = None, strides: Any = None) -> None:
        pass

    aten_empty_like = aten_new_empty = aten_empty_strided = aten_new_empty_strided = aten_empty

    def aten_sum(self, x: View, dim: Any = None, keepdim: bool = False) -> View:
        return self._reduce("sum", _floating(x), dim, keepdim)

    def aten_mean(self, x: View, dim: Any = None, keepdim: bool = False) -> View:
        return self._mean(x, dim, keepdim)

    def aten_norm(self, x: View, ord: float = 2, dim: Any = None, keepdim: bool = False) -> Any:
        if ord != 2 or isinstance(dim, torch.dtype):  # The foreach form passes a dtype as `dim`.
            raise NotImplementedError
        return self._reduce("sum", x * x, dim, keepdim).sqrt()

    aten_linalg_vector_norm = aten_norm

    def aten_amax(self, x: View, dim: Any = None, keepdim: bool = False) -> Any:
        return self._reduce("max", _floating(x), dim, keepdim)

    def aten_amin(self, x: View, dim: Any = None, keepdim: bool = False) -> Any:
        return self._reduce("min", _floating(x), dim, keepdim)

    def aten_max(self, x: View, dim: int, keepdim: bool = False, *, op: str = "max") -> Any:
        if not isinstance(dim, int) or not x.shape:
            raise NotImplementedError
        best = self._reduce(op, _floating(x), dim)
        places = where(x.eq(best) | x.ne(x), self._positions(x, dim), math.inf)
        kept = [d for d in range(len(x.shape)) if keepdim or d != dim % len(x.shape)]
        return best.pick(kept), self._reduce("min", places, dim).pick(kept)

    def aten_min(self, x: View, dim: int, keepdim: bool = False) -> Any:
        return self.aten_max(x, dim, keepdim, op="min")

    def aten_argmax(self, x: View, dim: int, keepdim: bool = False) -> Any:
        return self.aten_max(x, dim, keepdim)[1]

    def aten_softmax(self, x: View, dim: int, _: bool) -> Any:
        powers = self._kept(exp(x - self._reduce("max", x, dim)))
        return powers * self._kept(1 / self._reduce("sum", powers, dim))

    def aten_log_softmax(self, x: View, dim: int, _: bool) -> Any:
        shifted = x - self._reduce("max", x, dim)
        return shifted - self._kept(self._reduce("sum", exp(shifted), dim).log())

    def aten_softmax_backward_data(self, gradient: View, y: View, dim: int, _: Any) -> Any:
        return y * (gradient - self._reduce("sum", gradient * y, dim))

    def aten_log_softmax_backward_data(self, gradient: View, y: View, dim: int, _: Any) -> Any:
        return gradient - exp(y) * self._reduce("sum", gradient, dim)

    def aten_slice_backward(
        self, gradient: View, _: Any, dim: int, start: int, end: int, step: int
    ) -> None:
        whole = self._results[0]
        start, _, step = slice(start, end, step).indices(whole.shape[dim])
        self._assign(whole, 0)
        self._assign(whole.slice(dim, start, gradient.shape[dim], step), gradient)

    def aten_select_backward(self, gradient: View, _: Any, dim: int, index: int) -> None:
        whole = self._results[0]
        others = [d for d in range(len(whole.shape)) if d != dim % len(whole.shape)]
        self._assign(whole, 0)
        self._assign(whole.slice(dim, index % whole.shape[dim], 1).pick(others), gradient)

    def aten_cat(self, parts: list[View], dim: int = 0) -> None:
        start = 0
        for part in parts:
            self._assign(self._results[0].slice(dim, start, part.shape[dim]), part)
            start += part.shape[dim]

    def aten_stack(self, parts: list[View], dim: int = 0) -> None:
        dims: list[int | None] = list(range(len(parts[0].shape)))
        dims.insert(dim % (len(dims) + 1), None)
        self.aten_cat([part.pick(dims) for part in parts], dim)

    def aten_gather(self, x: View, dim: int, index: View) -> Node:
        if not x.shape:
            raise NotImplementedError
        source = replace(x.slice(dim, 0, 1).expand(x.shape), shape=index.shape)
        return Node("gather", (source, index, x.strides[dim], x.shape[dim]))

    def aten_index_select(self, x: View, dim: int, index: View) -> Node:
        return self.aten_gather(x, dim, _along(index, dim, x).expand(self._results[0].shape))

    def aten_embedding(
        self,
        table: View,
        index: View,
        padding_idx: int = -1,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Node:
        """The options affect only the gradient, so this rule ignores them."""
        rows = table.pick([*[None] * len(index.shape), 1])
        places = index.pick([*range(len(index.shape)), None])
        return Node("gather", (rows, places, table.strides[0], table.shape[0]))

    def aten_take(self, x: View, index: View) -> Node:
        if len(x.shape) != 1:
            raise NotImplementedError
        index_from_start = where(index < 0, index + x.shape[0], index)
        return Node("gather", (x.pick(()), index_from_start, x.strides[0], x.shape[0]))

    def aten_bucketize(self, x: View, bounds: View) -> View:
        """Counts the bounds below each value. With few bounds, that is faster than a search."""
        if not isinstance(x, View) or bounds.shape[0] > _MOST_COUNTED_BOUNDS:
            raise NotImplementedError
        is_within = x.pick([*range(len(x.shape)), None]) <= bounds  # This is false for a NaN.
        return self._reduce("sum", where(is_within, 0.0, 1.0), -1, keepdim=False)

    def aten_scatter(self, x: View, dim: int, index: View, source: Any) -> Any:
        """Handles only the gradient of picking one item a row. `gather` has checked the index."""
        if not x.shape or not index.shape == x.slice(dim, 0, 1).shape == _shape_of(source):
            raise NotImplementedError
        return where(index.eq(self._positions(x, dim)), source, x)

    def aten_scatter_add(self, x: View, dim: int, index: View, source: View) -> Any:
        hit, _, _ = self.aten_scatter(x, dim, index, source).arguments
        return where(hit, x + source, x)

    def aten_mm(self, left: View, right: View) -> View:
        return self._product(self._results[0], ("mn", "mk", "kn"), _floating(left), right)

    def aten_addmm(self, bias: View, left: View, right: View) -> Any:
        return self.aten_mm(left, right) + bias

    def aten_bmm(self, left: View, right: View) -> View:
        return self._product(self._results[0], ("bmn", "bmk", "bkn"), _floating(left), right)

    def aten_mv(self, left: View, right: View) -> View:
        return self._reduce("sum", _floating(left) * right, 1, keepdim=False)

    def aten_convolution(self, maps: View, filters: View, bias: View | None, *options: Any) -> Any:
        padded, _, steps = self._padded(maps, *options)
        like = self._results[0]
        outputs = self._product(like, (_OUTPUTS, _MAPS, _FILTERS), padded, filters, **steps)
        return outputs + _along(bias, 1, like) if bias else outputs

    def aten_convolution_backward(
        self, gradient: View, maps: View, filters: View, _: Any, *options: Any
    ) -> Any:
        *options_of_forward, wanted = options
        padded, inside, steps = self._padded(maps, *options_of_forward)
        of_maps = of_filters = None
        if wanted[0]:
            equation = _MAPS, _OUTPUTS, _FILTERS
            of_maps = inside(self._product(padded, equation, gradient, filters, **steps))
        if wanted[1]:
            equation = _FILTERS, _MAPS, _OUTPUTS
            of_filters = self._product(filters, equation, padded, gradient, **steps)
        return of_maps, of_filters, self._reduce("sum", gradient, (0, 2, 3), keepdim=False)

    def _padded(self, maps: View, *options: Any) -> Any:
        """Returns the padded maps, a function that removes the padding, and the strides."""
        stride, padding, dilation, is_transposed, _, groups = _exactly(6, options)
        if (len(_floating(maps).shape), set(dilation), is_transposed, groups) != (4, {1}, False, 1):
            raise NotImplementedError
        (count, channels, height, width), top, left = maps.shape, padding[0], padding[-1]

        def inside(view: View) -> View:
            return view.slice(2, top, height).slice(3, left, width)

        padded = maps
        if top or left:
            shape = count, channels, height + 2 * top, width + 2 * left
            self._assign(padded := View.new(shape, maps.dtype, order=(1, 3, 2, 0)), 0)
            self._assign(inside(padded), maps)
        return padded, inside, {"y": stride[0], "x": stride[-1]}

    def aten_native_layer_norm(self, x: View, shape: Any, weight: Any, bias: Any, eps: Any) -> Any:
        mean, variance = self._moments(x, range(-len(shape), 0))
        scale = self._kept(1 / (variance + eps).sqrt())
        return _affine((x - mean) * scale, weight, bias), mean, scale

    def aten_native_layer_norm_backward(
        self,
        gradient: View,
        x: View,
        shape: Any,
        mean: View,
        scale: View,
        weight: Any,
        bias: Any,
        wanted: Any,
    ) -> Any:
        if not (others := range(len(x.shape) - len(shape))):
            raise NotImplementedError
        dims = range(-len(shape), 0)
        return self._norm_backward(gradient, (x - mean) * scale, scale, weight, dims, others)

    def aten_native_batch_norm(self, x: View, *arguments: Any) -> Any:
        *vectors, is_training, momentum, eps = _exactly(7, arguments)
        weight, bias, mean, variance = (a and _along(a, 1, x) for a in vectors)
        if is_training:
            running, count = [mean, variance], math.prod(x.shape) // x.shape[1]
            mean, variance = self._moments(x, [dim for dim in range(len(x.shape)) if dim != 1])
            if all(running):
                seen = zip(running, (mean, variance * (count / (count - 1))), strict=True)
                self._assign(running, *(old + (new - old) * momentum for old, new in seen))
        scale = self._kept(1 / (variance + eps).sqrt())
        return _affine((x - mean) * scale, weight, bias), mean.pick([1]), scale.pick([1])

    def aten_native_batch_norm_backward(self, gradient: View, x: View, *arguments: Any) -> Any:
        *vectors, is_training, eps, _ = _exactly(8, arguments)
        weight, running_mean, variance, mean, scale = (a and _along(a, 1, x) for a in vectors)
        dims = [dim for dim in range(len(x.shape)) if dim != 1]
        if not is_training:
            mean, scale = running_mean, self._kept(1 / (variance + eps).sqrt())
        of_x, *others = self._norm_backward(gradient, (x - mean) * scale, scale, weight, dims, dims)
        return of_x if is_training else _affine(gradient, weight, None) * scale, *others

    def _moments(self, x: View, dims: Sequence[int]) -> tuple[View, View]:
        mean = self._mean(x, dims)
        return mean, self._mean((x - mean) * (x - mean), dims)

    def _norm_backward(
        self, gradient: View, normal: Any, scale: View, weight: Any, dims: Any, others: Any
    ) -> Any:
        """Returns the gradients of a norm over `dims`, whose parameters broadcast over `others`."""
        inner = _affine(gradient, weight, None)
        of_x = (inner - self._mean(inner, dims) - normal * self._mean(inner * normal, dims)) * scale
        return of_x, *(self._reduce("sum", g, others, False) for g in (gradient * normal, gradient))

    def aten_fused_adam(self, *lists: Any, decouples: bool = False, **options: Any) -> None:
        if options.keys() != _ADAM_OPTIONS or options["amsgrad"] or options["maximize"]:
            raise NotImplementedError
        weights, gradients, means, squares, _, steps = _exactly(6, lists)
        lr, beta1, beta2, decay = (options[k] for k in ("lr", "beta1", "beta2", "weight_decay"))
        for weight, gradient, mean, square, step in zip(
            weights, gradients, means, squares, steps, strict=True
        ):
            size = self._kept(lr / (1 - Node("pow", (beta1, step))))
            correction = self._kept(1 / (1 - Node("pow", (beta2, step))).sqrt())
            gradient = gradient + weight * decay if decay and not decouples else gradient
            new_mean = mean + (gradient - mean) * (1 - beta1)
            new_square = square * beta2 + gradient * gradient * (1 - beta2)
            change = size * new_mean / (new_square.sqrt() * correction + options["eps"])
            kept = weight * (1 - lr * decay) if decay and decouples else weight
            self._assign([weight, mean, square], kept - change, new_mean, new_square)

    def aten_fused_adamw(self, *lists: Any, **options: Any) -> None:
        self.aten_fused_adam(*lists, decouples=True, **options)


def _exactly(count: int, arguments: Sequence[Any]) -> Sequence[Any]:
    if len(arguments) != count:
        raise NotImplementedError
    return arguments


def _shape_of(value: Any) -> tuple[int, ...]:
    return np.broadcast_shapes(*(view.shape for view in views_in(value)))


def _floating(x: View) -> View:
    if not x.dtype.is_floating_point:
        raise NotImplementedError  # Reductions are computed in float32.
    return x


def _along(vector: View, dim: int, like: View) -> View:
    """Reshapes `vector` so that it lies along `dim` of `like`, and broadcasts over the rest."""
    if not like.shape or not vector.shape:
        raise NotImplementedError
    return vector.pick(0 if d == dim % len(like.shape) else None for d in range(len(like.shape)))


def _affine(x: Any, weight: View | None, bias: View | None) -> Any:
    x = x * weight if weight else x
    return x + bias if bias else x
