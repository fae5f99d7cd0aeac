"""Turns `--algo` and `--set` into an algorithm, and an algorithm back into those flags."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from ringrl.agents.agent import Agent
from ringrl.agents.dqn import DQN
from ringrl.agents.muzero.agent import MuZero
from ringrl.agents.own_loop import OwnLoop
from ringrl.agents.ppo import PPO
from ringrl.agents.presets import look_up
from ringrl.agents.qrdqn import QRDQN
from ringrl.agents.rainbow import Rainbow
from ringrl.agents.sac import SAC
from ringrl.core.algorithm import Algorithm
from ringrl.core.config import OWN_LOOP, storable
from ringrl.core.errors import RefusedError, unknown_name
from ringrl.core.settings import apply_settings, list_settings, split_settings
from ringrl.core.specs import EnvSpec
from ringrl.core.user_code.loading import load_object

_BUILT_IN: dict[str, type[Algorithm]] = {
    "dqn": DQN,
    "qrdqn": QRDQN,
    "rainbow": Rainbow,
    "sac": SAC,
    "ppo": PPO,
    "muzero": MuZero,
    OWN_LOOP: OwnLoop,
}


def find_algorithm(
    name: str, settings: Mapping[str, Any], env: EnvSpec, data: Collection[str] = ()
) -> Algorithm:
    """Builds the algorithm with the user's settings on top of its defaults.

    `data` names the kinds of task that only the run knows, such as "dataset" or "gains"."""
    if name in _BUILT_IN:
        kind = _BUILT_IN[name]
    elif ":" in name:
        kind = load_object(name)
        _require_algorithm(name, kind)
    else:
        raise unknown_name("algorithm", name, _BUILT_IN.keys() - {OWN_LOOP})
    own_settings, _ = split_settings(settings)
    defaults = kind.defaults_for(env)
    if not isinstance(defaults, Agent):
        return apply_settings(defaults, own_settings)
    # The user's settings and data choose among the presets, so they must be applied first. Whatever
    # a subclass's `defaults_for` changed counts as the user's.
    agent, usual = type(defaults)(), list_settings(type(defaults)().with_preset(env))
    changed = {key: value for key, value in list_settings(defaults).items() if value != usual[key]}
    return agent.with_settings(changed | own_settings).with_preset(env, data)


def usual_settings(algorithm: Algorithm, env: EnvSpec, data: Collection[str]) -> dict[str, Any]:
    """The defaults for the same kind of task, to compare the algorithm's settings with."""
    usual = list_settings(type(algorithm).defaults_for(env))
    if isinstance(algorithm, Agent):
        tuned = look_up(algorithm.presets, algorithm.kinds_of_task(env, data), env)
        choosing = "preset", "encoder", "recurrent", "her", "long_run"
        tuned |= {name: getattr(algorithm, name) for name in choosing}
        usual |= {name: storable(tuned[name]) for name in usual.keys() & tuned.keys()}
    return usual


def name_and_settings(
    algorithm: Algorithm | type[Algorithm],
) -> tuple[str | type[Algorithm], dict[str, Any]]:
    """Returns the built-in algorithm's name or the user's class, and the settings that the user
    chose. The other settings get their defaults once the environment is known."""
    kind = algorithm if isinstance(algorithm, type) else type(algorithm)
    _require_algorithm(kind.__name__, kind)
    name = next((name for name, built_in in _BUILT_IN.items() if built_in is kind), kind)
    return name, {} if isinstance(algorithm, type) else algorithm.chosen_settings()


def _require_algorithm(name: str, kind: object) -> None:
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise RefusedError(f"{name} is not a subclass of ringrl's Algorithm.")
    if not dataclasses.is_dataclass(kind):
        raise RefusedError(f"{name} must be a dataclass: its fields are the keys of --set.")
