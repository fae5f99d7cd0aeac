"""A user's function, captured for one signature of its arguments.

The built-in agents are written for capture, and a user's function is not. So this module keeps two
forms of each call:

- The *reference call* is the function as written, with the caller's own arguments. Every call that
  is not replayed is a reference call, and every check compares the replay with one.
- The *static call* is what gets compiled. It reads copies of the tensor arguments, gets tensors in
  place of the floats that have changed, and uses capturable optimizers. It is only ever traced, and
  its effects are always undone.

Each parameter's `.grad` counts as one more argument and one more result.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringrl.accel.arguments import FLOATS, flatten, is_input, map_leaves, with_leaves
from ringrl.accel.capture import Captured
from ringrl.accel.compiler.loops import persistent_buffers
from ringrl.accel.journal import Journal
from ringrl.accel.optimizers import capturable, step_counts
from ringrl.accel.python_state import PythonState
from ringrl.accel.rewrites import Rewrites
from ringrl.accel.torch_internals import distributions_unvalidated
from ringrl.accel.trace import Trace

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Outcome(NamedTuple):
    """One call's result. A check compares the first two fields, and names them in its message."""

    result: list[Tensor]
    grad: list[Tensor | None]
    value: Callable[[], Any]
    """Returns the result in the form that the caller gets."""


