"""A custom environment that takes arguments, trained with a custom encoder.

    python examples/corridor.py
    ringrl train --env examples/corridor.py:Corridor --env-kwargs '{"length": 12}' \\
        --encoder examples/corridor.py:Encoder --max-episode-steps 100 --steps 10k
"""

import gymnasium
from torch import nn

import ringrl


class Corridor(gymnasium.Env):
    """The agent starts at one end, and pays a small penalty per step until it reaches the other."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=8):
        self.observation_space = gymnasium.spaces.Discrete(length)
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return self.position, {}

    def step(self, action):
        self.position = max(self.position + (1 if action else -1), 0)
        arrived = self.position == self.length - 1
        return self.position, 1.0 if arrived else -0.1, arrived, False, {"is_success": arrived}


class Encoder(nn.Sequential):
    """Maps a batch of observations to a batch of features. The agent adds its own head."""

    def __init__(self, observation_space):
        super().__init__(nn.Embedding(observation_space.n, 32), nn.Linear(32, 32), nn.ReLU())


if __name__ == "__main__":
    run = ringrl.train(
        env=Corridor, env_kwargs={"length": 6}, encoder=Encoder, max_episode_steps=50, steps=4_000
    )

    policy = ringrl.load_policy(run.dir, encoder=Encoder)
    print("The action at each position:", [policy(position) for position in range(5)])
