"""Kernels that a tape runs in place of torch's own choice, on processors with AVX-512.

On AMD's, MKL leaves the wide vectors unused, and oneDNN's backward convolutions in bf16 are slower
than its products. On Intel's, MKL is slow to take a few rows through a large layer, and slower with
threads. These are rules and not trials, since a serial run must round the same way every time.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_ATEN = torch.ops.aten
_LEAST_MULTIPLICATIONS = 1 << 21
"""Below this, setting oneDNN up for a call costs what it saves."""
_MOST_NARROW_COLUMNS, _LEAST_NARROW_SIZE = 16, 1 << 14
_MOST_FEW_ROWS, _LEAST_LARGE_LAYER = 128, 1 << 19

Call = tuple[Callable[..., Any], tuple[Any, ...]]


@functools.cache
def wide_maker() -> str | None:
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return None
    if "AuthenticAMD" not in Path("/proc/cpuinfo").read_text():
        return "Intel"
    return "AMD" if hasattr(torch.ops.mkldnn, "_linear_pointwise") else None


def substitute(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    """A kernel and its arguments that give what `op` would, laid out alike, if one is quicker."""
    if kwargs or wide_maker() is None:
        return None
    if wide_maker() == "Intel":
        return _for_layer(*args) if op is _ATEN.addmm.default else None
    if op is _ATEN.mm.default:
        return _for_product(None, *args)
    if op is _ATEN.addmm.default:
        return _for_product(*args)
    return _for_convolution(*args) if op is _ATEN.convolution_backward.default else None


def _for_layer(bias: Tensor, rows: Tensor, weights: Tensor) -> Call | None:
    is_suited = (
        (rows.dtype, bias.shape) == (torch.float32, weights.shape[1:])
        and len(rows) <= _MOST_FEW_ROWS
        and weights.numel() >= _LEAST_LARGE_LAYER
    )
    return (_transposed_layer, (bias[:, None], weights.T, rows.T)) if is_suited else None


def _transposed_layer(bias: Tensor, weights: Tensor, columns: Tensor) -> Tensor:
    return bias.addmm(weights, columns).T.contiguous()


def _for_product(bias: Tensor | None, left: Tensor, right: Tensor) -> Call | None:
    if left.dtype != torch.float32 or (bias is not None and bias.shape != right.shape[1:]):
        return None
    columns = right.shape[1]
    if left.numel() * columns >= _LEAST_MULTIPLICATIONS:
        return torch.ops.mkldnn._linear_pointwise.default, (left, right.T, bias, "none", [], "")
    if bias is None and 1 < columns <= _MOST_NARROW_COLUMNS and left.numel() >= _LEAST_NARROW_SIZE:
        return _transposed_product, (right.T, left.T)
    return None


def _transposed_product(left: Tensor, right: Tensor) -> Tensor:
    return left.mm(right).T.contiguous()


def _for_convolution(gradient: Tensor, maps: Tensor, filters: Tensor, *options: Any) -> Call | None:
    _, strides, padding, dilation, is_transposed, _, groups, wanted = options
    stride, tensors = strides[0], (gradient, maps, filters)
    is_suited = (
        (maps.dtype, maps.ndim, groups, is_transposed) == (torch.bfloat16, 4, 1, False)
        and (set(strides), set(padding), set(dilation), set(wanted)) == ({stride}, {0}, {1}, {True})
        and all(tensor.is_contiguous(memory_format=torch.channels_last) for tensor in tensors)
        and not any(size % stride for size in (*maps.shape[2:], *filters.shape[2:]))
    )
    return (_convolution_backward, (*tensors, stride)) if is_suited else None


def _convolution_backward(
    gradient: Tensor, maps: Tensor, filters: Tensor, stride: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The filters' gradient is one product. The maps' is that of the same convolution with a
    stride of 1, over squares of pixels."""
    count, channels, height, width = maps.shape
    outputs, _, tall, wide = filters.shape
    windows = maps.permute(0, 2, 3, 1).unfold(1, tall, stride).unfold(2, wide, stride)
    rows = gradient.permute(0, 2, 3, 1).reshape(-1, outputs)
    of_filters = rows.T @ windows.permute(0, 1, 2, 4, 5, 3).reshape(len(rows), -1)
    of_filters = of_filters.view(outputs, tall, wide, channels).permute(0, 3, 1, 2)

    squares = filters.view(outputs, channels, tall // stride, stride, wide // stride, stride)
    squares = squares.permute(0, 2, 4, 3, 5, 1).flatten(3).permute(0, 3, 1, 2)
    shape = (count, squares.shape[1], height // stride, width // stride)
    like = torch.empty(shape, dtype=maps.dtype, memory_format=torch.channels_last)
    ones, zeros, only_maps = [1, 1], [0, 0], [True, False, False]
    of_maps, _, _ = _ATEN.convolution_backward(
        gradient, like, squares, None, ones, zeros, ones, False, zeros, 1, only_maps
    )
    of_maps = of_maps.unflatten(1, (stride, stride, channels)).permute(0, 4, 1, 5, 2, 3)
    of_maps = of_maps.reshape(count, height, width, channels).permute(0, 3, 1, 2)
    return of_maps, of_filters, rows.sum(0)
