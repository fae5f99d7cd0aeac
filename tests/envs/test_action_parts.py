"""Tests of composite actions: over 4,096 combinations, Dicts and Tuples, and mixed with a Box."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import ringrl as package
from ringrl import DQN, QRDQN, SAC, MuZero, Rainbow, RefusedError, RingrlError
from ringrl.agents.export import export_policy
from ringrl.agents.parts.action_parts import ActionParts
from ringrl.agents.parts.distributions import Hybrid
from ringrl.agents.parts.factories import example_inputs
from ringrl.core.action_masks import MaskReader
from ringrl.core.spaces import map_parts, pick
from ringrl.envs.gym import GymEnvironments
from ringrl.learner.replay_store import save_replay
from ringrl.storage.datasets.reading import read_rows
from ringrl.storage.datasets.writing import export_replay
from ringrl.storage.replay_file import open_replay

from marks import extended
from rigs import CPU, SMALL_RING, Ring, Scripted, Writer, bare

WIDE = MultiDiscrete([3, 5] * 4, start=[-1, 2] * 4)
HYBRID = Dict(force=Box(2, 6, (2,)), tool=Tuple([Discrete(3, start=1), MultiBinary(2)]))
MASKS = {
    "wide": tuple(np.arange(n) != 1 for n in [3, 5] * 4),
    "hybrid": {"tool": ([1, 0, 1], None)},
    "few": ([0, 1], ([1, 1, 0], [1, 0])),
    "boxes": None,
}
SPACES = {
    "wide": WIDE,
    "hybrid": HYBRID,
    "few": Tuple([Discrete(2), MultiDiscrete([3, 2])]),
    "boxes": Dict(a=Box(0, 1, (2,)), b=Box(-5, 5, (), int)),
}
SMALL = {"hidden": (8,)}


class Taking(Scripted):
    def __init__(self, name):
        super().__init__(observe=lambda t: [np.sin(t), np.cos(t)], actions=SPACES[name])
        self.info = {} if MASKS[name] is None else {"action_mask": MASKS[name]}

    def reset(self, **options):
        return super().reset(**options)[0], self.info

    def step(self, action):
        assert action in self.action_space
        return *super().step(action)[:4], self.info


def spec_of(name):
    return GymEnvironments(lambda: Taking(name), 1, None).spec


@pytest.mark.filterwarnings("ignore:.*Casting input x")
@pytest.mark.parametrize(
    ("name", "agent"),
    [
        ("wide", bare(DQN, epsilon=0.7, **SMALL)),
        ("wide", bare(QRDQN, epsilon=0.7, recurrent="gru", sequence_length=2, burn_in=1, **SMALL)),
        ("few", bare(DQN, epsilon=1, **SMALL)),
        *((name, bare(SAC, **SMALL)) for name in SPACES),
    ],
)
def test_actions_respect_their_masks_and_round_trip_through_the_ring(name, agent, tmp_path):
    taking = Taking(name)
    environments = GymEnvironments(lambda: taking, 1, None)
    env = replace(environments.spec, has_action_masks=bool(taking.info))
    ring = Ring(replace(SMALL_RING, block_bytes=1 << 16), env, agent.replay_spec(env))
    Writer(ring, environments=environments, policy=agent.make_policy(env, 0)).step(150).commit()
    ring.ledger.cut(1)
    batch = ring.everything()
    if taking.info:
        used = ActionParts(env).one_hot(ActionParts(env).choices(batch.actions[:, 0])).any(0)
        assert used.tolist() == environments.action_masks[0].tolist() != [True] * len(used)
    metrics = agent.make_trainer(env, CPU, torch.float32).update(batch).metrics
    assert all(value.isfinite() for value in metrics.values())

    save_replay(tmp_path / "replay", ring.ledger, env, ring.replay)
    for out in ["data.npz", *["data-v0"] * (name == "hybrid")]:
        with open_replay(tmp_path / "replay") as reader:
            export_replay(reader, tmp_path / out, lambda *_: None)
        chosen = np.concatenate([rows.records["action"] for rows in read_rows(tmp_path / out, env)])
        for found, taken in zip(env.env_actions(chosen[1:]), taking.taken, strict=True):
            for path, _ in env.action.leaves():
                np.testing.assert_allclose(pick(found, path), pick(taken, path), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "agent"), [extended("wide", bare(DQN, **SMALL)), ("hybrid", bare(SAC, **SMALL))]
)
def test_an_export_gives_the_environments_own_actions(name, agent, tmp_path):
    env = replace(spec_of(name), has_action_masks=True)
    policy = agent.make_policy(env, 0)
    export_policy(policy, env, example_inputs(env, 2), 0, tmp_path / "policy.pt2")
    masks = torch.from_numpy(MaskReader(env).read(MASKS[name])).repeat(5, 1)
    inputs = replace(example_inputs(env, 5), observations=torch.randn(5, 2), action_masks=masks)
    expected = env.env_actions(policy.act(replace(inputs, evaluation=True)).numpy())
    found = torch.export.load(tmp_path / "policy.pt2").module()(inputs.observations, masks)
    for path, _ in env.action.leaves():
        values = pick(map_parts(torch.Tensor.numpy, found), path)
        np.testing.assert_allclose(values, pick(expected, path), atol=1e-5, strict=True)


def test_the_best_option_of_each_part_is_the_best_of_all_combinations():
    network = bare(QRDQN, quantiles=3, **SMALL).make_network(spec_of("wide"))
    outputs = network.outputs(torch.randn(1, 2))
    everything = torch.cartesian_prod(*map(torch.arange, WIDE.nvec))
    q = network.parts.taken(outputs.expand(len(everything), -1, -1), everything).mean(1)
    assert network.parts.best(outputs.mean(2), None)[0].equal(everything[q.argmax()])


def test_the_gradient_of_a_choice_is_that_of_its_expected_value():
    torch.manual_seed(0)
    env = GymEnvironments(lambda: Scripted(actions=Discrete(3)), 1, None).spec
    logits, values = torch.tensor([0.5, 0, -1], requires_grad=True), torch.tensor([1.0, 3, 8])
    policy = Hybrid(logits.expand(200_000, 3), torch.randn_like, ActionParts(env), None)
    actions, _ = policy.sample()
    loss = policy.choice_loss(actions, values[actions], lambda other: values[other])
    (found,) = torch.autograd.grad(loss.mean(), logits)
    (expected,) = torch.autograd.grad(-logits.softmax(0) @ values, logits)
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)


def test_an_agent_or_mask_that_needs_every_combination_is_refused():
    for agent in (bare(Rainbow), bare(MuZero)):
        with pytest.raises(RefusedError, match="more than 4,096 combinations"):
            agent.make_policy(spec_of("wide"), 0)
    with pytest.raises(RefusedError, match=r"have a Box.*--algo sac"):
        bare(DQN).make_policy(spec_of("hybrid"), 0)
    with pytest.raises(RingrlError, match="is over combinations"):
        MaskReader(spec_of("wide")).read(np.ones(15**4, bool))
    with pytest.raises(RingrlError, match=r"no mask for action\['tool'\]"):
        MaskReader(spec_of("hybrid")).read(np.ones(7, bool))


@pytest.mark.extended
def test_the_example_finds_each_jobs_tool_and_force(ringrl):
    ringrl.example("hybrid_actions.py")
    policy = package.load_policy(ringrl.folder / "runs/workshop")
    for job in range(3):
        assert policy(job) == {"tool": job, "force": pytest.approx([job + 1], abs=0.3)}
