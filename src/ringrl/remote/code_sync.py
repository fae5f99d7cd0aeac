"""Finds the folders of a user's code, copies them for another machine, and locates them there."""

import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ringrl.core.errors import RefusedError
from ringrl.core.quantities import format_size
from ringrl.core.specs import RunSpec
from ringrl.core.user_code import pickled_arguments, variables

LARGEST_FILE_BYTES, MOST_BYTES = 10 << 20, 100 << 20
_NOT_CODE = ("pyvenv.cfg", "conda-meta", "metrics.jsonl")
"""A folder that holds one of these files is a Python environment or a run, and is not copied."""


def _references(run: RunSpec) -> list[str]:
    config = run.config
    values = [config.env, config.eval_env, *config.wrapper, config.algo, *config.set.values()]
    return [value for value in values if isinstance(value, str) and ":" in value]


def code_folders(run: RunSpec) -> list[Path]:
    """Returns the folders of the files that the run names, and the working folder if needed."""
    working, folders = Path(run.working_dir), set()
    if any(not key.startswith(variables.PREFIX) for key in run.config.script_state):
        folders.add(working)
    for reference in _references(run):
        source = reference.rpartition(":")[0]
        top = source.partition(".")[0]
        if source.endswith(".py"):
            folder = (working / source).parent
            folders.add(working if folder.is_relative_to(working) else folder)
        elif pickled_arguments.is_reference(reference) or any(
            (working / n).exists() for n in (top, f"{top}.py")
        ):
            folders.add(working)
    return sorted(folders)


def files_to_sync(run: RunSpec) -> dict[Path, list[Path]]:
    files = {folder: list(_files_in(folder)) for folder in code_folders(run)}
    for folder, paths in files.items():
        if (size := sum(path.stat().st_size for path in paths)) > MOST_BYTES:
            raise RefusedError(
                f"Ray would ship {format_size(size)} from {folder}, where the run's code is, and "
                f"the limit is {format_size(MOST_BYTES)}. Start the run in a folder that holds "
                "less, or install the environment's package on the nodes."
            )
    return files


def gather_code(run: RunSpec, staging: Path) -> dict[str, str]:
    """Copies the code folders into `staging`, and returns each folder's new name there."""
    places = {}
    for index, (folder, paths) in enumerate(files_to_sync(run).items()):
        places[str(folder)] = place = f"ringrl-code-{index}"
        for path in paths:
            target = staging / place / path.relative_to(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)
    return places


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__pycache__"))
            and not any(Path(parent, name, marker).exists() for marker in _NOT_CODE)
        ]
        for path in (Path(parent, name) for name in names if not name.startswith(".")):
            if path.is_file() and path.stat().st_size <= LARGEST_FILE_BYTES:
                yield path


def moved_reference(moved: Mapping[str, str], value: Any) -> Any:
    source, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
    for old, new in moved.items() if source.endswith(".py") else ():
        path = Path(new, os.path.relpath(source, old))
        if Path(source).is_relative_to(old) and path.exists():
            return f"{path}:{name}"
    return value


def relocated(run: RunSpec, moved: Mapping[str, str]) -> RunSpec:
    """Points the run's file references at the `moved` folders, wherever the file exists there."""
    config, find = run.config, partial(moved_reference, moved)
    settings = {key: find(value) for key, value in config.set.items()}
    code = {key: find(getattr(config, key)) for key in ("env", "eval_env", "algo")}
    config = replace(config, **code, wrapper=list(map(find, config.wrapper)), set=settings)
    return replace(run, config=config, working_dir=moved.get(run.working_dir, run.working_dir))
