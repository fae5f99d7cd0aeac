"""Repeats the training benchmark with other networks and agents."""

from ringrl.bench.cases import VARIANTS
from ringrl.bench.parts.training import measure_case
from ringrl.bench.results import Bench


def measure(bench: Bench) -> None:
    for case in VARIANTS:
        measure_case(bench, case)
