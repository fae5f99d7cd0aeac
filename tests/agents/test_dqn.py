import copy
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from ringrl.agents.dqn import DQN
from ringrl.agents.parts.cnn import NatureCnn
from ringrl.agents.parts.dense import NoisyLinear
from ringrl.agents.parts.exploration import RandomActions
from ringrl.agents.parts.factories import example_inputs
from ringrl.agents.parts.optimizers import AdamW, CenteredRMSprop, descend
from ringrl.agents.rainbow import Rainbow
from ringrl.agents.registry import find_algorithm
from ringrl.core.errors import RefusedError
from ringrl.core.networks import WeightsLoader, weights_of
from ringrl.core.spaces import Space
from ringrl.learner.sampler import Sample
from ringrl.learner.staging import Staging

from counting import length_of, reward_at, starts_in
from rigs import CPU, FRAMES, VECTORS, Ring, Writer, bare


def test_n_step_returns_stop_at_termination_and_bootstrap_at_truncation():
    ring = Ring(history=2, lookahead=3)
    Writer(ring).step(150).commit()
    batch = ring.everything()
    made = batch.transitions(0.5)
    returns, discounts, after = made.rewards, made.discounts, made.next_observations
    clipped = batch.transitions(0.5, clip_rewards=True).rewards
    for i, (identity, episode, step) in enumerate(starts_in(batch)):
        length = length_of(identity, episode)
        n = min(3, length - step)
        rewards = [reward_at(step + k + 1, int(batch.actions[i, k])) for k in range(n)]
        assert returns[i] == sum(0.5**k * reward for k, reward in enumerate(rewards))
        assert clipped[i] == sum(0.5**k for k in range(n))
        assert discounts[i] == (0 if step + n == length and episode % 2 == 0 else 0.5**n)
        assert after[i, :, 2].tolist() == [step + n - 1, step + n]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((84, 84), "uint8"),
        ((45, 38), "uint8"),
        ((40, 43, 3), "uint8"),
        ((3, 41, 48), "uint8"),
        ((36, 36, 2), "float32"),
    ],
)
def test_the_cnn_equals_the_plain_nature_network(shape, dtype):
    torch.manual_seed(0)
    spec = Space(shape, dtype)
    layout, cnn = spec.image_layout, NatureCnn(spec, 2, bare(DQN, channels=8), (16,))
    stacks = torch.randint(256, (3, 5, *shape)).to(getattr(torch, dtype))[:, 1:3]

    weight = cnn.first.weight.detach()
    brightness = weight.mean((1, 2, 3), keepdim=True)
    weight = (
        cnn.first.CONTRAST_GAIN * (weight - brightness) + cnn.first.BRIGHTNESS_GAIN * brightness
    )
    if layout.channels_last:  # [out, frame, y, x, channel, patch row, patch column]
        weight = weight.reshape(8, 2, 4, 4, layout.channels, 2, 2).permute(0, 1, 4, 5, 2, 6, 3)
        planes = stacks.movedim(-1, 2)
    else:
        weight = weight.reshape(8, 2, layout.channels, 4, 4, 2, 2).permute(0, 1, 2, 5, 3, 6, 4)
        planes = stacks
    images = planes.reshape(3, -1, layout.height, layout.width) / (255 if dtype == "uint8" else 1)
    maps = nn.functional.conv2d(images, weight.reshape(8, -1, 8, 8), cnn.first.bias, stride=4)
    for layer in cnn.later.values():
        maps = layer(maps.relu())
    expected = cnn.dense(maps.relu().permute(0, 2, 3, 1).flatten(1))
    torch.testing.assert_close(cnn(stacks), expected, rtol=1e-3, atol=1e-4 * expected.max().item())


