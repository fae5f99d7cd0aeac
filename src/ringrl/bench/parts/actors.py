"""Compares an actor in a real run with its bare loop."""

from importlib.util import find_spec
from typing import Any

from ringrl.bench.cases import CARTPOLE, PONG
from ringrl.bench.results import Bench, Cell
from ringrl.bench.runs import as_actor

_TITLE = "An unthrottled actor on one core: steps a second"
# Every action is random, so that episodes are equally long in the run and in the bare loop.
_EXPLORING = {"set": {"epsilon_final": 1.0}}
_ENVIRONMENTS: dict[str, tuple[str, dict[str, Any]]] = {
    "Pong": ("ale_py", {"env": PONG, **_EXPLORING}),
    "CartPole": ("gymnasium", {"env": CARTPOLE, **_EXPLORING}),
    "CartPole, a vector of 256": (
        "gymnasium",
        {
            "env": "gymnasium:make_vec",
            "env_kwargs": {"id": CARTPOLE, "num_envs": 256},
            "replay_capacity": "1M",
            **_EXPLORING,
        },
    ),
    "HalfCheetah": ("mujoco", {"env": "HalfCheetah-v5", "set": {"random_steps": 0}}),
    "MinAtar Breakout": (
        "minatar",
        {"env": "minatar.gym:BaseEnv", "env_kwargs": {"game": "breakout"}, **_EXPLORING},
    ),
}


def measure(bench: Bench) -> None:
    for name, (package, flags) in _ENVIRONMENTS.items():
        if not find_spec(package):
            bench.notes.append(f"{name} was left out: it needs {package}, from the `bench` extra.")
            continue
        bench.say(f"Measuring an actor: {name}")
        units = "in the run", "bare loop", "environment alone"
        real, bare, alone = (Cell(_TITLE, name, unit) for unit in units)
        with as_actor(**flags) as actor:
            loop = actor.bare_loop()
            bench.take_short_turns(
                {real: actor.steps_per_s, bare: loop.steps_per_s, alone: loop.random_steps_per_s}
            )
        bench.compare(f"{name}: actor over bare loop", real, bare, least=0.9)
