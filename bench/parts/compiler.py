"""The benchmark's compiler part: what each of its special cases is worth, by taking it out."""

from contextlib import AbstractContextManager
from functools import partial
from unittest.mock import patch

from ringrl.accel.compiler import blocks, products, schedule
from ringrl.bench.cases import CASES
from ringrl.bench.results import Bench, Cell
from ringrl.bench.runs import as_learner

_TITLE = "The compiler: the bare update's time on one core, in % of its time with all of it"
_WITHOUT: dict[str, AbstractContextManager[object]] = {
    "no skipping": patch.object(schedule, "_skipping", return_value=()),
    "nor blocks": patch.object(blocks, "_options", return_value=()),
    "torch's bf16": patch.object(products, "_in_pairs", side_effect=NotImplementedError),
}


def measure(bench: Bench) -> None:
    for case in CASES:
        bench.say(f"Measuring the compiler: {case.name}")
        with as_learner(**case.flags(), device="cpu") as run:
            trainers = {"whole": run.copy_of_trainer(accelerate=True)}
            for name, taken_out in _WITHOUT.items():
                with taken_out:
                    trainers[name] = run.copy_of_trainer(accelerate=True)
            trainers["plain torch"] = run.copy_of_trainer(accelerate=False)
            rates = {
                Cell(_TITLE, f"{case.name}, {run.config.precision}", name): partial(
                    run.bare_steps_per_s, trainer=trainer
                )
                for name, trainer in trainers.items()
            }
            bench.take_short_turns(rates, length=2)
        whole, *others = rates
        whole_rates = bench.values.pop(whole)
        for cell in others:
            rounds = zip(whole_rates, bench.values[cell], strict=True)
            bench.values[cell] = [100 * quick / slow for quick, slow in rounds]