def test_the_background_is_learnt_in_training_only_and_hides_what_stands_still():
    def trained_on(still):
        torch.manual_seed(0)
        agent = bare(DQN, channels=4, subtract_background=True)
        cnn, moving = NatureCnn(Space((40, 40), "uint8"), 2, agent, (8,)), torch.randint(99, shape)
        stacks = (moving + still).byte()
        for stack in stacks.split(1):
            cnn(stack)
        return cnn.eval(), stacks

    shape = 6, 2, 40, 40
    (plain, stacks), (other, shifted) = trained_on(0), trained_on(torch.randint(150, shape[2:]))
    for _ in range(2):
        torch.testing.assert_close(other(shifted), plain(stacks), atol=1e-4, rtol=0)
        torch.testing.assert_close(plain.first.background.mean.mean(), stacks.float().mean())
    assert plain(stacks).std(0).max() > 0.01


@pytest.mark.parametrize("shape", [(40, 40), (40, 44, 3), (3, 44, 48)])
def test_training_moves_each_stack_as_a_whole_and_leaves_the_background_out(shape):
    torch.manual_seed(0)
    space, agent = Space(shape, "uint8"), bare(DQN, channels=2, subtract_background=True)
    layer = NatureCnn(space, 2, agent, (8,), shift=1).first
    stacks = torch.randint(256, (60, 2, *shape)).byte()
    layer(stacks)  # The first stack becomes the background.
    layer.background.count.fill_(2**40)  # so that it stays as it is
    found, moving = layer(stacks), (stacks.float() - stacks[:1]).numpy()
    assert not layer(stacks[:1].expand_as(stacks)).any()

    def moved(down, across):
        axes, images = ((-3, -2) if space.image_layout.channels_last else (-2, -1)), moving
        for axis, move in zip(axes, (down, across), strict=True):
            images = images.take(np.arange(images.shape[axis]) + move, axis, mode="clip")
        return torch.from_numpy(images)

    layer.eval().background.mean.zero_()
    each = torch.stack([layer(moved(*move)) for move in itertools.product((-1, 0, 1), repeat=2)])
    matches = (each - found).abs().flatten(2).amax(2) < 1e-4
    assert matches[:, 1:].sum(0).eq(1).all()
    assert matches[:, 1:].any(1).all()


def test_a_users_encoder_gets_shifts_only_in_training_and_only_if_asked():
    def moves(**settings):
        settings["encoder"] = "torch.nn:Flatten"
        network = find_algorithm("dqn", settings, game).make_network(game)
        seen = [network.train(mode).features(dots).argmax(1) for mode in (True, False)]
        return [set((places - (40 * 84 + 40)).tolist()) for places in seen]

    torch.manual_seed(0)
    game = replace(FRAMES, observation=Space((84, 84), "uint8", "Box", (0,), (255,)), is_atari=True)
    dots = torch.zeros(60, 4, 84, 84, dtype=torch.uint8)
    dots[:, 0, 40, 40] = 255
    assert moves() == [{0}, {0}]
    assert moves(shift=1) == [{-85, -84, -83, -1, 0, 1, 83, 84, 85}, {0}]


@pytest.mark.parametrize(("shape", "step"), [((84, 84), 8), ((14, 14, 2), 1)])
def test_pooled_features_are_the_same_wherever_a_pattern_is(shape, step):
    env = replace(VECTORS, observation=Space(shape, "uint8"))
    encoder = bare(DQN, channels=4, global_pool=True).make_network(env).encoder
    encoder.dense = nn.Identity()
    images, middle = torch.zeros(3, *shape, dtype=torch.uint8), shape[0] // 2 - 2
    images[0, middle, middle] = images[1, middle + step, middle] = 255
    flat, pooled = encoder(images).tensor_split([-8], 1)
    torch.testing.assert_close(pooled[0], pooled[1])
    assert not torch.allclose(pooled[0], pooled[2])
    assert not torch.allclose(flat[0], flat[1])


