"""A trainer's whole state, through the memory that outlives its process."""

import os
import random

import numpy as np
import pytest
import torch

from ringrl import SAC, RingrlError
from ringrl.core.system import machine
from ringrl.learner.counters import Label
from ringrl.learner.random_state import RandomState
from ringrl.learner.snapshots import Snapshots, wait_after
from ringrl.shm.memory import reserve
from ringrl.shm.snapshot import snapshot_memory_bytes
from ringrl.storage.model_file import flat_state

from rigs import CPU, TORQUES, random_batch


@pytest.fixture
def fd():
    fd = reserve("test-snapshots", snapshot_memory_bytes(1 << 16), may_grow=True)
    yield fd
    os.close(fd)


def through_a_snapshot(fd, state):
    assert Snapshots(fd, pytest.fail).take(lambda: flat_state(state), Label(7, 3))
    back, label = Snapshots(fd, pytest.fail).read()
    assert label == (7, 3)
    return back


def test_a_successor_goes_on_bit_for_bit(fd):
    sac = SAC(hidden=(8,), normalize_observations=True, normalize_rewards=True)
    batch = random_batch(sac, TORQUES, 8)
    one, other = (sac.make_trainer(TORQUES, CPU, torch.float32) for _ in range(2))
    generators = RandomState(sampling := np.random.default_rng(0), "cpu")

    def go_on(trainer):
        for _ in range(3):
            trainer.update(batch)
        return random.random(), np.random.random(), sampling.random()

    go_on(one)
    state = through_a_snapshot(fd, {"trainer": one.state_dict(), "rng": generators.state_dict()})
    expected = go_on(one)
    other.load_state_dict(state["trainer"])
    generators.load_state_dict(state["rng"])
    assert go_on(other) == expected
    torch.testing.assert_close(other.state_dict(), one.state_dict(), rtol=0, atol=0)


def test_every_kind_of_tensor_comes_back(fd):
    grid = torch.arange(24.0).reshape(1, 2, 3, 4)
    state = {
        "channels last": grid.to(memory_format=torch.channels_last),
        "views": (grid[0, 1], grid[..., 1], grid[0, 0, :1, 0], grid[0, 0, 0, 3].expand(5)),
        "dtypes": [grid.bfloat16(), grid.double(), grid > 4, torch.tensor(2**40), grid * 1j],
        "empty": torch.zeros(0, 3),
        "large": torch.full([9], 3e38),
        "mask": torch.tensor([0, -torch.inf]),
        "array": np.arange(6).reshape(2, 3).T,
    }
    torch.testing.assert_close(through_a_snapshot(fd, state), state, rtol=0, atol=0)


def test_a_state_that_is_not_finite_leaves_the_one_before(fd):
    snapshots = Snapshots(fd, pytest.fail)
    assert snapshots.read() is None
    through_a_snapshot(fd, {"a": torch.tensor(1.0), "b": torch.tensor(2.0)})
    diverged = {"a": torch.tensor(3.0), "b": torch.tensor(torch.nan)}
    with pytest.raises(RingrlError, match="b holds NaN"):
        snapshots.take(lambda: flat_state(diverged), Label(8, 4))
    assert snapshots.read() == ({"a": 1, "b": 2}, (7, 3))


def test_a_state_grows_only_into_memory_that_is_free(fd, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: machine.Budget(4 << 20, "is free"))
    through_a_snapshot(fd, {"grown": torch.zeros(1 << 17)})
    snapshots = Snapshots(fd, (said := []).append)
    for _ in range(2):
        assert not snapshots.take(lambda: flat_state([torch.zeros(1 << 20)]), Label(8, 4))
    (warning,) = said
    assert "goes back to its last checkpoint" in warning
    assert snapshots.read() is None


@pytest.mark.parametrize("cost_s", [1e-4, 1e-3, 0.01, 0.05, 0.09])
def test_snapshots_come_within_five_seconds_for_under_two_percent(cost_s):
    assert 50 * cost_s < wait_after(cost_s) < 5 - cost_s


def test_a_stored_state_without_some_generators_leaves_those_alone():
    generators = RandomState(np.random.default_rng(0), "cpu")
    stored = {key: generators.state_dict()[key] for key in ("sampling", "torch")}
    from_torch, from_python = torch.rand(1), random.random()
    generators.load_state_dict(stored)
    assert torch.rand(1) == from_torch
    assert random.random() != from_python
