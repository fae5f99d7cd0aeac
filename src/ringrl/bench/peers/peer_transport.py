"""Common routes from an actor process to a replay buffer, and the timing of a route.

The peers' routes send whole transitions with two frame stacks each, as their users do.
"""

import contextlib
import multiprocessing
import queue
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.multiprocessing

from ringrl.bench.peers.peer_replay import cpprb_columns
from ringrl.bench.rings import Recording
from ringrl.core.errors import RingrlError
from ringrl.core.system import libc

LOOK_EVERY_S = 0.01
_CAPACITY = 2048
_QUEUED_TRANSITIONS = 128
_PREPARED = 16
_SHARED_BYTES = 32 << 20
_WARM_UP_S, _PATIENCE_S, _LEAVING_S = 0.05, 30.0, 2.0
_FORK = multiprocessing.get_context("fork")


class Route(NamedTuple):
    send: Callable[[], Iterator[None]]
    """The sending loop, which runs in its own process."""
    receive: Callable[[], Iterator[int]]
    """The receiving loop, which yields the number of transitions received so far."""


MakeRoute = Callable[[Recording, int], AbstractContextManager[Route]]


def installed(notes: list[str]) -> dict[str, MakeRoute]:
    routes: dict[str, MakeRoute] = {}
    if not Path("/dev/shm").is_dir() or shutil.disk_usage("/dev/shm").free < _SHARED_BYTES:
        notes.append("/dev/shm is too small for torch's sharing, so that was left out.")
    else:
        routes["torch, file_system sharing"] = partial(_queue_route, shares_tensors=True)
    if find_spec("cpprb"):
        routes["cpprb, multiprocess"] = _cpprb_route
    return {"multiprocessing.Queue, pickled": partial(_queue_route, shares_tensors=False)} | routes


def transitions_per_s(make: Callable[[], AbstractContextManager[Route]], time_s: float) -> float:
    with make() as route:
        stop = _FORK.RawValue("b", 0)
        sender = _FORK.Process(target=_send_until, args=(route.send, stop), daemon=True)
        sender.start()
        try:
            counts = route.receive()
            began_s = time.monotonic()
            while not next(counts):
                if not sender.is_alive() or time.monotonic() - began_s > _PATIENCE_S:
                    break
            first, began_s = _receive_for(counts, _WARM_UP_S)
            last, ended_s = _receive_for(counts, time_s)
            if not sender.is_alive() or not first:
                raise RingrlError("One of the benchmark's senders failed.")
            stop.value = 1
            # Drain the queue, because unread tensors would leave their files in /dev/shm.
            while sender.is_alive() and time.monotonic() - ended_s < _LEAVING_S:
                next(counts)
            _receive_for(counts, LOOK_EVERY_S)
        finally:
            sender.kill()
            sender.join()
    return (last - first) / (ended_s - began_s)


def _receive_for(counts: Iterator[int], time_s: float) -> tuple[int, float]:
    deadline_s = time.monotonic() + time_s
    return next((count, now_s) for count in counts if (now_s := time.monotonic()) >= deadline_s)


def _send_until(send: Callable[[], Iterator[None]], stop: Any) -> None:
    libc.signal_when_parent_dies(signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    for _ in send():
        if stop.value:
            return


def _transitions(recording: Recording, width: int) -> Iterator[dict[str, Any]]:
    stacks = [recording.stacks(first, width) for first in range(_PREPARED)]
    rest = {"act": np.zeros(width, np.int64), "rew": np.zeros(width), "done": np.zeros(width)}
    while True:
        for index in range(_PREPARED):
            yield {"obs": stacks[index - 1], "next_obs": stacks[index]} | rest


@contextlib.contextmanager
def _queue_route(recording: Recording, width: int, shares_tensors: bool) -> Iterator[Route]:
    torch.multiprocessing.set_sharing_strategy("file_system")  # type: ignore[no-untyped-call]
    channel = _FORK.Queue(_QUEUED_TRANSITIONS // width)
    example = next(_transitions(recording, width))
    buffer = {name: np.ones((_CAPACITY, *a.shape[1:]), a.dtype) for name, a in example.items()}

    def send() -> Iterator[None]:
        for step in _transitions(recording, width):
            channel.put(
                {k: torch.from_numpy(a) for k, a in step.items()} if shares_tensors else step
            )
            yield

    def receive() -> Iterator[int]:
        count = 0
        while True:
            with contextlib.suppress(queue.Empty):
                for name, values in channel.get(timeout=LOOK_EVERY_S).items():
                    buffer[name][count % _CAPACITY :][:width] = np.asarray(values)
                count += width
            yield count

    with contextlib.closing(channel):
        yield Route(send, receive)


@contextlib.contextmanager
def _cpprb_route(recording: Recording, width: int) -> Iterator[Route]:
    import cpprb

    columns = cpprb_columns(recording.stacks(0, 1).shape[1:], "obs", "next_obs")
    buffer, count = cpprb.MPReplayBuffer(_CAPACITY, columns, ctx=_FORK), _FORK.RawValue("q", 0)

    def send() -> Iterator[None]:
        steps = _transitions(recording, width)
        for _ in range(_CAPACITY // width):  # so that its pages are mapped before it is timed
            buffer.add(**next(steps))
        for step in steps:
            buffer.add(**step)
            count.value += width
            yield

    def receive() -> Iterator[int]:
        while True:
            time.sleep(LOOK_EVERY_S)
            yield count.value

    yield Route(send, receive)
