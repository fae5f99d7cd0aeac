"""Measures how fast Pong transitions move from one process into another's replay buffer."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ringrl.actors.remote_sink import RemoteSink
from ringrl.actors.sink import Sink
from ringrl.bench.parts.replay import UNIFORM
from ringrl.bench.peers import peer_transport
from ringrl.bench.peers.peer_transport import Route, transitions_per_s
from ringrl.bench.recording import random_play
from ringrl.bench.results import Bench, Cell
from ringrl.bench.rings import Recording
from ringrl.core.config import FREE, RunConfig
from ringrl.core.specs import RunSpec
from ringrl.learner.counters import Counters
from ringrl.learner.flow import FlowControl
from ringrl.learner.ledger import Ledger
from ringrl.learner.service import ActorService
from ringrl.protocol.membership import Membership
from ringrl.protocol.sockets import LearnerSocket
from ringrl.shm.codec import ENDED, FIRST
from ringrl.shm.layout import as_words
from ringrl.shm.memory import reserve
from ringrl.supervisor.plan.ring_sizing import ring_bytes

WIDTHS = (1, 16)
_TITLE = "Transport: Pong's transitions a second, from one process into another's replay"
_TIME_FRACTION = 0.25
_CAPACITY = 100_000


def measure(bench: Bench) -> None:
    bench.say("Measuring transport")
    pong, time_s = random_play("Pong"), bench.time_s * _TIME_FRACTION
    routes = {"ringrl": _ring_route} | peer_transport.installed(bench.notes)
    cells = {n: [Cell(_TITLE, n, f"{width} at a time") for width in WIDTHS] for n in routes}
    bench.take_turns(
        {
            cell: partial(transitions_per_s, partial(route, pong, width), time_s)
            for name, route in routes.items()
            for cell, width in zip(cells[name], WIDTHS, strict=True)
        }
    )
    ours, *peers = (max(each, key=bench.median) for each in cells.values())
    bench.beside_best("Transport", ours, peers, least=1)
    bench.compare("Transport, over the pickled queue", ours, peers[0], least=10)


@contextlib.contextmanager
def _ring_route(recording: Recording, width: int) -> Iterator[Route]:
    """ringrl's route: the real actor sink, writing to the real learner service."""
    with ring_and_service(recording, width) as (membership, serve):
        yield Route(
            lambda: send(Sink(membership, width), recording, width),
            partial(serve, peer_transport.LOOK_EVERY_S),
        )


@contextlib.contextmanager
def ring_and_service(
    recording: Recording, width: int
) -> Iterator[tuple[Membership, Callable[[float], Iterator[int]]]]:
    """Yields one actor's membership, and `serve(wait_s)`, which yields the committed step count."""
    config = RunConfig(
        actors=1,
        max_actors=1,
        envs_per_actor=width,
        threads=1,
        tune_threads=False,
        batch_size=1,
        samples_per_insert=FREE,
        learning_starts=0,
    )
    shape = recording.ring_shape(UNIFORM, _CAPACITY, width)
    run = RunSpec(
        config=config, env=recording.env, replay=UNIFORM, ring=shape, weights={}, working_dir=""
    )
    with contextlib.ExitStack() as stack:
        endpoint = f"ipc://{stack.enter_context(tempfile.TemporaryDirectory(dir='/tmp'))}/learner"
        stack.callback(os.close, fd := reserve("ringrl-bench", ring_bytes(shape)))
        ledger = stack.enter_context(contextlib.closing(Ledger(fd, shape, UNIFORM.lookahead)))

        def serve(wait_s: float) -> Iterator[int]:
            socket = stack.enter_context(contextlib.closing(LearnerSocket(endpoint)))
            flow = FlowControl(config, env_steps=0)
            service = ActorService(config, 1, socket, ledger, Counters(ledger.counters), flow)
            while True:
                socket.wait(wait_s)
                service.serve()
                yield ledger.env_steps

        yield Membership(run=run, epoch=2, endpoint=endpoint, ring_fd=fd, weights_fd=-1), serve


def send(sink: Sink | RemoteSink, recording: Recording, width: int) -> Iterator[None]:
    records, streams = np.zeros(width, sink.writer.record), np.arange(width)
    words, flags = as_words(records), recording.flags.repeat(width).reshape(-1, width)
    while True:
        for row, record in enumerate(recording.records):
            while not sink.has_room():
                sink.commit_if_due(waiting=True)
                sink.wait()
                yield
            for column in ("observation", "action", "reward"):
                records[column] = record[column]
            sink.writer.extend(words, flags[row], streams)
            sink.steps += 0 if flags[row, 0] & FIRST else width
            for _ in range(width if flags[row, 0] & ENDED else 0):
                sink.count_episode(0.0, {})
            sink.commit_if_due(waiting=False)
            yield
