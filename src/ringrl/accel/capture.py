"""Tensor work that is captured once and then replayed: a CUDA graph, or compiled code on a CPU.

Invariants:
1. Each call leaves the result and the state that one eager call would, but for rounding. Whatever
   goes wrong in tracing, compiling or checking is taken back, and the call is made eagerly.
2. A replay's result is given only after a check has held that replay to the eager function.
3. A check that passes leaves exactly what the replay alone would. Checks fall on fixed call
   numbers, so they keep a run reproducible.
"""

import contextlib
import contextvars
import warnings
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ringrl.accel.comparison import compare
from ringrl.accel.compiler.loops import map_nested
from ringrl.accel.compiler.program import compiled
from ringrl.accel.compiler.schedule import Target
from ringrl.accel.journal import Journal, cuda_generator
from ringrl.accel.python_code import CodeRun
from ringrl.accel.python_state import PythonState
from ringrl.accel.torch_internals import HIGHER_ORDER_OPERATORS
from ringrl.accel.trace import Trace

EAGER_CALLS = 3
"""The first makes what is made lazily. The second is traced and compiled, and the third is the
first check."""
_CHECK_SPACING, _MOST_CALLS_BETWEEN_CHECKS = 16, 1 << 16
"""Checks come at calls 3, 48, 768 and so on, since one costs as much as hundreds of replays."""
_CHECKS_AFTER_A_DIFFERENCE = 4
"""One difference may be a tie that rounding has decided. A second so soon is a fault."""
_CALLS_WORTH_A_CAPTURE = 1000
"""Python state that stayed the same for this many calls is captured again when it changes."""
_CPU = torch.device("cpu")
_is_capturing = contextvars.ContextVar("is_capturing", default=False)

is_capturing = _is_capturing.get
"""Whether this thread is in a call that a `Captured` is watching, compiling or checking."""


