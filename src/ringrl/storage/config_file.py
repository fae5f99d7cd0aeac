"""`config.toml`, which holds a run's flags under their own names."""

import dataclasses
import json
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from ringrl.core.config import FREE, Flags, RunConfig, parse_flags
from ringrl.core.errors import RefusedError
from ringrl.storage.damage import DamagedError
from ringrl.storage.migrations import FORMAT_VERSION, upgrade_config

FILE_NAME = "config.toml"

REFITTED = (
    *("actors", "max_actors", "envs_per_actor", "device", "precision", "threads", "tune_threads"),
    *("replay_capacity", "replay_memory", "learning_starts", "listen", "remote_actors"),
)
"""The flags whose defaults depend on the machine. A resumed run computes those defaults again."""


_FIRST_LINE = "# A ringrl run's flags. To show that it is whole, the file ends with: # end\n"
_LAST_LINE = "# end\n"


def read_config(path: Path) -> Flags:
    """Reads any config file, which may leave flags out."""
    return _read(path)[0]


def read_run_config(path: Path) -> tuple[Flags, list[str]]:
    """Reads a run's own config, which must have every flag.

    Returns the flags, and the names of those whose defaults came from the machine.
    """
    flags, defaulted = _read(path)
    for flag in dataclasses.fields(RunConfig):
        if flag.name not in flags and flag.default is not None and flag.name != "resume":
            raise DamagedError(path, f"it lacks {flag.name}")
    return flags, defaulted


def read_chosen_config(path: Path) -> Flags:
    """Reads a run's own config, without the defaults that came from the machine that wrote it."""
    flags, defaulted = read_run_config(path)
    return {key: value for key, value in flags.items() if key not in defaulted}


def _read(path: Path) -> tuple[Flags, list[str]]:
    try:
        text = path.read_text("utf-8-sig")
        if text.startswith(_FIRST_LINE) and _LAST_LINE.strip() not in text.splitlines():
            raise DamagedError(path, "it breaks off before its last line, which is '# end'")
        written = tomllib.loads(text)
    except OSError as error:
        raise RefusedError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise RefusedError(f"{path} is not valid TOML in UTF-8: {error}") from None
    version = written.pop("format_version", FORMAT_VERSION)
    if version not in range(1, FORMAT_VERSION + 1):
        raise RefusedError(
            f"{path} has format_version {version!r}, and this ringrl reads up to "
            f"{FORMAT_VERSION}. Upgrade ringrl to open it."
        )
    defaulted = written.pop("defaulted", None)
    try:
        flags = parse_flags(written)
    except RefusedError as error:
        raise RefusedError(f"In {path}: {error}") from None
    flags = upgrade_config(flags, version, is_from_run=defaulted is not None)
    return flags, defaulted if isinstance(defaulted, list) else []


def format_config(config: RunConfig, defaulted: Sequence[str] = ()) -> str:
    """Returns the file's text. It omits the run's folder, so the file can start another run."""
    values = as_written(dataclasses.asdict(config) | {"run_dir": None, "resume": None})
    text = tomli_w.dumps({"format_version": FORMAT_VERSION, "defaulted": defaulted} | values)
    return _FIRST_LINE + text + _LAST_LINE


def as_written(flags: Flags) -> dict[str, Any]:
    """Converts the flags to values that TOML can hold."""
    values = {key: value for key, value in flags.items() if value is not None}
    for key in values.keys() & {"env_kwargs", "eval_env_kwargs"}:  # JSON, since TOML has no null
        values[key] = json.dumps(values[key])
    if values.get("samples_per_insert") == FREE:
        values["samples_per_insert"] = "free"
    return values
