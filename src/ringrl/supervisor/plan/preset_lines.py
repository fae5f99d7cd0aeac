"""Tells the user where a run differs from its agent's preset."""

from typing import Any

from ringrl.core.config import RunConfig, flag_name
from ringrl.core.schedules import over_steps
from ringrl.supervisor.jobs import ActorFacts

_LEARNING_FLAGS = ("batch_size", "samples_per_insert", "learning_starts", "replay_capacity")


def preset_lines(config: RunConfig, facts: ActorFacts) -> list[str]:
    if facts.preset is None:
        return []
    steps = config.updates if facts.data_sets.get("dataset") else config.steps
    differences = [
        f"{name}={_shown(config.set[name])} (preset {_shown(usual)})"
        for name, usual in facts.preset.settings.items()
        if config.set[name] != usual and config.set[name] != _with_steps(name, usual, steps)
    ]
    for name in _LEARNING_FLAGS:
        value, usual = getattr(config, name), getattr(facts.defaults, name)
        if value and value != usual:
            differences.append(f"{flag_name(name)} {_shown(value)} (preset {_shown(usual)})")
    exceptions = f", except {', '.join(differences)}" if differences else ""
    return [f"Settings: the preset for {facts.preset.name}{exceptions}"]


def _with_steps(name: str, value: Any, steps: int | None) -> Any:
    return over_steps({name: value}, steps)[name] if steps else value


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)
