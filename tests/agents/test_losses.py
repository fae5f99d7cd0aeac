"""Each loss against values worked out by hand or by plain loops, and against the peers' updates."""

import math
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from hypothesis import given
from hypothesis import strategies as st
from sb3_contrib.common import utils as contrib
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import distributions, tensor

from ringrl.agents import losses
from ringrl.agents.dqn import DQN
from ringrl.agents.parts.factories import example_inputs
from ringrl.agents.qrdqn import QRDQN
from ringrl.agents.rainbow import Rainbow
from ringrl.agents.sac import SAC
from ringrl.core.gym_spaces import read_action_space
from ringrl.storage.config_file import read_config

from rigs import CPU, TORQUES, VECTORS, bare, make_environments, random_batch
from runs import TESTS


def test_losses_on_values_worked_out_by_hand():
    assert losses.huber_loss(tensor([5.0, 7.0]), tensor([4.5, 10.0])).tolist() == [0.125, 2.5]
    outputs = tensor([[[10.0], [1.0], [3.0]]])
    assert losses.dueling(outputs).tolist() == [[[9], [11]]]
    assert losses.of_actions(outputs, tensor([2])).tolist() == [[3]]

    # The levels are 1/4 and 3/4, and the errors 0.5 and 3 for one, -1.5 and 1 for the other.
    predicted, target = tensor([[0.0, 2.0]]), tensor([[0.5, 3.0]])
    assert losses.quantile_huber_loss(predicted, target, 1) == (0.125 + 2.5 + 1 + 3 * 0.5) / 8
    assert losses.quantile_huber_loss(predicted, target, 0) == (0.5 + 3 + 1.5 + 3 * 1) / 8

    shares = losses.project(
        tensor([[-9, 0, 2.5]]), tensor([[0.25, 0.25, 0.5]]), tensor([-1, 0, 1, 3.0])
    )
    assert shares.tolist() == [[0.25, 0.25, 0.125, 0.375]]
    divergence = losses.divergence(tensor([[1, 1, 2.0]]).log(), tensor([[0, 0.5, 0.5]]))
    assert divergence.item() == pytest.approx(0.5 * math.log(2))

    twins, log_densities = tensor([[1.0, 3.0], [5.0, 4.0]]), tensor([2.0, -1.0])
    for pessimistic, expected in (True, [0, -4.5]), (False, [-1, -5]):
        sac = SAC(pessimistic=pessimistic)
        assert sac.policy_loss(twins, log_densities, tensor(0.5)).tolist() == expected
    assert losses.critic_loss(twins, tensor([2.0, 2.0])).tolist() == [1, 6.5]
    assert losses.temperature_loss(tensor(2.0), log_densities, entropy=-2) == 3


@pytest.mark.parametrize(
    "call",
    [
        lambda flat, table: losses.huber_loss(flat, table),
        lambda flat, table: losses.of_actions(table, flat.long()),
        lambda flat, table: losses.quantile_huber_loss(table, flat, 1),
        lambda flat, table: losses.project(table, flat, flat),
        lambda flat, table: losses.divergence(table, flat),
        lambda flat, table: losses.critic_loss(table, table[:, :1]),
    ],
)
def test_shapes_that_would_broadcast_are_refused(call):
    with pytest.raises(ValueError, match="need"):
        call(torch.zeros(2), torch.zeros(2, 2))


@given(st.integers(1, 40), st.integers(1, 40))
def test_the_quantile_loss_equals_sb3_contribs(count, samples):
    torch.manual_seed(count)
    predicted, target = 2 * torch.randn(3, count), torch.randn(3, samples)
    ours = losses.quantile_huber_loss(predicted, target, kappa=1)
    torch.testing.assert_close(ours.mean(), contrib.quantile_huber_loss(predicted, target))


