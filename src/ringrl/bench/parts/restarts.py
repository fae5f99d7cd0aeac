"""Measures how long a run stalls when its learner is killed."""

import os
import signal
import time

from ringrl.bench.cases import CARTPOLE, PONG
from ringrl.bench.results import Bench, Cell
from ringrl.bench.runs import joined
from ringrl.core.errors import RingrlError
from ringrl.core.spaces import Array
from ringrl.protocol.messages import ACTOR, LEARNER
from ringrl.shm.layout import RingLayout
from ringrl.storage.run_folder import RunFolder
from ringrl.supervisor.processes.worker_pool import SETTLED_AFTER_S

_TITLE = "Restarts: ms from killing a learner until its successor has done 1, 10 and 100 updates"
_FLAGS = {"actors": 1, "max_actors": 2, "learning_starts": 1000, "checkpoint_every": "2s"}
"""This process joins as an actor that never acts, so that it can read the ring's update counter."""
_PATIENCE_S = 120


def measure(bench: Bench) -> None:
    for env in (CARTPOLE, "Pendulum-v1", PONG):
        bench.say(f"Measuring restarts: {env}")
        with joined(_FLAGS | {"env": env}, ACTOR, own_actors=True) as membership:
            counters = RingLayout(membership.run.ring).map(membership.ring_fd).counters[0]
            folder = RunFolder(membership.run.config.run_dir or "")
            _wait_for(1, counters)
            for _ in range(bench.repeats):
                time.sleep(SETTLED_AFTER_S)  # a younger learner is restarted after a delay
                learner, killed_s = _learner_pid(folder), time.monotonic()
                os.kill(learner, signal.SIGKILL)
                begun = int(counters["updates"])
                for updates in (1, 10, 100):
                    _wait_for(begun + updates, counters)
                    cell = Cell(_TITLE, f"{membership.run.config.algo}, {env}", str(updates))
                    bench.values[cell].append(1000 * (time.monotonic() - killed_s))


def _learner_pid(folder: RunFolder) -> int:
    (pid,) = (each["pid"] for each in folder.last_status()["processes"] if each["role"] == LEARNER)
    return int(pid)


def _wait_for(updates: int, counters: Array) -> None:
    """Waits until `updates` have finished. The counter rises when an update begins."""
    deadline_s = time.monotonic() + _PATIENCE_S
    while counters["updates"] <= updates:
        if time.monotonic() > deadline_s:
            raise RingrlError(f"The benchmark's run made no update for {_PATIENCE_S} s.")
        time.sleep(0.002)
