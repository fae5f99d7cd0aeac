"""Captures a function's tensor work once, and replays it as a CUDA graph or as compiled CPU code.

Invariants:
1. Each call leaves the result and the state that one eager call would, apart from rounding. If
   tracing, compiling or checking fails, the call is undone and then made eagerly.
2. A replay's result is returned only after a check has compared the replay with an eager call.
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
"""The calls before plain replays begin. The first call creates lazy state, such as an optimizer's.
The second is traced and compiled, and the third is the first check."""
_CHECK_SPACING, _MOST_CALLS_BETWEEN_CHECKS = 16, 1 << 16
"""Checks come at calls 3, 48, 768 and so on, since a check costs as much as hundreds of replays."""
_CHECKS_AFTER_A_DIFFERENCE = 4
"""One difference may be a tie that rounding decided. A second within this many calls is a fault."""
_CALLS_WORTH_A_CAPTURE = 1000
"""If Python state changes after this many calls, the function is captured again. If it changes
sooner, the function stays eager."""
_CPU = torch.device("cpu")
_is_capturing = contextvars.ContextVar("is_capturing", default=False)

is_capturing = _is_capturing.get
"""Whether this thread is in a call that a `Captured` is watching, compiling or checking."""

_may_capture = True


def stop_capturing() -> None:
    """Ends all tracing, compiling and checking in this process, since each takes far longer than
    a call. A function that is not yet checked, or whose Python state changes, then runs eagerly."""
    global _may_capture
    _may_capture = False


class Captured:
    """A function of one argument, replayed wherever that gives the same result.

    The caller passes the same object in every call, and refills its tensors in between. Another
    object starts a new capture. The result is valid until the next call.

    Args:
        on_obstacle: is told why the function stays eager, in words that complete "It ...".
        target: the CPU to compile for. The default is this machine's, with no rounding to bf16.
        may_keep_results: whether the function may store a tensor that it computed, as in
            `self.latest = x`. A replay does not update that tensor, so pass False if other code
            reads it.
    """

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
        """Whether the replay rounds the operands of wide matrix products to bf16."""
        return self.replay is not None and self._device == _CPU and self._target.rounds_factors

    @property
    def is_settled(self) -> bool:
        """Whether it has been captured and checked, or has turned out to stay eager."""
        return self._is_eager or self._calls >= EAGER_CALLS

    def reset(self, argument: object = None) -> None:
        """Starts a new capture. Call this after changing a setting that is not a tensor."""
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
        if not _may_capture:
            is_same = self.is_settled and argument is self._argument and not self._changed_state()
            return self.replay() if self.replay and is_same else self._function(argument)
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
        with self._tracing_context(), self._code.watching():
            result = self._call()
        if self._code.ran_in(HIGHER_ORDER_OPERATORS):
            self._stay_eager("uses an operator that runs functions of its own, such as torch.cond")
        return result

    def _traced_call(self) -> Any:
        journal, doing = Journal(self._device, self._generators), "traced"
        try:
            with self._tracing_context():
                trace, obstacle = self._trace_and_watch(journal)
            result = trace.value
            if not obstacle:
                if (static := self._trace_to_replay(trace, journal)) is None:
                    return result
                trace = static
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
        self.replay = None  # This frees the replay's memory, in case memory ran out.
        journal.undo()
        result = self._call()  # If the error was the function's own, it is raised again here.
        self._stay_eager(obstacle)
        return result

    def _trace_and_watch(self, journal: Journal) -> tuple[Trace, str | None]:
        """Traces one eager call. Also returns the reason why it cannot be replayed, if any."""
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

    def _trace_to_replay(self, trace: Trace, journal: Journal) -> Trace | None:
        """A subclass may replay another form of the call than the one that has just been traced.
        It returns None to wait for the next call."""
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
    def _tracing_context(self) -> Iterator[None]:
        """Uses a side stream for CUDA's warm-up calls. Also keeps the backward pass in this thread,
        which is the only one that the profiler watches."""
        is_warm_up = self._device.type == "cuda" and self.replay is None
        with (
            on_side_stream() if is_warm_up else contextlib.nullcontext(),
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield


def _changing(path: str) -> str:
    return f"uses Python state that changes (`{path}`)"


class Inference:
    """A forward pass with no gradients, captured once for each combination of argument shapes.

    The arguments are copied to static buffers. The result is valid until the next call."""

    def __init__(
        self, function: Callable[..., Any], on_obstacle: Callable[[str], object] = lambda _: None
    ) -> None:
        self._function, self._on_obstacle = function, on_obstacle
        self.forms: dict[object, tuple[Captured, Any, list[Any]]] = {}
        self._usual: tuple[list[Any], list[tuple[Any, Any]], Captured, Any] | None = None
        """The last call's arguments, their memory beside their buffers', and what it replayed."""

    def __call__(self, *arguments: Any) -> Any:
        given = _leaves(arguments)
        # A robot passes the same tensors in each step, and NumPy copies faster from cold caches.
        if self._usual and [*map(id, given)] == [*map(id, self._usual[0])]:
            for target, source in self._usual[1]:
                target[...] = source
            return self._usual[2](self._usual[3])
        form = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in given)
        if form not in self.forms:
            own = map_nested(Tensor.clone, Tensor, arguments)
            unpacking = partial(_with_unpacked, self._function)
            self.forms[form] = Captured(unpacking, _CPU, self._on_obstacle), own, _leaves(own)
        captured, own, buffers = self.forms[form]
        for buffer, value in zip(buffers, given, strict=True):
            if isinstance(buffer, Tensor):
                buffer.copy_(value)
        if not _may_capture:
            pairs = zip(buffers, given, strict=True)
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy lacks some dtypes.
                arrays = [(a.numpy(), b.numpy()) for a, b in pairs if isinstance(a, Tensor)]
                self._usual = given, arrays, captured, own
        return captured(own)


def _with_unpacked(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return function(*arguments)


def _leaves(arguments: Any) -> list[Any]:
    leaves: list[Any] = []
    for part in arguments.values() if isinstance(arguments, dict) else arguments:
        leaves += _leaves(part) if isinstance(part, dict | tuple) else [part]
    return leaves


def cuda_graph(learn: Callable[[], Any]) -> Callable[[], Any]:
    """Captures `learn` as a CUDA graph, and returns its replay. A failure leaves CUDA usable."""
    graph, generator = torch.cuda.CUDAGraph(), cuda_generator(torch.device("cuda"))
    uncaptured = generator.clone_state()
    try:
        with (
            # This restores the stream, which torch leaves at its capture stream after a failure.
            torch.cuda.stream(torch.cuda.current_stream()),
            # The thread that publishes weights may wait for an event meanwhile.
            torch.cuda.graph(graph, capture_error_mode="thread_local"),
            _refusing_to_wait(),
        ):
            result = learn()  # During a capture, kernels are recorded and not run.
    except Exception:
        # A generator that is left in capture mode refuses to draw.
        generator.graphsafe_set_state(uncaptured)
        raise

    def replay() -> Any:
        graph.replay()
        return result

    return replay


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Makes a device synchronisation raise in torch, before it can break the capture in CUDA."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextlib.contextmanager
def on_side_stream() -> Iterator[None]:
    """Runs the block on a side stream, as torch requires of the warm-up calls before a capture."""
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            yield
    finally:
        torch.cuda.synchronize()
