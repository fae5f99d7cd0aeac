"""Reproduces a script's changes to imported modules, such as `config.SCALE = 3`, in its run.

A run's processes import those modules afresh. The script therefore takes a snapshot of their
attributes, and an import hook in each process compares a module with its snapshot. An attribute
that differs is set to the script's value, or else named in a warning. No module is imported only to
be compared.

No value is ever stored or printed, and another machine receives only those that the script changed.

`cloudpickle.register_pickle_by_value` cannot replace the hook. It patches nothing that is imported
by name, such as a Gymnasium id's entry point, and it would send unchanged values to other machines.
"""

import contextlib
import functools
import importlib.util
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from ringrl.core.errors import RefusedError, RingrlWarning
from ringrl.core.user_code import library_defaults, pickled_arguments, privacy, variables
from ringrl.core.user_code.once_flags import once_flags

_LARGEST_VALUE_BYTES = 16 << 20
_LONGEST_SUMMARY = 60
_FRAMEWORKS = ("torch", "numpy")
_PRELOADED = re.compile(r"(torch|numpy|numba|llvmlite|sympy)(\.|$)")
_PRIVATE = re.compile(r"(^|\.)_(?!_\w+__(\.|$))")
_NOT_SENT = "another machine gets only the values that the run's first lines list"


class Value(NamedTuple):
    checksum: str
    """The checksum is the same for equal values in every process."""
    pickled: bytes | None
    why_not: str = ""
    """The reason why `pickled` is None, worded to follow "since" in a warning."""
    is_assigned: bool = False
    """Whether the script's own code assigns an attribute of this name."""


class Snapshot(NamedTuple):
    values: dict[str, Value]
    """The module's attributes, keyed by paths such as "SCALE" and "Env.size"."""
    own_file: str | None = None
    """The source file, if the module is the user's own rather than an installed package's."""
    is_edited: bool = False


changed: dict[str, str] = {}
"""The checksum of each attribute that this process has set to the script's value."""
after_imports: list[Callable[[], None]] = []

_snapshots: dict[str, Snapshot] = {}


def take_snapshots(packages: Collection[str], assigned: Collection[str]) -> dict[str, Snapshot]:
    """Records the module attributes that the script may have changed.

    These are all attributes of the user's own modules, the constants of the installed `packages`
    and of modules that the script imports directly, and user functions patched into any module.
    `assigned` holds the attribute names that the script's own code assigns.
    """
    modules = {
        name: module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and _is_patchable(name)
    }
    own = {name: file for name, module in modules.items() if (file := _own_file(name, module))}
    named = {id(value) for value in vars(sys.modules["__main__"]).values()}
    snapshots, user_modules = {}, {"__main__", *own}
    with warnings.catch_warnings(action="ignore"):
        for name, module in modules.items():
            top = name.partition(".")[0]
            has_constants = top in packages or (id(module) in named and top not in _FRAMEWORKS)
            values = {}
            for path, value in _attributes(module, with_defaults=name in own):
                is_assigned = path.rpartition(".")[2] in assigned
                # An installed package's private attributes are caches, unless the script assigns
                # them.
                is_constant = has_constants and (is_assigned or not _PRIVATE.search(path))
                if (
                    name in own
                    or _defining_module(value) in user_modules
                    or (is_constant and _is_plain(value))
                ):
                    values[path] = _value_of(f"{name}.{path}", value, is_assigned)
            if name in own:
                snapshots[name] = Snapshot(values, own[name], _is_edited(module))
            elif values or top in packages:
                snapshots[name] = Snapshot(values)
    return snapshots


def only_changed(snapshots: Mapping[str, Snapshot], names: Collection[str]) -> dict[str, Snapshot]:
    """Drops every value except those in `names`, which are the keys of the run's `changed`.

    The other values come from importing, so they may hold this machine's variables or files.
    """
    return {
        module: snapshot._replace(
            values={
                path: value
                if f"{module}.{path}" in names or value.pickled is None
                else value._replace(pickled=None, why_not=_NOT_SENT)
                for path, value in snapshot.values.items()
            }
        )
        for module, snapshot in snapshots.items()
    }


