"""PPO against Stable-Baselines3 and the papers' definitions, and in runs with real processes."""

import os
import re
import signal
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions, nn

import ringrl as library
from ringrl import PPO, RefusedError, parts
from ringrl.agents.parts.factories import example_inputs
from ringrl.agents.ppo import DRAW, LOG_PROBABILITY
from ringrl.core.gym_spaces import read_action_space
from ringrl.core.networks import load_weights, weights_of
from ringrl.core.specs import RingShape
from ringrl.envs.gym import GymEnvironments

from counting import Counting
from rigs import CPU, TORQUES, VECTORS, Ring, Scripted, Writer, random_batch
from spaces_zoo import Zoo

PLAIN = {"hidden": (8, 8), "layer_norm": False, "normalize_observations": False}


def shaken(module):
    for parameter in module.parameters():
        parameter.data += torch.randn_like(parameter) / max(parameter[0].numel(), 9) ** 0.5
    return module


@dataclass(frozen=True, kw_only=True)
class WithSGD(PPO):
    def make_optimizer(self, parameters, lr):
        return torch.optim.SGD(parameters, lr)


@pytest.mark.parametrize("most_log_ratio", [0, 0.5], ids=["no lag", "clipped"])
@pytest.mark.parametrize("env", [VECTORS, TORQUES], ids=["discrete", "continuous"])
def test_an_update_is_stable_baselines3s(env, most_log_ratio):
    """V-trace changes nothing while the ratios are 1 or more."""
    import stable_baselines3 as sb3
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.vec_env import DummyVecEnv

    torch.manual_seed(0)
    count, length = 6, 8
    agent = WithSGD(
        **PLAIN,
        normalize_returns=False,
        sequence_length=length,
        lr=0.1,
        gamma=0.9,
        max_grad_norm=0.5,
        bound_weight=0,
    )
    trainer = shaken(agent.make_trainer(env, CPU, torch.float32))
    agent, actor, critic = trainer.agent, trainer.acting_network, trainer.critic
    model = sb3.PPO(
        "MlpPolicy",
        DummyVecEnv([lambda: Scripted(spaces.Box(-9, 9, (4,)), actions=env.action_space)] * count),
        learning_rate=0.1,
        n_steps=length,
        batch_size=count * length,
        n_epochs=1,
        gamma=0.9,
        normalize_advantage=False,
        gae_lambda=agent.gae_lambda,
        max_grad_norm=agent.max_grad_norm,
        ent_coef=agent.entropy_weight,
        vf_coef=agent.value_weight,
        policy_kwargs={"net_arch": [8, 8], "activation_fn": nn.ReLU}
        | {"optimizer_class": torch.optim.SGD},
    )
    model.set_logger(Logger(None, []))
    theirs = model.policy
    layers = theirs.mlp_extractor.policy_net, theirs.action_net
    layers += theirs.mlp_extractor.value_net, theirs.value_net
    ours = [*actor.head.parameters(), *critic.parameters()]
    pairs = list(zip(ours, (p for layer in layers for p in layer.parameters()), strict=True))
    pairs += [(actor.log_std, theirs.log_std)] if env.is_continuous else []
    for own, other in pairs:
        other.data.copy_(own.data)

    batch = random_batch(agent, env, count)
    batch.steps[:], batch.terminated[:] = length, torch.arange(count) % 2 == 0
    draws = batch.extras[DRAW].copy_(batch.actions * (2 if env.is_continuous else 1))
    with torch.no_grad():
        for t in range(length):
            values, log_p, _ = theirs.evaluate_actions(batch.frames[:, t], draws[:, t])
            batch.extras[LOG_PROBABILITY][:, t] = log_p = log_p - most_log_ratio * torch.rand(count)
            step = (each[:, t].numpy() for each in (batch.frames, draws, batch.rewards))
            model.rollout_buffer.add(*step, np.zeros(count), values, log_p)
        last = theirs.predict_values(batch.frames[:, -1])
    model.rollout_buffer.compute_returns_and_advantage(last, batch.terminated.numpy())
    model.train()
    metrics = trainer.update(batch).metrics

    assert metrics["loss"] == pytest.approx(model.logger.name_to_value["train/loss"], rel=1e-5)
    assert (metrics["clipped"] > 0) == (most_log_ratio > 0)
    for own, other in pairs:
        torch.testing.assert_close(own, other)


