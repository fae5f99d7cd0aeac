"""Converts Python keyword arguments to a run's flags, and collects the objects to be pickled."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from ringrl.api.script_state import capture
from ringrl.core.algorithm import Algorithm
from ringrl.core.config import Flags, merge_flags, parse_flags
from ringrl.core.errors import RefusedError
from ringrl.core.user_code import pickled_arguments
from ringrl.core.user_code.loading import importable_name
from ringrl.storage.config_file import read_config

Factory = str | Callable[..., Any]
Count = int | float | str
Quantity = float | str
AnyPath = str | os.PathLike[str]

_CODE = ("env", "eval_env", "eval_opponent", "algo", "encoder")
_LONGEST_STORED_ARGUMENT = 4096


class RunFlags(TypedDict, total=False):
    """The flags of `ringrl train`. Text such as "1M", "2GiB" or "30m" works here too."""

    env: Factory
    env_kwargs: Mapping[str, Any]
    max_episode_steps: Count | None
    wrapper: Factory | Sequence[Factory] | None
    frame_stack: int | None
    action_repeat: int | None
    actors: int | None
    envs_per_actor: int | None
    max_actors: int | None
    listen: str | None
    remote_actors: int | None
    ray_address: str | None
    send_env: str | Sequence[str] | None
    real_time: bool
    actor_buffer: Quantity | None
    restart_actor: bool
    steps: Count | None
    updates: Count | None
    time: Quantity | None
    stop_return: float | None
    eval_env: Factory | None
    eval_env_kwargs: Mapping[str, Any] | None
    eval_opponent: Factory | AnyPath | None
    eval_every: Count | None
    eval_episodes: int | None
    eval_max_steps: Count | None
    seed: int | None
    device: str | None
    threads: int | None
    replay_capacity: Count | None
    replay_memory: Quantity | None
    memory_limit: Quantity | None
    batch_size: int | None
    samples_per_insert: Quantity | None
    learning_starts: Count | None
    step_timeout: Quantity | None
    checkpoint_every: Quantity | None
    track: str | Sequence[str] | None
    show_kwarg: str | Sequence[str] | None
    quiet: bool
    run_dir: AnyPath | None
    resume: bool
    init_from: AnyPath | None
    prefill: AnyPath | None
    demonstrations: AnyPath | None
    dataset: AnyPath | None
    record: bool
    set: Mapping[str, Any]
    config: AnyPath | None


class TrainFlags(RunFlags, total=False):
    """Adds the flags that apply to `ringrl.train` but not to a user's own loop."""

    algo: Factory | Algorithm
    encoder: Factory | None
    serial: bool
    precision: str | None
    accelerate: bool
    tune_threads: bool | None


class Arguments:
    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}

    def refer(self, key: str, code: Any) -> str:
        """Returns a reference to `code`.

        Importable code is stored by name, so the CLI can load it.
        """
        if isinstance(code, str) and code.startswith("__main__:"):
            name = code.removeprefix("__main__:")
            code = getattr(sys.modules["__main__"], name, name)
        if isinstance(code, str):
            return code
        is_instance = not isinstance(code, type) and any(
            hasattr(code, name) for name in ("state_dict", "observation_space")
        )
        if is_instance or not callable(code):
            raise RefusedError(
                f"{key} must be a class or a function, not an instance of {type(code).__name__}: "
                f"each process makes its own. Pass {key}={type(code).__name__}, or a lambda."
            )
        return importable_name(code) or self._pickle(key, code)

    def flags(self, given: Mapping[str, Any]) -> Flags:
        """Parses the flags of a run that is about to start, and captures the script's state."""
        flags = self.parse(given)
        code = [flags.get(key) for key in _CODE] + flags.get("wrapper", [])
        self.objects[pickled_arguments.SCRIPT_STATE] = capture(filter(None, code))
        return flags

    def parse(self, given: Mapping[str, Any]) -> Flags:
        written = {key: value for key, value in given.items() if value is not None}
        if not isinstance(written.get("algo", ""), str):
            # The import is lazy because it loads torch.
            from ringrl.agents.registry import name_and_settings

            written["algo"], chosen = name_and_settings(written["algo"])
            written["set"] = chosen | dict(written.get("set", {}))
        if isinstance(settings := written.get("set"), Mapping) and callable(
            settings.get("encoder")
        ):
            written["set"] = dict(settings)
            written.setdefault("encoder", written["set"].pop("encoder"))
        for key, value in written.items():
            if isinstance(value, os.PathLike):
                written[key] = os.fspath(value)
            elif key in _CODE:
                is_env = key == "eval_env" and value is given.get("env")
                written[key] = self.refer("env" if is_env else key, value)
            elif key == "wrapper":
                wrappers = value if isinstance(value, list | tuple) else [value]
                written[key] = [self.refer(f"{key}.{i}", item) for i, item in enumerate(wrappers)]
            elif key in ("env_kwargs", "eval_env_kwargs") and isinstance(value, Mapping):
                written[key] = {
                    name: self._argument(f"{key}.{name}", item) for name, item in value.items()
                }
            else:
                written[key] = _without_numpy(value)
        stored = read_config(Path(written.pop("config"))) if "config" in written else {}
        return merge_flags(stored, parse_flags(written))

    def _argument(self, key: str, value: Any) -> Any:
        plain = value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value
        is_stored = pickled_arguments.survives_json(plain, _LONGEST_STORED_ARGUMENT)
        return plain if is_stored else self._pickle(key, value)

    def _pickle(self, key: str, value: Any) -> str:
        self.objects[key] = value
        return pickled_arguments.reference_to(key, value)


def _without_numpy(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _without_numpy(item) for key, item in value.items()}
    return type(value)(map(_without_numpy, value)) if type(value) in (list, tuple) else value
