"""An accelerated agent against the same agent in plain PyTorch."""

import copy
import cProfile
import pstats
import random
import warnings
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn

from ringrl import DQN, QRDQN, SAC, MuZero, Rainbow, RingrlWarning
from ringrl.accel import torch_internals
from ringrl.accel.apply import accelerate
from ringrl.accel.compiler.pointwise import POINTWISE
from ringrl.accel.compiler.schedule import Target

from marks import extended
from rigs import CPU, FRAMES, TORQUES, VECTORS, random_batch
from runs import TESTS

pytestmark = pytest.mark.filterwarnings("error::ringrl.core.errors.RingrlWarning")
# A large epsilon, or Adam would turn a rounding error in a tiny gradient into a whole step.
SMALL = {
    "hidden": (16,),
    "channels": 8,
    "prioritized": True,
    "max_grad_norm": 0.5,
    "adam_eps": 1e-3,
}
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


class Mixed(nn.Module):
    """Layers that are compiled, between layers that stay torch's."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.GELU())
        self.recurrent = nn.LSTM(4, 6, batch_first=True)

    def forward(self, observations):
        return self.recurrent(self.first(observations).view(-1, 2, 4))[0][:, -1]


@dataclass(frozen=True, kw_only=True)
class WithOptimizer(DQN):
    optimizer: str = ""

    def make_optimizer(self, parameters, lr):
        return getattr(torch.optim, self.optimizer)(parameters, lr, eps=1e-3)


AGENTS = {
    "dqn": (DQN(target_every=3, noisy=True, layer_norm=True, shift=2, **SMALL), FRAMES),
    "qrdqn": (
        QRDQN(target_every=3, quantiles=20, **SMALL),
        replace(VECTORS, has_action_masks=True),
    ),
    "rainbow": (Rainbow(target_every=3, weight_decay=0.1, **SMALL), VECTORS),
    "sac": (SAC(normalize_observations=True, normalize_rewards=True, **SMALL), TORQUES),
    "muzero": (MuZero(target_every=3, unroll=2, support=3, **SMALL), VECTORS),
    "greedy muzero": (
        MuZero(target_every=3, unroll=2, support=3, greedy_values=True, **SMALL),
        replace(VECTORS, has_action_masks=True),
    ),
    "recurrent": (DQN(recurrent="lstm", sequence_length=2, burn_in=1, n_step=2, **SMALL), VECTORS),
    "choices": (SAC(cloning=0.1, atoms=0, **SMALL), replace(VECTORS, has_action_masks=True)),
    "encoder": (DQN(encoder=f"{__file__}:Mixed", lr="linear:1e-3:0:8", **SMALL), VECTORS),
    "adam": (WithOptimizer(optimizer="Adam", **SMALL), VECTORS),
    "rmsprop": (WithOptimizer(optimizer="RMSprop", **SMALL), VECTORS),
}


def history(agent, env, is_accelerated, dtype=torch.float32, tune=None, updates=8, rows=8):
    """Whether it ended up captured, and all that it gave, on batches in the same buffers."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    trainer, batch = agent.make_trainer(env, CPU, dtype), random_batch(agent, env, rows)
    captured, results = is_accelerated and accelerate(trainer), []
    for seed in range(updates):
        for name, values in vars(random_batch(agent, env, rows, seed)).items():
            if isinstance(values, torch.Tensor):
                getattr(batch, name).copy_(values)
        if tune and seed == 4:
            trainer.tune(**tune)
        trainer.set_progress(seed // 3)
        results.append(copy.deepcopy(tuple(trainer.update(batch))))
    return bool(captured and all(step.replay for step in captured)), (results, trainer.state_dict())


MORE_AGENTS = "qrdqn", "muzero", "rmsprop", "choices"


@pytest.mark.parametrize("name", [extended(x) if x in MORE_AGENTS else x for x in AGENTS])
def test_acceleration_changes_nothing_in_an_update(name):
    is_captured, found = history(*AGENTS[name], True)
    assert is_captured
    torch.testing.assert_close(found, history(*AGENTS[name], False)[1], **CLOSE)


@pytest.mark.extended
def test_bf16_differs_only_by_its_rounding():
    found, expected = (history(*AGENTS["dqn"], each, torch.bfloat16) for each in (True, False))
    assert found[0]
    torch.testing.assert_close(found[1][0], expected[1][0], atol=0.02, rtol=0.02)


@pytest.mark.parametrize("may_round", [extended(False), True])
def test_wide_products_are_rounded_only_where_the_agent_and_the_cpu_allow(may_round):
    sac = SAC(hidden=(64, 64), adam_eps=1e-3, normalize_rewards=True, bf16_products=may_round)
    found, expected = (
        torch.stack([metrics["loss"] for _, metrics in history(sac, TORQUES, each, rows=64)[1][0]])
        for each in (True, False)
    )
    torch.testing.assert_close(found, expected, atol=0, rtol=5e-3)
    is_exact = torch.allclose(found, expected, atol=0, rtol=5e-6)
    assert is_exact != (may_round and Target.host().multiplies_pairs)


@dataclass(frozen=True, kw_only=True)
class Scaled(DQN):
    tunable = (*DQN.tunable, "scale")
    scale: float = 1.0

    def loss(self, online, target, step):
        return super().loss(online, target, step).losses * self.scale


@dataclass(frozen=True, kw_only=True)
class ReadingGamma(DQN):
    def loss(self, online, target, step):
        return super().loss(online, target, step).losses * self.gamma


@pytest.mark.parametrize(
    ("agent", "tune"),
    [
        (ReadingGamma(**SMALL), {"gamma": 0.5}),
        (Scaled(**SMALL), {"lr": 0.01, "gamma": 0.5}),
        (Scaled(**SMALL), {"scale": 3.0}),
        (AGENTS["rmsprop"][0], {"lr": 0.003}),
    ],
)
def test_a_setting_that_changes_reaches_a_captured_update(agent, tune):
    is_captured, found = history(agent, VECTORS, True, tune=tune)
    assert is_captured
    torch.testing.assert_close(found, history(agent, VECTORS, False, tune=tune)[1], **CLOSE)


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_a_scheduler_of_torchs_keeps_stepping(kind):
    class Stepped(DQN):
        def make_optimizer(self, parameters, lr):
            optimizer = getattr(torch.optim, kind)(parameters, lr)
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.5)
            optimizer.register_step_post_hook(lambda *_: scheduler.step())
            return optimizer

    def run(is_accelerated):
        return history(Stepped(lr=0.03, **SMALL), VECTORS, is_accelerated, tune={"gamma": 0.9})

    with pytest.warns(RingrlWarning, match="update runs as plain PyTorch.*Python state"):
        is_captured, found = run(True)
    assert not is_captured
    torch.testing.assert_close(found, run(False)[1], **CLOSE)


