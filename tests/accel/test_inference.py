"""A compiled policy against the same policy in plain PyTorch."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

from ringrl import DQN, QRDQN, SAC, MuZero, Rainbow, RingrlWarning
from ringrl.accel.apply import accelerate, accelerate_policy
from ringrl.accel.capture import Inference
from ringrl.accel.compiler.pointwise import POINTWISE
from ringrl.agents.parts.factories import example_inputs
from ringrl.core.networks import WeightsLoader, load_weights, weights_of
from ringrl.core.spaces import Space, map_parts

from rigs import CPU, FRAMES, TORQUES, VECTORS, random_batch

SMALL = {"hidden": (16,), "channels": 8}
MASKED = replace(VECTORS, has_action_masks=True)
PARTS = {
    "grid": Space((5, 5, 3), "uint8"),
    "place": Space.discrete(3),
    "speed": VECTORS.observation,
}
NESTED = replace(VECTORS, observation=Space((), "", "Dict", parts=PARTS))
GREEDY = {"epsilon": 0.0, **SMALL}
POLICIES = {
    "images": (DQN(layer_norm=True, **GREEDY), FRAMES),
    "parts": (DQN(normalize_observations=True, **GREEDY), NESTED),
    "masks": (QRDQN(**GREEDY), MASKED),
    "noisy": (Rainbow(**SMALL), VECTORS),
    "lstm": (DQN(recurrent="lstm", **GREEDY), VECTORS),
    "sac": (SAC(random_steps=0, normalize_observations=True, **SMALL), TORQUES),
    "sac with choices": (SAC(random_steps=0, recurrent="gru", **SMALL), MASKED),
    "muzero": (MuZero(simulations=4, support=3, search="gumbel", **SMALL), VECTORS),
}


def play(agent, env, is_accelerated, load=lambda network, new: WeightsLoader(network).load(new)):
    """Returns the policy and its outputs, given new observations and weights at every step."""
    torch.manual_seed(0)
    policy, results = agent.make_policy(env, seed=0), []
    policy.network.eval()
    trained = copy.deepcopy(policy.network)
    if is_accelerated:
        accelerate_policy(policy)
    for step in range(12):
        for tensor in filter(torch.is_floating_point, trained.state_dict().values()):
            tensor.mul_(1 + 0.2 * torch.rand_like(tensor)).add_(0.02 * torch.rand_like(tensor))
        load(policy.network, weights_of(trained))
        inputs = example_inputs(env, 5)
        map_parts(lambda part: part.random_(3), inputs.observations)
        if env.has_action_masks:
            inputs.action_masks[:, step % 3] = False
        size = getattr(policy, "recurrent_state_size", 0)
        inputs = replace(inputs, evaluation=step % 2, state=torch.rand(5, size) if size else None)
        with torch.no_grad():
            results.append(copy.deepcopy(policy.act(inputs)))
            if hasattr(policy, "values"):
                results.append(policy.values(inputs).clone())
    return policy, results


def is_compiled(owner):
    methods = [getattr(owner, name) for name in owner.captured_inference]
    return all(
        isinstance(method, Inference) and all(each.replay for each, *_ in method.forms.values())
        for method in methods
    )


@pytest.mark.parametrize("name", POLICIES)
def test_a_compiled_policy_acts_as_the_plain_one(name):
    policy, found = play(*POLICIES[name], True)
    assert is_compiled(policy)
    torch.testing.assert_close(found, play(*POLICIES[name], False)[1], atol=1e-4, rtol=1e-4)


class Branching(nn.Linear):
    def __init__(self):
        super().__init__(4, 8)

    def forward(self, inputs):
        return super().forward(inputs) * (1 if inputs[0, 0] else -1)


class Replacing(nn.Linear):
    """Keeps a copy of its weights, which loading makes anew."""

    def __init__(self):
        super().__init__(4, 8)
        self.kept = self.weight.detach().T.clone()

    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        self.kept = self.weight.detach().T.clone()

    def forward(self, inputs):
        return inputs @ self.kept


def test_a_fault_in_the_compiler_leaves_the_actions_of_the_plain_policy(monkeypatch, uncached):
    monkeypatch.setitem(POINTWISE, "relu", lambda x: x)
    with pytest.warns(RingrlWarning, match="policy runs as plain PyTorch.*other values"):
        _, found = play(DQN(**GREEDY), VECTORS, True)
    torch.testing.assert_close(found, play(DQN(**GREEDY), VECTORS, False)[1], atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:The policy runs as plain PyTorch.*tensor's values")
@pytest.mark.parametrize(
    "settings",
    [
        {"encoder": f"{__name__}:Branching"},
        {"encoder": f"{__name__}:Replacing"},
        {"graph": "false"},
    ],
)
def test_a_policy_stays_plain_where_a_replay_might_be_wrong_or_is_not_wanted(settings):
    agent = DQN(**GREEDY, **settings)
    policy, found = play(agent, VECTORS, True, load_weights)
    assert not is_compiled(policy)
    torch.testing.assert_close(found, play(agent, VECTORS, False, load_weights)[1], atol=0, rtol=0)


def test_reanalysis_is_compiled_and_follows_the_target_network():
    agent = MuZero(
        reanalyse=0.5,
        target_every=2,
        unroll=2,
        support=3,
        search="gumbel",
        lr=0.01,
        adam_eps=1e-3,
        **SMALL,
    )

    def policies(is_accelerated):
        torch.manual_seed(0)
        trainer, batch = (
            agent.make_trainer(VECTORS, CPU, torch.float32),
            random_batch(agent, VECTORS, 8),
        )
        if is_accelerated:
            accelerate(trainer)
        for _ in range(8):
            trainer.update(batch)
        assert is_compiled(trainer) == is_accelerated
        return batch.extras["search_policy"]

    torch.testing.assert_close(policies(True), policies(False), atol=1e-3, rtol=0)