def environment_packages() -> set[str]:
    """Returns the packages that define the environments and wrappers imported in this process."""
    gymnasium = sys.modules.get("gymnasium")
    kinds = [gymnasium.Env] if gymnasium else []
    for kind in kinds:
        kinds += kind.__subclasses__()
    return {kind.__module__.partition(".")[0] for kind in kinds}


def users_modules() -> dict[str, ModuleType]:
    """Returns the user's own modules, and those of installed environments except Gymnasium's."""
    packages = environment_packages() - {"gymnasium", "ringrl"}
    return {
        name: module
        for name, module in _outside_modules().items()
        if _is_patchable(name) and (name.partition(".")[0] in packages or _own_file(name, module))
    }


def restore(snapshots: Mapping[str, Snapshot]) -> None:
    _snapshots.update(snapshots)
    sys.meta_path.insert(0, finder := _ImportHook())
    finder.imported += [name for name in snapshots if name in sys.modules]
    finder.compare_imported()


def restore_defaults(values: Mapping[str, Any]) -> None:
    """Adopts the defaults of torch and numpy that the script changed."""
    library_defaults.of_users.update(values)
    changed.update({name: _checksum(name, value)[0] for name, value in values.items()})


def name_of_file(path: Path) -> str | None:
    """Returns the module name under which the script or this process imported `path`, if any."""
    files = {name: snapshot.own_file for name, snapshot in _snapshots.items()}
    files |= {name: vars(module).get("__file__") for name, module in _outside_modules().items()}
    same_name = {name: f for name, f in files.items() if f and f.endswith(os.sep + path.name)}
    return next((name for name, file in same_name.items() if Path(file).resolve() == path), None)


def warn_of_edits(since_s: float) -> None:
    """Warns of user modules edited since `since_s`. A process that starts mid-run calls this."""
    for name, module in _outside_modules().items():
        if _is_patchable(name) and (file := _own_file(name, module)):
            with contextlib.suppress(OSError):
                if since_s < Path(file).stat().st_mtime <= time.time():
                    _warn(
                        f"{file} was edited during the run. A process that has started since runs "
                        "the new code, and the others run the old."
                    )


def warn_of_differences(stored: Mapping[str, str], *, only_imported: bool = False) -> None:
    """Warns of each value that the training script changed and that differs in this process.

    `stored` is the content of `changed` in the run's first processes.
    """
    for name, checksum in stored.items():
        affects_only_env = name.startswith(variables.PREFIX) or name in library_defaults.NAMES
        if name.startswith(variables.PREFIX) or (affects_only_env and only_imported):
            continue
        now = changed.get(name) or _checksum_here(name)
        if now != checksum and (now or not only_imported):
            _warn(
                f"The script that trained this run had changed {name}, which differs here. Set it "
                "again in Python before calling ringrl, or pass it in env_kwargs, which is stored."
            )
    if not only_imported:
        variables.warn_of_differences(stored, "To keep the task, give {name} the value it had.")


