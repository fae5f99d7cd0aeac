"""MuZero's loss and its policy."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ringrl import ArraySpec, EnvSpec, Loss, PolicyInputs, ReplaySpec
from ringrl.agents.muzero.board_model import BoardModel
from ringrl.agents.muzero.networks import Model, at_zero
from ringrl.agents.muzero.scalars import cross_entropy
from ringrl.agents.muzero.search import Found, Search
from ringrl.agents.muzero.settings import MuZeroSettings
from ringrl.agents.muzero.targets import Predictions, Unroll
from ringrl.agents.muzero.trainer import POLICY, ROOT_VALUE, MuZeroTrainer
from ringrl.parts import Array, boards, only_allowed


@dataclass(frozen=True, kw_only=True)
class MuZero(MuZeroSettings):
    """To change it, subclass it and override `loss` or one of the `make_` methods."""

    def replay_spec(self, env: EnvSpec) -> ReplaySpec:
        extras = {
            POLICY: ArraySpec((env.action_count,), "float32"),
            ROOT_VALUE: ArraySpec((), "float32"),
        }
        agent = self.with_preset(env)
        lookahead = agent.unroll + agent.n_step
        return replace(super().replay_spec(env), lookahead=lookahead, extras=extras)

    def loss(self, predicted: Predictions, targets: Unroll, policies: Tensor) -> Loss | Tensor:
        """Returns a loss for each unroll. `policies` [B, U + 1, actions] are the search's.
        The trainer adds the mean head's loss and the consistency loss."""
        # Each imagined step counts 1 / U as much as the real state (appendix G).
        states = torch.arange(self.unroll + 1, device=policies.device)
        weights = torch.where(states == 0, 1.0, 1 / self.unroll)
        of_policies = -(policies * predicted.policies.log_softmax(2)).sum(2)
        of_values = cross_entropy(predicted.values, targets.values)
        of_rewards = cross_entropy(predicted.rewards[:, 1:], targets.rewards)
        policy = (of_policies * targets.happened * weights).sum(1)
        value = (of_values * targets.is_known * weights).sum(1)
        reward = (of_rewards * targets.is_known[:, :-1]).mean(1)
        metrics = {"policy_loss": policy, "value_loss": value, "reward_loss": reward}
        return Loss(policy + self.value_weight * value + reward, metrics=metrics)

    def make_network(self, env: EnvSpec, dtype: torch.dtype = torch.float32) -> Model:
        has_cells = self.latent_map and boards.find_board(self, env.observation)
        return (BoardModel if has_cells else Model)(self, env)

    def make_head(self, features: int, outputs: int) -> nn.Module:
        """Builds the layer that gives the logits of the policy, the value and the reward."""
        return at_zero(nn.Linear(features, outputs))

    def make_policy(self, env: EnvSpec, seed: int) -> Planner:
        return Planner(self, env, seed)

    def make_trainer(self, env: EnvSpec, device: torch.device, dtype: torch.dtype) -> MuZeroTrainer:
        return MuZeroTrainer(self, env, device, dtype)


class Planner:
    captured_inference = ("look", "imagine")

    def __init__(self, muzero: MuZero, env: EnvSpec, seed: int) -> None:
        self.agent = muzero = muzero.with_preset(env)
        self.network = muzero.make_network(env).requires_grad_(False)
        self.look, self.imagine = self.network.look, self.network.imagine
        self.search = Search(muzero.search_settings())
        self._action_count = env.action_count
        self._looks_one_step = muzero.mean_head and muzero.simulations == env.action_count
        self._rng = np.random.default_rng(seed)

    def act(self, inputs: PolicyInputs) -> tuple[Array, dict[str, Array]]:
        if inputs.env_steps < self.agent.random_steps and not inputs.evaluation:
            found = self._at_random(inputs)
        elif inputs.evaluation and self._looks_one_step:
            # One visit for each action is too few to outweigh a prior, so the values alone decide.
            best, actions = self.values(inputs).max(1)
            one_hot = np.eye(self._action_count, dtype=np.float32)[actions.numpy()]
            found = Found(actions.numpy(), one_hot, best.numpy())
        else:
            self.search.settings = self.agent.search_settings(inputs.env_steps)
            rng = None if inputs.evaluation else self._rng
            found = self.search.run(self, inputs.observations, inputs.action_masks, rng)
            if rng and (epsilon := self.agent.schedules["epsilon"].at(inputs.env_steps)):
                exploring = rng.random(len(found.actions)) < epsilon
                found.actions[exploring] = self._at_random(inputs).actions[exploring]
        return found.actions, {POLICY: found.policies, ROOT_VALUE: found.values}

    def values(self, inputs: PolicyInputs) -> Tensor:
        """Each action's imagined reward plus the value after it, in the environment's units.
        A forbidden action gets minus infinity. -> [N, actions]"""
        network, latents = self.network, self.network.represent(inputs.observations)
        actions = torch.arange(self._action_count).expand(len(latents), -1)
        q = network.action_values(
            latents, actions, self.agent.schedules["gamma"].at(inputs.env_steps)
        )
        if self.agent.widening:
            best = only_allowed(q, inputs.action_masks).amax(1, keepdim=True)
            q = q + network.advantage_learning(best - q)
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
