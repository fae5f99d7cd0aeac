"""MuZero's loss, and how it acts."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from ringrl.agents.losses import only_allowed
from ringrl.agents.muzero.networks import Model, at_zero
from ringrl.agents.muzero.scalars import cross_entropy
from ringrl.agents.muzero.search import Found, Search
from ringrl.agents.muzero.settings import MuZeroSettings
from ringrl.agents.muzero.targets import Predictions, Unroll
from ringrl.agents.muzero.trainer import POLICY, ROOT_VALUE, MuZeroTrainer
from ringrl.core.algorithm import Loss, PolicyInputs, RunDefaults
from ringrl.core.specs import ArraySpec, EnvSpec, ReplaySpec

if TYPE_CHECKING:
    from ringrl.core.algorithm import Actions


@dataclass(frozen=True, kw_only=True)
class MuZero(MuZeroSettings):
    """To change it, subclass it and override `loss`, `make_head` or `make_optimizer`."""

    @classmethod
    def env_defaults(cls, env: EnvSpec) -> dict[str, Any]:
        for_all: dict[str, Any] = {"gamma": 0.99, "n_step": 2, "unroll": 2, "greedy_values": True}
        for_all |= {"search": "gumbel", "simulations": 8, "entropy": 0.05}
        # Clipping the gradient would discount the batches that hold a rare, large reward.
        for_all |= {"value_weight": 10.0, "max_grad_norm": 0.0, "layer_norm": True}
        for_vectors = {
            "lr": cls._default_lr("linear:1e-3:2e-4:100k,cooldown", 1e-3),
            "target_every": 25,
            "prioritized": False,
            "epsilon": "linear:1:0.02:5k",
            "consistency_weight": 0.0,
        }
        if env.observation.is_tabular:  # one category says nothing of another, so each needs visits
            for_vectors |= {"epsilon": "linear:1:0.1:20k", "noise_repeat": 0.9}
            # A table's values are exact one step ahead. A deeper search averages in poor actions,
            # and cannot see which of a step's random outcomes occurred.
            for_vectors["simulations"] = min(env.action_count, cls.considered)
        small = {"channels": 16, "hidden": (128,), "global_pool": True}
        small |= {"temperature": 1.0, "latent_map": False}
        for_images = small | {"lr": cls._default_lr("5e-4,cooldown", 5e-4), "projection": 128}
        for_grids = small | {
            "lr": cls._default_lr("linear:1e-3:2e-4:200k,cooldown", 1e-3),
            "target_every": 250,
            "noise_repeat": 0.9,
            "epsilon": "linear:1:0:40k",
            "reanalyse": 0.25,
            "consistency_weight": 0.0,
        }
        space = env.observation
        own = for_images if space.has_image else for_grids if space.has_grid else for_vectors
        return for_all | own | super().env_defaults(env)

    @classmethod
    def implied_settings(cls, chosen: Collection[str]) -> dict[str, Any]:
        # Whoever asks for residual blocks means the papers' network.
        implied = {"latent_map": True} if "blocks" in chosen else {}
        return super().implied_settings(chosen) | implied

    def run_defaults(self, env: EnvSpec) -> RunDefaults:
        usual = super().run_defaults(env)
        if env.observation.has_image:
            return replace(usual, learning_starts=2_000)
        if env.observation.has_grid:
            return replace(usual, batch_size=64, samples_per_insert=32, replay_capacity=200_000)
        return usual

    def replay_spec(self, env: EnvSpec) -> ReplaySpec:
        extras = {
            POLICY: ArraySpec((env.action_count,), "float32"),
            ROOT_VALUE: ArraySpec((), "float32"),
        }
        return replace(super().replay_spec(env), lookahead=self.unroll + self.n_step, extras=extras)

    def loss(self, predicted: Predictions, targets: Unroll, policies: Tensor) -> Loss | Tensor:
        """One loss for each of the B unrolls. `policies` [B, U + 1, actions] are the search's.
        The trainer adds the consistency loss."""
        # Each imagined step counts 1 / U as much as the real state (appendix G).
        states = torch.arange(self.unroll + 1, device=policies.device)
        shares = torch.where(states == 0, 1.0, 1 / self.unroll)
        of_policies = -(policies * predicted.policies.log_softmax(2)).sum(2)
        of_values = cross_entropy(predicted.values, targets.values)
        of_rewards = cross_entropy(predicted.rewards[:, 1:], targets.rewards)
        policy = (of_policies * targets.happened * shares).sum(1)
        value = (of_values * targets.is_known * shares).sum(1)
        reward = (of_rewards * targets.is_known[:, :-1]).mean(1)
        metrics = {"policy_loss": policy, "value_loss": value, "reward_loss": reward}
        return Loss(policy + self.value_weight * value + reward, metrics=metrics)

    def make_head(self, features: int, outputs: int) -> nn.Module:
        """From [B, features] to the logits of the policy, the value and the reward, end to end."""
        return at_zero(nn.Linear(features, outputs))

    def make_policy(self, env: EnvSpec, seed: int) -> Planner:
        return Planner(self, env, seed)

    def make_trainer(self, env: EnvSpec, device: torch.device, dtype: torch.dtype) -> MuZeroTrainer:
        return MuZeroTrainer(self, env, device, dtype)


class Planner:
    _inference_methods = ("look", "imagine")

    def __init__(self, muzero: MuZero, env: EnvSpec, seed: int) -> None:
        self.agent = muzero
        self.network = Model(muzero, env).requires_grad_(False)
        self.look, self.imagine = self.network.look, self.network.imagine
        self.search = Search(muzero.search_settings())
        self._action_count = env.action_count
        self._looks_one_step = muzero.mean_head and muzero.simulations == env.action_count
        self._rng = np.random.default_rng(seed)

    def act(self, inputs: PolicyInputs) -> Actions:
        if inputs.env_steps < self.agent.random_steps and not inputs.evaluation:
            found = self._at_random(inputs)
        else:
            self.search.settings = self.agent.search_settings(inputs.env_steps)
            rng = None if inputs.evaluation else self._rng
            found = self.search.run(self, inputs.observations, inputs.action_masks, rng)
            if inputs.evaluation and self._looks_one_step:
                # One visit each is too few to outweigh a prior, so the values alone decide.
                found.actions[:] = self.values(inputs).argmax(1).numpy()
            if rng and (epsilon := self.agent.schedules["epsilon"].at(inputs.env_steps)):
                exploring = rng.random(len(found.actions)) < epsilon
                found.actions[exploring] = self._at_random(inputs).actions[exploring]
        return found.actions, {POLICY: found.policies, ROOT_VALUE: found.values}

    def values(self, inputs: PolicyInputs) -> Tensor:
        """[N, actions]: one imagined step's reward and the value after it, in the rewards' own
        units. Minus infinity where an action is masked."""
        network, latents = self.network, self.network.represent(inputs.observations)
        actions = torch.arange(self._action_count).expand(len(latents), -1)
        q = network.action_values(
            latents, actions, self.agent.schedules["gamma"].at(inputs.env_steps)
        )
        return only_allowed(network.normalizer.in_reward_units(q), inputs.action_masks)

    def tune(self, **settings: Any) -> None:
        self.agent = self.agent.with_settings(settings)

    def _at_random(self, inputs: PolicyInputs) -> Found:
        allowed = np.ones((len(inputs.streams), self._action_count), np.float32)
        if inputs.action_masks is not None:
            allowed *= inputs.action_masks.numpy()
        actions = (allowed + self._rng.random(allowed.shape)).argmax(1)
        return Found(
            actions, allowed / allowed.sum(1, keepdims=True), np.zeros(len(actions), np.float32)
        )