class Specialization(Captured):
    _spare_captures = 4

    def __init__(self, function: Callable[..., Any], on_obstacle: Callable[[str], object]) -> None:
        self._users_function = function
        self._varying: set[int] = set()
        """The positions in `_floats()` whose values have changed between calls."""
        self._template: Any = None
        """The static call's result, which gives a replay's result its form."""
        super().__init__(self._reference_call, on_obstacle=on_obstacle, may_keep_results=False)

    def reset(self, argument: object = None) -> None:
        super().reset()
        self._parameters: list[Tensor] = []
        self._modules: list[torch.nn.Module] = []
        self._optimizers: list[torch.optim.Optimizer] = []
        self._gradients: list[Tensor | None] = []
        """Each parameter's `.grad` at the start of the present call."""
        self._static_gradients: list[Tensor | None] = []
        self._static_leaves: list[Any] = []
        self._known_floats: list[float] = []
        self._tensor_floats: dict[int, Tensor] = {}

    def run(self, arguments: Arguments, leaves: list[Any]) -> Any:
        """Calls the function. `leaves` are those of `arguments`."""
        if self._is_eager:
            return self._users_function(*arguments[0], **arguments[1])
        self._arguments, self._leaves = arguments, leaves
        self._gradients = [parameter.grad for parameter in self._parameters]
        return self(None).value()

    # The reference call

    def _reference_call(self, _: None) -> _Outcome:
        _set_gradients(self._parameters, self._gradients)  # A check repeats the call.
        return self._outcome(self._users_function(*self._arguments[0], **self._arguments[1]))

    def _outcome(self, value: Any) -> _Outcome:
        tensors = [leaf for leaf in flatten(value)[0] if isinstance(leaf, Tensor)]
        return _Outcome(tensors, [parameter.grad for parameter in self._parameters], lambda: value)

    def _first_call(self) -> _Outcome:
        self._device = _device_of(self._leaves)
        outcome: _Outcome = super()._first_call()
        self._find_state()
        if self._device.type == "cuda" and not self._is_differentiable(outcome):
            # A live autograd graph would tie the next backward pass to this call's stream.
            return self._outcome(map_leaves(_detached, outcome.value()))
        return outcome

    def _is_differentiable(self, outcome: _Outcome) -> bool:
        """A replay's results have no autograd graph. That matters only if the caller could still
        use the graph, and the function's own `backward()` frees that of a loss."""
        for tensor in outcome.result if self._parameters else ():
            with contextlib.suppress(RuntimeError):
                zeros = torch.zeros_like(tensor)
                torch.autograd.grad(tensor, self._parameters, zeros, True, allow_unused=True)
                return True
        return False

    def _traced_call(self) -> Any:
        if self.replay is None:
            self._find_state()
            self._gradients = [parameter.grad for parameter in self._parameters]
            self._static_gradients = self._gradients
            self._static_leaves = [x.clone() if is_input(x) else x for x in self._leaves]
        for static, gradient in zip(self._static_gradients, self._gradients, strict=True):
            if static is not None and gradient is not None and static is not gradient:
                static.copy_(gradient)
        self._gradients = self._static_gradients  # The replay's own results cannot be undone.
        self._step_counts = step_counts(self._optimizers)
        self._watched_names = self._code.constant_names()
        with distributions_unvalidated():
            return super()._traced_call()

    def _record(self, journal: Journal) -> Trace:
        leaves, signature = flatten(self._arguments)
        trace = Trace(self._call, journal, excused=self._step_counts)
        new_leaves, new_signature = flatten(self._arguments)
        if signature != new_signature or not all(map(operator.is_, leaves, new_leaves)):
            trace.obstacle = trace.obstacle or "changes a list, a dict or a shape in its arguments"
        return trace

    # Python state

    def _read_state(self, outputs: frozenset[object] = frozenset()) -> PythonState:
        objects = [x for x in self._leaves if not is_input(x)]
        roots = {"self": self._users_function, "an argument": tuple(objects)}
        rates = frozenset((id(group), "lr") for group in self._groups_with_float_rates())
        return PythonState(roots, self._code, rates, is_strict=True)

    def _find_state(self) -> None:
        state = self._read_state()
        self._parameters = [each for each in state.tensors if each.requires_grad and each.is_leaf]
        self._modules, self._optimizers = state.modules, state.optimizers
        self._device = _device_of([*self._leaves, *self._parameters])
        known, self._known_floats = self._known_floats, self._floats()
        pairs = enumerate(zip(known, self._known_floats, strict=False))
        self._varying |= {i for i, (old, new) in pairs if old != new}

    def _changed_state(self) -> str | None:
        if self._python_state is None:
            return None
        if path := self._python_state.changed():
            return path
        if [g is None for g in self._gradients] != [g is None for g in self._static_gradients]:
            return "which parameters have a .grad"
        if (floats := self._floats()) != self._known_floats:
            if len(floats) != len(self._known_floats):
                return "a learning rate"
            changed = {i for i, old in enumerate(self._known_floats) if old != floats[i]}
            if not changed <= self._varying:
                self._varying |= changed
                self.reset()
        return None

    def _groups_with_float_rates(self) -> list[dict[str, Any]]:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return [group for group in groups if isinstance(group.get("lr"), FLOATS)]

    def _floats(self) -> list[Any]:
        """The float arguments, and then the learning rates."""
        given = [leaf for leaf in self._leaves if isinstance(leaf, FLOATS)]
        return given + [group["lr"] for group in self._groups_with_float_rates()]

    # The static call

    def _static_call(self) -> tuple[list[Tensor], list[Tensor | None]]:
        floats = (self._tensor_floats.get(i, value) for i, value in enumerate(self._floats()))
        leaves = [next(floats) if isinstance(x, FLOATS) else x for x in self._static_leaves]
        args, kwargs = with_leaves(self._arguments, leaves)
        groups = self._groups_with_float_rates()
        with self._restoring_python_state(), capturable(self._optimizers):
            for group, rate in zip(groups, list(floats), strict=True):
                group["lr"] = rate
            _set_gradients(self._parameters, self._static_gradients)
            with Rewrites():
                self._template = map_leaves(_detached, self._users_function(*args, **kwargs))
            return self._outcome(self._template)[:2]

    @contextlib.contextmanager
    def _restoring_python_state(self) -> Iterator[None]:
        """The static call may raise halfway, such as between `eval()` and `train()`."""
        gradients = [parameter.grad for parameter in self._parameters]
        modes = [module.training for module in self._modules]
        try:
            yield
        finally:
            for module, mode in zip(self._modules, modes, strict=True):
                module.training = mode
            for parameter in self._parameters:
                parameter.requires_grad = True
            _set_gradients(self._parameters, gradients)

    def _trace_to_replay(self, trace: Trace, journal: Journal) -> Trace | None:
        if not self._code.constant_names() <= self._watched_names:
            return None  # New code has run, and its effects on Python state were not watched.
        if self._device.type not in ("cpu", "cuda"):
            trace.obstacle = f"runs on {self._device}, which is neither a CPU nor a CUDA device"
        elif self.replay is None and self._is_differentiable(trace.value):
            trace.obstacle = "returns a tensor that can still be differentiated (detach it)"
        if trace.obstacle:
            return trace
        static = self._trace_static_call(journal)
        if not static.obstacle and _layout(trace.value.value()) != _layout(self._template):
            static.obstacle = (
                "returns something other than tensors and constants in tuples, lists, dicts and "
                "dataclasses"
            )
        if static.obstacle and self._tensor_floats:
            static.obstacle += ", once its changing floats and learning rates are made tensors"
        return static

    def _trace_static_call(self, journal: Journal) -> Trace:
        if self.replay is None:
            varying = self._varying & set(range(len(self._known_floats)))
            self._tensor_floats = {i: torch.zeros((), device=self._device) for i in varying}
        self._load_inputs([i for i, leaf in enumerate(self._leaves) if is_input(leaf)])
        own_journal = Journal(self._device, journal.generators)
        try:
            with self._tracing_context():
                return Trace(self._static_call, own_journal)
        finally:
            own_journal.undo()

    def _load_inputs(self, positions: list[int]) -> None:
        for i in positions:
            self._static_leaves[i].copy_(self._leaves[i])
        if self._tensor_floats:
            floats = self._floats()
            for i, tensor in self._tensor_floats.items():
                tensor.fill_(floats[i])

    def _compile(self, call: Callable[[], Any], trace: Trace) -> Callable[[], _Outcome]:
        """Returns a replay that copies only the inputs which the trace uses."""
        program = super()._compile(self._static_call, trace)
        parameters, before, after = self._parameters, self._static_gradients, trace.value[1]
        replaced = [i for i, gradient in enumerate(after) if gradient is not before[i]]
        given_out = trace.result[0], [trace.result[1][i] for i in replaced]
        used = [buffer.storage for buffer in persistent_buffers(trace.calls, given_out)]
        changed = [view.buffer.storage for each in trace.calls for view in each.changed]
        inputs = [leaf if is_input(leaf) else None for leaf in self._static_leaves]
        read, written = _positions_in(used, inputs), _positions_in(changed, inputs)
        accumulated, template = _positions_in(used, before), self._template

        def replay() -> _Outcome:
            self._load_inputs(read)
            for i in accumulated:
                if (gradient := self._gradients[i]) is not before[i]:
                    parameters[i].grad = before[i].copy_(gradient)  # type: ignore[union-attr, arg-type]
            tensors, gradients = program()
            for i in replaced:
                parameters[i].grad = gradients[i]
            for i in written:
                self._leaves[i].copy_(self._static_leaves[i])
            return _Outcome(tensors, gradients, partial(_filled, template, tensors))

        return replay


def _filled(template: Any, tensors: list[Tensor]) -> Any:
    """The result holds copies, because the caller may keep it past the next replay."""
    remaining = iter(tensors)
    return map_leaves(lambda x: next(remaining).clone() if isinstance(x, Tensor) else x, template)


def _layout(result: Any) -> object:
    """Everything about a result except its tensors' values."""
    leaves, signature = flatten(map_leaves(_detached, result))
    return signature, [leaf for leaf in leaves if isinstance(leaf, FLOATS)]


def _detached(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf


def _positions_in(storages: list[Any], tensors: list[Tensor | None]) -> list[int]:
    known = set(map(id, storages))
    return [i for i, x in enumerate(tensors) if x is not None and id(x.untyped_storage()) in known]


def _set_gradients(parameters: list[Tensor], gradients: list[Tensor | None]) -> None:
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient


def _device_of(leaves: list[Any]) -> torch.device:
    devices = (leaf.device for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_cpu)
    return next(devices, torch.device("cpu"))
