"""`config.toml`: a run's flags under their own names."""

import dataclasses
import json
import tomllib
from pathlib import Path

import tomli_w

from ringrl.config import FREE, Flags, RunConfig, parse_flags
from ringrl.errors import RefusedError

FORMAT_VERSION = 1


def read_config(path: Path) -> Flags:
    try:
        written = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise RefusedError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise RefusedError(f"{path} is not valid TOML in UTF-8: {error}") from None
    if (version := written.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise RefusedError(
            f"{path} has format_version {version!r}, and this ringrl reads {FORMAT_VERSION}. "
            "Upgrade ringrl to open it."
        )
    try:
        return parse_flags(written)
    except RefusedError as error:
        raise RefusedError(f"In {path}: {error}") from None


def format_config(config: RunConfig) -> str:
    """Leaves the run's folder out, so that the file can start another run."""
    values = dataclasses.asdict(config) | {"run_dir": None}
    values["env_kwargs"] = json.dumps(config.env_kwargs)  # TOML has no null
    if config.samples_per_insert == FREE:
        values["samples_per_insert"] = "free"
    known = {key: value for key, value in values.items() if value is not None}
    return tomli_w.dumps({"format_version": FORMAT_VERSION} | known)
