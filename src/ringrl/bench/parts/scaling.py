"""Measures how ringrl scales to more actors and larger rings."""

import contextlib
from functools import partial

from ringrl.bench.cases import PONG
from ringrl.bench.parts.replay import BATCH_SIZES, PRIORITIZED, TIME_FRACTION, in_thousands
from ringrl.bench.recording import random_play
from ringrl.bench.results import Bench, Cell
from ringrl.bench.rings import RecordedRing
from ringrl.bench.runs import as_learner
from ringrl.core.errors import RefusedError
from ringrl.core.quantities import format_size
from ringrl.core.system import machine
from ringrl.supervisor.plan.ring_sizing import ring_bytes

ACTORS = (1, 8, 64)
CAPACITIES = (100_000, 1_000_000, 10_000_000)
_ACTORS = "Scaling: DQN on Pong with its defaults, by actors x environments each"
_RINGS = "Scaling: thousand prioritized samples of Pong a second, by the ring's transitions"
_SAVED_CAPACITY = 1_000_000


def measure(bench: Bench) -> None:
    bench.say("Measuring larger rings")
    _measure_rings(bench)
    for actors in ACTORS:
        bench.say(f"Measuring --actors {actors}")
        try:
            _measure_actors(bench, actors)
        except RefusedError as error:
            bench.notes.append(f"--actors {actors} was left out. {str(error).splitlines()[0]}")


def _measure_rings(bench: Bench) -> None:
    pong, time_s = random_play("Pong"), 2 * bench.time_s * TIME_FRACTION
    rates, rings = {}, {}
    with contextlib.ExitStack() as stack:
        for capacity in CAPACITIES:
            needed, free = ring_bytes(pong.ring_shape(PRIORITIZED, capacity)), machine.free_memory()
            if needed > free.size / 2:
                sizes = f"{format_size(needed)}, and {free.source} {format_size(free.size)}"
                bench.notes.append(f"A ring of {capacity:,} was left out: it takes {sizes}.")
                break
            rings[capacity] = ring = RecordedRing(pong, PRIORITIZED, capacity)
            stack.callback(ring.close)
            for size in BATCH_SIZES:
                rate = partial(ring.samples_per_s, PRIORITIZED, size, time_s)
                rates[Cell(_RINGS, f"{capacity:,}", f"batch {size}")] = partial(in_thousands, rate)
        bench.take_turns(rates)
        if _SAVED_CAPACITY in rings:
            times_s = rings[_SAVED_CAPACITY].save_and_load_s()
            for unit, seconds in zip(("save, s", "load, s"), times_s, strict=True):
                bench.values[Cell(_RINGS, f"{_SAVED_CAPACITY:,}", unit)].append(seconds)
    for size in BATCH_SIZES if CAPACITIES[-1] in rings else ():
        least, *_, most = (Cell(_RINGS, f"{n:,}", f"batch {size}") for n in CAPACITIES)
        name = f"Sampling {most.name} over {least.name}, batch {size}"
        bench.compare(name, most, least, least=0.7)


def _measure_actors(bench: Bench, actors: int) -> None:
    width = max(8 // actors, 1)  # each game takes a while to load
    cell = Cell(_ACTORS, f"{actors} x {width}", "steps/s")
    with as_learner(env=PONG, actors=actors, envs_per_actor=width) as run:
        run.wait_for_actors(actors)
        bench.take_turns({cell: partial(run.steps_per_s_over_bursts, bench.time_s)})
    percents = [100 * fraction for fraction in run.message_fractions]
    bench.values[cell._replace(unit="learner's time on messages, %")] = percents
