"""Tests that the parts which `critic_only` names reach the critics, and never an action."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ringrl import DQN, PPO, SAC
from ringrl.agents.parts.factories import example_inputs
from ringrl.core.algorithm import split_actions
from ringrl.core.errors import RefusedError
from ringrl.core.spaces import Space, map_parts
from ringrl.core.specs import EnvSpec
from ringrl.learner.sampler import Sample
from ringrl.learner.staging import Staging

from rigs import CPU, TORQUES

VECTOR, IMAGE = Space((3,), "float32"), Space((36, 36), "uint8", "Box", (0,), (255,))


def env_with(seen, secret, action=TORQUES.action):
    parts = {"secret": secret, "seen": seen}
    return EnvSpec(observation=Space((), "", "Dict", parts=parts), action=action)


def batch_for(agent, env, secret_seed):
    """Two such batches differ only in their secret."""
    sample, rng = Sample(env, agent.replay_spec(env), 4), np.random.default_rng(0)
    frames = sample.windows["observation"]
    frames["seen"] = rng.uniform(0, 200, frames["seen"].shape)
    frames["secret"] = np.random.default_rng(secret_seed).uniform(0, 200, frames["secret"].shape)
    sample.windows["reward"] = rng.random(sample.windows.shape)
    sample.steps[:] = sample.replay.lookahead
    (staging := Staging(sample, CPU)).upload()
    return staging.batch


@pytest.mark.parametrize("kind", [SAC, PPO])
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (env_with(VECTOR, VECTOR), {}),
        (env_with(IMAGE, VECTOR, Space.discrete(3)), {}),
        (env_with(VECTOR, IMAGE), {}),
        (env_with(VECTOR, VECTOR), {"recurrent": "gru", "burn_in": 2}),
    ],
)
def test_the_hidden_parts_change_the_critics_and_no_action(kind, env, settings):
    small = {"hidden": (16,), "channels": 4, "features": 8, "sequence_length": 4, "burn_in": 0}
    agent = kind(critic_only="secret", **small | settings).with_preset(env)
    weights = []
    for secret_seed in (1, 2):
        torch.manual_seed(0)
        trainer = agent.make_trainer(env, CPU, torch.float32)
        batch = batch_for(agent, env, secret_seed)
        for _ in range(3):
            trainer.update(batch)
        critic = trainer.critics if kind is SAC else trainer.critic
        weights.append(next(critic.parameters()))
    assert not torch.equal(*weights)

    def actions_for(evaluation, **changed):
        policy, inputs = agent.make_policy(env, 0), example_inputs(env, 2)
        policy.network.eval().load_state_dict(trainer.acting_network.state_dict())
        observations = map_parts(lambda part: part + 1, inputs.observations)
        for key, change in changed.items():
            observations[key] = change(observations[key])
        given = replace(inputs, observations=observations, evaluation=evaluation, env_steps=10**6)
        outputs, _ = policy.infer(observations, None, evaluation)
        return outputs.tolist(), split_actions(policy.act(given))[0].tolist()

    for evaluation in (False, True):
        usual = actions_for(evaluation)
        assert actions_for(evaluation, secret=lambda part: part + 99) == usual
        assert actions_for(evaluation, secret=lambda part: part * torch.nan) == usual
        assert actions_for(evaluation, seen=lambda part: part + 99) != usual


def test_sacs_policy_trains_an_encoder_that_the_critics_ignore():
    class Incurious(SAC):
        def loss(self, networks, features, step):
            return super().loss(networks, features.detach(), step)

    env = env_with(IMAGE, VECTOR)
    agent = Incurious(critic_only="secret", hidden=(16,), channels=4).with_preset(env)
    trainer = agent.make_trainer(env, CPU, torch.float32)
    before = [each.clone() for each in trainer.acting_network.feature_parameters()]
    for _ in range(3):
        trainer.update(batch_for(agent, env, 1))
    assert not any(map(torch.equal, before, trainer.acting_network.feature_parameters()))


@pytest.mark.parametrize(
    ("agent", "env", "words"),
    [
        (SAC(critic_only="secrets"), env_with(VECTOR, VECTOR), "'secret'"),
        (SAC(critic_only="secret, seen"), env_with(VECTOR, VECTOR), "whole observation"),
        (SAC(critic_only="secret"), TORQUES, "Dict"),
        (DQN(critic_only="secret"), env_with(VECTOR, VECTOR, Space.discrete(2)), "sac or ppo"),
    ],
)
def test_keys_and_agents_that_cannot_work_are_refused(agent, env, words):
    with pytest.raises(RefusedError, match=words):
        agent.replay_spec(env)
