"""A policy's weights on disk: safetensors, with one JSON note under the metadata key "ringrl"."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.numpy

from ringrl.errors import RefusedError
from ringrl.files import write_atomically
from ringrl.specs import Array, EnvSpec

FORMAT_VERSION = 1
FINAL_POLICY = "policy.safetensors"
BEST_POLICY = "best_policy.safetensors"


class StoredPolicy(NamedTuple):
    weights: dict[str, Array]
    env_steps: int


def save_policy(path: Path, weights: Mapping[str, Array], env: EnvSpec, env_steps: int) -> None:
    note = {"format_version": FORMAT_VERSION, "env_steps": env_steps, "spaces": _spaces(env)}
    # safetensors writes an array's memory as it lies, which scrambles a channels-last one.
    in_order = {name: array.copy(order="C") for name, array in weights.items()}
    write_atomically(path, safetensors.numpy.save(in_order, {"ringrl": json.dumps(note)}))


def read_policy(path: Path, env: EnvSpec) -> StoredPolicy:
    """Refuses a policy that was trained on other spaces than `env` has."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            note = json.loads((file.metadata() or {})["ringrl"])
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError, KeyError, ValueError) as error:
        raise RefusedError(f"{path} is damaged, or is not a ringrl policy: {error}") from None
    if note["format_version"] > FORMAT_VERSION:
        raise RefusedError(f"{path} was written by a newer ringrl. Upgrade ringrl to open it.")
    for part, now in _spaces(env).items():
        if (then := note["spaces"][part]) != now:
            raise RefusedError(f"{path} was trained with {part} {then}; the environment has {now}.")
    return StoredPolicy(weights, note["env_steps"])


def _spaces(env: EnvSpec) -> dict[str, Any]:
    return {
        "observation_shape": list(env.observation.shape),
        "observation_dtype": env.observation.dtype,
        "frame_stack": env.frame_stack,
        "action_count": env.action_count,
    }
