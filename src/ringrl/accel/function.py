"""`ringrl.capture`: a user's function, with one replay for each signature of its arguments."""

import functools
import threading
import warnings
from collections.abc import Callable, Hashable
from types import FunctionType, MethodType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ringrl.accel.arguments import flatten
from ringrl.accel.capture import is_capturing
from ringrl.accel.specialization import Specialization
from ringrl.accel.torch_internals import what_is_missing
from ringrl.core.errors import RingrlWarning

Function = TypeVar("Function", bound=Callable[..., Any])
_MOST_SPECIALIZATIONS = 16
"""Each one takes a second or two to compile, and keeps its own temporaries."""
_MOST_SINGLE_SIGNATURES = 256
"""After this many signatures that came only once, the user is told."""
_is_enabled = True


def capture(function: Function) -> Function:
    """Makes an update faster by replaying it: as compiled code on a CPU, or as a CUDA graph.

        @ringrl.capture
        def update(batch):
            loss = ...
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss

    The function is traced in its second call. Its replay is checked against the function itself in
    the third call, and now and then afterwards. If a replay could give another result, the function
    runs as plain PyTorch, and a `RingrlWarning` says why.

    A replay runs none of the function's Python, so keep counters, schedulers and logging outside.
    Its results have no autograd graph. A parameter's `.grad` is valid until the next call.

    Args:
        function: a function or a method. Its tensor and float arguments may change in every call.
            It is compiled once for each combination of shapes, bools, ints and other objects.
    """
    if not callable(function) or isinstance(function, type):
        raise TypeError(
            f"ringrl.capture takes a function or a method, but got {function!r}. Write "
            "@ringrl.capture above its def, or call ringrl.capture(update)."
        )
    return cast(Function, CapturedFunction(function))


def set_enabled(is_enabled: bool) -> None:
    """Turns `capture` on or off for the whole process. `--no-accelerate` turns it off."""
    global _is_enabled
    _is_enabled = is_enabled


class CapturedFunction:
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._name = getattr(function, "__qualname__", type(function).__name__)
        self._specializations: dict[Hashable, Specialization] = {}
        self._seen_once: set[Hashable] = set()
        self._obstacles: set[str] = set()
        self._lock = threading.Lock()

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        """A method gets one capture for each instance, which lives as long as the instance."""
        if instance is None or not isinstance(self.__wrapped__, FunctionType):
            return self
        if not hasattr(instance, "__dict__"):
            return MethodType(self, instance)
        captures: _MethodCaptures | None = vars(instance).get("_ringrl_captures")
        if captures is None or captures.owner != id(instance):  # The instance is a shallow copy.
            captures = vars(instance)["_ringrl_captures"] = _MethodCaptures(id(instance))
        if self not in captures.bound:
            captures.bound[self] = CapturedFunction(MethodType(self.__wrapped__, instance))
        return captures.bound[self]

    def __reduce__(self) -> Any:
        """A copy, in this process or another, starts with no replays."""
        return CapturedFunction, (self.__wrapped__,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Another tracer has to see the operators, and another thread cannot share the buffers.
        is_traced = is_capturing() or torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        if not _is_enabled or is_traced or not self._lock.acquire(blocking=False):
            return self.__wrapped__(*args, **kwargs)
        try:
            leaves, signature = flatten(arguments := (args, kwargs))
            key = signature, _modes()
            specialization = self._specializations.get(key) or self._specialize(key, leaves)
            if specialization is None:
                return self.__wrapped__(*args, **kwargs)
            return specialization.run(arguments, leaves)
        finally:
            self._lock.release()

    def _specialize(self, key: Hashable, leaves: list[Any]) -> Specialization | None:
        """Returns None if this call is to run eagerly. Apart from the first, a signature is
        captured only when it comes a second time."""
        if any(isinstance(leaf, Tensor) and leaf.grad_fn is not None for leaf in leaves):
            self._warn("is given a tensor that is part of an autograd graph (detach it)")
        elif self._specializations and key not in self._seen_once:
            self._seen_once.add(key)
            if len(self._seen_once) > _MOST_SINGLE_SIGNATURES:
                self._seen_once.clear()
                self._warn(_too_many(_MOST_SINGLE_SIGNATURES))
        elif len(self._specializations) >= _MOST_SPECIALIZATIONS:
            self._warn(_too_many(_MOST_SPECIALIZATIONS))
        elif missing := what_is_missing():
            self._warn(f"cannot be traced with torch {torch.__version__} ({missing})")
        else:
            self._specializations[key] = Specialization(self.__wrapped__, self._warn)
        return self._specializations.get(key)

    def _warn(self, obstacle: str) -> None:
        if obstacle not in self._obstacles:
            self._obstacles.add(obstacle)
            warnings.warn(
                f"{self._name} runs as plain PyTorch, which is slower, because it {obstacle}. "
                "docs/speed.md says what ringrl.capture can accelerate.",
                RingrlWarning,
                stacklevel=1,
            )


class _MethodCaptures:
    """The captured methods of one instance. A deep copy or a pickle of it is empty."""

    def __init__(self, owner: int = 0) -> None:
        self.owner = owner
        self.bound: dict[CapturedFunction, CapturedFunction] = {}

    def __reduce__(self) -> Any:
        return _MethodCaptures, ()


def _modes() -> Hashable:
    """The settings of the calling thread that change what torch's functions do."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
    )


def _too_many(count: int) -> str:
    return (
        f"is given over {count} combinations of shapes, ints and objects (pass a changing number "
        "as a float, a condition as a bool, and an array as a tensor)"
    )
