"""Finds out which Python code a call runs, and which names that code can read."""

import contextlib
import cProfile
import dis
import gc
import inspect
import sys
from collections.abc import Iterator
from enum import IntEnum
from types import CodeType, FrameType, ModuleType
from typing import Any

_STANDARD = sys.stdlib_module_names - {"__main__"}
_PURE = {
    *("torch", "numpy", "builtins", "math", "cmath", "sys", "operator", "itertools", "functools"),
    *("collections", "abc", "typing", "types", "weakref", "warnings", "bisect", "heapq", "re"),
    *("sre", "string", "struct", "statistics", "decimal", "contextvars", "json"),
}
"""The result of a C function in these packages depends only on its arguments."""
_REPORTING = {"logging", "warnings", "importlib", "_frozen_importlib"}
"""These packages read clocks and files, but do not pass what they read to their caller."""
_STATEFUL = ("ringrl.api.", "ringrl.buffer.", "ringrl.sb3")
"""ringrl's own modules that do more than tensor work, such as logging and sampling."""
_LOOKING_UP_BY_TEXT = {"getattr", "vars", "__dict__", "attrgetter", "globals"}


class Concern(IntEnum):
    """What must hold for a value that some code reads."""

    NONE = 0
    """Only ringrl's code reads the value, and that code keeps its changing state in tensors."""
    KEPT_BY_CALL = 1
    """A library reads the value, so the call must leave it unchanged."""
    CONSTANT = 2
    """User code or an optimizer reads the value, so it must not change between calls either."""


class CodeRun:
    """The Python code that one call ran in the calling thread, apart from imports."""

    def __init__(self) -> None:
        self.codes: dict[int, tuple[CodeType, dict[str, Any], Concern]] = {}
        """Each code object, by its id, with its module's globals."""
        self.impure_call: str | None = None
        """The name of a function that the user's code called and that has hidden state, such as a
        clock, a file or a random generator."""
        self._importing: FrameType | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        was_collecting = gc.isenabled()
        gc.disable()  # Otherwise any library's finalizers would count as part of the call.
        try:
            with _profiling(self._on_event):
                yield
        finally:
            if was_collecting:
                gc.enable()

    def names(self) -> dict[str, Concern]:
        """The attributes that the code may read."""
        found: dict[str, Concern] = {}
        for code, _, concern in sorted(self.codes.values(), key=lambda each: each[2]):
            found |= dict.fromkeys(_names_in(code), concern)
        return found

    def constant_names(self) -> set[str]:
        return {name for name, concern in self.names().items() if concern is Concern.CONSTANT}

    def users_names(self) -> set[str]:
        codes = (code for code, scope, _ in self.codes.values() if _is_users(scope))
        return {name for code in codes for name in _names_in(code)}

    def ran_in(self, package: str) -> bool:
        modules = (str(scope.get("__name__")) for _, scope, _ in self.codes.values())
        return any(module.startswith(package) for module in modules)

    def computes_names(self) -> bool:
        """Whether the user's code may read attributes whose names it does not spell out."""
        return not _LOOKING_UP_BY_TEXT.isdisjoint(self.users_names())

    def globals_read(self) -> Iterator[tuple[dict[str, Any], str, Concern]]:
        """Yields the user's global variables that the code reads, and libraries' hook tables."""
        for code, scope, concern in self.codes.values():
            if not _is_users(scope):
                names = [name for name in code.co_names if name.endswith("_hooks")]
            else:
                steps = list(dis.get_instructions(code))
                names = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
                imported = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
                yield from ((sys.modules, n, concern) for n in imported if n in sys.modules)
            yield from ((scope, name, concern) for name in names if name in scope)

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if self._importing:  # A module's body runs only once, so it is not part of the call.
            if event == "return" and frame is self._importing:
                self._importing = None
        elif event == "call":
            if id(code := frame.f_code) in self.codes:
                return
            if code.co_name == "<module>":
                self._importing = frame
            elif not is_machinery(_module_of(frame)):
                self.codes[id(code)] = code, frame.f_globals, _concern_of(frame)
                if _module_of(frame).startswith(_STATEFUL):
                    self.impure_call = self.impure_call or f"ringrl's {code.co_qualname}"
        elif event == "c_call" and _is_called_by_user(frame) and is_impure(function):
            self.impure_call = self.impure_call or name_of(function)


def not_watching_python() -> contextlib.AbstractContextManager[None]:
    return _profiling(None)


def is_library(module: str) -> bool:
    package = module.partition(".")[0]
    is_generated = package.startswith("namedtuple_")
    return package in _STANDARD or package in ("torch", "numpy", "ringrl") or is_generated


def is_machinery(module: str) -> bool:
    """Whether the module belongs to the tracer itself, whose code and state are not watched."""
    return module.startswith(("ringrl.accel.", "torch.utils._python_dispatch", "torch.overrides"))


def is_impure(function: Any) -> bool:
    """Whether a function that is written in C may read more than its arguments."""
    return name_of(function).partition(".")[0].lstrip("_") not in _PURE


def name_of(function: Any) -> str:
    """Returns a C function's full name, starting with the module that defines it."""
    owner, name = function.__self__, function.__name__
    if function.__module__ or owner is None or isinstance(owner, ModuleType):
        return f"{function.__module__ or getattr(owner, '__name__', 'builtins')}.{name}"
    kinds = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
    defining = [k for k in kinds if name in vars(k) and not inspect.isfunction(vars(k)[name])]
    return f"{defining[0].__module__}.{defining[0].__name__}.{name}" if defining else name


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _is_users(scope: dict[str, Any]) -> bool:
    return not is_library(str(scope.get("__name__", "")))


def _concern_of(frame: FrameType) -> Concern:
    code, module = frame.f_code, _module_of(frame)
    is_method = code.co_varnames[:1] == ("self",)
    if not is_library(module) or (module.startswith("torch.optim.") and is_method):
        return Concern.CONSTANT
    if not module.startswith("ringrl."):
        return Concern.KEPT_BY_CALL
    # A property, such as a trainer's `env_steps`, reads on behalf of its caller.
    is_getter = is_method and code.co_argcount == 1
    is_asked_by_user = frame.f_back is not None and _is_users(frame.f_back.f_globals)
    return Concern.CONSTANT if is_getter and is_asked_by_user else Concern.NONE


def _is_called_by_user(frame: FrameType | None) -> bool:
    """Whether the frame runs the user's code, or standard library code that the user's called."""
    while frame and (package := _module_of(frame).partition(".")[0]) in _STANDARD:
        if package in _REPORTING:
            return False
        frame = frame.f_back
    return frame is not None and _is_users(frame.f_globals)


def _names_in(code: CodeType) -> list[str]:
    return [*code.co_names, *(text for text in code.co_consts if isinstance(text, str))]


@contextlib.contextmanager
def _profiling(on_event: Any) -> Iterator[None]:
    before: Any = sys.getprofile()
    sys.setprofile(on_event)
    try:
        yield
    finally:
        if isinstance(before, cProfile.Profile):  # `setprofile` cannot take this object back.
            before.enable()
        else:
            sys.setprofile(before)
