"""Measures the bytes that a transition takes, and the sampling rate."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ringrl.bench.peers import peer_replay
from ringrl.bench.recording import noise, random_play
from ringrl.bench.results import Bench, Cell
from ringrl.bench.rings import RecordedRing, Recording
from ringrl.bench.timing import calls_per_s
from ringrl.core.specs import ReplaySpec

GAMES = ("Pong", "Breakout", "Seaquest", "MsPacman", "SpaceInvaders")
SCROLLING_GAMES = ("Enduro", "Riverraid", "BattleZone")
UNIFORM = ReplaySpec(history=4, lookahead=3)
PRIORITIZED = replace(UNIFORM, priority_exponent=0.6, importance_exponent=0.4)
BATCH_SIZES = (32, 512)
TIME_FRACTION = 0.04
_CAPACITY = 100_000
_TITLE = "Replay: bytes a transition, and thousand samples a second (stacks of 4, 3 steps)"
_TAKE = "np.take of the same frames"


def measure(bench: Bench) -> None:
    bench.say("Measuring replay")
    time_s, pong = bench.time_s * TIME_FRACTION, random_play("Pong")
    recordings = {game: random_play(game) for game in GAMES + SCROLLING_GAMES} | {"noise": noise()}
    rates: dict[Cell, Callable[[], float]] = {}
    with contextlib.ExitStack() as stack:
        for game, recording in recordings.items():
            name = f"ringrl, {game}{' (scrolls)' if game in SCROLLING_GAMES else ''}"
            capacity = peer_replay.CAPACITY if game == "noise" else _CAPACITY
            ring = RecordedRing(recording, UNIFORM, capacity)
            stack.callback(ring.close)
            bench.values[Cell(_TITLE, name, "bytes")] = [ring.bytes_per_transition()]
            for replay in (UNIFORM, PRIORITIZED):
                for size in BATCH_SIZES:
                    cell = _cell(name, replay is PRIORITIZED, size)
                    rates[cell] = partial(ring.samples_per_s, replay, size, time_s)
        others = [_bare_take(pong), *peer_replay.installed(pong)]
        for other in others:
            bench.values[Cell(_TITLE, other.name, "bytes")] = [other.bytes_per_transition]
            for size in BATCH_SIZES:
                cell = _cell(other.name, other.is_prioritized, size)
                rates[cell] = partial(_samples_per_s, other.sample, size, time_s)
        bench.take_turns({cell: partial(in_thousands, rate) for cell, rate in rates.items()})
    for size in BATCH_SIZES:
        ours, what = _cell("ringrl, Pong", True, size), f"Prioritized sampling, batch {size}"
        peers = [_cell(other.name, True, size) for other in others if other.is_prioritized]
        bench.beside_best(what, ours, peers, least=1)
        bench.compare(f"{what}, over np.take", ours, _cell(_TAKE, False, size), least=0.5)


def in_thousands(rate: Callable[[], float]) -> float:
    return rate() / 1000


def _cell(name: str, is_prioritized: bool, batch_size: int) -> Cell:
    return Cell(_TITLE, name, f"{'prioritized' if is_prioritized else 'uniform'} {batch_size}")


def _samples_per_s(sample: Callable[[int], object], batch_size: int, time_s: float) -> float:
    return batch_size * calls_per_s(partial(sample, batch_size), time_s)


def _bare_take(recording: Recording) -> peer_replay.Buffer:
    """A baseline that gathers raw frames, with no actions, rewards, episodes or priorities."""
    single = recording.records["observation"]
    frames = single[np.arange(peer_replay.CAPACITY) % len(single)]
    rng, offsets = np.random.default_rng(0), np.arange(UNIFORM.window)
    out = {n: np.zeros((n, UNIFORM.window, *frames.shape[1:]), np.uint8) for n in BATCH_SIZES}

    def sample(size: int) -> None:
        rows = rng.integers(len(frames) - UNIFORM.window, size=(size, 1)) + offsets
        np.take(frames, rows, 0, out[size], mode="clip")  # "raise" would copy through a buffer

    return peer_replay.Buffer(_TAKE, False, frames[0].nbytes, sample)
