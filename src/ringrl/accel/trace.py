"""Runs a function, and records each operator that it calls and the memory that each touches."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ringrl.accel import obstacles
from ringrl.accel.compiler.loops import Buffer, Call, View, find_nested, map_nested
from ringrl.accel.journal import Journal
from ringrl.accel.obstacles import is_plain
from ringrl.accel.python_code import not_watching_python
from ringrl.accel.torch_internals import changed_arguments, same_generator, watching_operators

_ATEN = torch.ops.aten


class Trace(TorchFunctionMode):
    """The record of one call. Two traces have equal `calls` if they ran the same operators on the
    same persistent tensors, which are those that existed before the call."""

    def __init__(
        self,
        function: Callable[[], Any],
        journal: Journal | None = None,
        excused: Iterable[Tensor] = (),
    ) -> None:
        """The journal records everything that the function changes, even if the function raises.

        An operator on one of the `excused` tensors is neither recorded nor an obstacle. Such a
        trace must not be replayed."""
        super().__init__()
        self._excused = set(map(id, excused))
        self.calls: list[Call] = []
        self.obstacle: str | None = None
        """Why a replay might not do what the function would. The text completes "It ..."."""
        self._journal = journal or Journal(torch.device("cpu"))
        self._generator_states = dict(self._journal.generators)
        self._buffers = weakref.WeakKeyDictionary[torch.UntypedStorage, Buffer]()
        try:
            with self, watching_operators(self._on_call):
                self.value = function()
            self._check_generators()
            if all(map(is_plain, find_nested(Tensor, self.value))):
                self.result = map_nested(self._view, Tensor, self.value)
            else:
                self._report("gives a sparse or a complex tensor, or one of a subclass")
        finally:
            del self._journal  # A stored trace must not keep the journal's copies alive.

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self._report(obstacles.in_function(getattr(func, "__name__", ""), args, result))
        return result

    def _report(self, obstacle: str | None) -> None:
        self.obstacle = self.obstacle or obstacle

    def _on_call(self, op: Any, arguments: Any, keywords: Any) -> Any:
        with not_watching_python():  # The profiler would slow this code down several times.
            if torch.Tag.nondeterministic_seeded not in op.tags:
                return self._run_and_note(op, arguments, keywords)
            arguments, keywords = map_nested(self._known, torch.Generator, (arguments, keywords))
            self._check_generators()
            result = self._run_and_note(op, arguments, keywords)
            self._generator_states = {each: each.get_state() for each in self._journal.generators}
            return result

    def _known(self, generator: torch.Generator) -> torch.Generator:
        """Returns the journal's object for a generator. torch wraps it anew for each operator."""
        known = (each for each in self._journal.generators if same_generator(each, generator))
        self._journal.before_drawing(generator := next(known, generator))
        return generator

    def _check_generators(self) -> None:
        """Seeding or rewinding a generator is not an operator, so a replay would leave it out."""
        if not all(each.get_state().equal(x) for each, x in self._generator_states.items()):
            self._report(
                "seeds or rewinds a random generator, as torch.utils.checkpoint does around dropout"
            )

    def _run_and_note(self, op: Any, arguments: Any, keywords: Any) -> Any:
        inputs = find_nested(Tensor, (arguments, keywords))
        if not (is_excused := not self._excused.isdisjoint(map(id, inputs))):
            self._report(obstacles.on_any_device(op, arguments, inputs))
        written = find_nested(Tensor, changed_arguments(op, arguments, keywords))
        for tensor in filter(is_plain, () if torch.Tag.inplace_view in op.tags else written):
            if self._is_persistent(tensor):
                self._journal.before_writing(self._view(tensor), tensor)
        if self.obstacle or is_excused or op.namespace == "profiler":
            for tensor in filter(is_plain, inputs):
                self._view(tensor)  # Otherwise a view of the tensor would look like a temporary.
            result = op(*arguments, **keywords)
            self._note_results(result)  # This keeps the journal from copying temporaries.
            return result
        is_literal = op is _ATEN.lift_fresh.default
        if is_literal and inputs[0].is_cpu:
            # Later operators may change a torch.tensor(...), so each replay starts from a copy.
            literal = inputs[0].clone()
            content = f"{literal.dtype} {literal.tolist()}"
            self._note(literal, Buffer(content, literal.nbytes, literal.untyped_storage()))
            op, arguments, inputs = _ATEN.clone.default, (literal,), []
        given: tuple[Any, Any] = map_nested(self._view, Tensor, (arguments, keywords))
        result = op(*arguments, **keywords)
        made = self._note_results(result)
        changed = find_nested(View, changed_arguments(op, *given))
        is_view = torch.Tag.inplace_view in op.tags or not (changed or any(made) or result is None)
        if self._journal.device.type != "cpu" and (is_literal or not is_view):
            outputs = find_nested(Tensor, result)
            self._report(
                obstacles.in_cuda_graph(op, arguments, inputs, outputs, self._is_persistent)
            )
        if not is_view:
            loads = find_nested(View, given)
            self.calls.append(Call(op, *given, loads, changed, made, len(self.calls)))
        return result

    def _note_results(self, result: Any) -> list[View | None]:
        parts = result if isinstance(result, tuple | list) else [result]
        return [self._made(part, index) for index, part in enumerate(parts)]

    def _made(self, result: Any, index: int) -> View | None:
        if not isinstance(result, Tensor) or not is_plain(result):
            return None
        if (storage := result.untyped_storage()) in self._buffers:
            return None
        self._note(result, Buffer((len(self.calls), index), storage.nbytes()))
        return self._view(result)

    def _note(self, tensor: Tensor, buffer: Buffer) -> None:
        self._buffers[tensor.untyped_storage()] = buffer

    def _is_persistent(self, tensor: Tensor) -> bool:
        return self._view(tensor).buffer.storage is not None

    def _view(self, tensor: Tensor) -> View:
        storage = tensor.untyped_storage()
        buffer = self._buffers.setdefault(storage, Buffer(id(storage), storage.nbytes(), storage))
        if buffer.nbytes != storage.nbytes():
            self._report("resizes a tensor")
        offset = int(tensor.storage_offset()) * tensor.element_size()
        return View(buffer, offset, tuple(tensor.shape), tensor.stride(), tensor.dtype)
