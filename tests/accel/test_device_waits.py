"""Counts how often an update would wait for a GPU. The meta device stands in for one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ringrl import DQN, SAC, MuZero
from ringrl.agents.parts.hindsight import Hindsight
from ringrl.core.spaces import Space
from ringrl.core.transfers import _download_packed

from rigs import TORQUES, VECTORS, random_batch

META, ATEN = torch.device("meta"), torch.ops.aten
GRIDS = replace(VECTORS, observation=Space((10, 10, 4), "bool"), has_action_masks=True)


class Waits(TorchDispatchMode):
    """Counts blocking copies between the device and the host. What reaches the host is zeros."""

    count = 0

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if op is ATEN._to_copy.default and "device" in keywords:
            source, device = arguments[0], keywords["device"]
            self.count += source.device != device and not keywords.get("non_blocking")
            if source.is_meta and device != META:
                return torch.zeros(source.shape, dtype=source.dtype)
        elif op is ATEN.copy_.default:
            self.count += arguments[0].device != arguments[1].device and not any(arguments[2:])
        return op(*arguments, **keywords)


def waits_of(call):
    with Waits() as waits:
        call()
    return waits.count


def test_blocking_copies_are_counted_in_both_directions():
    far, near = torch.zeros(2, device=META), torch.zeros(2)
    assert waits_of(lambda: (far.cpu(), near.to(META), far.copy_(near))) == 3
    assert waits_of(lambda: near.to(META, non_blocking=True)) == 0


@pytest.mark.filterwarnings("ignore:invalid value")  # The masks reach the host as zeros.
@pytest.mark.parametrize(
    ("kind", "env", "waits"),
    [(DQN, VECTORS, 0), (SAC, TORQUES, 0), (MuZero, VECTORS, 0), (MuZero, GRIDS, 1 + 8)],
)
def test_only_muzeros_reanalysis_waits_and_once_for_each_simulation(kind, env, waits, monkeypatch):
    monkeypatch.setattr("ringrl.agents.parts.optimizers.adamw", lambda **_: None)  # no meta kernel
    agent = replace(kind.defaults_for(env), lr=1e-3)
    trainer, batch = (
        agent.make_trainer(env, META, torch.float32),
        random_batch(agent, env, 4, 0, META),
    )
    assert waits_of(lambda: trainer.update(batch)) == waits


def test_hindsight_waits_once():
    class Rules:
        def relabel(self, achieved, given, new, paid, terminated):
            return paid, terminated

    parts = dict.fromkeys(["achieved_goal", "desired_goal"], VECTORS.observation)
    env = replace(VECTORS, observation=Space((), "", "Dict", (), (), parts))
    agent = DQN(her="future").with_preset(env)
    batch = random_batch(agent, env, 16, 0, META)
    assert waits_of(lambda: Hindsight(agent, Rules())(batch)) == 1


def test_a_packed_download_gives_each_tensors_values():
    table = torch.arange(30.0).view(5, 6)
    tensors = [table[0, :3] > 0, table[:, 1::2], table.long().T, table.double()[1, 1], table.byte()]
    for found, tensor in zip(_download_packed(tensors), tensors, strict=True):
        np.testing.assert_array_equal(found, tensor.numpy(), strict=True)
