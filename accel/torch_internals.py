"""All that ringrl takes from torch without a promise that it stays."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

_OPENMP = ["GOMP_parallel", "GOMP_barrier"]
_OPENMP += ["omp_get_thread_num", "omp_get_num_threads", "omp_get_max_threads"]


def watching_operators(on_call: Callable[[Any, Any, Any], Any]) -> Any:
    """A context in which `on_call(op, arguments, keywords)` runs in place of every operator."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watching(TorchDispatchMode):  # type: ignore[no-untyped-call]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or torch would import its compiler, which takes seconds

        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return on_call(op, args, kwargs or {})

    return Watching()  # type: ignore[no-untyped-call]


def changed_arguments(op: Any, arguments: Any, keywords: dict[str, Any]) -> list[Any]:
    declared = op._schema.arguments
    values = dict(zip((argument.name for argument in declared), arguments, strict=False)) | keywords
    names = [a.name for a in declared if a.alias_info and a.alias_info.is_write]
    if op is torch.ops.aten.native_batch_norm.default:  # its schema does not tell of these
        names += ["running_mean", "running_var"]
    return [values.get(name) for name in names]


def openmp_functions() -> dict[str, int]:
    """Their addresses in torch's own thread pool, if it is OpenMP's. Those threads spin between
    torch's kernels, so the threads of another pool would have to fight them for cores."""
    library: Any = ctypes.CDLL(torch._C.__file__)
    if not all(hasattr(library, name) for name in _OPENMP):
        return {}
    return {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in _OPENMP}


def what_is_missing() -> str | None:
    """Why this torch cannot be traced, if it cannot."""
    try:
        with watching_operators(lambda op, *given: changed_arguments(op, *given)[0]):
            torch.Tensor.zero_(_PROBE)
        openmp_functions()
    except (ImportError, AttributeError, TypeError) as error:
        return str(error)
    return None


_PROBE = torch.empty(0)
