"""Measures what each of the compiler's optimisations gains, by disabling one at a time."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch

from ringrl.accel.apply import accelerate_policy
from ringrl.accel.capture import EAGER_CALLS
from ringrl.accel.compiler import blocks, linking, plan, program, schedule
from ringrl.actors.playing import ActionSelector
from ringrl.agents.registry import find_algorithm
from ringrl.bench.cases import CARTPOLE, CASES, PONG
from ringrl.bench.recording import make_environments
from ringrl.bench.results import Bench, Cell
from ringrl.bench.runs import LearnerTurns, as_learner
from ringrl.bench.timing import calls_per_s
from ringrl.core.algorithm import Trainer
from ringrl.core.system import machine

_TITLE = "The compiler: the bare update's time on {}, in % of the fully optimised time"
_WITHOUT: dict[str, AbstractContextManager[object]] = {
    "no skipping": patch.object(schedule, "_skipping", return_value=()),
    "no skipping or blocks": patch.object(blocks, "_options", return_value=()),
    "no trimming": patch.multiple(
        plan, narrowed=lambda steps, _: steps, peeled=lambda step, _: [step]
    ),
    "no bf16 pairs": patch.object(schedule.Target, "multiplies_pairs", False),
}
_WITHOUT_FORKS = patch.object(plan, "with_forks", lambda steps, _: steps)
_UNCACHED = patch.object(program, "executable_for", lambda *trace: linking.link(plan.Plan(*trace)))
"""The cache is keyed on the compiler's files, so it would not notice a disabled optimisation."""
_STREAMS, _LATE_STEP = 8, 10**7
_ACTING = f"The compiler: a policy's steps a second on one core, for {_STREAMS} environments"
_POLICIES = ("dqn", CARTPOLE), ("dqn", PONG), ("sac", "Pendulum-v1"), ("muzero", CARTPOLE)


def measure(bench: Bench) -> None:
    for algo, env in _POLICIES:
        _compare_policies(bench, algo, env)
    for name, flags in _rows(bench):
        bench.say(f"Measuring the compiler: {name}")
        with as_learner(**flags, device="cpu") as run:
            row, whole = f"{name}, {run.precision}", run.copy_of_trainer(accelerate=True)
            others = {column: _compiled(run, disabled) for column, disabled in _WITHOUT.items()}
            others["plain torch"] = run.copy_of_trainer(accelerate=False)
            _compare(bench, run, row, whole, others, threads=1)
            if machine.available_cores() > 1:
                _compare(bench, run, row, whole, {"no forks": _compiled(run, _WITHOUT_FORKS)}, 2)


def _compare_policies(bench: Bench, algo: str, env_id: str) -> None:
    bench.say(f"Measuring the compiler: {algo}'s policy on {env_id}")
    torch.set_num_threads(1)
    with closing(make_environments(env_id, _STREAMS)) as environments:
        env, rates = environments.spec, {}
        begun = environments.reset_all(None)
        for column in ("compiled", "plain torch"):
            policy = find_algorithm(algo, {}, env).make_policy(env, seed=0)
            selector = ActionSelector(policy, env, env.frame_stack, range(_STREAMS))
            selector.begin_episodes(begun, environments.observations)
            if column == "compiled":
                accelerate_policy(policy)
            choose = partial(selector.choose, None, _LATE_STEP, evaluation=False)
            for _ in range(EAGER_CALLS):
                choose()
            rates[Cell(_ACTING, f"{algo}, {env_id}", column)] = partial(calls_per_s, choose)
    bench.take_short_turns(rates, scale=_STREAMS)


def _rows(bench: Bench) -> Iterator[tuple[str, dict[str, Any]]]:
    yield from ((case.name, case.flags()) for case in CASES)
    if find_spec("mujoco"):
        yield from ((f"SAC, {task}", {"env": f"{task}-v5"}) for task in ("Hopper", "Humanoid"))
    else:
        bench.notes.append(
            "SAC's defaults were left out: they need mujoco, from the `bench` extra."
        )


def _compiled(run: LearnerTurns, disabled: AbstractContextManager[object]) -> Trainer:
    with disabled, _UNCACHED:
        return run.copy_of_trainer(accelerate=True)


def _compare(
    bench: Bench,
    run: LearnerTurns,
    row: str,
    whole: Trainer,
    others: Mapping[str, Trainer],
    threads: int,
) -> None:
    title = _TITLE.format("one core" if threads == 1 else "two cores")
    rates = {
        Cell(title, row, column): partial(run.bare_steps_per_s, threads=threads, trainer=trainer)
        for column, trainer in {"whole": whole, **others}.items()
    }
    bench.take_short_turns(rates, length=len(rates) / 3)
    first, *cells = rates
    whole_rates = bench.values.pop(first)
    for cell in cells:
        rounds = zip(whole_rates, bench.values[cell], strict=True)
        bench.values[cell] = [100 * quick / slow for quick, slow in rounds]
