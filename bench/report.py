"""`ringrl bench`: every measurement, repeated in turns so that a noisy spell touches all alike."""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from typing import Any, NamedTuple

from ringrl.bench.recording import make_one, record_random_play
from ringrl.bench.replay import RecordedRing
from ringrl.bench.slow_env import STEPS_PER_S, Waiting
from ringrl.bench.training import measure_bare_updates, measure_run
from ringrl.launcher import machine
from ringrl.launcher.console import Console
from ringrl.specs import ReplaySpec

PONG, CARTPOLE = "PongNoFrameskip-v4", "CartPole-v1"
_RECORDED_ROWS = 4000
_CAPACITY = 1_000_000
_REPLAY_TIME_SHARE = 0.05


class Measure(NamedTuple):
    part: str
    name: str
    unit: str


def run_benchmark(time_s: float, repeats: int, console: Console) -> dict[str, Any]:
    values: defaultdict[Measure, list[float]] = defaultdict(list)
    console.say("Recording Pong")
    recording = record_random_play(PONG, _RECORDED_ROWS)
    with contextlib.ExitStack() as stack:
        rings = {}
        for kind, exponent in {"uniform": 0.0, "prioritized": 0.6}.items():
            replay = ReplaySpec(
                history=4, lookahead=3, priority_exponent=exponent, importance_exponent=0.4
            )
            ring = RecordedRing(recording, replay, _CAPACITY)
            rings[kind] = stack.enter_context(contextlib.closing(ring))
        for repeat in range(repeats):
            console.say(f"Measuring, round {repeat + 1} of {repeats}")
            for measure, value in (
                *_replay(rings, time_s * _REPLAY_TIME_SHARE),
                *_training(time_s),
                *_slow_environment(time_s),
            ):
                values[measure].append(value)
    return {
        "processor": machine.processor_name(),
        "cores": machine.available_cores(),
        "versions": {name: version(name) for name in ("ringrl", "torch", "numba", "ale-py")},
        "repeats": repeats,
        "results": [
            measure._asdict() | {"median": statistics.median(each), "values": each}
            for measure, each in values.items()
        ],
    }


def _replay(rings: dict[str, RecordedRing], time_s: float) -> Iterator[tuple[Measure, float]]:
    part = f"Replay: {_CAPACITY:,} of Pong, stacks of 4, 3 steps"
    ring = rings["uniform"]
    yield (
        Measure(part, "size", "bytes/transition"),
        ring.ledger.bytes_used() / ring.ledger.transitions,
    )
    yield Measure(part, "insert", "transitions/s"), ring.inserts_per_s(time_s)
    for name, seconds in zip(("save", "load"), rings["prioritized"].save_and_load_s(), strict=True):
        yield Measure(part, name, "ms"), 1000 * seconds
    for kind, ring in rings.items():
        for batch_size in (32, 512):
            name = f"sample, {kind}, batch {batch_size}"
            yield Measure(part, name, "samples/s"), ring.samples_per_s(batch_size, time_s)


def _training(time_s: float) -> Iterator[tuple[Measure, float]]:
    for env_id in (PONG, CARTPOLE):
        with contextlib.closing(make_one(env_id)) as environments:
            env = environments.spec
        run = measure_run(flags := f"--env {env_id} --learning-starts 500", time_s)
        config = run.config
        part = f"DQN on {env_id}: {config.device}, {config.precision}, batch {config.batch_size}"
        yield Measure(part, "run", "steps/s"), run.steps_per_s
        if config.threads > 1:
            run = measure_run(f"{flags} --threads {config.threads}", time_s)
            yield Measure(part, f"run, --threads {config.threads}", "steps/s"), run.steps_per_s
        # On one thread, the learner has a core to itself. The machine's speed drifts, so the bare
        # loop runs both before and after.
        before = measure_bare_updates(replace(config, threads=1), env, time_s / 2)
        run = measure_run(f"{flags} --threads 1", time_s)
        bare = (before + measure_bare_updates(run.config, env, time_s / 2)) / 2
        yield Measure(part, "run, --threads 1", "steps/s"), run.steps_per_s
        yield Measure(part, "learner, 1 thread", "updates/s"), run.updates_per_s
        yield Measure(part, "bare update loop, 1 thread", "updates/s"), bare
        yield Measure(part, "learner over bare loop", "%"), 100 * run.updates_per_s / bare


def _slow_environment(time_s: float) -> Iterator[tuple[Measure, float]]:
    part, rates = f"An environment at {STEPS_PER_S} steps/s", []
    for actors in (1, 16):
        flags = f"--env {Waiting.__module__}:Waiting --learning-starts 0 --actors {actors}"
        rates.append(measure_run(flags, time_s, warm_updates=actors).steps_per_s)
        yield Measure(part, f"run, --actors {actors}", "steps/s"), rates[-1]
    yield Measure(part, "16 actors over 1", "times"), rates[1] / rates[0]


def format_report(report: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {number}" for name, number in report["versions"].items())
    lines = [
        f"{report['processor']}, {report['cores']} cores; {versions}",
        f"Medians of {report['repeats']}, with the least and the most.",
    ]
    part = None
    for result in report["results"]:
        if result["part"] != part:
            lines += ["", part := result["part"]]
        figures = (result["median"], min(result["values"]), max(result["values"]))
        median, least, most = (f"{figure:,.{int(figure < 20)}f}" for figure in figures)
        lines.append(f"  {result['name']:<32}{median:>9} {result['unit']:<17}({least} to {most})")
    return "\n".join(lines)
