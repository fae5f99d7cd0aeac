"""`ringrl bench --env`: measures a user's environment, and recommends process counts for it."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch

from ringrl.accel.apply import accelerate_policy
from ringrl.actors.playing import Player
from ringrl.agents.registry import find_algorithm
from ringrl.bench.results import Bench, Cell
from ringrl.bench.runs import BareLoop, as_learner
from ringrl.core.config import Flags
from ringrl.core.errors import RefusedError
from ringrl.core.specs import chosen_algo
from ringrl.core.system import machine
from ringrl.envs.sources import EnvSource
from ringrl.supervisor.plan import defaults

WIDTHS = (1, 2, 4, 8, 16, 32)
MOST_ACTORS = 64
GOOD_ENOUGH = 0.9
"""The fraction of the best rate that a recommendation must reach. Smaller counts are preferred,
because they use less memory and act on newer weights."""
_LEAST_TURN_STEPS = 16


def fewest_that_suffice(rates: Mapping[int, float], enough: float = math.inf) -> int:
    wanted = min(GOOD_ENOUGH * max(rates.values()), enough)
    return min(count for count, rate in rates.items() if rate >= wanted)


class OwnEnv:
    def __init__(self, flags: Flags) -> None:
        self._flags = flags
        self._values = defaults.before_probe(flags, machine.available_cores(), own_actors=True)
        self._source = EnvSource(SimpleNamespace(**self._values))
        with contextlib.ExitStack() as stack:
            self._bare_loop(1, stack)

    def measure(self, bench: Bench) -> None:
        bench.say(f"Measuring {self._flags['env']}")
        rates = self._measure_widths(bench)
        width = fewest_that_suffice(rates)
        turn_s = max(bench.time_s, _LEAST_TURN_STEPS * width / rates[width])
        rate, most = self._measure_run(bench, 1, width, turn_s)
        by_actors = {1: rate}
        if rate < GOOD_ENOUGH * most:
            # More actors than cores help only if the environment mostly waits.
            wanted = min(math.ceil(most / rate), MOST_ACTORS)
            busy = min(max(machine.available_cores() - 1, 1), wanted)
            for actors in sorted({busy, round(math.sqrt(busy * wanted)), wanted} - {1}):
                try:
                    by_actors[actors], _ = self._measure_run(bench, actors, width, turn_s)
                except RefusedError as error:
                    bench.notes.append(f"--actors {actors} was refused. {error}")
                    break
        actors = fewest_that_suffice(by_actors, enough=GOOD_ENOUGH * most)
        bench.recommended = {"actors": actors, "envs_per_actor": width}
        bench.notes.append(
            f"For {self._flags['env']}, use --actors {actors} --envs-per-actor {width}. That gave "
            f"{by_actors[actors]:,.0f} steps/s. The learner's limit is {most:,.0f}."
        )

    def _measure_widths(self, bench: Bench) -> dict[int, float]:
        """Doubles the environments per actor until the rate stops rising."""
        part, rates = f"{self._flags['env']}: one actor's steps a second, bare", dict[int, float]()
        for width in WIDTHS:
            with contextlib.ExitStack() as stack:
                try:
                    loop = self._bare_loop(width, stack)
                except Exception as error:
                    bench.notes.append(f"One process could not make {width} environments: {error}")
                    break
                cell = Cell(part, f"--envs-per-actor {width}", "with the policy")
                alone = cell._replace(unit="environment alone")
                bench.take_short_turns({cell: loop.steps_per_s, alone: loop.random_steps_per_s})
            rates[width] = bench.median(cell)
            if GOOD_ENOUGH * rates[width] < rates.get(width // 2, 0):
                break
        return rates

    def _measure_run(
        self, bench: Bench, actors: int, width: int, turn_s: float
    ) -> tuple[float, float]:
        """Returns the run's steps a second, and the most that its learner could consume."""
        bench.say(f"Measuring a run with --actors {actors}")
        with as_learner(
            **self._flags, actors=actors, envs_per_actor=width, learning_starts=0
        ) as run:
            run.wait_for_actors(actors)
            cell = Cell(f"{self._flags['env']}: steps a second", f"--actors {actors}", "in a run")
            bare = cell._replace(unit="bare update loop")
            bench.take_turns(
                {
                    cell: partial(run.steps_per_s, turn_s, drain_backlog=True),
                    bare: partial(run.bare_steps_per_s, bench.time_s / 4),
                }
            )
        return bench.median(cell), bench.median(bare)

    def _bare_loop(self, width: int, stack: contextlib.ExitStack) -> BareLoop:
        torch.set_num_threads(1)
        environments = stack.enter_context(contextlib.closing(self._source.make(width)))
        environments.reset_all(list(range(width)))
        env = replace(environments.spec, has_action_masks=environments.gives_action_masks)
        algorithm = find_algorithm(chosen_algo(self._values["algo"], env), self._values["set"], env)
        history = algorithm.replay_spec(env).history
        accelerate_policy(policy := algorithm.make_policy(env, 0))
        return BareLoop(environments, Player(environments, policy, history))
