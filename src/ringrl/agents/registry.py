"""From `--algo` and `--set` to an algorithm, and back."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from ringrl.agents.agent import Agent
from ringrl.agents.dqn import DQN
from ringrl.agents.muzero.agent import MuZero
from ringrl.agents.own_loop import OwnLoop
from ringrl.agents.qrdqn import QRDQN
from ringrl.agents.rainbow import Rainbow
from ringrl.agents.sac import SAC
from ringrl.core.algorithm import Algorithm
from ringrl.core.config import OWN_LOOP
from ringrl.core.errors import RefusedError, unknown_name
from ringrl.core.settings import apply_settings, split_settings
from ringrl.core.specs import EnvSpec
from ringrl.core.user_code.loading import load_object

_BUILT_IN: dict[str, type[Algorithm]] = {
    "dqn": DQN,
    "qrdqn": QRDQN,
    "rainbow": Rainbow,
    "sac": SAC,
    "muzero": MuZero,
    OWN_LOOP: OwnLoop,
}


def find_algorithm(
    name: str, settings: Mapping[str, Any], env: EnvSpec, data: Collection[str] = ()
) -> Algorithm:
    """`data` has "dataset", "demonstrations" or "prefill", if the run does. A run's settings are
    stored with the defaults that those imply."""
    if name in _BUILT_IN:
        kind = _BUILT_IN[name]
    elif ":" in name:
        kind = load_object(name)
        _require_algorithm(name, kind)
    else:
        raise unknown_name("algorithm", name, _BUILT_IN.keys() - {OWN_LOOP})
    own_settings, _ = split_settings(settings)
    defaults = kind.defaults_for(env)
    if isinstance(defaults, Agent):
        chosen = [name for name, value in own_settings.items() if str(value).lower() != "none"]
        implied = defaults.implied_settings([*chosen, *data])
        return defaults.with_settings(implied | own_settings)
    return apply_settings(defaults, own_settings)


def name_and_settings(
    algorithm: Algorithm | type[Algorithm],
) -> tuple[str | type[Algorithm], dict[str, Any]]:
    """A built-in's name or else the class, and the settings that the user chose. The others are
    left to `defaults_for`, once the environment is known."""
    kind = algorithm if isinstance(algorithm, type) else type(algorithm)
    _require_algorithm(kind.__name__, kind)
    name = next((name for name, built_in in _BUILT_IN.items() if built_in is kind), kind)
    return name, {} if isinstance(algorithm, type) else algorithm.chosen_settings()


def _require_algorithm(name: str, kind: object) -> None:
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise RefusedError(f"{name} is not a subclass of ringrl's Algorithm.")
    if not dataclasses.is_dataclass(kind):
        raise RefusedError(f"{name} must be a dataclass: its fields are the keys of --set.")
