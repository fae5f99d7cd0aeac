"""Soft Q-learning, written from scratch on the `ringrl.Algorithm` interface.

    ringrl train --algo examples/own_algorithm.py:SoftQ --set temperature=0.1

Unlike own_loop.py, it runs in a learner process that ringrl can restart.
"""

import copy
from dataclasses import dataclass

import torch
from torch import nn

import ringrl


@dataclass(frozen=True)
class SoftQ(ringrl.Algorithm):
    """The fields of this class are the keys of --set."""

    lr: float = 1e-3
    gamma: float = 0.99
    temperature: float = 0.2

    def replay_spec(self, env):
        return ringrl.ReplaySpec(history=env.frame_stack, lookahead=5)

    def make_policy(self, env, seed):
        return Boltzmann(make_network(env), self.temperature)

    def make_trainer(self, env, device, dtype):
        return Trainer(self, make_network(env).to(device))


def make_network(env):
    inputs = env.observation_space.shape[0]
    hidden = [nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(128, env.action_space.n))


@dataclass
class Boltzmann:
    network: nn.Module
    temperature: float

    def act(self, inputs):
        return self.choose(inputs.observations, inputs.evaluation)

    @ringrl.capture
    def choose(self, observations, is_greedy):
        values = self.network(observations)
        if is_greedy:
            return values.argmax(1)
        return torch.distributions.Categorical(logits=values / self.temperature).sample()


class Trainer(nn.Module):
    def __init__(self, settings, network):
        super().__init__()
        self.settings = settings
        self.acting_network, self.target = network, copy.deepcopy(network)
        self.optimizer = torch.optim.Adam(network.parameters(), settings.lr)

    @ringrl.capture  # The update is compiled, and checked against this code now and then.
    def update(self, batch):
        step, temperature = batch.transitions(self.settings.gamma), self.settings.temperature
        with torch.no_grad():
            after = temperature * (self.target(step.next_observations) / temperature).logsumexp(1)
        values = self.acting_network(step.observations).gather(1, step.actions[:, None])[:, 0]
        loss = nn.functional.huber_loss(values, step.rewards + step.discounts * after)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        for slow, fast in zip(
            self.target.parameters(), self.acting_network.parameters(), strict=True
        ):
            slow.data.lerp_(fast.data, 0.02)
        return ringrl.Update(priorities=None, metrics={"loss": loss.detach()})

    # A checkpoint holds the trainer's state_dict. These two methods add the optimizer to it.
    def get_extra_state(self):
        return self.optimizer.state_dict()

    def set_extra_state(self, state):
        self.optimizer.load_state_dict(state)