class Captured:
    """A replay is tied to its argument's buffers, which the caller fills again for each call. Its
    result is valid until the next call. `on_obstacle` hears why the function stays eager, in words
    that complete the sentence "It ..."."""

    _spare_captures = 0
    """How many times Python state may change early without making the function eager."""

    def __init__(
        self,
        function: Callable[[Any], Any],
        device: torch.device = _CPU,
        on_obstacle: Callable[[str], object] = lambda obstacle: None,
        target: Target | None = None,
        may_keep_results: bool = True,
    ) -> None:
        self._may_keep_results = may_keep_results
        self._function, self._device, self._on_obstacle = function, device, on_obstacle
        self._target = target or Target.host()
        self.reset()

    @property
    def rounds_factors(self) -> bool:
        return self.replay is not None and self._device == _CPU and self._target.rounds_factors

    def reset(self, argument: object = None) -> None:
        """Captures anew, as after a change to a setting that is no tensor."""
        self._argument, self._call = argument, partial(self._function, argument)
        self._calls, self._next_check, self._doubted_until = 0, EAGER_CALLS, 0
        self._is_eager = False
        self._code = CodeRun()
        self._python_state: PythonState | None = None
        self._trace: Trace | None = None
        self._generators: Collection[torch.Generator] = ()
        self.replay: Callable[[], Any] | None = None

    def may_read(self, names: Collection[str]) -> bool:
        """Whether the user's part of the function may read an attribute of one of these names."""
        return self._code.computes_names() or not self._code.users_names().isdisjoint(names)

    def __call__(self, argument: Any) -> Any:
        if argument is not self._argument:
            self.reset(argument)
        if path := self._changed_state():
            self._spare_captures -= self._calls < _CALLS_WORTH_A_CAPTURE
            if self._spare_captures < 0:
                self._spare_captures = 0
                self._stay_eager(_changing(path))
            else:
                self.reset(argument)
        self._calls += 1
        if self.replay is not None and self._calls < self._next_check:
            return self.replay()
        if self._is_eager:
            return self._call()
        token = _is_capturing.set(True)
        try:
            return self._first_call() if self._calls == 1 else self._traced_call()
        finally:
            _is_capturing.reset(token)

    def _changed_state(self) -> str | None:
        return self._python_state.changed() if self._python_state else None

    def _first_call(self) -> Any:
        with self._as_before_a_capture(), self._code.watching():
            result = self._call()
        if self._code.ran_in(HIGHER_ORDER_OPERATORS):
            self._stay_eager("uses an operator that runs functions of its own, such as torch.cond")
        return result

    def _traced_call(self) -> Any:
        journal, doing = Journal(self._device, self._generators), "traced"
        try:
            with self._as_before_a_capture():
                trace, obstacle = self._trace_and_watch(journal)
            result = trace.value
            if not obstacle:
                trace = self._trace_to_replay(trace, journal)
                obstacle = trace.obstacle or self._difference_from_first(trace)
            if not obstacle and self.replay is None:
                doing = "compiled" if self._device == _CPU else "captured"
                self.replay = self._compile(self._call, trace)
                self._trace, self._generators, trace.value = trace, list(journal.generators), None
            elif not obstacle and self.replay is not None:
                doing = "replayed"
                result, obstacle = self._check(result, journal, self.replay)
        except Exception as error:
            summary = str(error).strip().partition("\n")[0].rstrip(".")
            obstacle = f"could not be {doing} ({type(error).__name__}: {summary})"
        else:
            if obstacle:
                self._stay_eager(obstacle)
            return result
        self.replay = None  # which frees its memory, in case that has run out
        journal.undo()
        result = self._call()  # an error of the function's own is raised here, and no warning
        self._stay_eager(obstacle)
        return result

    def _trace_and_watch(self, journal: Journal) -> tuple[Trace, str | None]:
        """One eager call. Also gives the reason why no replay can stand for it, if there is one."""
        before, self._code = self._read_state(), CodeRun()
        with self._code.watching():
            trace = self._record(journal)
        path, outputs = before.changed_by_call(self._may_keep_results)
        self._python_state = state = self._read_state(outputs)
        if trace.obstacle:
            return trace, trace.obstacle
        if path:
            return trace, _changing(path)
        if self._code.impure_call:
            return trace, f"calls {self._code.impure_call}, which may give another value each time"
        if state.hidden:
            return trace, f"uses state that cannot be shown to stay the same ({state.hidden})"
        return trace, None

    def _read_state(self, outputs: frozenset[object] = frozenset()) -> PythonState:
        roots = {"self": self._function, "the argument": self._argument}
        return PythonState(roots, self._code, outputs)

    def _record(self, journal: Journal) -> Trace:
        return Trace(self._call, journal)

    def _trace_to_replay(self, trace: Trace, journal: Journal) -> Trace:
        """A subclass may replay another form of the call than the one that has just been traced."""
        return trace

    def _difference_from_first(self, trace: Trace) -> str | None:
        if self._trace and (self._trace.calls, self._trace.result) != (trace.calls, trace.result):
            return "does not do the same from one call to the next"
        return None

    def _compile(self, call: Callable[[], Any], trace: Trace) -> Callable[[], Any]:
        if self._device.type == "cuda":
            return cuda_graph(call)
        return compiled(trace.calls, trace.result, self._target)

    def _check(
        self, expected: Any, journal: Journal, replay: Callable[[], Any]
    ) -> tuple[Any, str | None]:
        result, difference = compare(expected, journal, self._call, replay, self.rounds_factors)
        if difference:
            journal.undo()
            result = self._call()
            if self._calls <= self._doubted_until:
                return result, f"gives other values when it is replayed: {difference}"
            self._doubted_until = self._calls + _CHECKS_AFTER_A_DIFFERENCE
        gap = min(self._calls * (_CHECK_SPACING - 1), _MOST_CALLS_BETWEEN_CHECKS)
        self._next_check = self._calls + (1 if self._calls < self._doubted_until else gap)
        return result, None

    def _stay_eager(self, obstacle: str) -> None:
        self._is_eager, self.replay, self._trace, self._python_state = True, None, None, None
        self._on_obstacle(obstacle)

    @contextlib.contextmanager
    def _as_before_a_capture(self) -> Iterator[None]:
        """A GPU's backward pass would otherwise run in a thread that nobody watches."""
        is_warm_up = self._device.type == "cuda" and self.replay is None
        with (
            on_side_stream() if is_warm_up else contextlib.nullcontext(),
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield


def _changing(path: str) -> str:
    return f"uses Python state that changes (`{path}`)"


class Inference:
    """A network's pass with no gradients, captured for each form of its arguments. Those are
    copied to buffers of its own. Its result is valid until the next call."""

    def __init__(
        self, function: Callable[..., Any], on_obstacle: Callable[[str], object] = lambda _: None
    ) -> None:
        self._function, self._on_obstacle = function, on_obstacle
        self.forms: dict[object, tuple[Captured, Any, list[Any]]] = {}

    def __call__(self, *arguments: Any) -> Any:
        given = _leaves(arguments)
        form = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in given)
        if form not in self.forms:
            own = map_nested(Tensor.clone, Tensor, arguments)
            unpacking = partial(_with_unpacked, self._function)
            self.forms[form] = Captured(unpacking, _CPU, self._on_obstacle), own, _leaves(own)
        captured, own, buffers = self.forms[form]
        for buffer, value in zip(buffers, given, strict=True):
            if isinstance(buffer, Tensor):
                buffer.copy_(value)
        return captured(own)


def _with_unpacked(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return function(*arguments)


def _leaves(arguments: Any) -> list[Any]:
    leaves: list[Any] = []
    for part in arguments.values() if isinstance(arguments, dict) else arguments:
        leaves += _leaves(part) if isinstance(part, dict | tuple) else [part]
    return leaves


def cuda_graph(learn: Callable[[], Any]) -> Callable[[], Any]:
    """If the capture fails, eager work can go on afterwards."""
    graph, generator = torch.cuda.CUDAGraph(), cuda_generator(torch.device("cuda"))
    uncaptured = generator.clone_state()
    try:
        with (
            torch.cuda.stream(torch.cuda.current_stream()),  # torch leaves its own after a failure
            # The thread that publishes weights may wait for an event meanwhile.
            torch.cuda.graph(graph, capture_error_mode="thread_local"),
            _refusing_to_wait(),
        ):
            result = learn()  # capturing runs nothing
    except Exception:
        generator.graphsafe_set_state(uncaptured)  # or it would refuse to draw outside a capture
        raise

    def replay() -> Any:
        graph.replay()
        return result

    return replay


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """A wait for the device then fails in torch, before it can break the capture inside CUDA."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch says that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextlib.contextmanager
def on_side_stream() -> Iterator[None]:
    """As torch asks of the calls before a capture."""
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            yield
    finally:
        torch.cuda.synchronize()
