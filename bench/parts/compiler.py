"""The benchmark's compiler part: what each of its special cases is worth, by taking it out."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from ringrl.accel.compiler import blocks, products, program, schedule
from ringrl.bench.cases import CASES
from ringrl.bench.results import Bench, Cell
from ringrl.bench.runs import LearnerTurns, as_learner
from ringrl.core.algorithm import Trainer
from ringrl.core.system import machine

_TITLE = "The compiler: the bare update's time on {}, in % of its time with all of it"
_WITHOUT: dict[str, AbstractContextManager[object]] = {
    "no skipping": patch.object(schedule, "_skipping", return_value=()),
    "nor blocks": patch.object(blocks, "_options", return_value=()),
    "no trimming": patch.multiple(
        program, narrowed=lambda steps, _: steps, peeled=lambda step, _: [step]
    ),
    "torch's bf16": patch.object(products, "_in_pairs", side_effect=NotImplementedError),
}
_WITHOUT_FORKS = patch.object(program, "with_forks", lambda steps, _: steps)


def measure(bench: Bench) -> None:
    for name, flags in _rows(bench):
        bench.say(f"Measuring the compiler: {name}")
        with as_learner(**flags, device="cpu") as run:
            row, whole = f"{name}, {run.config.precision}", run.copy_of_trainer(accelerate=True)
            others = {column: _compiled(run, taken_out) for column, taken_out in _WITHOUT.items()}
            others["plain torch"] = run.copy_of_trainer(accelerate=False)
            _compare(bench, run, row, whole, others, threads=1)
            if machine.available_cores() > 1:
                _compare(bench, run, row, whole, {"no forks": _compiled(run, _WITHOUT_FORKS)}, 2)


def _rows(bench: Bench) -> Iterator[tuple[str, dict[str, Any]]]:
    yield from ((case.name, case.flags()) for case in CASES)
    if find_spec("mujoco"):
        yield from ((f"SAC, {task}", {"env": f"{task}-v5"}) for task in ("Hopper", "Humanoid"))
    else:
        bench.notes.append(
            "SAC's defaults were left out: they need mujoco, from the `bench` extra."
        )


def _compiled(run: LearnerTurns, taken_out: AbstractContextManager[object]) -> Trainer:
    with taken_out:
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
