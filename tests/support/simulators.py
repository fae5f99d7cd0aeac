"""Stand-ins for batched simulators, with the conventions of their sources, over `Counting`."""

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from counting import Counting

COUNT = 3


class Batched:
    """Steps `Counting` environments into arrays that it reuses, as a simulator does."""

    single_observation_space = Counting.observation_space
    single_action_space = Counting.action_space

    def __init__(self):
        self.members = [Counting() for _ in range(COUNT)]
        self.state = np.zeros((COUNT, *Counting.observation_space.shape), np.int64)

    def restart(self, indices, seed=None):
        for i in indices:
            self.state[i] = self.members[i].reset(seed=None if seed is None else seed + i)[0]

    def advance(self, actions):
        results = [env.step(int(a)) for env, a in zip(self.members, actions, strict=True)]
        self.state[:], *outcomes = (np.array(each) for each in list(zip(*results, strict=True))[:4])
        return outcomes


class TorchSimulator(Batched, gymnasium.Env):
    num_envs, device = COUNT, "cpu"
    observation_space = batch_space(Counting.observation_space, COUNT)
    action_space = batch_space(Counting.action_space, COUNT)

    def reset(self, *, seed=None, options=None):
        indices = (options or {}).get("env_idx", torch.arange(COUNT))
        self.restart(indices.to(self.device).tolist(), seed)
        return torch.from_numpy(self.state), {}

    def step(self, action):
        outcomes = map(torch.from_numpy, self.advance(action.to(self.device)))
        steps = torch.tensor([env.t for env in self.members])
        return torch.from_numpy(self.state), *outcomes, {"t": steps}


class ManiSkill(TorchSimulator):
    elapsed_steps = torch.zeros(COUNT)
    # A ManiSkillVectorEnv leaves this in the metadata of the whole class.
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "render_modes": []}  # noqa: RUF012


class ManiSkillVector(VectorEnv):
    num_envs, auto_reset, metadata = COUNT, True, ManiSkill.metadata
    single_observation_space = Counting.observation_space
    single_action_space = Counting.action_space

    def __init__(self):
        self.base_env = ManiSkill()

    def reset(self, **options):
        return self.base_env.reset(**options)

    def step(self, actions):
        observations, rewards, terminated, truncated, info = self.base_env.step(actions)
        if (ended := terminated | truncated).any():
            finals = {"final_observation": observations.clone(), "final_info": info}
            observations, info = self.reset(options={"env_idx": ended.nonzero()[:, 0]})
            info |= finals | {f"_{key}": ended for key in finals}
        return observations, rewards, terminated, truncated, info

    def call(self, name, *args):
        return getattr(self.base_env, name)(*args)


class Isaac(TorchSimulator):
    is_vector_env = True

    def __init__(self, compute_final_obs=False):
        super().__init__()
        self.compute_final_obs, self.extras = compute_final_obs, {}

    def step(self, action):
        observations, rewards, terminated, truncated, _ = super().step(action)
        if ended := (terminated | truncated).nonzero()[:, 0].tolist():
            if self.compute_final_obs:
                self.extras["final_obs"] = observations.clone()
            self.extras["log"] = {"Episode_Reward/alive": torch.tensor(1.0)}
            self.restart(ended)
        return observations, rewards, terminated, truncated, self.extras


class Puffer(Batched):
    num_agents = COUNT

    def reset(self, seed):
        self.restart(range(COUNT), int(seed))
        return self.state, []

    def step(self, actions):
        assert actions.dtype == np.int32
        rewards, terminated, truncated = self.advance(actions)
        self.restart(ended := np.flatnonzero(terminated | truncated))
        return self.state, rewards, terminated, truncated, [{"n": len(ended)}] * bool(len(ended))


class Reacher(gymnasium.Env):
    """Isaac Lab's spaces: observations in a group, and actions with no bounds."""

    is_vector_env, num_envs, device = True, 8, "cpu"
    single_observation_space = gymnasium.spaces.Dict(policy=gymnasium.spaces.Box(-1, 1, (1,)))
    single_action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    observation_space = batch_space(single_observation_space, num_envs)
    action_space = batch_space(single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        self.goals = torch.rand(self.num_envs, 1) * 2 - 1
        return {"policy": self.goals}, {}

    def step(self, action):
        rewards = -(action.to(self.device) - self.goals).abs()[:, 0]
        ended = torch.ones(self.num_envs, dtype=torch.bool)
        return self.reset()[0], rewards, ended, ~ended, {}


def made(kind, **kwargs):
    """Makes an environment under the wrappers that `gymnasium.make` adds."""
    spec = gymnasium.envs.registration.EnvSpec("Simulator-v0", kind, disable_env_checker=True)
    return gymnasium.make(spec, **kwargs)


def reacher():
    return made(Reacher)
