"""TD3 (Fujimoto et al. 2018), from ringrl's public parts.

    ringrl train --env Pendulum-v1 --algo examples/td3.py:TD3 --steps 20k

The parts bring images, normalisation, recurrence, hindsight, resuming, export and the compiler.
"""

from dataclasses import dataclass

import torch
from torch import nn

import ringrl
from ringrl import parts, setting


@dataclass(frozen=True, kw_only=True)
class TD3(ringrl.Agent):
    presets = (
        *ringrl.Agent.presets,
        ringrl.Preset("vectors", samples_per_insert=128, replay_capacity=1_000_000, few_envs=True),
    )

    tau: float = 0.005
    policy_delay: int = setting(2, above=0)
    exploration_noise: float = setting(0.1, at_least=0)
    target_noise: float = setting(0.2, at_least=0)
    noise_clip: float = setting(0.5, at_least=0)
    random_steps: int = 1_000

    def make_network(self, env, dtype=torch.float32):
        actor = parts.Backbone(self, env, dtype)
        actor.head = nn.Sequential(self.make_head(actor.width, env.action_size), nn.Tanh())
        return actor

    def make_policy(self, env, seed):
        return Policy(self, env, seed)

    def make_trainer(self, env, device, dtype):
        return Trainer(self, env, device, dtype)


class Policy(ringrl.AgentPolicy):
    def __init__(self, agent, env, seed):
        super().__init__(agent, env)
        self.noise = parts.GaussianNoise(seed)

    def choose(self, actions, inputs):
        if inputs.evaluation:
            return actions
        if inputs.env_steps < self.agent.random_steps:
            return torch.rand(actions.shape, generator=self.noise.generator) * 2 - 1
        return (actions + self.agent.exploration_noise * self.noise(actions.shape)).clamp(-1, 1)


class Trainer(ringrl.AgentTrainer):
    captured_steps = ("learn", "learn_with_actor")

    def __init__(self, agent, env, device, dtype):
        super().__init__(agent, env, device, dtype)
        actor = self.acting_network
        self.critics = parts.Critics(self.agent, actor).to(device)
        self.target_actor = self.add_target(actor)
        self.target_critics = self.add_target(self.critics)
        self.critic_optimizer = self.add_optimizer(*actor.feature_parameters(), self.critics)
        self.actor_optimizer = self.add_optimizer(actor.head)

    def train_step(self, batch):
        is_due = self.updates % self.agent.policy_delay == 0
        return self.learn_with_actor(batch) if is_due else self.learn(batch)

    def learn(self, batch):
        return self.fit_critics(batch)[0]

    def learn_with_actor(self, batch):
        update, features = self.fit_critics(batch)
        q = self.critics.first(features, self.acting_network.head(features))
        self.descend(self.actor_optimizer, -q.mean())
        self.move_targets()
        return update

    def fit_critics(self, batch):
        td3, step = self.agent, self.transitions(batch)
        with torch.no_grad():
            next_features = self.target_actor.features(step.next_observations)
            noise = td3.target_noise * torch.randn_like(step.actions)
            noise = noise.clamp(-td3.noise_clip, td3.noise_clip)
            next_actions = (self.target_actor.head(next_features) + noise).clamp(-1, 1)
            following = self.target_critics.lesser(next_features, next_actions)
        features = self.acting_network.features(step.observations)
        loss = self.critics.loss(features, step.actions, step.rewards + step.discounts * following)
        return self.minimize(self.critic_optimizer, loss, step.weights), features.detach()

    def regrets(self, observations, actions, masks):
        features = self.target_actor.features(observations)
        return self.target_critics.regrets(features, self.target_actor.head(features), actions)
