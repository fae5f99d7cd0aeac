"""`config.toml`: a run's flags under their own names."""

import copy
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

FORMAT_VERSION = 1

REFITTED = (
    *("actors", "max_actors", "envs_per_actor", "device", "precision", "threads", "tune_threads"),
    *("replay_capacity", "replay_memory", "learning_starts", "listen", "remote_actors"),
)
"""Flags whose defaults depend on the machine. A resumed run works those out again."""


# What runs did before a flag or a setting existed. A run that did not store one takes it from here
# and never from its default, which is free to change. Every new flag and setting needs an entry.
_ADDED_FLAGS: Flags = {
    "remote_actors": 0,
    "wrapper": [],
    "accelerate": True,
    "track": [],
    "quiet": False,
    "script_state": {},
    "agents": 1,
}
_ANY_AGENT = {
    "weight_decay": 0.0,
    "normalize_observations": False,
    "normalize_rewards": False,
    "small_cnn": False,
    "subtract_background": False,
    "global_pool": False,
    "shift": 0,
    "recurrent": "none",
    "recurrent_size": 64,
    "sequence_length": 16,
    "burn_in": 8,
    "her": "none",
    "her_goals": 4,
    "her_horizon": 50,
    "demonstration_share": 0.5,
    "recency": 1,
    "recent_share": 1.0,
    "bf16_products": False,
}
_VALUE_AGENT = _ANY_AGENT | {"epsilon": "auto", "tau": 1.0, "conservative": 0.0}
_VALUE_AGENT |= {"advantage_learning": 0.0}
ADDED_SETTINGS: dict[str, dict[str, Any]] = {
    "dqn": _VALUE_AGENT | {"graph": "auto", "noisy": False},
    "qrdqn": _VALUE_AGENT,
    "rainbow": _VALUE_AGENT,
    "muzero": _ANY_AGENT
    | {"tau": 1.0, "latent_map": True, "greedy_values": False}
    | {"epsilon": 0.0, "entropy": 0.0, "noise_repeat": 0.0},
    "sac": _ANY_AGENT
    | {"target_every": 1, "batch_norm": False, "unit_weights": False}
    | {"atoms": 0, "policy_share": 1.0, "choice_entropy": 0.2, "cloning": 0.0}
    | {"damp_spikes": False, "noise_repeat": 0.0},
    "atari": {"atari.eval_epsilon": 0.0, "atari.terminal_on_life_loss": False},
}
"""By algorithm, and "atari"."""

_FIRST_LINE = "# A ringrl run's flags. To show that it is whole, the file ends with: # end\n"
_LAST_LINE = "# end\n"


def read_config(path: Path) -> Flags:
    """Any config file, with as few flags as it likes."""
    return _read(path)[0]


def read_run_config(path: Path) -> tuple[Flags, list[str]]:
    """A run's own, which has every flag. Also gives those whose values came from the machine."""
    flags, defaulted = _read(path)
    for flag in dataclasses.fields(RunConfig):
        if flag.name not in flags and flag.default is not None and flag.name != "resume":
            raise DamagedError(path, f"it lacks {flag.name}")
    return flags, defaulted


def read_chosen_config(path: Path) -> Flags:
    """A run's own, without the defaults that came from the machine on which it was written."""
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
    if (version := written.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise RefusedError(
            f"{path} has format_version {version!r}, and this ringrl reads {FORMAT_VERSION}. "
            "Upgrade ringrl to open it."
        )
    defaulted = written.pop("defaulted", None)
    try:
        flags = parse_flags(written)
    except RefusedError as error:
        raise RefusedError(f"In {path}: {error}") from None
    if defaulted is None:  # no run wrote it
        return flags, []
    return _with_additions(flags), defaulted if isinstance(defaulted, list) else []


def _with_additions(flags: Flags) -> Flags:
    flags = copy.deepcopy(_ADDED_FLAGS) | flags
    if (settings := flags.get("set")) is not None:
        for owner in (flags.get("algo", ""), "atari" if "atari.size" in settings else ""):
            flags["set"] = ADDED_SETTINGS.get(owner, {}) | flags["set"]
    return flags


def format_config(config: RunConfig, defaulted: Sequence[str] = ()) -> str:
    """Leaves the run's folder out, so that the file can start another run."""
    values = dataclasses.asdict(config) | {"run_dir": None, "resume": None}
    for key in ("env_kwargs", "eval_env_kwargs"):  # as JSON, since TOML has no null
        values[key] = None if values[key] is None else json.dumps(values[key])
    if config.samples_per_insert == FREE:
        values["samples_per_insert"] = "free"
    known = {key: value for key, value in values.items() if value is not None}
    text = tomli_w.dumps({"format_version": FORMAT_VERSION, "defaulted": defaulted} | known)
    return _FIRST_LINE + text + _LAST_LINE