class _ImportHook:
    """An import hook that compares each module with its snapshot once the module has run."""

    def __init__(self) -> None:
        self.imported: list[str] = []
        self._depth = 0

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _snapshots:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec is None and (file := _snapshots[name].own_file) and Path(file).exists():
            spec = importlib.util.spec_from_file_location(name, file)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            execute = functools.partial(self._execute, spec.loader.exec_module)
            spec.loader.exec_module = execute  # type: ignore[method-assign]
        return spec

    def compare_imported(self) -> None:
        with self._importing():  # Unpickling a value may import more modules.
            while self.imported:
                _compare(self.imported.pop(0))
        for call in after_imports:
            call()

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        with self._importing():
            execute(module)
        self.imported.append(module.__name__)
        # During a nested import, a value's class may be in a half-initialised module.
        if not self._depth:
            self.compare_imported()

    @contextlib.contextmanager
    def _importing(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1


def _compare(name: str) -> None:
    snapshot, module = _snapshots.get(name), sys.modules.get(name)
    if snapshot is None or module is None:
        return
    if snapshot.is_edited:
        _warn(
            f"{snapshot.own_file} was edited after the script imported it. The run uses the file "
            f"as it is now, without anything that the script set in {name}. Call importlib.reload, "
            "or restart the script or the notebook's kernel."
        )
        return
    here = dict(_attributes(module, with_defaults=snapshot.own_file is not None))
    for path, value in snapshot.values.items():
        whole = f"{name}.{path}"
        if path in here and _checksum(whole, here[path])[0] == value.checksum:
            continue
        why_not = value.why_not
        if value.is_assigned and why_not == _NOT_SENT:
            raise RefusedError(
                f"The script set {whole}, but this machine was not sent it, since the environment "
                f"had not imported {name} when the run began. Import it at the top of the "
                "environment's module."
            )
        if not value.is_assigned and path.rpartition(".")[2] in once_flags(module):
            why_not = "the module sets it on first use, which each process does for itself"
        elif value.pickled is not None:
            try:
                *owners, attribute = path.split(".")
                owner = functools.reduce(getattr, owners, module)
                setattr(owner, attribute, loaded := pickled_arguments.loads(value.pickled))
                privacy.remember(whole, loaded)
                changed[whole] = value.checksum
                continue
            # The error's message may quote the value, so only its type is shown.
            except Exception as error:
                why_not = f"setting it raised {type(error).__name__}"
        _warn(
            f"{whole} has another value in the script than in the run's processes, since "
            f"{why_not}. They use the value from importing {name}. If that matters, set it inside "
            "the factory, or pass it in env_kwargs."
        )


def _attributes(module: ModuleType, *, with_defaults: bool) -> Iterator[tuple[str, Any]]:
    """Yields the attributes of the module and its classes, except functions defined in place."""
    file = vars(module).get("__file__")
    process_state = {id(value) for value in (os.environ, sys.path, sys.argv, sys.modules)}

    def walk(owner: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in list(vars(owner).items()):
            kind, path = type(value), f"{prefix}{name}"
            function = _function_in(value)
            if function and function.__code__.co_filename == file:
                # A default argument may have come from a constant.
                if with_defaults and function is value:
                    for defaults in ("__defaults__", "__kwdefaults__"):
                        if getattr(value, defaults):
                            yield f"{path}.{defaults}", getattr(value, defaults)
                if function.__name__ in (name, "<lambda>"):
                    continue
            if issubclass(kind, type) and value.__qualname__ == path:
                if value.__module__ == module.__name__:
                    yield from walk(value, f"{path}.")
                    continue
            elif issubclass(kind, ModuleType) or (str(name).startswith("__") and not function):
                continue
            if id(value) not in process_state:
                yield path, value

    return walk(module, "")


def _function_in(value: Any) -> FunctionType | None:
    kind = type(value)
    if kind in (staticmethod, classmethod, property):
        value = value.fget if kind is property else value.__func__
    return value if type(value) is FunctionType else None


def _defining_module(value: Any) -> str | None:
    """Returns the name of the module that defined a function, ignoring `functools.wraps`."""
    function = _function_in(value)
    return function.__globals__.get("__name__") if function else None


def _value_of(name: str, value: Any, is_assigned: bool) -> Value:
    checksum, size = _checksum(name, value)
    if size > _LARGEST_VALUE_BYTES and not is_assigned:
        return Value(checksum, None, f"it is over {_LARGEST_VALUE_BYTES >> 20} MiB", is_assigned)
    try:
        return Value(checksum, pickled_arguments.dumps(name, _nameless(value)), "", is_assigned)
    except RefusedError:
        return Value(checksum, None, "it cannot be pickled", is_assigned)


def _nameless(value: Any) -> Any:
    """Copies a script's function without its name, which forces it to be pickled by value.

    A patch that took the name of the function it replaced would otherwise be pickled by that name.
    """
    if type(value) is not FunctionType or _defining_module(value) != "__main__":
        return value
    copy = FunctionType(
        value.__code__, value.__globals__, None, value.__defaults__, value.__closure__
    )
    copy.__kwdefaults__ = value.__kwdefaults__
    return copy


def _checksum(name: str, value: Any) -> tuple[str, int]:
    """Returns the value's checksum and the approximate size of its pickle.

    The hashed text is what version 1 of config.toml stored, so those runs can still be compared.
    """
    is_number = type(value) in (bool, int, float, type(None))
    if (is_number or type(value) is str) and sys.getsizeof(value) < 2 * _LONGEST_SUMMARY:
        return privacy.checksum(name, repr(value)), 0
    fingerprint, size = pickled_arguments.fingerprint(_nameless(value))
    return privacy.checksum(name, f"a {type(value).__name__}{fingerprint}"), size


def _checksum_here(name: str) -> str | None:
    if name in library_defaults.NAMES:
        return _checksum(name, library_defaults.as_users_see(name))[0]
    parts = name.split(".")
    for length in range(len(parts) - 1, 0, -1):
        if (module := sys.modules.get(".".join(parts[:length]))) is not None:
            with contextlib.suppress(AttributeError, KeyError):
                owner: Any = functools.reduce(getattr, parts[length:-1], module)
                is_function = type(owner) is FunctionType
                value = getattr(owner, parts[-1]) if is_function else vars(owner)[parts[-1]]
                return _checksum(name, value)[0]
            return "not set"
    return None


def _is_plain(value: Any, depth: int = 4) -> bool:
    kind = type(value)
    if kind in (list, tuple, dict):
        items = value.values() if kind is dict else value
        return depth > 0 and all(_is_plain(item, depth - 1) for item in items)
    return kind in (bool, int, float, str, type(None)) or issubclass(kind, np.ndarray | np.number)


def _outside_modules() -> dict[str, ModuleType]:
    """Returns the modules that may be the user's.

    It skips the large preloaded packages, since touching them would copy pages in a forked process.
    """
    names = [n for n in list(sys.modules) if not _PRELOADED.match(n) and n != "__main__"]
    return {name: module for name in names if type(module := sys.modules.get(name)) is ModuleType}


def _is_patchable(name: str) -> bool:
    top = name.partition(".")[0]
    if top == "ringrl":
        # A script may patch a built-in agent, as in `ringrl.DQN.loss = my_loss`, just as it may
        # patch an agent in its own modules. The rest of ringrl is not meant to be patched.
        return name.startswith("ringrl.agents.")
    return top not in sys.stdlib_module_names and not top.startswith("__")


def _own_file(name: str, module: ModuleType) -> str | None:
    file = vars(module).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py") or name.startswith("ringrl."):
        return None
    is_installed = re.search(r"/((site|dist)-packages|lib(64)?/python[\d.]+t?)/", file)
    return None if is_installed else file


def _is_edited(module: ModuleType) -> bool:
    """Returns whether the source of any of the module's functions changed after it was imported."""
    loader = vars(module).get("__loader__")
    # Another loader may have rewritten the code, as pytest's does.
    if type(loader) is not SourceFileLoader:
        return False
    try:
        codes = [loader.get_code(loader.name)]
    except (OSError, SyntaxError, ImportError):
        return True
    in_file: dict[str, set[str]] = {}
    for code in codes:
        if code is not None:
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            in_file.setdefault(code.co_qualname, set()).add(pickled_arguments.code_text(code))
    classes = [value for value in vars(module).values() if issubclass(type(value), type)]
    values = [value for owner in (module, *classes) for value in vars(owner).values()]
    return any(
        function.__globals__ is vars(module)
        and function.__code__.co_filename == module.__file__
        and function.__code__.co_qualname in in_file
        and pickled_arguments.code_text(function.__code__)
        not in in_file[function.__code__.co_qualname]
        for function in filter(None, map(_function_in, values))
    )


def _warn(text: str) -> None:
    warnings.warn(text, RingrlWarning, stacklevel=1)