def test_value_targets_are_the_vtrace_papers():
    torch.manual_seed(0)
    batch = random_batch(PPO(sequence_length=8), VECTORS, 40)
    values, ratios = torch.randn(40, 9), torch.randn(40, 8).exp()
    advantages = parts.vtrace_advantages(batch, values, ratios, 0.9, 0.8)
    cut = ratios.clamp(max=1)
    for b, steps in enumerate(batch.steps.tolist()):
        v = values[b, : steps + 1].clone()
        v[-1] *= not batch.terminated[b]
        deltas = cut[b, :steps] * (batch.rewards[b, :steps] + 0.9 * v[1:] - v[:-1])
        for s in range(8):  # equation 1, with remark 2's lambda
            terms = (
                0.9 ** (t - s) * (0.8 * cut[b, s:t]).prod() * deltas[t] for t in range(s, steps)
            )
            assert abs(cut[b, s] * advantages[b, s] - sum(terms)) < 1e-5


def test_steps_past_a_windows_end_change_nothing():
    def weights_after(padding):
        torch.manual_seed(0)
        trainer = PPO().make_trainer(TORQUES, CPU, torch.float32)
        for seed in range(3):
            batch = random_batch(trainer.agent, TORQUES, 8, seed)
            is_past = torch.arange(batch.rewards.shape[1]) >= batch.steps[:, None]
            for column in (batch.frames[:, 1:], batch.rewards, *batch.extras.values()):
                column[is_past] = padding
            trainer.update(batch)
        return trainer.state_dict()

    torch.testing.assert_close(weights_after(0.0), weights_after(-7.0))


def test_a_mixed_actions_draws_follow_its_log_probabilities():
    torch.manual_seed(0)
    mixed = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3])])
    env = replace(VECTORS, action=read_action_space(mixed))
    actor = shaken(PPO().with_preset(env).make_network(env)).requires_grad_(False)
    outputs = torch.randn(7).expand(20_000, 7)
    masks = torch.tensor([True, True, True, False, True]).expand(20_000, 5)
    draws = actor.draw(outputs, masks, torch.Generator().manual_seed(0))
    log_p, entropies = actor.evaluate(outputs, masks, draws)

    normal = distributions.Normal(outputs[0, :2], actor.log_std.exp())
    scores = outputs[0, 2:].masked_fill(~masks[0], -torch.inf).split([2, 3])
    first, second = (distributions.Categorical(logits=each) for each in scores)
    expected = first.log_prob(draws[:, 2]) + second.log_prob(draws[:, 3])
    torch.testing.assert_close(log_p, expected + normal.log_prob(draws[:, :2]).sum(1))
    entropy = normal.entropy().sum() + first.entropy() + second.entropy()
    torch.testing.assert_close(entropies[0], entropy)
    torch.testing.assert_close(-log_p.mean(), entropy, rtol=0.01, atol=0)
    assert draws[:, 3].long().bincount().numpy() / 20_000 == pytest.approx(
        second.probs.numpy(), abs=0.01
    )
    assert draws[:, :2].abs().max() > actor.bounded(draws)[:, :2].abs().max() == 1


