"""On a CPU, what a CUDA graph is on a GPU: an update's kernels, recorded once and run again.

Most of a small network's update is spent in modules, autograd and views. A tape has none of them.
It is one generated function that calls each kernel in turn, and frees each result after its last
use. Tensors that were there before the recording are read and written in place.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ringrl.algorithms.products import quicker_product

Result = TypeVar("Result")

_ATEN = torch.ops.aten
_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def record(function: Callable[[], Result]) -> tuple[Result, Callable[[], Result] | None]:
    """Runs `function`, and gives its result, which may hold tensors in tuples and dicts. Also
    gives the tape, unless the function looked at a tensor's values from Python."""
    with (recorder := _Recorder()):
        result = function()
    return result, recorder.compile(result) if recorder.is_static else None


class _Recorder(TorchDispatchMode):
    """Follows memory rather than tensors, so that a chain of views becomes one view, or none."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._lines: list[str] = []
        self._constants: dict[str, Any] = {}
        self._results: dict[int, tuple[str, Tensor]] = {}
        """By the address of its memory. It is kept, so that no other gets that address."""
        self._last_lines: dict[str, int] = {}
        self.is_static = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        self.is_static &= not _depends_on_values(op, args)
        if op is _ATEN.lift_fresh.default:  # torch.tensor(...), which later kernels may change
            self._note(f"{self._constant(result.clone())}.clone()", result)
        elif not _is_view(op):
            kernel, args = quicker_product(op, args, kwargs) or (op._op, args)
            given = [*map(self._write, args), *(f"{k}={self._write(v)}" for k, v in kwargs.items())]
            is_in_place = any(returned.alias_info for returned in op._schema.returns)
            call = f"{self._constant(kernel)}({', '.join(given)})"
            self._note(call, None if is_in_place else result)
        return result

    def compile(self, result: Result) -> Callable[[], Result]:
        lines = [*self._lines, f"return {self._write(result)}"]
        for name, last in self._last_lines.items():
            if last < len(self._lines):
                lines[last] += f"; del {name}"
        source = "def play():\n with torch.inference_mode():\n" + "".join(
            f"  {line}\n" for line in lines
        )
        scope: dict[str, Any] = self._constants | {"torch": torch}
        exec(compile(source, "<tape>", "exec"), scope)
        return scope["play"]  # type: ignore[no-any-return]

    def _note(self, call: str, result: Any) -> None:
        names = []
        for part in result if isinstance(result, tuple | list) else [result]:
            names.append("_")
            if isinstance(part, Tensor) and part.numel():
                names[-1] = f"v{len(self._results)}"
                self._results[_address(part)] = names[-1], part.detach()
                self._last_lines[names[-1]] = len(self._lines)
        targets = ", ".join(names) + ("," if isinstance(result, tuple | list) else "")
        self._lines.append(f"{targets} = {call}")

    def _write(self, value: Any) -> str:
        """An expression for the value."""
        match value:
            case Tensor() if value.numel() and _address(value) in self._results:
                name, whole = self._results[_address(value)]
                self._last_lines[name] = len(self._lines)
                return _view_of(name, whole, value)
            case Tensor():
                return self._constant(value.detach())
            case tuple() if hasattr(value, "_fields"):
                return f"{self._constant(type(value))}(*{self._write(list(value))})"
            case list() | tuple():
                return f"({''.join(f'{self._write(item)}, ' for item in value)})"
            case dict():
                pairs = (f"{self._constant(key)}: {self._write(v)}" for key, v in value.items())
                return f"{{{', '.join(pairs)}}}"
        return self._constant(value)

    def _constant(self, value: Any) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_view(op: Any) -> bool:
    return bool(op.is_view or torch.Tag.inplace_view in op.tags or op is _ATEN._unsafe_view.default)


def _depends_on_values(op: Any, args: Any) -> bool:
    if op is _ATEN.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not _DEPENDS_ON_VALUES.isdisjoint(op.tags)


def _view_of(name: str, whole: Tensor, view: Tensor) -> str:
    if view.dtype != whole.dtype:
        size = whole.untyped_storage().nbytes() // whole.element_size()
        name = f"{name}.as_strided(({size},), (1,), 0).view({view.dtype})"
    elif _layout(view) == _layout(whole):
        return name
    return f"{name}.as_strided{_layout(view)}"


def _layout(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
