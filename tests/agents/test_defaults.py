"""What each kind of space gets by default, and the ingredients of SAC's."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from ringrl import DQN, SAC, parts
from ringrl.agents.parts.cnn import SmallCnn
from ringrl.agents.parts.factories import example_inputs
from ringrl.agents.registry import find_algorithm
from ringrl.core.errors import RefusedError
from ringrl.core.spaces import Space

from rigs import CPU, FRAMES, TORQUES, VECTORS, bare, random_batch


@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ((10, 10, 4), "bool", (4, 10, 10, True)),
        ((10, 10, 10), "bool", (10, 10, 10, True)),
        ((7, 7, 20), "uint8", (20, 7, 7, True)),
        ((6, 7, 2), "int8", (2, 6, 7, True)),
        ((12, 8, 8), "float32", (12, 8, 8, False)),
        ((3, 32, 24), "uint8", (3, 32, 24, False)),
        ((9, 9), "int64", (1, 9, 9, False)),
        ((30, 5), "float32", None),  # a window of prices
        ((3, 3), "int8", None),
        ((100, 6, 2), "float32", None),
        ((84, 84), "uint8", None),
        ((50,), "uint8", None),
    ],
)
def test_a_small_image_gets_a_small_cnn(shape, dtype, layout):
    env = replace(VECTORS, observation=Space(shape, dtype), frame_stack=2)
    assert env.observation.grid_layout == layout
    network = DQN.defaults_for(env).make_policy(env, 0).network
    assert network.description.startswith("small CNN") == bool(layout)
    assert network(example_inputs(env, 3).observations).shape == (3, env.action_count)


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_small_cnn_sees_each_frames_channels_as_planes(channels_last):
    planes = torch.randn(3, 2, 4, 6, 6)
    layout = Space((6, 6, 4) if channels_last else (4, 6, 6), "float32").grid_layout
    cnn = SmallCnn(layout, 2, bare(DQN, channels=5))
    expected = cnn.layers[0](planes.flatten(1, 2)).relu().permute(0, 2, 3, 1).flatten(1)
    torch.testing.assert_close(cnn(planes.movedim(2, 4) if channels_last else planes), expected)


@pytest.mark.parametrize(
    ("env", "chosen", "observations", "rewards"),
    [
        (VECTORS, {}, True, True),
        (replace(FRAMES, is_atari=True), {}, False, True),
        (replace(FRAMES, is_atari=True), {"preset": "paper"}, False, False),
        (replace(VECTORS, observation=Space.discrete(5)), {}, False, True),
        (VECTORS, {"encoder": "torch.nn:Flatten"}, False, True),
        (VECTORS, {"encoder": "torch.nn:Flatten", "normalize_observations": True}, True, True),
    ],
)
def test_normalisation_follows_the_kind_of_task(env, chosen, observations, rewards):
    agent = find_algorithm("dqn", chosen, env)
    assert (agent.normalize_observations, agent.normalize_rewards) == (observations, rewards)


@pytest.mark.parametrize(
    ("algo", "env"),
    [("dqn", VECTORS), ("rainbow", VECTORS), ("sac", TORQUES), ("muzero", VECTORS)],
)
def test_units_need_no_flag(algo, env):
    def losses(offset, unit):
        torch.manual_seed(0)
        agent = find_algorithm(algo, {"hidden": (8,)}, env)
        trainer, batch = agent.make_trainer(env, CPU, torch.float32), random_batch(agent, env, 16)
        batch.frames.copy_(batch.frames.mul(16).round() / 16 + offset), batch.rewards.mul_(unit)
        batch.frames[..., 0] = 500 * offset  # a sensor that is stuck
        return [trainer.update(batch).metrics for _ in range(3)]

    for unit in (1000, 0.001):
        torch.testing.assert_close(losses(1000, unit), losses(0, 1), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("algo", ["dqn", "qrdqn", "rainbow"])
def test_a_policys_network_gives_values_in_the_rewards_own_units(algo):
    agent = find_algorithm(algo, {"noisy": False, "advantage_learning": 0}, VECTORS)
    network, inputs = agent.make_network(VECTORS), torch.randn(3, 4)
    network.normalizer.reward_scale.observe(torch.tensor([50.0]))
    in_a_loss = parts.QValues(network, random_batch(agent, VECTORS, 3).transitions(1))
    torch.testing.assert_close(network(inputs), 50 * in_a_loss(inputs), atol=1e-3, rtol=1e-4)
    if algo == "rainbow":
        torch.testing.assert_close(network.support, 50 * in_a_loss.support)
    else:
        torch.testing.assert_close(network.outputs(inputs), 50 * in_a_loss.outputs(inputs))


def test_batch_norm_sees_both_kinds_of_pair_or_else_its_running_statistics():
    sac = bare(SAC, hidden=(8,), batch_norm=True, layer_norm=False)
    critics = parts.Critics(sac, sac.make_network(TORQUES), batch_norm=True)
    stored, drawn = ((torch.randn(6, 4) + shift, torch.randn(6, 2)) for shift in (0, 3))
    both = torch.cat([torch.cat(stored, 1), torch.cat(drawn, 1)])
    expected = torch.minimum(*(twin.train()(both)[:6, 0] for twin in critics.twins))
    torch.testing.assert_close(critics.lesser(*stored, beside=drawn).mean, expected)
    alone = critics(*(part[:1] for part in stored))
    torch.testing.assert_close(alone, critics(*stored)[:1])


def test_a_categorical_target_has_the_plain_targets_mean():
    torch.manual_seed(0)
    sac = bare(SAC, hidden=(8,))
    critics = parts.Critics(sac, sac.make_network(TORQUES), atoms=64)
    rewards, discounts, bonus = torch.rand(3, 32)
    following = critics.lesser(torch.randn(32, 4), torch.randn(32, 2))
    expected = rewards + discounts * (following.mean - bonus)
    for targets in (rewards + discounts * (following - bonus), parts.Returns(expected)):
        torch.testing.assert_close(targets.mean, expected)
        on_atoms = targets.on(critics.support) @ critics.support
        torch.testing.assert_close(on_atoms, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("atoms", [0, 64])
def test_any_critic_learns_a_plain_target(atoms):
    torch.manual_seed(0)
    sac = SAC(hidden=(32,)).with_preset(TORQUES)
    critics = parts.Critics(sac, sac.make_network(TORQUES), atoms)
    pairs, targets = (torch.randn(4, 4), torch.randn(4, 2)), torch.tensor([-3.0, 0, 0.5, 2])
    optimizer = torch.optim.Adam(critics.parameters(), 0.02)
    for _ in range(400):
        optimizer.zero_grad()
        critics.loss(*pairs, targets).losses.mean().backward()
        optimizer.step()
    torch.testing.assert_close(critics(*pairs), targets[:, None].expand(-1, 2), atol=0.05, rtol=0)


def test_rows_keep_their_length_and_one_sample_is_refused():
    sac = bare(SAC, hidden=(8,), lr=0.1, batch_norm=True, layer_norm=False)
    trainer = sac.make_trainer(TORQUES, CPU, torch.float32)
    before = trainer.critics.twins[0][-1].weight.clone()
    trainer.update(random_batch(sac, TORQUES, 8))
    for layer in [*trainer.critics.modules(), *trainer.acting_network.modules()]:
        if isinstance(layer, nn.Linear):
            torch.testing.assert_close(layer.weight.norm(dim=1), torch.ones(layer.out_features))
    assert not torch.allclose(before, trainer.critics.twins[0][-1].weight, atol=0.01)
    with pytest.raises(RefusedError, match="batch_norm=false"):
        trainer.update(random_batch(sac, TORQUES, 1))


def test_final_observations_do_not_move_the_policys_batch_statistics():
    sac = bare(SAC, hidden=(8,), batch_norm=True, policy_batch_norm=True)
    trainer = sac.make_trainer(TORQUES, CPU, torch.float32)
    batch = random_batch(trainer.agent, TORQUES, 8)
    batch.frames[:, 1:] = 1e6
    trainer.update(batch)
    norm = trainer.acting_network.head[1]
    assert norm.num_batches_tracked == 1
    assert 0 < norm.running_mean.abs().max() < 1


@pytest.mark.parametrize("chance", [0, 0.75])
def test_each_environment_repeats_its_noise_on_its_own(chance):
    policy = SAC(hidden=(8,), noise_repeat=chance, random_steps=0).make_policy(TORQUES, 0)
    policy.network.eval()
    inputs = replace(example_inputs(TORQUES, 4000), evaluation=False)
    first, second = policy.act(inputs), policy.act(inputs)
    assert (first == second).float().mean().item() == pytest.approx(chance, abs=0.02)
    assert second.std().item() == pytest.approx(first.std().item(), rel=0.05)
    assert len(policy.act(replace(example_inputs(TORQUES, 3), evaluation=False))) == 3


@pytest.mark.parametrize("data", ["prefill", "dataset", "demonstrations"])
def test_data_from_a_file_is_sampled_evenly(data):
    assert find_algorithm("sac", {}, TORQUES).replay_spec(TORQUES).recency > 1
    assert find_algorithm("sac", {}, TORQUES, [data]).replay_spec(TORQUES).recency == 1


@pytest.mark.parametrize(("numbers", "expected"), [(1, (1000, 1)), (3, (3000, 1)), (17, (5000, 3))])
def test_a_body_with_more_joints_gets_more_random_steps_and_longer_returns(numbers, expected):
    env = replace(TORQUES, action=Space((numbers,), "float32", "Box", (-1,), (1,)))
    sac = find_algorithm("sac", {}, env)
    assert (sac.random_steps, sac.n_step) == expected


def test_many_joints_with_only_costs_get_the_settings_of_a_small_regulator():
    action = Space((17,), "float32", "Box", (-1,), (1,))
    body = replace(TORQUES, observation=Space((40,), "float32"), action=action)
    small, large = (find_algorithm("sac", {}, env, ["costs"]) for env in (TORQUES, body))
    assert replace(large, hidden=small.hidden, random_steps=small.random_steps) == small
    assert find_algorithm("sac", {}, body).batch_norm


@pytest.mark.parametrize("kind", ["prefill", "dataset", "demonstrations", "real_time"])
@pytest.mark.parametrize("observation", [TORQUES.observation, FRAMES.observation])
def test_returns_are_cut_wherever_the_data_may_come_from_another_policy(kind, observation):
    action = Space((17,), "float32", "Box", (-1,), (1,))
    env = replace(TORQUES, observation=observation, action=action)
    assert not find_algorithm("sac", {}, env, ["gains"]).cut_returns
    assert find_algorithm("sac", {}, env, ["gains", kind]).cut_returns
    assert find_algorithm("sac", {}, env, ["gains", kind]).n_step == (3 if kind == "prefill" else 1)
