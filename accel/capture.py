"""Tensor work that is captured once and then replayed: a CUDA graph, or compiled code on a CPU."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ringrl.accel.compiler.loops import map_nested
from ringrl.accel.compiler.program import compiled
from ringrl.accel.compiler.schedule import Target
from ringrl.accel.python_state import watching_python
from ringrl.accel.trace import Trace

EAGER_CALLS = 3
"""The first makes what is made lazily. The next two are traced, and must do the same."""


class Captured:
    """A replay is tied to its argument's buffers, which the caller fills again for each call. Its
    result is valid until the next call."""

    def __init__(
        self,
        function: Callable[[Any], Any],
        is_cuda: bool = False,
        on_obstacle: Callable[[str], object] = lambda obstacle: None,
        target: Target | None = None,
    ) -> None:
        self._function, self._is_cuda, self._on_obstacle = function, is_cuda, on_obstacle
        self._target = target or Target.host()
        self.reset()

    @property
    def rounds_factors(self) -> bool:
        return self.replay is not None and not self._is_cuda and self._target.rounds_factors

    def reset(self) -> None:
        """Captures anew, as after a change to a setting that is no tensor."""
        self._argument: object = None
        self._calls = 0
        self._traces: list[tuple[Trace, dict[str, list[object]]]] = []
        self.replay: Callable[[], Any] | None = None

    def __call__(self, argument: Any) -> Any:
        if argument is not self._argument:
            self.reset()
            self._argument = argument
        if self.replay is not None:
            return self.replay()
        self._calls += 1
        call = partial(self._function, argument)
        if self._calls > EAGER_CALLS:
            return call()
        with on_side_stream() if self._is_cuda else contextlib.nullcontext():
            if self._calls == 1:
                return call()
            with watching_python() as python_state:
                trace = Trace(call)
        self._traces.append((trace, python_state))
        if self._calls == EAGER_CALLS:
            if obstacle := self._obstacle():
                self._on_obstacle(obstacle)
            else:
                self.replay = self._compile(call, trace)
            self._traces.clear()
        return trace.value

    def _compile(self, call: Callable[[], Any], trace: Trace) -> Callable[[], Any]:
        if self._is_cuda:
            return cuda_graph(call)
        return compiled(trace.calls, trace.result, self._target)

    def _obstacle(self) -> str | None:
        (first, first_state), (second, second_state) = self._traces
        if first.obstacle or second.obstacle:
            return first.obstacle or second.obstacle
        for name, states in first_state.items():
            if second_state.get(name, states) != states:  # one that ran once was such as an import
                return f"uses Python state that changes ({name})"
        if (first.calls, first.result) != (second.calls, second.result):
            return "does not do the same from one call to the next"
        return None


class Inference:
    """A network's pass with no gradients, captured for each form of its arguments. Those are
    copied to buffers of its own. Its result is valid until the next call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.forms: dict[object, tuple[Captured, Any, list[Any]]] = {}

    def __call__(self, *arguments: Any) -> Any:
        given = _leaves(arguments)
        form = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in given)
        if form not in self.forms:
            own = map_nested(Tensor.clone, Tensor, arguments)
            self.forms[form] = Captured(lambda own: self._function(*own)), own, _leaves(own)
        captured, own, buffers = self.forms[form]
        for buffer, value in zip(buffers, given, strict=True):
            if isinstance(buffer, Tensor):
                buffer.copy_(value)
        return captured(own)


def _leaves(arguments: Any) -> list[Any]:
    leaves: list[Any] = []
    for part in arguments.values() if isinstance(arguments, dict) else arguments:
        leaves += _leaves(part) if isinstance(part, dict | tuple) else [part]
    return leaves


def cuda_graph(learn: Callable[[], Any]) -> Callable[[], Any]:
    graph = torch.cuda.CUDAGraph()
    # The thread that publishes weights may wait for an event meanwhile.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = learn()  # capturing runs nothing

    def replay() -> Any:
        graph.replay()
        return result

    return replay


@contextlib.contextmanager
def on_side_stream() -> Iterator[None]:
    """As torch asks of the calls before a capture."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        yield
    torch.cuda.synchronize()
