"""Every use of torch's private interfaces, which a new release of torch may change."""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

HIGHER_ORDER_OPERATORS = "torch._higher_order_ops"
"""The package of `torch.cond`. Once traced, its operators fail even as plain PyTorch."""
_OPENMP = ["GOMP_parallel", "GOMP_barrier"]
_OPENMP += ["omp_get_thread_num", "omp_get_num_threads", "omp_get_max_threads"]
_MOVING_STATISTICS = ["native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"]
_MOVING_STATISTICS += ["batch_norm_update_stats"]
"""These operators change the running statistics, although their schemas do not say so."""


def watching_operators(on_call: Callable[[Any, Any, Any], Any]) -> Any:
    """A context in which `on_call(op, arguments, keywords)` runs in place of every operator."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watching(TorchDispatchMode):  # type: ignore[no-untyped-call]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            # Under torch.compile, torch would compile the watcher too. To prevent that it imports
            # its compiler, which takes seconds, and is needless if nobody has imported it yet.
            return "torch._dynamo" in sys.modules

        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return on_call(op, args, kwargs or {})

    return Watching()  # type: ignore[no-untyped-call]


def changed_arguments(op: Any, arguments: Any, keywords: dict[str, Any]) -> list[Any]:
    declared = op._schema.arguments
    values = dict(zip((argument.name for argument in declared), arguments, strict=False)) | keywords
    names = [a.name for a in declared if a.alias_info and a.alias_info.is_write]
    if op.__name__.partition(".")[0] in _MOVING_STATISTICS:
        names += ["running_mean", "running_var"]
    return [values.get(name) for name in names]


def same_generator(one: Any, other: Any) -> bool:
    return bool(one._cdata == other._cdata)


@contextlib.contextmanager
def distributions_unvalidated() -> Iterator[None]:
    """Turns off the validation in `torch.distributions`, which reads tensors from Python."""
    base = torch.distributions.Distribution
    before = base._validate_args
    base.set_default_validate_args(False)
    try:
        yield
    finally:
        base.set_default_validate_args(before)


def openmp_functions() -> dict[str, int]:
    """Returns the addresses of the OpenMP functions that torch uses, or nothing without OpenMP.

    Compiled code uses torch's thread pool, because those threads spin between kernels and a second
    pool would compete with them for cores. The lookup follows the loader's order: first the
    process's global symbols, which include LD_PRELOAD, and then torch's dependencies."""
    of_torch: Any = ctypes.CDLL(torch._C.__file__)
    if not all(hasattr(of_torch, name) for name in _OPENMP):
        return {}
    of_process: Any = ctypes.CDLL(None)
    found = {name: getattr(of_process, name, of_torch[name]) for name in _OPENMP}
    return {name: ctypes.cast(each, ctypes.c_void_p).value or 0 for name, each in found.items()}


def what_is_missing() -> str | None:
    """Returns the reason why this version of torch cannot be traced, or None if it can."""
    try:
        with watching_operators(lambda op, *given: changed_arguments(op, *given)[0]):
            torch.Tensor.zero_(_PROBE)
        openmp_functions()
        same_generator(torch.default_generator, torch.default_generator)
        with distributions_unvalidated():
            pass
    except (ImportError, AttributeError, TypeError) as error:
        return str(error)
    return None


_PROBE = torch.empty(0)
