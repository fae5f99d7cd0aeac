"""Loads users' code from a reference such as `package.module:Name` or `path/file.py:Name`."""

import importlib
import importlib.util
import inspect
import sys
import zlib
from collections.abc import Callable, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from ringrl.core.errors import RefusedError, unknown_name
from ringrl.core.user_code import library_defaults, pickled_arguments, script_modules


def with_absolute_path(reference: str) -> str:
    """Returns the reference in a form that is valid from any working directory."""
    source, _, name = reference.rpartition(":")
    return f"{Path(source).expanduser().resolve()}:{name}" if source.endswith(".py") else reference


@library_defaults.users()
def import_source(source: str) -> ModuleType:
    """Imports a module name or a .py file. A second call returns the same module."""
    if source.endswith(".py"):
        return _import_file(Path(source).expanduser().resolve())
    if not all(part.isidentifier() for part in source.split(".")):
        raise RefusedError(f"{source!r} is neither a module's name nor a file ending in .py.")
    _search_last(Path.cwd())
    return importlib.import_module(source)


def load_object(reference: str) -> Any:
    if pickled_arguments.is_reference(reference):
        return pickled_arguments.look_up(reference)
    if ":" not in reference:
        raise RefusedError(f"{reference!r} should be path/file.py:Name or package.module:Name.")
    source, _, name = reference.rpartition(":")
    module = import_source(source)
    if not hasattr(module, name):
        raise unknown_name(f"name in {source}:", name, public_names(module))
    return getattr(module, name)


def importable_name(code: Any) -> str | None:
    """Returns the reference by which another process can import `code`, if there is one."""
    module, name = (
        getattr(code, "__module__", None) or "__main__",
        getattr(code, "__qualname__", ""),
    )
    if module == "__main__" or getattr(sys.modules.get(module), name, None) is not code:
        return None
    return f"{module}:{name}" if PathFinder.find_spec(module.partition(".")[0]) else None


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Returns the signature without evaluating annotations, which may name typing-only imports."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    return inspect.signature(function)


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return signature_of(function).parameters


def public_names(module: ModuleType) -> list[str]:
    return [name for name, value in vars(module).items() if callable(value) and name[0] != "_"]


def _search_last(folder: Path) -> None:
    # The folder goes last, so that a user's `random.py` or `torch.py` shadows nothing.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _import_file(path: Path) -> ModuleType:
    name = f"_ringrl_user_{zlib.crc32(bytes(path)):08x}"
    if name in sys.modules:
        return sys.modules[name]
    # A second copy of the module would lack the script's changes to it.
    if imported := script_modules.name_of_file(path):
        return importlib.import_module(imported)
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise RefusedError(f"There is no file {path}.")
    _search_last(path.parent)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]  # Otherwise a retry would find a half-initialised module.
        raise
    return module
