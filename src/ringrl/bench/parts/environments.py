"""Times each kind of environment interface, with environments and a policy that do no work."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ringrl.actors.playing import Player
from ringrl.bench.idle_envs import Idle, IdleAgents, IdleTensors, IdleVector
from ringrl.bench.results import Bench, Cell
from ringrl.core.algorithm import PolicyInputs
from ringrl.envs.interfaces import host

_TITLE = "Environment interfaces: µs of CPU that ringrl adds to one environment's step"
_WIDTHS = (8, 1024)

Maker = Callable[[int], Any]
"""A function from the width to an environment."""
_KINDS: dict[str, Maker] = {
    "Single environments": lambda _: Idle(),
    "Single, with Dict observations": lambda _: Idle(has_parts=True),
    "Single, with masks": lambda _: Idle(has_masks=True),
    "Vector, next-step autoreset": partial(IdleVector, mode="NEXT_STEP"),
    "Vector, same-step autoreset": partial(IdleVector, mode="SAME_STEP"),
    "Vector, with masks": partial(IdleVector, mode="NEXT_STEP", has_masks=True),
    "Vector, of tensors": partial(IdleTensors, mode="SAME_STEP"),
    "Many agents": IdleAgents,
}
_REPEATED = "Vector, with --action-repeat 4"


class _FirstAction:
    network = torch.nn.Module()

    def __init__(self, count: int) -> None:
        self._actions = torch.zeros(count, dtype=torch.int64)

    def act(self, inputs: PolicyInputs) -> torch.Tensor:
        return self._actions


def measure(bench: Bench) -> None:
    bench.say("Measuring the environment interfaces")
    kinds = _KINDS | {_REPEATED: partial(IdleVector, mode="NEXT_STEP")}
    for name, make in kinds.items():
        for width in _WIDTHS:
            count = width if name.startswith("Single") else 1
            environments = host(partial(make, width), count, None, 0, 1)
            if name == _REPEATED:
                environments.spec = replace(environments.spec, action_repeat=4)
            player = Player(environments, _FirstAction(width), history=1)
            player.reset_all([0] * environments.envs)
            bench.time_calls({Cell(_TITLE, name, f"{width:,} wide"): partial(_step, player)}, width)
            environments.close()


def _step(player: Player) -> None:
    _, ended = player.step(0, evaluation=False)
    if ended.any() or player.environments.has_stream_episodes:
        player.reset(ended)
