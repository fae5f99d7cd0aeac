"""Measures MuZero's simulations a second, and the fraction of time spent in its search trees."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import torch

from ringrl.accel.apply import accelerate_policy
from ringrl.actors.playing import Player
from ringrl.agents.muzero.agent import MuZero
from ringrl.agents.muzero.search import Search, Trees
from ringrl.agents.registry import find_algorithm
from ringrl.bench.cases import CARTPOLE
from ringrl.bench.recording import make_environments
from ringrl.bench.results import Bench, Cell
from ringrl.bench.runs import BareLoop

_ENVS = 16
_TITLE = f"MuZero: an actor with the MLP and {_ENVS} environments of CartPole"


class _Stopwatch:
    def __init__(self) -> None:
        self.spent_s = 0.0

    def timing(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            began_s = time.perf_counter()
            result = method(*arguments, **keywords)
            self.spent_s += time.perf_counter() - began_s
            return result

        return timed


def measure(bench: Bench) -> None:
    bench.say("Measuring tree search")
    torch.set_num_threads(1)
    for search in ("puct", "gumbel"):
        watch = _Stopwatch()
        methods = {name: watch.timing(each) for name, each in vars(Trees).items() if callable(each)}
        with contextlib.closing(make_environments(CARTPOLE, _ENVS)) as environments:
            muzero = find_algorithm("muzero", {"search": search}, environments.spec)
            assert isinstance(muzero, MuZero)
            policy = muzero.make_policy(environments.spec, seed=0)
            for weights in policy.network.head.parameters():
                weights.normal_(std=0.1)  # zero weights would grow only shallow trees
            policy.search = Search(muzero.search_settings(), type("Timed", (Trees,), methods))
            accelerate_policy(policy)
            loop = BareLoop(environments, Player(environments, policy, history=1))
            for _ in range(bench.repeats):
                watch.spent_s, began_s = 0.0, time.perf_counter()
                rate = muzero.simulations * loop.steps_per_s(bench.time_s / 3)
                percent = 100 * watch.spent_s / (time.perf_counter() - began_s)
                bench.values[Cell(_TITLE, search, "simulations/s")].append(rate)
                bench.values[Cell(_TITLE, search, "time in the trees, %")].append(percent)
