"""No process of a run grows. `test_memory.py` has the long versions, which CI does not run."""

import os
import shlex

import gymnasium
import pytest

from ringrl.core.system.process_memory import process_memory
from ringrl.storage.checkpoint_folder import CheckpointFolder

from runs import TESTS

MOST_GROWTH_BYTES = 1 << 20
"""This is 26 bytes for each measured step. Healthy processes gain under a fifth of it."""
VECTORS = "--env CartPole-v1 --batch-size 32 --samples-per-insert 16"
IMAGES = (
    f"--env {shlex.quote(str(TESTS.parent))}/examples/catch.py:Catch --batch-size 8 "
    "--samples-per-insert 0.25 --set channels=4 --set hidden=16"
)


def growth_by_process(ringrl, flags, warm_up_steps=20_000, measured_steps=40_000):
    """Returns the bytes that each process gained over `measured_steps`, in which the ring wraps
    and the run evaluates and saves checkpoints.

    The measure is resident anonymous memory, which other tests' processes cannot change.
    """
    run = ringrl(
        f"train {flags} --actors 1 --threads 1 --replay-capacity 4k --eval-every 4k "
        "--eval-episodes 2 --checkpoint-every 1s --time 1h"
    )

    def sizes_after(steps):
        """Each size is the least of several readings, since a checkpoint borrows memory."""
        run.wait_until(lambda: run.metrics and run.metrics[-1]["env_steps"] >= steps)
        processes, readings = ringrl.processes(), []
        for count in range(len(run.metrics), len(run.metrics) + 4):
            run.wait_until(lambda count=count: len(run.metrics) > count)
            readings.append([process_memory(pid, exact=False).resident for pid in processes])
        return dict(zip(processes.items(), map(min, *readings), strict=True))

    # The first evaluation and the first checkpoint each allocate memory once.
    run.wait_until((run.run_dir / "best_policy.safetensors").exists)
    run.wait_until(lambda: len(CheckpointFolder(run.run_dir).replays()) > 0)
    before = sizes_after(warm_up_steps)
    after = sizes_after(run.metrics[-1]["env_steps"] + measured_steps)
    assert after.keys() == before.keys(), "a process was replaced"
    assert len(after) >= 5
    assert min(after.values()) > 0
    return {name: after[pid, name] - before[pid, name] for pid, name in after}


def leaking(growth):
    return [name for name, size in growth.items() if size > MOST_GROWTH_BYTES]


@pytest.mark.parametrize("flags", [VECTORS, IMAGES], ids=["vectors", "images"])
def test_no_process_grows(ringrl, flags):
    growth = growth_by_process(ringrl, flags)
    assert leaking(growth) == [], growth


@pytest.mark.extended
def test_a_leak_of_200_bytes_a_step_is_noticed(ringrl):
    growth = growth_by_process(ringrl, f"{VECTORS} --wrapper {shlex.quote(__file__)}:Leaking")
    assert "ringrl actor 0" in leaking(growth), growth
    assert "ringrl learner" not in leaking(growth), growth


class Leaking(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.kept = []

    def step(self, action):
        self.kept.append(os.urandom(167))  # 200 bytes with the object's header
        return super().step(action)
