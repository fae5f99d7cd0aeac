"""A single-file DQN that keeps its own loop, and gets actor processes, compressed replay,
restarts and checkpoints from ringrl.

    python examples/own_loop.py
"""

import copy

import torch
from torch import nn

import ringrl


def make_network(observation_space, action_space):
    return nn.Sequential(
        nn.Linear(observation_space.shape[0], 128),
        nn.ReLU(),
        nn.Linear(128, 128),
        nn.ReLU(),
        nn.Linear(128, action_space.n),
    )


@ringrl.capture
def epsilon_greedy(network, observations, epsilon):
    values = network(observations)
    exploring = torch.rand(len(values), 1) < epsilon
    return torch.where(exploring, torch.rand_like(values), values).argmax(1)


def act(network, inputs):
    """Chooses an action for each observation in a batch. This runs in the actors."""
    epsilon = 0.0 if inputs.evaluation else max(1 - inputs.env_steps / 8_000, 0.02)
    return epsilon_greedy(network, inputs.observations, epsilon)


with ringrl.Learner(
    env="CartPole-v1", network=make_network, act=act, n_step=5, stop_return=150, steps=100_000
) as learner:
    online, target = learner.network, copy.deepcopy(learner.network)
    optimizer = torch.optim.Adam(online.parameters(), lr=1e-3)
    learner.checkpoint(target=target, optimizer=optimizer)

    @ringrl.capture  # The update is compiled, and checked against this code now and then.
    def update(batch):
        with torch.no_grad():
            targets = batch.rewards + batch.discounts * target(batch.next_observations).amax(1)
        values = online(batch.observations).gather(1, batch.actions[:, None]).squeeze(1)
        loss = nn.functional.huber_loss(values, targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    for batch in learner.transitions(gamma=0.99):
        learner.log(loss=update(batch))
        if learner.updates % 100 == 0:
            target.load_state_dict(online.state_dict())

print("Mean return:", learner.summary["mean_return"])
