"""Compares SAC with the peers that are strongest at it: RLtools on one core, and SBX in float32."""

import contextlib
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

from ringrl.bench.cases import CASES, Case
from ringrl.bench.parts.training import measure_case
from ringrl.bench.peers.peer_rltools import RLTOOLS, rltools_turns
from ringrl.bench.results import Bench, Cell
from ringrl.bench.runs import as_learner

_TITLE = "SAC on one core: steps a CPU second, over all of a run's processes"


def measure(bench: Bench) -> None:
    small, large = sorted((case for case in CASES if case.algo == "sac"), key=lambda c: c.hidden)
    _measure_one_core(bench, small)
    plain = large.settings | {"bf16_products": False}
    measure_case(bench, replace(large, name=f"{large.name}, float32", settings=plain, least=1.8))


def _measure_one_core(bench: Bench, case: Case) -> None:
    """RLtools steps one environment for each update. ringrl is timed with one and with several."""
    bench.say(f"Measuring training on one core: {case.name}")
    with contextlib.ExitStack() as stack:
        ours, rates = {}, {}
        for envs in (1, case.flags()["envs_per_actor"]):
            flags = case.flags() | {"envs_per_actor": envs, "actors": 1, "threads": 1}
            run = stack.enter_context(as_learner(**flags, device="cpu"))
            name = f"{case.name}, one core, {envs} environment{'s' * (envs > 1)}"
            ours[name] = Cell(_TITLE, f"{name}: ringrl, {run.precision}", "steps/s")
            rates[ours[name]] = partial(run.steps_per_cpu_s, bench.time_s)
        theirs = Cell(_TITLE, RLTOOLS, "steps/s")
        if find_spec("rltools"):
            turn = stack.enter_context(rltools_turns(case.hidden[0], case.batch_size))
            rates[theirs] = partial(turn, bench.time_s)
        bench.take_turns(rates)
    for name, cell in ours.items():
        bench.beside_best(name, cell, [theirs] * (theirs in rates), least=2)
