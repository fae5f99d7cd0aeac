"""A policy's weights on disk: safetensors, with one JSON note under the metadata key "ringrl".

The note holds all that is needed to rebuild the network and to name the task, and no path of the
machine that wrote it. Its "crc32" covers the rest of the note and every array.
"""

import contextlib
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from ringrl.core.config import BY_SPACE, Flags, parse_flags
from ringrl.core.errors import RefusedError, refuse_newer_format
from ringrl.core.spaces import Array
from ringrl.core.specs import EnvSpec, RunSpec, first_difference
from ringrl.core.system.files import drafting
from ringrl.storage import config_file
from ringrl.storage.damage import reading
from ringrl.storage.migrations import FORMAT_VERSION, upgrade_config, upgrade_policy
from ringrl.storage.portable_flags import portable_flags

FINAL_POLICY = "policy.safetensors"
BEST_POLICY = "best_policy.safetensors"


class StoredPolicy(NamedTuple):
    weights: dict[str, Array]
    env: EnvSpec
    env_steps: int
    mean_return: float | None = None
    """The evaluation score of a best policy."""
    algo: str | None = None
    settings: dict[str, Any] | None = None
    """The algorithm's settings, as the run had them."""
    updates: int | None = None
    """The number of updates that these weights have had, if the file says."""
    flags: Flags | None = None
    """The run's other portable flags. Older files have none."""

    @classmethod
    def of_run(
        cls,
        run: RunSpec,
        weights: dict[str, Array],
        env_steps: int,
        updates: int,
        mean_return: float | None = None,
    ) -> "StoredPolicy":
        flags = portable_flags(asdict(run.config))
        algo, settings = flags.pop("algo"), flags.pop("set")
        return cls(weights, run.env, env_steps, mean_return, algo, settings, updates, flags)


def is_policy_file(path: Path) -> bool:
    """Whether a path that the user gave means a policy's file, and not a run's folder."""
    with reading(path):
        return path.is_file() or (path.suffix == ".safetensors" and not path.is_dir())


@contextlib.contextmanager
def saving_tensors() -> Iterator[None]:
    """Turns safetensors' own exception for a failed write into an OSError."""
    try:
        yield
    except safetensors.SafetensorError as error:
        raise OSError(re.sub(r".*I/O error: | \(os error.*", "", str(error))) from None


def save_policy(path: Path, policy: StoredPolicy) -> None:
    note = {
        "format_version": FORMAT_VERSION,
        "env_steps": policy.env_steps,
        "updates": policy.updates,
        "mean_return": policy.mean_return,
        "env": asdict(policy.env),
        "algo": policy.algo,
        "settings": policy.settings,
        "flags": policy.flags and config_file.as_written(policy.flags),
    }
    # safetensors writes an array in memory order, which would scramble a channels-last array.
    in_order = {name: np.asarray(array, order="C") for name, array in policy.weights.items()}
    note["crc32"] = _checksum(note, in_order)
    with drafting(path) as draft, saving_tensors():
        safetensors.numpy.save_file(in_order, draft, {"ringrl": json.dumps(note)})


def read_policy(
    path: Path, env: EnvSpec | None = None, *, assumed_algo: str = BY_SPACE
) -> StoredPolicy:
    """Reads a policy, and refuses it if `env` is given and has other spaces.

    `assumed_algo` is used only if neither the file nor a config beside it names the algorithm.
    """
    with reading(path, "Restore it from a backup, or resume the run to write a new one."):
        path.open("rb").close()  # safetensors does not say why it cannot open a file
        with safetensors.safe_open(path, "numpy") as file:
            note = json.loads((file.metadata() or {})["ringrl"])
            if "fixed" in note:
                raise RefusedError(f"{path} is a checkpoint. The run's policy is {FINAL_POLICY}.")
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        refuse_newer_format(path, note["format_version"], FORMAT_VERSION)
        # The first release stored no checksum.
        if note.pop("crc32", None) not in (None, _checksum(note, weights)):
            raise ValueError("its checksum is wrong")
        note, weights = upgrade_policy(note, weights, partial(flags_beside, path), assumed_algo)
        trained_on = EnvSpec.from_json(note["env"])
        trained_on.spaces()  # raises for damaged spaces, in case the file has no checksum
        policy = StoredPolicy(
            weights,
            trained_on,
            env_steps=int(note["env_steps"]),
            mean_return=None if note["mean_return"] is None else float(note["mean_return"]),
            algo=note["algo"],
            settings=note["settings"],
            updates=note["updates"],
            flags=_flags_in(note),
        )
    if env and (difference := first_difference(trained_on.spaces(), env.spaces())):
        raise RefusedError(f"{path} was trained with {difference}.")
    return policy


def _flags_in(note: dict[str, Any]) -> Flags | None:
    if not note.get("flags"):
        return None
    return upgrade_config(parse_flags(note["flags"]), note["format_version"], is_from_run=True)


def flags_beside(path: Path) -> Flags:
    """Returns the flags of the run whose folder holds `path`, or none if the file is on its own."""
    with contextlib.suppress(RefusedError):
        return config_file.read_run_config(path.with_name(config_file.FILE_NAME))[0]
    return {}


def _checksum(note: dict[str, Any], weights: dict[str, Array]) -> int:
    crc = zlib.crc32(json.dumps(note).encode())
    for name, array in sorted(weights.items()):
        crc = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), crc)
        crc = zlib.crc32(array.reshape(-1).view(np.uint8).data, crc)
    return crc