def test_a_fault_in_the_compiler_leaves_the_weights_of_plain_pytorch(monkeypatch, uncached):
    monkeypatch.setitem(POINTWISE, "threshold_backward", lambda gradient, x, threshold: gradient)
    with pytest.warns(RingrlWarning, match="update runs as plain PyTorch.*other values"):
        is_captured, found = history(DQN(**SMALL), VECTORS, True)
    assert not is_captured
    torch.testing.assert_close(found, history(DQN(**SMALL), VECTORS, False)[1], atol=0, rtol=0)


def test_a_loss_that_reads_the_runs_progress_runs_eagerly():
    class Annealed(SAC):
        def loss(self, networks, features, step):
            return super().loss(networks, features, step).losses / (1 + networks.env_steps)

    with pytest.warns(RingrlWarning, match="changes.*env_steps"):
        assert not history(Annealed(**SMALL), TORQUES, True)[0]


def test_a_torch_that_cannot_be_traced_trains_plainly_and_says_so_once(monkeypatch):
    monkeypatch.delattr("torch.utils._python_dispatch.TorchDispatchMode")
    assert "TorchDispatchMode" in torch_internals.what_is_missing()
    with warnings.catch_warnings(record=True, action="always") as said:
        is_captured, found = history(*AGENTS["qrdqn"], True)
    assert (is_captured, ["not accelerated" in str(each.message) for each in said]) == (
        False,
        [True],
    )
    torch.testing.assert_close(found, history(*AGENTS["qrdqn"], False)[1])


def test_no_accelerate_trains_to_the_same_weights(ringrl):
    flags = (
        f"train --serial --algo {TESTS.parent}/examples/munchausen.py:Munchausen --steps 300 "
        "--learning-starts 100 --set hidden=16 --set epsilon=1 --set adam_eps=1e-3"
    )
    caches = [ringrl.folder / name for name in ("with", "without")]
    quick, plain = (
        ringrl(
            f"{flags} {more}", run_dir=f"{cache}-run", env={"XDG_CACHE_HOME": str(cache)}
        ).exits()
        for more, cache in zip(("", "--no-accelerate"), caches, strict=True)
    )
    assert [(cache / "ringrl/updates").exists() for cache in caches] == [True, False]
    assert quick.summary["updates"] == plain.summary["updates"] > 40
    torch.testing.assert_close(quick.policy, plain.policy)


def test_a_profiler_goes_on_through_the_capture():
    with cProfile.Profile() as profile:
        assert history(Scaled(**SMALL), VECTORS, True)[0]
    assert "executable_for" in {name for *_, name in pstats.Stats(profile).stats}