@pytest.mark.parametrize(
    ("observations", "actions", "history", "recurrent"),
    [
        ("nested", "Discrete", 2, "none"),
        ("Tuple", "Box", 3, "none"),
        ("MultiDiscrete", "MultiDiscrete", 1, "gru"),
        ("HW", "Discrete", 2, "lstm"),
        ("float64", "whole", 1, "lstm"),
    ],
)
def test_with_the_actors_weights_every_ratio_is_one(observations, actions, history, recurrent):
    """So the learner rebuilds exactly what the actor saw, with its masks, stacks and state."""
    torch.manual_seed(0)
    masks, seen = actions == "Discrete", []

    class Watched(PPO):
        def loss(self, step):
            seen.append(step.log_ratios)
            return super().loss(step)

    burn_in = 2 if observations == "HW" else 0
    agent = Watched(**PLAIN, channels=4, recurrent=recurrent, sequence_length=3, burn_in=burn_in)
    environments = GymEnvironments(lambda: Zoo(observations, actions, masks), 2, None, 0, history)
    env = replace(environments.spec, has_action_masks=masks)
    trainer = shaken(agent.make_trainer(env, CPU, torch.float32))
    policy = agent.make_policy(env, 0)
    load_weights(policy.network, weights_of(trainer.acting_network))
    shape = RingShape(blocks=6, block_bytes=1 << 20, rows_per_block=64)
    ring = Ring(shape, env, agent.replay_spec(env))
    Writer(ring, environments=environments, policy=policy).step(21).commit()
    trainer.update(batch := ring.everything())
    happened = parts.step_weights(batch).flatten() > 0
    assert happened.sum() == 42
    assert seen[0][happened].abs().max() < 1e-3
    assert batch.extras[LOG_PROBABILITY].flatten()[happened].std() > 1e-3


def test_the_normalizer_sees_every_step_of_a_window():
    """Windows start where episodes do, so their first steps may all be alike."""
    trainer = PPO().make_trainer(VECTORS, CPU, torch.float32)
    batch = random_batch(trainer.agent, VECTORS, 32)
    batch.frames[:, 0], batch.steps[:] = 0, batch.rewards.shape[1]
    trainer.update(batch)
    variance = trainer.acting_network.normalizer.parts[0].variance
    torch.testing.assert_close(variance, batch.frames.flatten(0, 1).var(0, correction=0))


def test_exploration_has_a_floor_that_falls_with_the_cooldown():
    trainer = PPO(lr="1e-3,cooldown:100", initial_std=0.5).make_trainer(TORQUES, CPU, torch.float32)
    for step, least in [(0, 0.05), (75, 0.025)]:
        trainer.acting_network.log_std.data.fill_(-9)
        trainer.set_progress(step)
        trainer.update(random_batch(trainer.agent, TORQUES, 8))
        assert trainer.acting_network.log_std.exp().tolist() == pytest.approx([least] * 2)


def test_a_cooldown_narrows_the_exploration_and_a_longer_run_does_not_widen_it_again():
    trainer = PPO(lr="1e-9,cooldown:100", initial_std=0.5).make_trainer(TORQUES, CPU, torch.float32)
    for step, std in [(50, 0.5), (75, 0.25), (75, 0.25), (0, 0.25)]:
        trainer.set_progress(step)
        trainer.update(random_batch(trainer.agent, TORQUES, 8))
        assert trainer.acting_network.log_std.exp().tolist() == pytest.approx([std] * 2)


def test_a_mean_outside_its_bounds_comes_back_with_no_reward_to_guide_it():
    trainer = PPO(lr=0.02).make_trainer(TORQUES, CPU, torch.float32)
    trainer.acting_network.head[-1].bias.data[:] = torch.tensor([-3, 3])
    batch = random_batch(trainer.agent, TORQUES, 8)
    batch.rewards[:] = 0
    for _ in range(30):
        trainer.update(batch)
    assert trainer.acting_network(batch.frames[:, 0]).abs().mean() < 1


def test_a_rare_large_advantage_does_not_shrink_itself_but_a_first_reward_does():
    units, weights = parts.RunningMoments(), torch.ones(2)
    for _ in range(200):
        assert units.standardize(torch.tensor([-3.0, 3.0]), weights).tolist() == pytest.approx(
            [-1, 1]
        )
    rare = units.standardize(torch.tensor([-300.0, 3.0]), weights)
    assert rare.tolist() == pytest.approx([-100, 1], rel=1e-4)
    assert units.standardize(torch.tensor([1e9, 0.0]), weights).max() < 20


def test_values_keep_their_meaning_when_their_units_change():
    torch.manual_seed(0)
    head, features = shaken(parts.StateValues(PPO().with_preset(VECTORS), 4)), torch.randn(5, 3, 4)
    head.errors(head(features)[1], torch.randn(5, 2), torch.ones(5, 2))
    before, hidden = head(features)
    errors = head.errors(hidden, targets := 40 + 9 * torch.randn(5, 2), torch.ones(5, 2))
    assert head.units.scale > 10
    torch.testing.assert_close(head(features)[0], before, atol=1e-4, rtol=0)
    torch.testing.assert_close(errors * head.units.scale, before[:, :-1] - targets)


