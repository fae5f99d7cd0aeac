"""The benchmark's results: tables of repeated measurements, and ratios between them."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ringrl.bench.timing import calls_per_cpu_s
from ringrl.reporting.console import Console

_SHORT_TURNS = 3


class Cell(NamedTuple):
    part: str
    """The table's title."""
    name: str
    """The row's label."""
    unit: str
    """The column's label."""


@dataclass(frozen=True)
class Ratio:
    name: str
    values: list[float]
    least: float | None
    """The target, if there is one."""
    peer: str | None


class Bench:
    def __init__(self, time_s: float, repeats: int, console: Console) -> None:
        self.time_s, self.repeats, self.say = time_s, repeats, console.say
        self.values: defaultdict[Cell, list[float]] = defaultdict(list)
        self.ratios: list[Ratio] = []
        self.notes: list[str] = []
        self.recommended: dict[str, int] | None = None

    def take_turns(self, measures: Mapping[Cell, Callable[[], float]]) -> None:
        """Interleaves the measurements, so that a noisy period affects all of them equally."""
        for _ in range(self.repeats):
            for cell, measure in measures.items():
                self.values[cell].append(measure())

    def take_short_turns(
        self,
        rates: Mapping[Cell, Callable[[float], float]],
        scale: float = 1.0,
        length: float = 1.0,
    ) -> None:
        """Interleaves several turns a round, for rates that differ by less than the noise."""
        turn_s = length * self.time_s / _SHORT_TURNS / len(rates)
        for _ in range(self.repeats):
            turns = [[rate(turn_s) for rate in rates.values()] for _ in range(_SHORT_TURNS)]
            for cell, each in zip(rates, zip(*turns, strict=True), strict=True):
                self.values[cell].append(scale * statistics.fmean(each))

    def time_calls(
        self, calls: Mapping[Cell, Callable[[], object]], per: float = 1, length: float = 0.2
    ) -> None:
        """Stores each call's CPU time in µs, divided by `per`."""
        rates = {cell: partial(calls_per_cpu_s, call) for cell, call in calls.items()}
        self.take_short_turns(rates, length=length)
        for cell in calls:
            self.values[cell] = [1e6 / per / rate for rate in self.values[cell]]

    def median(self, cell: Cell) -> float:
        return statistics.median(self.values[cell])

    def compare(
        self, name: str, one: Cell, other: Cell, least: float | None = None, peer: str | None = None
    ) -> None:
        rounds = zip(self.values[one], self.values[other], strict=True)
        self.ratios.append(Ratio(name, [above / below for above, below in rounds], least, peer))

    def beside_best(self, name: str, ours: Cell, peers: list[Cell], least: float | None) -> None:
        if peers:
            best = max(peers, key=self.median)
            self.compare(name, ours, best, least, peer=best.name.removeprefix(f"{name}: "))

    def as_json(self) -> dict[str, Any]:
        return {
            "results": [cell._asdict() | _summary(each) for cell, each in self.values.items()],
            "ratios": [vars(ratio) | _summary(ratio.values) for ratio in self.ratios],
            "notes": self.notes,
            "recommended": self.recommended,
        }


def _summary(values: list[float]) -> dict[str, Any]:
    return {"median": statistics.median(values), "values": values}
