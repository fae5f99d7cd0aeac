"""The environment of the runs in `stored/`, which name it. Its spaces must never change."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

IMAGE = Box(0, 255, (36, 36), np.uint8)
OBSERVATIONS = {
    "float64": Box(-9, 9, (3,), np.float64),
    "HW": IMAGE,
    "nested": Dict(camera=IMAGE, gear=Discrete(3, start=1), speed=Box(-9, 9, (2,), np.float32)),
    "Tuple": Tuple([Discrete(3), Box(-9, 9, (2,), np.float32)]),
}
ACTIONS = {
    "Discrete": Discrete(3, start=-1),
    "MultiDiscrete": MultiDiscrete([2, 3], start=[5, 0]),
    "Box": Box(np.float32([0, -3]), np.float32([10, 0.7])),
    "scalar": Box(2, 3, (), np.float64),
}


class Shapes(gymnasium.Env):
    """Random values. An image is one bright square, so that the stored files stay small."""

    def __init__(self, observations, actions="Discrete", masks=False):
        self.observation_space, self.action_space = OBSERVATIONS[observations], ACTIONS[actions]
        self.masks = masks

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.draw(self.observation_space), self.info()

    def step(self, action):
        self.steps += 1
        reward = self.np_random.normal()
        return self.draw(self.observation_space), reward, self.steps == 7, False, self.info()

    def draw(self, space):
        if isinstance(space, Dict):
            return {name: self.draw(part) for name, part in space.items()}
        if space is IMAGE:
            image, (y, x) = np.zeros(IMAGE.shape, np.uint8), self.np_random.integers(24, size=2)
            image[y : y + 12, x : x + 12] = 255
            return image
        space.seed(int(self.np_random.integers(1 << 30)))
        return space.sample()

    def info(self):
        return {"action_mask": np.arange(3) != self.steps % 3} if self.masks else {}


class Goals(gymnasium.Env):
    """A point that moves on a line and is rewarded near its goal."""

    observation_space = Dict(
        achieved_goal=Box(-9, 9, (1,), np.float32), desired_goal=Box(-9, 9, (1,), np.float32)
    )

    def __init__(self, actions="Discrete"):
        self.action_space = ACTIONS[actions]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.place, self.goal = self.np_random.uniform(-2, 2, (2, 1)).astype(np.float32)
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.steps += 1
        self.place = self.place + np.float32(np.sin(np.sum(action)))
        reward = float(self.compute_reward(self.place, self.goal, {}))
        observation = {"achieved_goal": self.place, "desired_goal": self.goal}
        return observation, reward, False, self.steps == 7, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (np.abs(achieved_goal - desired_goal)[..., 0] < 0.5) - 1.0


class Team:
    """A PettingZoo parallel environment in which two agents each play their own `Shapes`."""

    possible_agents = ("left", "right")

    def __init__(self):
        self.games = {name: Shapes("float64") for name in self.possible_agents}

    def observation_space(self, agent):
        return self.games[agent].observation_space

    def action_space(self, agent):
        return self.games[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.by_agent(
            game.reset(seed=None if seed is None else 2 * seed + index)
            for index, game in enumerate(self.games.values())
        )

    def step(self, actions):
        results = self.by_agent(game.step(actions[name]) for name, game in self.games.items())
        self.agents = [name for name, terminated in results[2].items() if not terminated]
        return results

    def close(self):
        pass

    def by_agent(self, results):
        columns = zip(*results, strict=True)
        return tuple(dict(zip(self.possible_agents, column, strict=True)) for column in columns)
