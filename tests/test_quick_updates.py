"""The tape, its substitutes and the sparse first layer, each against plain torch."""

import copy
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ringrl.algorithms import first_layer, substitutes, tape
from ringrl.algorithms.sac import SAC
from ringrl.algorithms.value_agents import DQN, QRDQN, Rainbow
from ringrl.spaces import Space

from rigs import CPU, FRAMES, TORQUES, VECTORS, random_batch
from runs import TESTS

SMALL = {"hidden": (16,), "channels": 8, "prioritized": True, "max_grad_norm": 0.5}
AGENTS = [
    (DQN(target_every=3, noisy=True, layer_norm=True, **SMALL), FRAMES),
    (QRDQN(target_every=3, quantiles=5, **SMALL), replace(VECTORS, has_action_masks=True)),
    (Rainbow(target_every=3, **SMALL), VECTORS),
    (SAC(**SMALL), TORQUES),
    (SAC(**SMALL), replace(FRAMES, action=TORQUES.action)),
    (DQN(encoder=f"{__file__}:Normalising", graph="true", **SMALL), VECTORS),
]


def Normalising():  # noqa: N802
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Tanh())


class Peeking(nn.Flatten):
    def forward(self, observations):
        return observations if observations.sum() > 0 else -observations


def history(agent, env, reload_at=None):
    """Of eight updates, on batches that come in the same buffers."""
    torch.manual_seed(0)
    trainer, batch = agent.make_trainer(env, CPU, torch.float32), random_batch(agent, env, 8)
    results = []
    for seed in range(8):
        for name, values in vars(random_batch(agent, env, 8, seed)).items():
            if isinstance(values, torch.Tensor):
                getattr(batch, name).copy_(values)
        if seed == reload_at:
            with torch.random.fork_rng():
                state, trainer = trainer.state_dict(), agent.make_trainer(env, CPU, torch.float32)
            trainer.load_state_dict(state)
        results.append(copy.deepcopy(tuple(trainer.update(batch))))
    return trainer, (results, trainer.state_dict())


@pytest.mark.parametrize(("agent", "env"), AGENTS)
def test_a_tape_and_a_checkpoint_change_nothing_in_an_update(agent, env):
    eager, expected = history(replace(agent, graph="false"), env)
    taped, found = history(agent, env)
    assert (eager.learn.is_recorded, taped.learn.is_recorded) == (False, True)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(history(agent, env, reload_at=4)[1], expected)


@pytest.mark.parametrize("graph", ["auto", "true"])
def test_an_encoder_that_decides_in_python_is_never_taped(graph):
    trainer, _ = history(
        DQN(encoder=f"{TESTS}/test_quick_updates.py:Peeking", graph=graph), VECTORS
    )
    assert not trainer.learn.is_recorded


@pytest.mark.parametrize(("agent", "env"), AGENTS[:5])
def test_an_update_stays_on_its_device_and_reads_no_value(agent, env, monkeypatch):
    """On the meta device, a tensor from the CPU or a look at a value is an error, as in a graph."""
    meta = torch.device("meta")
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)  # it knows no such device
    trainer = agent.make_trainer(env, meta, torch.float32)
    priorities, metrics = trainer.update(random_batch(agent, env, 8, device=meta))
    assert {tensor.device for tensor in (priorities, *metrics.values())} == {meta}


def test_a_tape_follows_views_constants_and_changes_in_place():
    state, total = torch.zeros(2, 4), torch.zeros(())

    def step():
        scratch, literal = torch.zeros(4), torch.tensor([1.0, 2.0])
        scratch[1:3] += state[1, :2] + literal.mul_(2)
        state.add_(scratch.view(torch.int32).view(torch.float32)[None].expand(2, 4))
        total.add_((state.T * torch.arange(2)).sum())
        return {"last": (state * 2)[1, 1:].flip(0)}

    expected = [copy.deepcopy((step(), total)) for _ in range(4)]
    state.zero_(), total.zero_()
    first, play = tape.record(step)
    found = [copy.deepcopy((first, total))] + [copy.deepcopy((play(), total)) for _ in range(3)]
    torch.testing.assert_close(found, expected)


def test_substitutes_give_what_they_stand_in_for(monkeypatch):
    torch.manual_seed(0)
    aten, square, narrow = torch.ops.aten, torch.randn(128, 128), torch.randn(128, 4)
    calls = [
        (aten.mm, (square.T, square)),
        (aten.addmm, (square[0], square, square.T)),
        (aten.mm, (square.T, narrow)),
    ]
    for size, stride in [(4, 2), (3, 1)]:
        maps, filters = torch.randn(2, 8, 10, 12), torch.randn(16, 8, size, size)
        gradient = torch.randn_like(torch.conv2d(maps, filters, stride=stride))
        tensors = [
            t.to(torch.bfloat16, memory_format=torch.channels_last)
            for t in (gradient, maps, filters)
        ]
        options = ([16], [stride] * 2, [0, 0], [1, 1], False, [0, 0], 1, [True] * 3)
        calls.append((aten.convolution_backward, (*tensors, *options)))
    layer = (torch.randn(512), torch.randn(3, 1024), torch.randn(512, 1024).T)
    for maker, (op, arguments) in [("Intel", (aten.addmm, layer)), *product(["AMD"], calls)]:
        monkeypatch.setattr(substitutes, "wide_maker", lambda maker=maker: maker)
        kernel, given = substitutes.substitute(op.default, arguments, {})
        tolerance = 0.3 if op is aten.convolution_backward else 1e-4
        torch.testing.assert_close(
            kernel(*given), op(*arguments), atol=tolerance, rtol=0.02, check_stride=True
        )


@given(
    shape=st.sampled_from([(84, 84), (38, 44), (3, 40, 36), (37, 40, 3), (36, 38, 2)]),
    depth=st.integers(1, 3),
    channels=st.sampled_from([8, 16, 24]),
    differing=st.sampled_from([0, 0.02, 1]),
    most=st.sampled_from([-1, 0.2, 1]),
)
def test_either_way_through_the_first_layer_equals_a_convolution(
    shape, depth, channels, differing, most
):
    rng, layout = np.random.default_rng(depth), Space(shape, "uint8").image_layout
    frames, other = (
        rng.integers(256, size=size, dtype=np.uint8) for size in (shape, (5, 4, *shape))
    )
    stacks = torch.from_numpy(np.where(rng.random(other.shape) < differing, other, frames))[
        :, :depth
    ]
    torch.manual_seed(0)
    # Whole numbers add up exactly, so no ReLU can fall on the other side.
    filters = (
        torch.randint(-2, 3, (channels, 16 * depth * layout.channels, 2, 2))
        .float()
        .requires_grad_()
    )
    bias = torch.randint(-99, 99, (channels,)).float().requires_grad_()
    results = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(first_layer, "MOST_DIFFERING", most)
        for inputs in (stacks, stacks.float()):  # floats take torch's own convolution
            maps = first_layer.first_layer(inputs, layout, filters, bias, torch.float32)
            gradient = torch.from_numpy(
                np.random.default_rng(0).integers(-2, 3, maps.shape)
            ).float()
            results.append((maps, *torch.autograd.grad(maps, (filters, bias), gradient)))
    assert "Choosing" in results[0][0].grad_fn.name()
    torch.testing.assert_close(*results, atol=0.01, rtol=0)
