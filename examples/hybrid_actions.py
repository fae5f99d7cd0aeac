"""An action with a discrete and a continuous part: which tool to use, and how hard."""

import gymnasium
from gymnasium import spaces

import ringrl


class Workshop(gymnasium.Env):
    observation_space = spaces.Discrete(3)  # Each job needs its own tool and force.
    action_space = spaces.Dict(tool=spaces.Discrete(3), force=spaces.Box(0, 4, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.job = self.np_random.integers(3)
        return self.job, {}

    def step(self, action):
        reward = (action["tool"] == self.job) - abs(action["force"][0] - (self.job + 1))
        return self.job, reward, True, False, {}


if __name__ == "__main__":
    agent = ringrl.SAC(hidden=(32, 32), lr=3e-3, atoms=0, batch_norm=False, unit_weights=False)
    run = ringrl.train(env=Workshop, algo=agent, steps=2_500, run_dir="runs/workshop")
    print([ringrl.load_policy(run.dir)(job) for job in range(3)])
