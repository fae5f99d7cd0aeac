"""Hindsight replay on bit flipping, where random play almost never reaches the goal."""

import gymnasium
import numpy as np

import ringrl

BITS = gymnasium.spaces.MultiBinary(6)


class BitFlipping(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(achieved_goal=BITS, desired_goal=BITS)
    action_space = gymnasium.spaces.Discrete(BITS.n)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, BITS.n))
        return {"achieved_goal": self.bits, "desired_goal": self.goal}, {}

    def step(self, action):
        self.bits[action] ^= 1
        is_there = self.compute_terminated(self.bits, self.goal, {})
        observation = {"achieved_goal": self.bits, "desired_goal": self.goal}
        return observation, float(is_there), is_there, False, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.all(achieved_goal == desired_goal, axis=-1)

    compute_terminated = compute_reward


if __name__ == "__main__":
    agent = ringrl.DQN(her="future", her_horizon=6, gamma=0.8)
    run = ringrl.train(env=BitFlipping, algo=agent, max_episode_steps=6, steps=6_000)
    print(ringrl.evaluate(run, env=BitFlipping, episodes=100)["mean_return"])
