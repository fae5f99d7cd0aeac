"""An accelerated agent against the same agent in plain PyTorch."""

import copy
import cProfile
import itertools
import pstats
import random
import time
import warnings
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn

from ringrl import DQN, QRDQN, SAC, MuZero, Rainbow, RingrlWarning
from ringrl.accel import torch_internals
from ringrl.accel.apply import accelerate
from ringrl.accel.compiler.schedule import Target
from ringrl.accel.trace import Trace

from rigs import CPU, FRAMES, TORQUES, VECTORS, random_batch
from runs import TESTS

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
    return bool(captured and captured.replay), (results, trainer.state_dict())


@pytest.mark.parametrize("name", AGENTS)
def test_acceleration_changes_nothing_in_an_update(name):
    is_captured, found = history(*AGENTS[name], True)
    assert is_captured
    torch.testing.assert_close(found, history(*AGENTS[name], False)[1], **CLOSE)


def test_bf16_differs_only_by_its_rounding():
    found, expected = (history(*AGENTS["dqn"], each, torch.bfloat16) for each in (True, False))
    assert found[0]
    torch.testing.assert_close(found[1][0], expected[1][0], atol=0.02, rtol=0.02)


@pytest.mark.parametrize("may_round", [False, True])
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


@pytest.mark.parametrize(
    ("agent", "tune"),
    [
        (Scaled(**SMALL), {"lr": 0.01, "gamma": 0.5}),
        (Scaled(**SMALL), {"scale": 3.0}),
        (AGENTS["rmsprop"][0], {"lr": 0.003}),
    ],
)
def test_a_setting_that_changes_reaches_a_captured_update(agent, tune):
    is_captured, found = history(agent, VECTORS, True, tune=tune)
    assert is_captured
    torch.testing.assert_close(found, history(agent, VECTORS, False, tune=tune)[1], **CLOSE)


calls = 0


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.seen, self.mean, self.table = 0, [], torch.zeros(()), np.zeros(1)
        self.rng, self.count = np.random.default_rng(0), itertools.count()

    def forward(self, x):
        return x * self.factor(x)


def counts_in_an_attribute(self, x):
    self.calls += 1
    return 1 if self.calls < 20 else 2


def counts_in_a_global(self, x):
    global calls
    calls += 1
    return 1 if calls < 1000 else 2


def grows_a_list(self, x):
    self.seen.append(None)
    return 1 if len(self.seen) < 20 else 2


def changes_an_array(self, x):
    self.table += 1
    return 1 if self.table < 20 else 2


def keeps_a_new_tensor(self, x):
    self.mean = self.mean * 0.9 + x.detach().mean()
    return self.mean


FACTORS = {
    "tolist": lambda self, x: max(x[0].tolist()),
    "numpy": lambda self, x: float(x.detach().numpy().max() < 9),
    "depends on a tensor's values": lambda self, x: 1 if x.sum() > 0 else -1,
    r"values \(aten.index": lambda self, x: x[x > 0].sum(),
    "from numpy": lambda self, x: torch.from_numpy(self.table).float(),
    "self.rng": lambda self, x: 1 if self.rng.uniform() < 0.99 else 2,
    "`random.random": lambda self, x: 1 if random.random() < 0.99 else 2,
    "np.random.rand": lambda self, x: 1 if np.random.rand() < 0.99 else 2,
    "time.time": lambda self, x: 1 if time.time() else 2,
    "self.count": lambda self, x: 1 if next(self.count) < 20 else 2,
    "self.calls": counts_in_an_attribute,
    "`calls": counts_in_a_global,
    "self.seen": grows_a_list,
    "self.table": changes_an_array,
    "does not do the same": keeps_a_new_tensor,
}


@pytest.mark.parametrize("words", FACTORS)
@pytest.mark.filterwarnings("ignore:The encoder changes mean")
def test_an_update_that_needs_python_runs_eagerly_and_says_why(words, monkeypatch):
    monkeypatch.setattr(Stateful, "factor", FACTORS[words], raising=False)
    agent = DQN(encoder=f"{__name__}:Stateful", **SMALL)
    with pytest.warns(RingrlWarning, match=f"plain PyTorch.*{words}"):
        is_captured, found = history(agent, VECTORS, True)
    assert not is_captured
    torch.testing.assert_close(found, history(agent, VECTORS, False)[1], atol=0, rtol=0)


def test_a_loss_that_reads_the_runs_progress_runs_eagerly():
    class Annealed(SAC):
        def loss(self, networks, features, step):
            return super().loss(networks, features, step).losses / (1 + networks.env_steps)

    with pytest.warns(RingrlWarning, match="networks.env_steps"):
        assert not history(Annealed(**SMALL), TORQUES, True)[0]


@pytest.mark.parametrize("name", ["dqn", "qrdqn", "rainbow", "sac", "muzero"])
def test_nothing_keeps_an_update_from_a_cuda_graph(name, monkeypatch):
    """On the meta device, a tensor from the CPU or a look at a value is an error, as in a graph."""
    (agent, env), meta = AGENTS[name], torch.device("meta")
    monkeypatch.setattr("ringrl.agents.optimizers.adamw", lambda **_: None)  # it has no meta kernel
    trainer, batch = (
        agent.make_trainer(env, meta, torch.float32),
        random_batch(agent, env, 8, 0, meta),
    )
    traces = [Trace(lambda: trainer.learn(batch)) for _ in range(2)]
    assert [trace.obstacle for trace in traces] == [None, None]
    assert traces[0].calls == traces[1].calls
    assert traces[0].value.priorities.device == meta
    scale = torch.tensor(2.0)
    assert "from the CPU" in Trace(lambda: batch.rewards * scale).obstacle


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