@given(st.integers(2, 20), st.booleans())
def test_the_projection_equals_a_plain_loop(atoms, compressed):
    torch.manual_seed(atoms)
    support = (
        bare(Rainbow, atoms=atoms, v_min=-3, v_max=8, compress_values=compressed)
        .make_network(VECTORS)
        .support
    )
    assert support[[0, -1]].tolist() == [-3, 8]
    values = torch.cat([support, 6 * torch.randn(30)])[None]
    probabilities = torch.rand(values.shape).softmax(1)
    expected = sum(
        probability * np.array([np.interp(value, support, unit) for unit in np.eye(atoms)])
        for value, probability in zip(values[0].tolist(), probabilities[0].tolist(), strict=True)
    )
    np.testing.assert_allclose(
        losses.project(values, probabilities, support)[0], expected, atol=1e-6
    )


def test_a_squashed_samples_density_is_torchs_and_stays_finite():
    torch.manual_seed(0)
    mean, log_std, noise = torch.randn(3, 50, 4, dtype=torch.float64) / 2
    actions, log_densities = losses.squashed_sample(mean, log_std, noise)
    normal = distributions.Normal(mean, log_std.exp())
    squashed = distributions.TransformedDistribution(normal, distributions.TanhTransform())
    torch.testing.assert_close(log_densities, squashed.log_prob(actions).sum(1))
    assert (
        losses.squashed_sample(1000 * mean.float(), log_std.float(), noise.float())[1]
        .isfinite()
        .all()
    )


@pytest.mark.parametrize("kind", [DQN, QRDQN, Rainbow])
def test_advantage_learning_lowers_a_reward_by_its_actions_gap_to_the_best_allowed(kind):
    torch.manual_seed(0)
    plain, widening = bare(kind, noisy=False), bare(kind, noisy=False, advantage_learning=0.7)
    online, target = widening.make_network(VECTORS), widening.make_network(VECTORS)
    online.head.weight.data *= 150 if kind is QRDQN else 30
    plain_online = plain.make_network(VECTORS)
    plain_online.load_state_dict(online.state_dict())
    step = random_batch(plain, VECTORS, 64).transitions(0.9)
    q = plain_online(step.observations).detach()
    masks = torch.rand(q.shape) < 0.7
    masks[range(64), step.actions] = True
    gaps = [
        max(row[allowed]) - row[a] for row, allowed, a in zip(q, masks, step.actions, strict=True)
    ]
    assert min(gaps) == 0
    assert max(gaps) > 1
    lowered = step.rewards - 0.7 * tensor([min(gap, 1) for gap in gaps])
    torch.testing.assert_close(
        widening.loss(online, target, replace(step, action_masks=masks)).losses,
        plain.loss(plain_online, target, replace(step, rewards=lowered)).losses,
    )


@pytest.mark.parametrize("sizes", [(5,), (5,) * 6], ids=["one choice", "too many to combine"])
def test_a_policys_values_get_back_what_advantage_learning_took(sizes):
    torch.manual_seed(0)
    action = read_action_space(gymnasium.spaces.MultiDiscrete(sizes))
    env, agent = (
        replace(VECTORS, action=action, has_action_masks=True),
        bare(DQN, advantage_learning=0.7),
    )
    policy, inputs = agent.make_policy(env, 0), example_inputs(env, 64)
    network, masks = policy.network, inputs.action_masks
    network.head.weight.data *= 30 * len(sizes)
    inputs.observations.normal_()
    masks[:, 0] = False
    widened = network.estimate(inputs.observations)
    actions = widened.best(masks)
    actions.view(64, -1)[:, 0] = 1
    taken_off = network.advantage_learning(widened.gaps(actions, masks))
    assert (taken_off.min(), taken_off.max()) == (0, 0.7)
    values = policy.values(inputs).nan_to_num(neginf=0)[..., None]
    given_back = network.parts.taken(values, actions)[:, 0] - widened.value_of(actions)
    torch.testing.assert_close(given_back, taken_off)


