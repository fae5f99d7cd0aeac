"""The operators that a replay cannot repeat. Each reason completes the sentence "It ..."."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ringrl.accel.compiler.loops import find_nested

_ATEN = torch.ops.aten
_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READING_VALUES = ("tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__")
"""These functions read a tensor's values without calling an operator."""
_FROM_PYTHON_DATA = ("tensor", "as_tensor", "asarray", "new_tensor")
_INDEXING = ("__getitem__", "__setitem__")
_PUTTING = (_ATEN.index_put, _ATEN.index_put_, _ATEN._index_put_impl_)
_TAKING_A_NUMBER = (_ATEN.fill, _ATEN.fill_, _ATEN.masked_fill, _ATEN.masked_fill_)
"""Like the pointwise operators, these operators pass a CPU scalar to their kernel by value."""
_CHECKING_VALUES = (_ATEN.normal.Tensor_Tensor, _ATEN.normal.float_Tensor)
_NOT_IN_A_GRAPH = "which a CUDA graph cannot do"


def in_function(name: str, arguments: Any, result: Any) -> str | None:
    """Checks a call of one of torch's Python functions, for effects that no operator shows."""
    if name in _READING_VALUES:
        return f"reads a tensor's values with .{name}()"
    if name in _FROM_PYTHON_DATA and not result.is_cpu:
        if not any(isinstance(data, Tensor) for data in arguments[name == "new_tensor" :]):
            return f"copies Python's numbers to the device with {name}(), {_NOT_IN_A_GRAPH}"
    elif name in _INDEXING and not arguments[0].is_cpu:
        indices = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
        if any(isinstance(index, list | tuple | range) for index in indices):
            return f"copies a list of indices to the device, {_NOT_IN_A_GRAPH}"
    return None


def on_any_device(op: Any, arguments: Any, inputs: list[Tensor]) -> str | None:
    if _depends_on_values(op, arguments):
        return f"depends on a tensor's values ({op})"
    if not all(map(is_plain, inputs)):
        return f"gives {op} a sparse or a complex tensor, or one of a subclass"
    if find_nested(torch.ScriptObject, arguments) and op.namespace != "profiler":
        return f"gives {op} an object of TorchScript's"
    if op is _ATEN.lift_fresh.default and not inputs[0].untyped_storage().resizable():
        return "takes a tensor from numpy"
    return None


def in_cuda_graph(
    op: Any,
    arguments: Any,
    inputs: list[Tensor],
    outputs: list[Tensor],
    is_persistent: Callable[[Tensor], bool],
) -> str | None:
    """Checks an operator for a CUDA graph, which repeats only the device's work and cannot
    synchronise with it. The CPU may therefore compute constants, and nothing else."""
    on_cpu = [tensor for tensor in inputs + outputs if tensor.is_cpu]
    if any(tensor.is_cpu and is_persistent(tensor) for tensor in inputs):
        return f"gives {op} a tensor from the CPU, which a CUDA graph would freeze"
    if len(on_cpu) == len(inputs + outputs):
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        return f"draws on the CPU ({op}), which a CUDA graph would freeze" if is_random else None
    if op in _CHECKING_VALUES:
        return f"waits for the device to check the deviations in {op}, {_NOT_IN_A_GRAPH}"
    takes_numbers = torch.Tag.pointwise in op.tags or op.overloadpacket in _TAKING_A_NUMBER
    if op.overloadpacket in _PUTTING and _masks_in(arguments[1]):
        indices = [index for index in arguments[1] if index is not None]
        takes_numbers = len(indices) == 1 and arguments[2].is_cpu and not any(arguments[3:4])
        if not takes_numbers:  # Given one mask and one number, torch uses masked_fill.
            return f"waits for the device to count a mask in {op}, {_NOT_IN_A_GRAPH}"
    is_copied = any(tensor.is_cpu for tensor in outputs) or any(tensor.ndim for tensor in on_cpu)
    if op is _ATEN.lift_fresh.default or is_copied or (on_cpu and not takes_numbers):
        return f"copies between the CPU and the device in {op}, {_NOT_IN_A_GRAPH}"
    return None


def is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_complex()


def _depends_on_values(op: Any, arguments: Any) -> bool:
    if op is _ATEN.index.Tensor:
        return _masks_in(arguments[1])
    return not _DEPENDS_ON_VALUES.isdisjoint(op.tags)


def _masks_in(indices: list[Tensor | None]) -> bool:
    return any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in indices)
