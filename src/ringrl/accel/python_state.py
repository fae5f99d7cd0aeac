"""The Python state that a function can read. A replay runs none of the function's Python, so it is
right only for as long as that state stays as it was when the function was traced.

The state is everything that can be reached from the function, its argument and its global
variables, through containers, closures and the attributes that its code names. Tensors' values are
not part of the state, because a replay reads them anew.
"""

import operator
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import partial
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ringrl.accel.obstacles import is_plain
from ringrl.accel.python_code import CodeRun, Concern, is_impure, is_library, is_machinery, name_of

_VALUES = (type(None), int, float, complex, str, bytes, range, slice, Enum, np.generic, np.dtype)
_COLLECTIONS = (list, tuple, deque, set, frozenset)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    MethodWrapperType: ("__self__",),
    BuiltinFunctionType: ("__self__",),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
"""The attributes of each wrapper type. C code reads them, so no Python code names them."""
_DEFINITIONS = (FunctionType, BuiltinFunctionType, ModuleType, type, property)
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_DEEPEST_COMPARED = 4
_MISSING = object()
_UNREADABLE = (AttributeError, LookupError, ValueError, RuntimeError)
"""Reading a value raises one of these if the value is gone."""


class _Entry(NamedTuple):
    path: str
    place: tuple[int, object]
    """The id of the object that holds the value, and the value's key in it."""
    read: Callable[[], Any]
    value: Any
    concern: Concern
    may_be_replaced: bool = True
    """Whether a call may store its result here. A module's parameters and buffers may not be
    replaced, because they are saved and sent to the actors."""


class PythonState:
    def __init__(
        self,
        roots: Mapping[str, Any],
        code: CodeRun,
        unguarded: frozenset[object] = frozenset(),
        is_strict: bool = False,
    ) -> None:
        """`unguarded` holds the places that may change between calls, such as those that the
        function overwrites before it reads them.

        `is_strict` is for a user's own loop, which may change anything between calls. The guards
        then also cover what libraries read, functions, and each tensor's address."""
        walk = _Walk(code, is_strict)
        for name, root in roots.items():
            walk.add(name, root, Concern.CONSTANT if is_strict else Concern.NONE)
        for scope, name, concern in code.globals_read():
            walk.follow(name, scope, name, partial(scope.get, name, _MISSING), concern)
        walk.run()
        self.hidden = walk.hidden
        """The path to an object whose state cannot be read, such as a generator."""
        self.tensors: list[Tensor] = [x for x in walk.found(Tensor) if is_plain(x)]
        self.modules: list[nn.Module] = walk.found(nn.Module)
        self.optimizers: list[torch.optim.Optimizer] = walk.found(torch.optim.Optimizer)
        self._paths = walk.paths
        self._guarded_tensors = self.tensors if is_strict else []
        self._tensor_facts = _tensor_facts(self._guarded_tensors)
        self._entries = walk.entries
        self._numpy_state = _numpy_state()
        guards = {
            entry.place: entry  # The walk may meet an object more than once.
            for entry in reversed(walk.entries)
            if (is_strict or entry.concern is Concern.CONSTANT) and entry.place not in unguarded
        }
        self._guards = list(guards.values())[::-1]
        # Most guards of a module are on its empty tables of hooks, which `any` tests at once.
        self._empty = [walk.empty[place] for place in guards if place in walk.empty]
        others = [entry for entry in self._guards if entry.place not in walk.empty]
        self._reads = [entry.read for entry in others]
        self._values = [entry.value for entry in others]

    def changed(self) -> str | None:
        """The path to a value that has changed between calls. This runs before each replay."""
        if self._guarded_tensors and (path := self._changed_tensor()):
            return path
        try:
            values = map(operator.call, self._reads)
            if all(map(operator.is_, values, self._values)) and not any(self._empty):
                return None
        except _UNREADABLE:
            pass
        return next((e.path for e in self._guards if not _is_equal(e.value, _read(e.read))), None)

    def _changed_tensor(self) -> str | None:
        """The path to a tensor that has been given other memory, frozen or unfrozen."""
        facts = _tensor_facts(self._guarded_tensors)
        for name, old, new in zip(
            ("data", "requires_grad"), self._tensor_facts, facts, strict=True
        ):
            if old != new:
                tensor = self._guarded_tensors[list(map(operator.eq, old, new)).index(False)]
                return f"{self._paths[id(tensor)]}.{name}"
        return None

    def changed_by_call(self, may_keep_results: bool) -> tuple[str | None, frozenset[object]]:
        """Compares the state with what a call has left. Returns the path to a changed value, and
        the places where the call only stored a new tensor. If the next call reads one of those
        tensors, its trace will differ."""
        if path := self._changed_tensor():
            return path, frozenset()
        outputs = set[object]()
        for entry in self._entries:
            if not _is_equal(entry.value, value := _read(entry.read)):
                may_differ = may_keep_results and entry.may_be_replaced
                if not (may_differ and _is_alike(entry.value, value)):
                    return entry.path, frozenset()
                outputs.add(entry.place)
        return "np.random" if _numpy_state() != self._numpy_state else None, frozenset(outputs)


