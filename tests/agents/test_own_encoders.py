"""A user's module is the same function in the learner, in its targets and in the actors."""

import copy
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from ringrl import DQN, SAC, MuZero, RingrlError
from ringrl.core.errors import RingrlWarning
from ringrl.core.networks import WeightsLoader, weights_of
from ringrl.learner.publisher import Publisher

from rigs import CPU, TORQUES, VECTORS, bare, random_batch

pytestmark = pytest.mark.filterwarnings("error::ringrl.core.errors.RingrlWarning")
AGENTS = [(DQN, VECTORS), (SAC, TORQUES), (MuZero, VECTORS)]
INPUTS = torch.linspace(-1, 1, 20).view(5, 4)


@pytest.fixture
def refer(monkeypatch):
    def reference(factory):
        monkeypatch.setattr(sys, "encoder_under_test", factory, raising=False)
        return "sys:encoder_under_test"

    return reference


def trained(agent, env=VECTORS):
    """A trainer after some updates, and a policy with its weights, as if from two processes."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(1)
    trainer = agent.make_trainer(env, CPU, torch.float32)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(2)
    policy = agent.make_policy(env, 2)
    policy.network.eval()
    for seed in range(3):
        trainer.update(random_batch(agent, env, 8, seed))
    WeightsLoader(policy.network).load(weights_of(trainer.acting_network))
    return trainer, policy


def own_parts(*networks):
    return [part.own for network in networks for part in network.modules() if hasattr(part, "own")]


@pytest.mark.parametrize("tau", [1.0, 0.3])
@pytest.mark.parametrize(("kind", "env"), AGENTS)
def test_a_frozen_part_stays_frozen_and_its_makers_object_is_untouched(kind, env, tau, refer):
    backbone = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.5))
    backbone[1].running_var.fill_(4)
    whole = nn.Sequential(backbone.requires_grad_(False).eval(), nn.Linear(6, 6), nn.BatchNorm1d(6))
    before, expected = copy.deepcopy(whole.state_dict()), backbone(INPUTS)

    agent = bare(kind, encoder=refer(lambda: whole), tau=tau, target_every=2, weight_decay=0.1)
    trainer, policy = trained(agent, env)
    trainer.train(), policy.network.train()
    parts = own_parts(trainer, policy.network)
    assert len(set(parts) - {whole}) == 3
    for own in parts:
        assert torch.equal(own[0](INPUTS), expected)
        assert not torch.equal(own[1].weight, whole[1].weight)
        assert own[2].num_batches_tracked > 0
    torch.testing.assert_close(whole.state_dict(), before, rtol=0, atol=0)
    assert whole[1].weight.requires_grad


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize(("kind", "env"), AGENTS)
def test_a_torchscript_module_trains_as_the_module_that_it_was_made_from(kind, env, refer):
    def plain():
        frozen = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.5)).requires_grad_(False).eval()
        return nn.Sequential(frozen, nn.Linear(6, 6), nn.BatchNorm1d(6))

    expected, found = (
        [each.state_dict() for each in (trainer, policy.network)]
        for factory in (plain, lambda: torch.jit.script(plain()))
        for trainer, policy in [trained(bare(kind, encoder=refer(factory), tau=0.5), env)]
    )
    torch.testing.assert_close(found, expected)


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("first", torch.randn(4, 4), persistent=False)
        self.second, self.third = torch.randn(4, 4), np.random.randn(4, 4).astype("float32")
        self.gain, self.unregistered = random.random(), [nn.Linear(4, 4)]
        self.lazy, self.learnt = nn.LazyLinear(3), nn.Linear(3, 3)

    def forward(self, inputs):
        projected = inputs @ self.first @ self.second @ torch.from_numpy(self.third)
        return self.learnt(self.lazy(self.unregistered[0](projected) * self.gain))


def test_what_a_module_draws_outside_its_weights_is_the_same_everywhere(refer):
    agent = bare(DQN, encoder=refer(Projection))
    trainer, policy = trained(agent)
    assert torch.equal(policy.network(INPUTS), trainer.acting_network(INPUTS))
    one, other = own_parts(*(agent.make_policy(VECTORS, 0).network for _ in range(2)))
    assert not torch.equal(one.learnt.weight, other.learnt.weight)


class Unseeded(nn.Flatten):
    def __init__(self):
        super().__init__()
        self.shift = torch.tensor(np.random.default_rng().random())


class RunningMean(nn.Module):
    def __init__(self, persistent=False):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4), persistent)

    def forward(self, inputs):
        if self.training:
            self.mean.lerp_(inputs.mean(0), 0.1)
        self.latest = inputs.detach()
        return inputs - self.mean


class Cached(nn.Flatten):
    def __init__(self):
        super().__init__()
        self.register_buffer("ones", None, persistent=False)

    def forward(self, inputs):
        self.ones = torch.ones(1 + self.training, 4)
        return inputs * self.ones[0]


class Counted(nn.Flatten):
    def get_extra_state(self):
        return {"calls": 0}

    def set_extra_state(self, state):
        assert state == {"calls": 0}


@pytest.mark.parametrize(
    ("factory", "words"),
    [
        (lambda: nn.Sequential(Unseeded()), "a different 0.shift"),
        (RunningMean, "changes .*mean as it runs"),
        (Counted, "own._extra_state is a dict"),
        (lambda: nn.Linear(4, 4).bfloat16(), "weight is trained in torch.bfloat16"),
    ],
)
def test_what_cannot_be_the_same_everywhere_is_named(factory, words, refer):
    with pytest.warns(RingrlWarning, match=words):
        trained(bare(DQN, encoder=refer(factory)))


@pytest.mark.parametrize(
    "factory",
    [
        Cached,
        lambda: RunningMean(persistent=True),
        lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
        lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
        lambda: torch.jit.trace(nn.Linear(4, 4), INPUTS),
        lambda: torch.jit.freeze(torch.jit.script(nn.Flatten().eval())),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        lambda: nn.Linear(4, 4).double(),
        lambda: nn.Linear(4, 4).bfloat16().requires_grad_(False),
        lambda: nn.Linear(4, 4).half().requires_grad_(False),
    ],
)
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_state_that_travels_gives_no_warning(factory, refer):
    trainer, policy = trained(bare(DQN, encoder=refer(factory), tau=0.5))
    assert torch.equal(policy.network(INPUTS), trainer.acting_network.eval()(INPUTS))


def test_an_annotation_that_only_a_type_checker_knows_is_no_error(refer):
    def factory(space: "OnlyForTyping") -> "AlsoUnknown":  # noqa: F821
        return nn.Linear(space.shape[0], 7)

    assert bare(DQN, encoder=refer(factory)).make_policy(VECTORS, 0).network.head.in_features == 7


@pytest.mark.parametrize(("name", "value"), [("weight", torch.inf), ("mask", torch.nan)])
def test_an_infinite_buffer_is_no_divergence(name, value):
    network, published = nn.BatchNorm1d(2), []
    network.register_buffer("mask", torch.tensor([0, -torch.inf]))
    writer = SimpleNamespace(publish=lambda weights, *_: published.append(weights), frozen_names=())
    publisher = Publisher(writer, network)
    publisher.publish(0.0, 0, 0)
    assert published[0]["mask"].tolist() == [0, -np.inf]
    network.state_dict()[name][0] = value
    with pytest.raises(RingrlError, match=f"{name} holds NaN or infinity"):
        publisher.publish(0.0, 0, 0)