def beside_peer(agent, kind, env_id, **options):
    """Our trainer and their model, with one batch to learn from."""
    torch.manual_seed(0)
    env = make_environments(env_id).spec
    trainer, batch = agent.make_trainer(env, CPU, torch.float32), random_batch(agent, env, 32)
    options["policy_kwargs"] = {"net_arch": list(agent.hidden)} | options.get("policy_kwargs", {})
    model = kind(
        "MlpPolicy", gymnasium.make(env_id), agent.lr, buffer_size=1, gamma=agent.gamma, **options
    )
    model.set_logger(Logger(None, []))
    model.replay_buffer.sample = lambda *_, **__: ReplayBufferSamples(
        batch.frames[:, 0],
        batch.actions.reshape(32, -1),
        batch.frames[:, 1],
        batch.terminated[:, None].float(),
        batch.rewards,
    )
    return trainer, model, batch


def copy_weights(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target.data.copy_(source)


@pytest.mark.parametrize("name", ["dqn", "qrdqn"])
def test_value_agents_update_as_the_peers_do(name):
    plain = {"preset": "paper", "optimizer": "adam", "hidden": (16,), "max_grad_norm": 0.3}
    if name == "dqn":
        agent = DQN(**plain).with_preset(VECTORS)
        trainer, model, batch = beside_peer(agent, sb3.DQN, "Acrobot-v1", max_grad_norm=0.3)
        theirs, target, quantiles = model.q_net, model.q_net_target, 1
    else:
        options = {"max_grad_norm": 0.3, "policy_kwargs": {"n_quantiles": 5}}
        agent = QRDQN(quantiles=5, **plain).with_preset(VECTORS)
        trainer, model, batch = beside_peer(agent, sb3_contrib.QRDQN, "Acrobot-v1", **options)
        theirs, target, quantiles = model.quantile_net, model.quantile_net_target, 5

    def ours():  # their outputs are ordered by quantile, then by action
        *hidden, weight, bias = trainer.acting_network.parameters()
        return [
            *hidden,
            *(p.unflatten(0, (3, quantiles)).transpose(0, 1).flatten(0, 1) for p in (weight, bias)),
        ]

    for network in (theirs, target):
        copy_weights(network.parameters(), ours())
    for _ in range(8):
        loss = trainer.update(batch).metrics["loss"]
        model.train(1, 32)
        assert loss.item() == pytest.approx(model.logger.name_to_value["train/loss"], rel=1e-5)
    torch.testing.assert_close(ours(), list(theirs.parameters()))


def test_sac_updates_as_stable_baselines3_does(monkeypatch):
    paper = read_config(TESTS.parent / "examples/sac_paper.toml")["set"]
    sac = SAC(**paper, hidden=(16, 16), temperature=0.5, tau=0.1, lr=1e-3).with_preset(TORQUES)
    trainer, model, batch = beside_peer(sac, sb3.SAC, "Pendulum-v1", ent_coef="auto_0.5", tau=0.1)
    noise, policy = torch.randn(32, 1), trainer.acting_network
    policy.draw_noise = lambda mean: noise
    monkeypatch.setattr(distributions.Normal, "rsample", lambda self: self.loc + self.scale * noise)

    def ours():
        *hidden, weight, bias = policy.parameters()
        critics = [*trainer.critics.parameters(), *trainer.target_critics.parameters()]
        return [
            *hidden,
            weight[:1],
            bias[:1],
            weight[1:],
            bias[1:],
            *critics,
            trainer.log_temperature[None],
        ]

    networks = (model.actor, model.critic, model.critic_target)
    theirs = [*(p for network in networks for p in network.parameters()), model.log_ent_coef]
    copy_weights(theirs, ours())
    for _ in range(8):
        metrics = trainer.update(batch).metrics
        model.train(1)
        for name, key in {
            "loss": "critic_loss",
            "policy_loss": "actor_loss",
            "temperature": "ent_coef",
        }.items():
            assert metrics[name].item() == pytest.approx(
                model.logger.name_to_value[f"train/{key}"], abs=1e-4
            )
    torch.testing.assert_close(ours(), theirs, atol=1e-4, rtol=0)