@pytest.mark.parametrize(("max_grad_norm", "weight_decay"), [(0, 0), (0.1, 0), (0, 0.3)])
def test_fused_adam_equals_torchs_plain_one(max_grad_norm, weight_decay):
    torch.manual_seed(0)
    ours = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    theirs = copy.deepcopy(ours)
    fused = AdamW(ours.parameters(), lr=0.01, eps=1e-4, weight_decay=weight_decay)
    plain = torch.optim.AdamW(
        theirs.parameters(), lr=0.01, eps=1e-4, weight_decay=weight_decay, foreach=False
    )
    for images in torch.randn(10, 2, 3, 5, 5):
        descend(ours(images).square().mean(), [fused], max_grad_norm)
        plain.zero_grad()
        theirs(images).square().mean().backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), max_grad_norm or np.inf)
        plain.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_the_papers_rmsprop_equals_torchs_but_for_the_place_of_its_epsilon():
    torch.manual_seed(0)
    ours = nn.Linear(3, 2)
    theirs, papers = copy.deepcopy(ours), CenteredRMSprop(ours.parameters(), lr=0.01)
    plain = torch.optim.RMSprop(theirs.parameters(), lr=0.01, alpha=0.95, eps=0, centered=True)
    for inputs in torch.randn(10, 8, 3):
        descend(1e4 * ours(inputs).square().mean(), [papers], 0)
        plain.zero_grad()
        (1e4 * theirs(inputs).square().mean()).backward()
        plain.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())

    tiny = nn.Parameter(torch.zeros(()))
    descend(1e-6 * tiny, [CenteredRMSprop([tiny], lr=1.0)], 0)
    assert tiny.item() == pytest.approx(-1e-6 * 32 / 0.1, rel=1e-4)


def terminal_batch(env, dqn, rewards=None):
    """Eight random states whose values are their rewards."""
    rng = np.random.default_rng(0)
    sample = Sample(env, dqn.replay_spec(env), 8)
    observations = sample.windows["observation"]
    observations[:] = rng.integers(256 if env.observation.has_image else 5, size=observations.shape)
    sample.windows["reward"][:, env.frame_stack] = rewards or np.linspace(-1, 1, 8)
    sample.steps[:], sample.terminated[:] = 1, True
    return Staging(sample, CPU).batch


@pytest.mark.parametrize(
    ("env", "dtype", "options"),
    [
        (VECTORS, torch.float32, {"double": False, "dueling": False, "lr": 0.01}),
        (VECTORS, torch.float32, {"layer_norm": True, "max_grad_norm": 1.0}),
        (FRAMES, torch.float32, {"channels": 4, "hidden": (32,)}),
        (FRAMES, torch.bfloat16, {"channels": 4, "hidden": (32,), "layer_norm": True}),
    ],
)
def test_the_trainer_fits_a_batch_and_the_policy_takes_its_weights(env, dtype, options):
    torch.manual_seed(0)
    dqn = bare(DQN, target_every=10, prioritized=True, **options)
    trainer, batch = dqn.make_trainer(env, CPU, dtype), terminal_batch(env, dqn)
    for _ in range(80):
        priorities, _ = trainer.update(batch)
    assert priorities.max() < 0.15
    policy = dqn.make_policy(env, seed=0)
    weights = weights_of(trainer.acting_network)
    WeightsLoader(policy.network).load(weights)
    values = policy.network(batch.transitions(1).observations)[:, 0]
    torch.testing.assert_close(values, batch.rewards[:, 0], atol=0.15, rtol=0)


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({}, [-10, -3, -1, 0, 1, 2, 5, 20]),
        ({"normalize_rewards": False, "clip_rewards": True}, [-1, -1, -1, 0, 1, 1, 1, 1]),
    ],
)
def test_on_atari_a_larger_prize_is_worth_more_unless_rewards_are_clipped(chosen, expected):
    torch.manual_seed(0)
    env = replace(FRAMES, is_atari=True)
    small = {"channels": 4, "hidden": (32,), "lr": 3e-3}
    exact = {"shift": 0, "advantage_learning": 0, "weight_decay": 0}
    dqn = find_algorithm("dqn", small | exact | chosen, env)
    trainer = dqn.make_trainer(env, CPU, torch.float32)
    batch = terminal_batch(env, dqn, [-100, -9, -1, 0, 1, 4, 25, 400])
    for _ in range(400):
        trainer.update(batch)
    values = trainer.acting_network(batch.transitions(1).observations)[:, 0]
    np.testing.assert_allclose(values.detach(), expected, atol=0.2)


