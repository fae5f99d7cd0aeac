"""DQN with the exploration bonus of random network distillation (Burda et al. 2019).

ringrl train --env MountainCar-v0 --algo examples/rnd.py:RND --steps 100k
"""

from dataclasses import dataclass, replace

import gymnasium
from torch import nn

import ringrl


@dataclass(frozen=True, kw_only=True)
class RND(ringrl.DQN):
    bonus: float = 1.0
    curiosity: float = 0.0  # This bonus replaces the built-in one.

    def make_extras(self, env):
        def network():
            inputs = gymnasium.spaces.flatdim(env.observation_space)
            return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64))

        return nn.ModuleDict({"predictor": network(), "fixed": network().requires_grad_(False)})

    def loss(self, online, target, step):
        reached = online.normalizer(step.next_observations)
        error = (step.modules.predictor(reached) - step.modules.fixed(reached)).square().mean(1)
        novelty = error.detach() / (error.detach().mean() + 1e-8)
        td = super().loss(
            online, target, replace(step, rewards=step.rewards + self.bonus * novelty)
        )
        return ringrl.Loss(td.losses + error, td.errors, {**td.metrics, "rnd_error": error})