class _Walk:
    """Visits the reachable objects breadth first, so each value is named by its shortest path."""

    def __init__(self, code: CodeRun, is_strict: bool) -> None:
        self.entries: list[_Entry] = []
        self.paths: dict[int, str] = {}
        """The shortest path to each object, by the object's id."""
        self.empty: dict[object, Any] = {}
        """Each empty container, by the place of the entry which tests that it stays empty."""
        self._is_strict = is_strict
        self.hidden: str | None = None
        self._code, self._names, self._reads_any_name = code, code.names(), code.computes_names()
        self._runs_users_code = bool(code.users_names())
        self._constant_names = code.constant_names()
        self._waiting = deque[tuple[str, Any, Concern]]()
        self._seen: dict[tuple[int, Concern], Any] = {}

    def add(self, path: str, value: Any, concern: Concern) -> None:
        if not isinstance(value, _VALUES) and (id(value), concern) not in self._seen:
            self._seen[id(value), concern] = value
            self.paths.setdefault(id(value), path)
            self._waiting.append((path, value, concern))

    def found(self, kind: type) -> list[Any]:
        return list({id(x): x for x in self._seen.values() if issubclass(type(x), kind)}.values())

    def follow(
        self,
        path: str,
        owner: object,
        key: object,
        read: Callable[[], Any],
        concern: Concern,
        may_be_replaced: bool = True,
    ) -> None:
        value = _read(read)
        # Only a strict walk guards methods and imports. Otherwise a later check sees a change.
        is_definition = isinstance(owner, type) or key == path
        if self._is_strict or (concern and not (is_definition and isinstance(value, _DEFINITIONS))):
            entry = _Entry(path, (id(owner), key), read, value, concern, may_be_replaced)
            self.entries.append(entry)
        self.add(path, value, concern)

    def run(self) -> None:
        while self._waiting:
            self._visit(*self._waiting.popleft())

    def _visit(self, path: str, value: Any, concern: Concern) -> None:
        kind = type(value)
        home = value.__name__ if isinstance(value, ModuleType) else str(kind.__module__)
        if is_machinery(home) or (isinstance(value, ModuleType) and is_library(home)):
            self.add(
                path, _own_attributes(value).get("__wrapped__"), concern
            )  # See ringrl.capture.
            return
        if isinstance(value, torch.jit.ScriptModule):
            self.hidden = self.hidden or f"`{path}`, a TorchScript module"
            return
        if isinstance(value, type):
            for base in value.__mro__:
                if not is_library(str(base.__module__)):
                    self._attributes(path, base)
            return
        if not is_library(home) and not isinstance(value, ModuleType):
            path = kind.__name__  # The user's class says more than a path through ringrl's objects.
            self.add(path, kind, Concern.NONE)
            own = _own_attributes(value)
            unset = frozenset(self._constant_names - own.keys())
            self._require(
                f"{path}'s attributes", unset, partial(unset.isdisjoint, own), Concern.CONSTANT
            )
        self._attributes(path, value)
        if isinstance(value, FunctionType):
            self._closure(value)
        elif isinstance(value, Tensor):
            for name in _TENSOR_HOOKS:
                self.add(f"{path}.{name}", getattr(value, name), Concern.NONE)
                if self._is_strict and value.requires_grad:
                    self.follow(
                        f"{path}.{name}", value, name, partial(getattr, value, name), concern
                    )
        elif isinstance(value, (dict, MappingProxyType, *_COLLECTIONS)):
            self._items(path, value, concern)
        elif isinstance(value, weakref.ref):
            self.add(path, value(), concern)
        elif kind in _WRAPPERS:
            if kind is BuiltinFunctionType and concern is Concern.CONSTANT and is_impure(value):
                self.hidden = self.hidden or f"`{path}`, which is {name_of(value)}"
            for name in _WRAPPERS[kind]:
                self.add(path, getattr(value, name), concern)
        elif concern is Concern.CONSTANT and _has_state_in_c(value):
            self._opaque(path, value)

    def _attributes(self, path: str, owner: Any) -> None:
        kind = type(owner)
        is_users = not is_library(str((owner if isinstance(owner, type) else kind).__module__))
        tables = [(_own_attributes(owner), True)]
        if isinstance(owner, nn.Module):
            tables += [(vars(owner).get(name, {}), False) for name in _MODULE_TABLES]
            if self._is_strict and (layers := vars(owner).get("_modules")):
                self._require_length(f"the layers of {path}", layers, Concern.NONE)
        reads = {
            name: (partial(table.get, name, _MISSING), may_be_replaced)
            for table, may_be_replaced in tables
            for name in table
            if name not in _MODULE_TABLES
        }
        for base in kind.__mro__:
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(slot, MemberDescriptorType):
                    reads[name] = partial(slot.__get__, owner), True
        for name, (read, may_be_replaced) in reads.items():
            concern = self._names.get(name)
            if is_users and self._reads_any_name and not str(name).startswith("__"):
                concern = Concern.CONSTANT
            elif (
                concern is None and not may_be_replaced
            ):  # An nn.Sequential never names its layers.
                concern = Concern.NONE
            elif concern and self._runs_users_code and _is_setting(owner, read):
                concern = Concern.CONSTANT
            if concern is not None:
                self.follow(f"{path}.{name}", owner, name, read, concern, may_be_replaced)

    def _closure(self, function: FunctionType) -> None:
        if id(function.__code__) not in self._code.codes:
            return
        code, _, concern = self._code.codes[id(function.__code__)]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self.follow(name, cell, name, partial(getattr, cell, "cell_contents"), concern)
        for defaults in (function.__defaults__, function.__kwdefaults__):
            self.add(f"the defaults of {code.co_qualname}", defaults, concern)

    def _items(self, path: str, items: Any, concern: Concern) -> None:
        is_mapping = isinstance(items, Mapping)
        values = list(items.values() if is_mapping else items)
        if isinstance(items, tuple | frozenset):
            for value in values:
                self.add(path, value, concern)
        elif isinstance(items, set) or all(isinstance(value, _VALUES) for value in values):
            self._require(path, items, partial(operator.eq, items, items.copy()), concern)
            if not values:
                self.empty[id(items), None] = items
        else:
            self._require_length(path, items, concern)
            for index, key in enumerate(list(items) if is_mapping else range(len(values))):
                name = f"{path}[{key if isinstance(key, str) else index!r}]"
                read = partial(items.get if is_mapping else items.__getitem__, key)
                self.follow(name, items, key, read, concern)

    def _opaque(self, path: str, value: Any) -> None:
        if isinstance(value, Iterator) or callable(value) or not (state := _state_in_c(value)):
            self.hidden = self.hidden or f"`{path}`, of the type {type(value).__name__}"
        else:
            self._require(path, value, lambda: _state_in_c(value) == state, Concern.CONSTANT)

    def _require(
        self, path: str, owner: object, test: Callable[[], bool], concern: Concern
    ) -> None:
        if concern or self._is_strict:
            self.entries.append(_Entry(path, (id(owner), None), test, True, concern))

    def _require_length(self, path: str, items: Any, concern: Concern) -> None:
        length = len(items)
        self._require(path, items, lambda: len(items) == length, concern)


