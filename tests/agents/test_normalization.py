"""With normalisation on, an agent learns the same whatever the units."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ringrl import DQN, QRDQN, SAC, MuZero, Rainbow
from ringrl.agents.parts.factories import example_inputs
from ringrl.agents.parts.normalizer import Normalizer, RewardScale, Standardizer
from ringrl.agents.parts.runaways import Runaways
from ringrl.core.errors import RingrlWarning
from ringrl.core.networks import WeightsLoader, weights_of
from ringrl.core.spaces import Space

from rigs import CPU, FRAMES, TORQUES, VECTORS, bare, random_batch

ON = {"normalize_observations": True, "normalize_rewards": True, "hidden": (8,), "channels": 2}
DEPTHS = replace(VECTORS, observation=Space((36, 36), "float32"))


def test_the_statistics_are_numpys_however_far_from_zero():
    values = np.random.default_rng(0).normal([1e6, 0, -3, 0.1], [1, 1e-9, 500, 0], (1000, 4))
    standardizer = Standardizer(Space((4,), "float64"))
    for part in np.split(values, [1, 3, 400]):
        standardizer.observe(torch.from_numpy(part))
    error = standardizer.origin + standardizer.mean - torch.from_numpy(values.mean(0))
    assert (error.abs().numpy() <= 1e-6 * values.std(0) + 1e-14).all()
    expected = (values[:, :3] - values.mean(0)[:3]) / values.std(0)[:3]
    found = standardizer(torch.from_numpy(values))
    np.testing.assert_allclose(found[:, :3], expected, atol=1e-5)
    assert found[:, 3].abs().max() < 0.01


@pytest.mark.parametrize("unit", [1e-9, 1, 1e12])
def test_a_damped_spike_has_one_size_however_rare_and_a_normal_value_is_standardised(unit):
    values = torch.zeros(20_000, 4)
    values[::100, 0] = values[::1000, 1] = 1
    values[:, 2] = torch.randn(len(values), generator=torch.Generator().manual_seed(0))
    plain, damped = (Standardizer(Space((4,), "float32"), flag) for flag in (False, True))
    for part in (values * unit).split(1000):
        plain.observe(part), damped.observe(part)
    ones = torch.tensor([unit, unit, unit, 0])
    assert plain(ones).tolist() == pytest.approx([7.5, 10.3, 1, 0], abs=0.06)
    assert damped(ones).tolist() == pytest.approx([2.5, 2.5, 1, 0], abs=0.06)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_states_that_ran_away_do_not_set_the_scale(unit):
    agent = DQN().with_preset(VECTORS)
    batch, normalizer = random_batch(agent, VECTORS, 1000), Normalizer(agent, VECTORS)
    batch.rewards[:] = 0
    assert normalizer.runaways(batch.rewards[:, 0]).eq(1).all()
    batch.frames[500:] *= 1e4
    batch.rewards[:, 0] = -unit * batch.frames[:, 0].square().sum(1)
    normalizer.observe(batch)
    assert normalizer(batch.frames[:500, 0]).std() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    "rewards",
    [
        torch.linspace(-3, 1, 1000),
        torch.tensor([-1e-9] * 10 + [-1.0] * 54),
        torch.tensor([0.0] * 999 + [-5.0]),
    ],
    ids=["mixed signs", "starts at its goal", "rare"],
)
def test_ordinary_costs_all_count_in_full(rewards):
    assert Runaways()(rewards).eq(1).all()


def standardized(seen, given, dtype="float32"):
    standardizer = Standardizer(Space((1,), dtype))
    standardizer.observe(torch.from_numpy(np.array(seen, dtype)[:, None]))
    return standardizer(torch.from_numpy(np.array(given, dtype)[:, None]))[:, 0]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.parametrize("constant", [0, 9.81])
def test_a_reading_that_never_changed_is_ignored(constant, dtype):
    assert not standardized([constant] * 50, [constant + 1e-6, constant - 7], dtype).any()


def test_a_reading_that_only_flickers_by_a_rounding_error_stays_small():
    usual, rounded = np.float32(9.81), np.nextafter(np.float32(9.81), np.float32(10))
    assert standardized([usual] * 9999 + [rounded], [usual, rounded]).abs().max() < 0.5


def test_rare_readings_stay_apart_and_small():
    found = standardized([0] * 30_000 + [-2, 1, 2, 3], [-2, -1, 0, 1, 2, 3, 1e9])
    assert found.diff().min() > 0.5
    assert found[-1] < 60


def test_the_statistics_neither_drift_nor_freeze_in_a_long_run():
    standardizer, scale = Standardizer(Space((64,), "float32")), RewardScale()
    standardizer.count.fill_(2**33), scale.count.fill_(2**33), scale.mean_square.fill_(1)
    steady = torch.tensor([[1.0], [-1.0]]).repeat(64, 1) * torch.linspace(1, 2, 64)
    standardizer.variance.copy_(steady[0] ** 2)
    for _ in range(2000):
        standardizer.observe(steady), scale.observe(torch.full((128,), 1.2))
    torch.testing.assert_close(standardizer.variance, steady[0] ** 2, rtol=1e-6, atol=0)
    assert scale.mean_square == pytest.approx(1.44 - 0.44 * (1 - 2**-17) ** 2000, rel=1e-4)


def test_a_rare_reward_is_scaled_to_one():
    scale = RewardScale()
    scale.observe(torch.zeros(10_000))
    assert scale() == 1
    scale.observe(torch.tensor([0, -1000.0, 0]))
    assert scale() == 1000


@pytest.mark.parametrize("reward_unit", [1000, 0.001])
@pytest.mark.parametrize(
    ("agent", "env"),
    [
        (bare(DQN, **ON), replace(VECTORS, frame_stack=3)),
        (bare(DQN, **ON, encoder="torch.nn:Flatten", tau=0.1), VECTORS),
        (bare(QRDQN, **ON), DEPTHS),
        (bare(Rainbow, **ON, clip_rewards=True), VECTORS),
        (bare(SAC, **ON), TORQUES),
        (bare(MuZero, **ON, unroll=2, reanalyse=0.5, simulations=2), VECTORS),
        (bare(MuZero, **ON, unroll=1, n_step=1), DEPTHS),
    ],
)
def test_learning_does_not_depend_on_the_units(agent, env, reward_unit):
    def losses(offset, unit):
        torch.manual_seed(0)
        trainer, found = agent.make_trainer(env, CPU, torch.float32), []
        for seed in range(3):
            batch = random_batch(agent, env, 8, seed)
            batch.frames.copy_(torch.randn(batch.frames.shape).mul(16).round() / 16 + offset)
            batch.rewards.mul_(unit)
            raw = batch.frames.clone(), batch.rewards.clone()
            found.append(trainer.update(batch).metrics["loss"])
            torch.testing.assert_close((batch.frames, batch.rewards), raw, rtol=0, atol=0)
        return found

    torch.testing.assert_close(losses(1e6, reward_unit), losses(0, 1), rtol=1e-3, atol=0)


def test_one_set_of_statistics_reaches_the_target_the_actors_and_a_resumed_trainer():
    agent = bare(DQN, **ON, lr=0.02, n_step=1)
    torch.manual_seed(0)
    trainer, batch = (
        agent.make_trainer(VECTORS, CPU, torch.float32),
        random_batch(agent, VECTORS, 4),
    )
    batch.frames.add_(1e6), batch.rewards.mul_(1000), batch.terminated.fill_(True)
    for _ in range(150):
        trainer.update(batch)
    resumed, policy = agent.make_trainer(VECTORS, CPU, torch.float32), agent.make_policy(VECTORS, 0)
    resumed.load_state_dict(trainer.state_dict())
    WeightsLoader(policy.network).load(weights_of(resumed.acting_network))
    for network in (trainer.target_network, resumed.target_network, policy.network):
        (part,) = network.normalizer.parts
        mean = part.origin.double() + part.mean
        torch.testing.assert_close(mean, batch.frames[:, 0].double().mean(0), rtol=1e-12, atol=0)
        assert part.count == 600
    values = policy.values(replace(example_inputs(VECTORS, 4), observations=batch.frames[:, 0]))
    torch.testing.assert_close(values.gather(1, batch.actions), batch.rewards, atol=10, rtol=0)


def test_only_a_dicts_numbers_are_normalised():
    parts = {"camera": FRAMES.observation, "gear": Space.discrete(3), "ram": Space((2,), "uint8")}
    env = replace(VECTORS, observation=Space((), "", "Dict", parts=parts))
    on = bare(DQN, normalize_observations=True)
    normalizer, given = Normalizer(on, env), example_inputs(env, 1).observations
    normalizer.parts[0].observe(torch.tensor([[100, 0], [200, 8]], dtype=torch.uint8))
    found = normalizer(dict(reversed(given.items())))
    assert found["ram"].tolist() == [[-3, -1]]
    assert found["camera"] is given["camera"]
    assert found["gear"] is given["gear"]
    assert normalizer.env.observation.parts["ram"].dtype == "float32"
    assert not Normalizer(bare(DQN), env).state_dict()
    with pytest.warns(RingrlWarning, match="no effect"):
        Normalizer(on, FRAMES)
