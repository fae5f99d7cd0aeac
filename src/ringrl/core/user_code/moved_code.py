"""Names and finds a run's code when it is no longer at the path that the run stored."""

import importlib.util
import os
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ringrl.core.errors import RingrlWarning
from ringrl.core.user_code import pickled_arguments

CODE_SETTINGS = ("encoder", "network", "act")
"""The settings of the built-in algorithms that name code."""


def names_code(value: object) -> bool:
    """Whether using this flag or setting would import a module or a file."""
    return isinstance(value, str) and ":" in value and not pickled_arguments.is_reference(value)


def without_folder(reference: str) -> str:
    """Shortens "/home/me/arm.py:Arm" to "arm.py:Arm". Other text is returned as it is."""
    source, _, name = reference.rpartition(":")
    return f"{Path(source).name}:{name}" if source.endswith(".py") else reference


def is_same_code(one: str, other: str) -> bool:
    """Whether two references name the same object in files of the same name, in any folder."""

    def short(reference: str) -> tuple[str, str]:
        source, _, name = without_folder(reference).rpartition(":")
        return source.removesuffix(".py").rpartition(".")[2], name

    return names_code(one) and names_code(other) and short(one) == short(other)


def is_missing(reference: str) -> bool:
    """Whether the file or the package that a reference names is absent. It imports nothing."""
    if not names_code(reference):
        return False
    source = reference.rpartition(":")[0]
    if source.endswith(".py"):
        return not os.path.isfile(source)  # noqa: PTH113 (Path.is_file raises if it may not look)
    top = source.partition(".")[0]
    if not top.isidentifier() or top in sys.modules or importlib.util.find_spec(top):
        return False
    return not Path(top).is_dir() and not Path(f"{top}.py").is_file()


def found_again(reference: str, run_dir: Path) -> str:
    """Returns the reference to use for a run in `run_dir`, and warns if it is not the stored one.

    A missing file is looked for in the run's folder, the folders above it and the working folder.
    The match that shares the longest end with the stored path wins, so a project that was moved
    whole finds its own file.
    """
    if not is_missing(reference):
        return reference
    source, _, name = reference.rpartition(":")
    old = Path(source if source.endswith(".py") else f"{source}.py")
    parts = old.relative_to(old.anchor).parts
    # In a shared folder above the run, such as /tmp, anyone could have left a file of that name.
    owners = os.getuid(), run_dir.stat().st_uid
    for first in range(len(parts)):
        for folder in (run_dir, *run_dir.parents, Path.cwd()):
            path = folder.joinpath(*parts[first:])
            if os.path.isfile(path) and path.stat().st_uid in owners:  # noqa: PTH113
                text = f"The run's {source} is not here, so {path} is used in its place."
                warnings.warn(text, RingrlWarning, stacklevel=1)
                return f"{path.resolve()}:{name}"
    return reference


def with_files_found(flags: Mapping[str, Any], run_dir: Path) -> dict[str, Any]:
    """Applies `found_again` to each flag and setting that names a .py file."""

    def find(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(find, value))
        is_file = isinstance(value, str) and ".py:" in value
        return found_again(value, run_dir) if is_file else value

    code = flags.keys() & {"env", "eval_env", "wrapper", "algo", *CODE_SETTINGS}
    found = {**flags, **{key: find(flags[key]) for key in sorted(code)}}
    return found | ({"set": with_files_found(flags["set"], run_dir)} if "set" in flags else {})
