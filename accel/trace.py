"""Running an update while noting each operator that it calls, and the memory that each touches."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ringrl.accel.compiler.loops import Buffer, Call, View, find_nested, map_nested
from ringrl.accel.python_state import not_watching_python
from ringrl.accel.torch_internals import changed_arguments, watching_operators

_ATEN = torch.ops.aten
_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_LEAVING_TORCH = ("tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__")
"""These read a tensor's values without calling an operator."""


class Trace(TorchFunctionMode):
    """Two traces have equal `calls` if they did the same to the same lasting tensors."""

    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.obstacle: str | None = None
        """Why a replay might not do what the function would. Completes "It ..."."""
        self._buffers = weakref.WeakKeyDictionary[torch.UntypedStorage, Buffer]()
        with self, watching_operators(self._on_call):
            self.value = function()
        self.result = map_nested(self._view, Tensor, self.value)

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _LEAVING_TORCH:
            self.obstacle = f"reads a tensor's values with .{name}()"
        return func(*args, **kwargs or {})

    def _on_call(self, op: Any, arguments: Any, keywords: Any) -> Any:
        with not_watching_python():  # it would slow this down several times
            return self._run_and_note(op, arguments, keywords)

    def _run_and_note(self, op: Any, arguments: Any, keywords: Any) -> Any:
        inputs = find_nested(Tensor, (arguments, keywords))
        if _depends_on_values(op, arguments):
            self.obstacle = f"depends on a tensor's values ({op})"
        elif not all(map(_is_plain, inputs)):
            self.obstacle = f"gives {op} a sparse or a complex tensor, or one of a subclass"
        elif find_nested(torch.ScriptObject, arguments) and op.namespace != "profiler":
            self.obstacle = f"gives {op} an object of TorchScript's"
        elif op is _ATEN.lift_fresh.default and not inputs[0].untyped_storage().resizable():
            self.obstacle = "takes a tensor from numpy"
        elif (
            len({t.device for t in inputs if t.ndim or self._view(t).buffer.storage is not None})
            > 1
        ):
            self.obstacle = f"gives {op} a tensor from the CPU, which a CUDA graph would freeze"
        if self.obstacle or op.namespace == "profiler":
            return op(*arguments, **keywords)
        if op is _ATEN.lift_fresh.default:  # torch.tensor(...), which later operators may change
            literal = inputs[0].clone()
            content = f"{literal.dtype} {literal.tolist()}"
            self._note(literal, Buffer(content, literal.nbytes, literal.untyped_storage()))
            op, arguments = _ATEN.clone.default, (literal,)
        given: tuple[Any, Any] = map_nested(self._view, Tensor, (arguments, keywords))
        result = op(*arguments, **keywords)
        parts = result if isinstance(result, tuple | list) else [result]
        made = [self._made(part, index) for index, part in enumerate(parts)]
        changed = find_nested(View, changed_arguments(op, *given))
        is_view = torch.Tag.inplace_view in op.tags or not (changed or any(made) or result is None)
        if not is_view:
            loads = find_nested(View, given)
            self.calls.append(Call(op, *given, loads, changed, made, len(self.calls)))
        return result

    def _made(self, result: Any, index: int) -> View | None:
        if not isinstance(result, Tensor) or not _is_plain(result):
            return None
        if (storage := result.untyped_storage()) in self._buffers:
            return None
        self._note(result, Buffer((len(self.calls), index), storage.nbytes()))
        return self._view(result)

    def _note(self, tensor: Tensor, buffer: Buffer) -> None:
        self._buffers[tensor.untyped_storage()] = buffer

    def _view(self, tensor: Tensor) -> View:
        storage = tensor.untyped_storage()
        buffer = self._buffers.setdefault(storage, Buffer(id(storage), storage.nbytes(), storage))
        if buffer.nbytes != storage.nbytes():
            self.obstacle = "resizes a tensor"
        offset = int(tensor.storage_offset()) * tensor.element_size()
        return View(buffer, offset, tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_complex()


def _depends_on_values(op: Any, arguments: Any) -> bool:
    if op is _ATEN.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return not _DEPENDS_ON_VALUES.isdisjoint(op.tags)
