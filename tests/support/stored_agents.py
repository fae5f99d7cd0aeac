"""The agents that the runs in `stored/` name. They use only what the released docs show."""

import copy
from dataclasses import dataclass

import torch
from torch import nn

import ringrl


@dataclass(frozen=True, kw_only=True)
class Narrow(ringrl.DQN):
    """A user's subclass. Its run names this class, and not the agent that it extends."""

    hidden: tuple[int, ...] = (8,)


@dataclass(frozen=True, kw_only=True)
class HuberSAC(ringrl.SAC):
    """A user's subclass with its own loss and a setting of its own."""

    delta: float = 0.5

    def loss(self, networks, features, step):
        with torch.no_grad():
            next_features = networks.features(step.next_observations)
            actions, log_densities = networks.acting_network.sample(next_features)
            next_q = networks.target_q(step.next_observations, actions).amin(1)
            targets = step.rewards + step.discounts * (
                next_q - networks.temperature * log_densities
            )
        q = networks.critics(features, step.actions)
        errors = nn.functional.huber_loss(
            q, targets[:, None].expand_as(q), reduction="none", delta=self.delta
        )
        return errors.sum(1)


@dataclass(frozen=True)
class LinearQ(ringrl.Algorithm):
    """A user's own algorithm, which shares nothing with the built-in agents."""

    lr: float = 0.01

    def replay_spec(self, env):
        return ringrl.ReplaySpec(history=1, lookahead=1)

    def make_policy(self, env, seed):
        return _Greedy(nn.Linear(3, env.action_space.n))

    def make_trainer(self, env, device, dtype):
        return _LinearTrainer(nn.Linear(3, env.action_space.n).to(device), self.lr)


@dataclass
class _Greedy:
    network: nn.Module

    def act(self, inputs):
        return self.values(inputs).argmax(1)

    def values(self, inputs):
        return self.network(inputs.observations.float())


class _LinearTrainer(nn.Module):
    def __init__(self, network, lr):
        super().__init__()
        self.acting_network, self.target = network, copy.deepcopy(network)
        self.optimizer = torch.optim.Adam(network.parameters(), lr)

    def update(self, batch):
        step = batch.transitions(0.9)
        with torch.no_grad():
            next_q = self.target(step.next_observations.float()).amax(1)
        q = self.acting_network(step.observations.float()).gather(1, step.actions[:, None])[:, 0]
        loss = nn.functional.mse_loss(q, step.rewards + step.discounts * next_q)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return ringrl.Update(priorities=None, metrics={"loss": loss.detach()})

    def get_extra_state(self):
        return self.optimizer.state_dict()

    def set_extra_state(self, state):
        self.optimizer.load_state_dict(state)