@pytest.mark.parametrize(
    ("algo", "chosen", "words"),
    [
        ("dqn", {"atoms": 1}, "0 for none, or at least 2"),
        ("dqn", {"atoms": 5, "v_min": 1, "v_max": 1}, "above v_min"),
        ("rainbow", {"atoms": 0}, "at least 2"),
        ("qrdqn", {"atoms": 51}, "--set quantiles"),
    ],
)
def test_atoms_that_make_no_distribution_are_refused(algo, chosen, words):
    with pytest.raises(RefusedError, match=words):
        find_algorithm(algo, chosen, VECTORS)


@pytest.mark.parametrize(
    ("env_steps", "evaluation", "epsilon"),
    [(0, False, 1), (500, False, 0.55), (10**6, False, 0.1), (0, True, 0)],
)
def test_exploration_follows_the_runs_steps(env_steps, evaluation, epsilon):
    policy = bare(DQN, epsilon_final=0.1, epsilon_steps=1000).make_policy(VECTORS, seed=0)
    inputs = replace(example_inputs(VECTORS, 6000), env_steps=env_steps, evaluation=evaluation)
    greedy = policy.network(inputs.observations[:1]).argmax()
    others = (policy.act(inputs) != greedy).float().mean()
    assert others == pytest.approx(epsilon * 2 / 3, abs=0.02)


def test_a_held_action_keeps_epsilon_and_lasts_a_heavy_tailed_time():
    policy = bare(DQN, epsilon=0.3, longest_hold=8).make_policy(VECTORS, seed=0)
    inputs = replace(example_inputs(VECTORS, 20_000), evaluation=False)
    greedy = policy.network(inputs.observations[:1]).argmax()
    actions = torch.stack([policy.act(inputs) for _ in range(9)])
    np.testing.assert_allclose((actions != greedy).float().mean(1), 0.2, atol=0.01)
    noise = RandomActions(policy.network.parts, 0, longest_hold=8)
    draws = np.stack([noise._uniform(20_000, 1)[:, 0].copy() for _ in range(9)])
    weights = np.arange(1, 9) ** -2.0
    durations = np.bincount((draws == draws[0]).sum(0))[1:] / 20_000
    np.testing.assert_allclose(durations, weights / weights.sum(), atol=0.01)


def test_a_noisy_layer_has_the_papers_mean_and_variance():
    torch.manual_seed(0)
    layer, inputs = NoisyLinear(4, 3).requires_grad_(False), torch.tensor([[1.0, -2.0, 0.0, 2.0]])
    plain, layer.is_noisy = layer(inputs), True
    outputs = torch.cat([layer(inputs) for _ in range(4000)])
    square = (2 / np.pi) ** 0.5  # the mean of f(e)² = |e|
    variance = 0.25**2 * square * (9 * square + 1)
    np.testing.assert_allclose(outputs.mean(0), plain[0], atol=0.04)
    np.testing.assert_allclose(outputs.var(0), variance, rtol=0.1)


@pytest.mark.parametrize(("evaluation", "choices"), [(False, 3), (True, 1)])
def test_rainbow_explores_by_its_noise_alone(evaluation, choices):
    torch.manual_seed(0)
    policy = bare(Rainbow).make_policy(VECTORS, seed=0)
    inputs = replace(example_inputs(VECTORS, 50), evaluation=evaluation)
    actions = torch.stack([policy.act(inputs) for _ in range(50)])
    assert (actions == actions[:, :1]).all()
    assert len(actions.unique()) == choices


@pytest.mark.parametrize(
    "norm", [nn.LayerNorm(3), nn.BatchNorm1d(3), nn.utils.spectral_norm(nn.Linear(3, 3))]
)
def test_the_quick_loader_equals_torchs(norm):
    shared = nn.Linear(3, 3)
    network = nn.Sequential(shared, norm, shared)
    weights = {name: np.asarray(array + 1) for name, array in weights_of(network).items()}
    WeightsLoader(network).load(weights)
    np.testing.assert_equal(weights_of(network), weights)