@pytest.mark.parametrize("scale", [1e-4, 1e6])
def test_the_rewards_scale_does_not_change_the_policy(scale):
    def outputs_after(scale):
        torch.manual_seed(0)
        trainer = PPO(adam_eps=1e-3).make_trainer(VECTORS, CPU, torch.float32)
        for seed in range(4):
            batch = random_batch(trainer.agent, VECTORS, 8, seed)
            trainer.update(replace(batch, rewards=batch.rewards * scale))
        return trainer.acting_network(example_inputs(VECTORS, 3).observations)

    torch.testing.assert_close(outputs_after(scale), outputs_after(1), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "setting", [{"her": "future"}, {"prioritized": True}, {"n_step": 3}, {"curiosity": 1}]
)
def test_an_off_policy_setting_is_refused(setting):
    with pytest.raises(RefusedError, match=f"--set {next(iter(setting))} is for off-policy agents"):
        PPO(**setting).with_preset(VECTORS)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--samples-per-insert free", "is the number of epochs"),
        ("--replay-capacity 4000", "too small for rollouts"),
        ("--prefill data.npz", "only from its own fresh steps"),
    ],
)
def test_a_run_that_cannot_be_on_policy_is_refused(ringrl, flags, reason):
    assert reason in ringrl(f"train --algo ppo --no-accelerate {flags}").exits(2).error


@pytest.mark.extended
def test_it_solves_cartpole_through_kills_and_a_resume_and_is_exported(ringrl):
    run = ringrl("train --algo ppo --actors 2 --time 1h --eval-every 0")
    for count, name in enumerate(("actor 0", "learner"), 1):
        run.wait_for_updates(20 * count)
        os.kill(pid := ringrl.pid_of(name), signal.SIGKILL)
        ringrl.pid_of(name, other_than=pid)
    run.wait_for_updates(run.metrics[-1]["updates"] + 20)
    run.process.terminate()
    assert run.exits(143).summary["learner_restarts"] == run.summary["actor_restarts"] == 1
    steps = run.summary["env_steps"] + 20_000
    resumed = ringrl(f"train --resume --steps {steps}").exits()
    assert "plain PyTorch" not in run.log
    policy = library.load_policy(resumed.run_dir)
    assert library.evaluate(policy, episodes=5)["mean_return"] > 150
    policy.export(ringrl.folder / "policy.pt2")
    exported = torch.export.load(ringrl.folder / "policy.pt2").module()
    observations = torch.randn(20, 4) / 10
    assert exported(observations).tolist() == [policy(each.numpy()) for each in observations]


def test_a_remote_actor_of_many_agents_teaches_it_the_best_action(ringrl):
    flags = "--actors 0 --remote-actors 1 --listen 127.0.0.1:0 --envs-per-actor 2 --no-accelerate"
    flags += " --batch-size 64 --set minibatches=2 --set sequence_length=4 --set gamma=0"
    run = ringrl(f"train --algo ppo --env counting:CountingAgents {flags} --updates 300")
    address = run.wait_until(lambda: re.search(r"--connect (\S+)", run.out))[1]
    ringrl(f"actor --connect {address} --key {run.run_dir / 'actor.key'}")
    run.exits()
    policy, env = library.load_policy(run.run_dir), Counting()
    assert [policy(env.reset(seed=seed)[0]) for seed in range(3)] == [3] * 3  # it pays the most


@pytest.mark.extended
def test_a_recurrent_policy_balances_a_pole_without_velocities():
    from tools.learning.tasks import without_velocities

    env = partial(without_velocities, "CartPole-v1")
    run = library.train(env=env, algo=PPO(recurrent="gru"), steps=100_000, serial=True, quiet=True)
    assert library.evaluate(run, env=env, episodes=10)["mean_return"] > 200  # 45 with no memory