def _tensor_facts(tensors: list[Tensor]) -> tuple[list[Any], list[Any]]:
    return list(map(Tensor.data_ptr, tensors)), [tensor.requires_grad for tensor in tensors]


def _read(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except _UNREADABLE:
        return _MISSING


def _is_setting(owner: Any, read: Callable[[], Any]) -> bool:
    """Whether the value is a layer's setting, such as `training`, which a user may change."""
    return isinstance(owner, nn.Module) and isinstance(_read(read), _VALUES)


def _own_attributes(owner: Any) -> Mapping[str, Any]:
    """Returns the object's `__dict__`, without calling a `__getattr__` that the user wrote."""
    try:
        return object.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def _has_state_in_c(value: Any) -> bool:
    """Whether the object may have state that its attributes do not show. torch's own objects, such
    as a dtype, count as stateless, because a trace sees all that they do."""
    if isinstance(value, Iterator) and not hasattr(type(value).__next__, "__code__"):
        return True
    if callable(value) and type(value).__module__ in ("functools", "operator", "numpy"):
        return False  # A ufunc is stateless, and so is a function under lru_cache.
    makers = [
        base
        for base in type(value).__mro__[:-1]
        if isinstance(vars(base).get("__new__"), BuiltinFunctionType)
    ]
    is_stateless = all(
        base in (SimpleNamespace, ModuleType) or base.__module__.startswith(("torch", "pybind11"))
        for base in makers
    )
    return not is_stateless or type(value).__module__.startswith("_thread")


def _state_in_c(value: Any) -> object:
    """Fingerprints what `copy.copy` would copy. Returns None for a lock, a file and the like."""
    try:
        return _fingerprint(value)
    except Exception:  # Each class raises its own kind of error.
        return None


def _fingerprint(value: Any) -> object:
    if isinstance(value, np.ndarray):
        return value.shape, zlib.crc32(value.tobytes())
    if isinstance(value, _VALUES):
        return repr(value)
    if isinstance(value, dict | list | tuple):
        return list(map(_fingerprint, value.items() if isinstance(value, dict) else value))
    if isinstance(value, Tensor):
        return id(value)
    return value if callable(value) else _fingerprint(value.__reduce_ex__(4))


def _numpy_state() -> object:
    """Fingerprints numpy's global generator. The profiler cannot see its Cython functions run."""
    return _fingerprint(np.random.get_state())


def _is_equal(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, _VALUES) and bool(old == new))


def _is_alike(old: Any, new: Any, depth: int = _DEEPEST_COMPARED) -> bool:
    """Whether two values are equal apart from their tensors."""
    if _is_equal(old, new) or (isinstance(old, Tensor) and isinstance(new, Tensor)):
        return True
    if type(old) is not type(new) or isinstance(old, _VALUES) or not depth:
        return False
    if isinstance(old, dict):
        old, new = [*old, *old.values()], [*new, *new.values()]
    elif not isinstance(old, list | tuple):
        before, after = dict(_own_attributes(old)), dict(_own_attributes(new))
        return bool(before) and not _has_state_in_c(old) and _is_alike(before, after, depth)
    pairs = zip(old, new, strict=False)
    return len(old) == len(new) and all(_is_alike(*pair, depth - 1) for pair in pairs)
