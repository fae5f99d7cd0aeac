"""`status.json` and `summary.json`. Reading checks every key that other code relies on."""

import json
import math
from pathlib import Path
from typing import Any

from ringrl.core.errors import refuse_newer_format
from ringrl.core.system.files import write_atomically
from ringrl.storage.damage import reading
from ringrl.storage.migrations import upgrade_status

FORMAT_VERSION = 2

_NUMBER = int | float
_PROCESS = {"pid": int, "private_bytes": int}
_SUMMARY = {
    "format_version": int,
    "status": str,
    **dict.fromkeys(["reached", "error"], str | None),
    "elapsed_s": _NUMBER,
    **dict.fromkeys(["env_steps", "updates", "episodes", "dropped_messages", "seeds_used"], int),
    **dict.fromkeys(["mean_return", "best_eval_return", "best_eval_steps"], _NUMBER | None),
    "mean_length": _NUMBER | None,
    **dict.fromkeys(["episode_info", "changed_settings"], dict),
    "remote_actors": [_PROCESS | {"seat": int, "host": str, "steps_per_s": _NUMBER}],
    "replay": dict.fromkeys(["transitions", "bytes_used", "bytes_reserved"], int),
    "memory": dict.fromkeys(["planned_bytes", "peak_bytes"], int),
    **dict.fromkeys(["actor_restarts", "learner_restarts", "evaluator_restarts"], int),
    "restarts": [{"elapsed_s": _NUMBER, "env_steps": int, "name": str, "role": str, "reason": str}],
}
_WHILE_RUNNING = {"bottleneck": str | None, "processes": [_PROCESS | {"name": str}]}
_OPTIONAL = dict.fromkeys(["steps_per_s", "updates_per_s"], _NUMBER | None) | {
    "overridden_steps": int,
    "real_time": {
        **dict.fromkeys(["period_ms", "worst_period_ms", "added_ms", "worst_added_ms"], _NUMBER),
        **dict.fromkeys(["waiting_steps", "dropped_steps"], int),
    },
}


def strict_json(value: Any, indent: int | None = None) -> str:
    """Serializes `value`, with null for NaN and infinity, which JSON lacks."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return list(map(finite, item))
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent, allow_nan=False)


def write_status_file(path: Path, values: dict[str, Any], *, durable: bool) -> None:
    text = strict_json({"format_version": FORMAT_VERSION} | values, indent=2)
    write_atomically(path, text.encode() + b"\n", durable=durable)


def read_status_file(path: Path) -> dict[str, Any]:
    """Returns the file's values, or an empty dict if the file does not exist."""
    with reading(path, "Resuming the run writes a new one."):
        try:
            values: dict[str, Any] = json.loads(path.read_bytes())
        except FileNotFoundError:
            return {}
        _check(values, {"format_version": int})
        refuse_newer_format(path, values["format_version"], FORMAT_VERSION)
        values = upgrade_status(values)
        _check(values, _SUMMARY)
        _check(values, _WHILE_RUNNING if values["status"] == "running" else {})
        _check(values, {key: shape for key, shape in _OPTIONAL.items() if key in values})
    return values


def _check(value: Any, shape: Any, name: str = "its content") -> None:
    """Checks `value` against `shape`, which is a type, a list of one shape, or a dict of shapes."""
    kind = type(shape) if isinstance(shape, dict | list) else shape
    if not isinstance(value, kind) or (isinstance(value, _NUMBER) and not abs(value) < 1e300):
        raise ValueError(f"{name} cannot be {value!r:.40}")
    if isinstance(shape, dict):
        for key, inner in shape.items():
            _check(value[key], inner, key)
    elif isinstance(shape, list):
        for item in value:
            _check(item, shape[0], f"an entry of {name}")
