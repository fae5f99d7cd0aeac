"""MuZero's update: unroll the model along each window's actions, and fit all that it predicts."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringrl import AgentTrainer, Batch, EnvSpec, Loss, Update
from ringrl.agents.muzero.board_model import BoardModel
from ringrl.agents.muzero.consistency import Consistency, augment
from ringrl.agents.muzero.networks import Model
from ringrl.agents.muzero.search import Search
from ringrl.agents.muzero.settings import MuZeroSettings
from ringrl.agents.muzero.targets import Predictions, Unroll, unroll_targets
from ringrl.agents.muzero.turns import for_imagined_players, turn_loss
from ringrl.parts import (
    MeanHead,
    Observations,
    masks_at,
    observations_at,
    only_allowed,
    precision,
    upload,
)

POLICY, ROOT_VALUE = "search_policy", "root_value"
_MOST_IMAGINED_ACTIONS, _LIKELIEST_ACTIONS = 32, 8
"""Imagining more actions would take most of an update, so then only the likeliest are tried."""
_FAVOURED = 0.5
"""A search favours each action that has at least this fraction of the largest probability."""


class _Bootstrap(NamedTuple):
    values_at: Callable[[Tensor], Tensor]
    """Values the states at offsets [B, K] from each start."""
    is_off_policy: Tensor | None = None
    """[B, L]: the steps before which returns are cut."""
    widening: Tensor | None = None
    """[B, L]: what advantage learning subtracts from each step's reward."""


def from_stored_searches(batch: Batch) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """Bootstraps with no call of a network. A return is cut before an action that its search did
    not favour, and before a window's last step, since the state after that has no stored value."""
    policies, last = batch.extras[POLICY], batch.steps[:, None] - 1
    taken = policies.gather(2, batch.actions[..., None])[..., 0]
    is_last = torch.arange(taken.shape[1], device=taken.device) == last
    is_cut = (taken < _FAVOURED * policies.amax(2)) | (is_last & ~batch.terminated[:, None])
    return lambda ends: batch.extras[ROOT_VALUE].gather(1, ends.minimum(last)), is_cut


class MuZeroTrainer(AgentTrainer[MuZeroSettings, Model]):
    captured_inference = ("look", "imagine")

    def __init__(
        self, muzero: MuZeroSettings, env: EnvSpec, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(muzero, env, device, dtype)
        muzero, model = self.agent, self.acting_network
        self._env, self._dtype = env, dtype
        self.target_network = self.add_target(model)
        self.look, self.imagine = self.target_network.look, self.target_network.imagine
        trained = [*model.parameters()]
        if muzero.consistency_weight:
            self.consistency = Consistency(model.latent_size, muzero.projection).to(device)
            trained += self.consistency.parameters()
        self.optimizer = self.add_optimizer(*trained)

    def train_step(self, batch: Batch) -> Update:
        self._reanalyse(batch)
        return self.learn(batch)

    def _reanalyse(self, batch: Batch) -> None:
        """Gives the batch's first windows new search policies. The ring keeps the old ones."""
        count = round(self.agent.reanalyse * len(batch.steps))
        if not count:
            return
        states = self.agent.unroll + 1
        offsets = torch.arange(states, device=self.device).expand(count, -1)
        stacks, masks = observations_at(batch, offsets), masks_at(batch, offsets)
        search = Search(self.agent.search_settings(self.env_steps))
        found = search.run(self, stacks, masks, np.random.default_rng(self.updates))
        policies = torch.from_numpy(found.policies).view(count, states, -1)
        batch.extras[POLICY][:count, :states].copy_(upload(policies, self.device))

    def learn(self, batch: Batch) -> Update:
        muzero, model = self.agent, self.acting_network
        batch = self.with_learning_rewards(batch)
        with torch.no_grad():
            values_at, is_off_policy, widening = self._bootstrap(batch)
            targets = unroll_targets(batch, muzero.unroll, self.gamma, values_at, is_off_policy)
            if widening is not None:
                lowered = widening[:, : muzero.unroll] * targets.happened[:, :-1]
                targets = targets._replace(rewards=targets.rewards - lowered)
        latents = self._imagine(batch, targets)
        flat = model.predict(latents.flatten(0, 1))
        outputs = [each.reshape(*latents.shape[:2], -1) for each in flat]
        predicted, scalars = (
            Predictions(outputs[0], outputs[1], outputs[2], latents),
            model.scalars(outputs),
        )

        targets = targets._replace(modules=self.extras)
        if self._env.takes_turns:
            targets = for_imagined_players(targets, batch, outputs[-1].detach())
        loss = muzero.loss(predicted, targets, batch.extras[POLICY][:, : muzero.unroll + 1])
        losses, errors, metrics = loss if isinstance(loss, Loss) else Loss(loss)
        metrics = {**metrics, "mean_target": targets.values[:, 0]}
        if errors is None:
            errors = scalars[0, :, 0].detach() - targets.values[:, 0]
        if model.mean_head:
            losses = losses + self._mean_loss(model.mean_head, outputs, scalars, targets)
        if isinstance(model, BoardModel):
            offsets = torch.arange(muzero.unroll + 1, device=self.device).expand(len(latents), -1)
            errors_of_boards = model.board_errors(latents, observations_at(batch, offsets))
            metrics["board_loss"] = (errors_of_boards * targets.happened).mean(1)
            losses = losses + metrics["board_loss"]
        if self._env.takes_turns:
            metrics["turn_loss"] = turn_loss(outputs[-1][:, 1:], batch)
            losses = losses + metrics["turn_loss"]
        if muzero.consistency_weight:
            inconsistency = (self._inconsistency(batch, latents) * targets.happened[:, :-1]).mean(1)
            losses = losses + muzero.consistency_weight * inconsistency
            metrics["consistency_loss"] = inconsistency

        update = self.minimize(self.optimizer, Loss(losses, errors, metrics), batch.weights)
        self.move_targets()
        return update

    def _mean_loss(
        self, head: MeanHead, outputs: list[Tensor], scalars: Tensor, targets: Unroll
    ) -> Tensor:
        """The mean head's loss over all states' values and all steps' rewards. -> [B]"""
        values, rewards = scalars
        is_known = torch.cat([targets.is_known, targets.is_known[:, :-1]], 1)
        found = torch.cat([values, rewards[:, 1:]], 1) * is_known
        wanted = torch.cat([targets.values, targets.rewards], 1) * is_known
        precisions = torch.cat([outputs[3][..., 1], outputs[4][:, 1:, 1]], 1)
        losses = head.loss(found, wanted, precisions, self.acting_network.normalizer.resolution())
        return self.agent.value_weight * (losses * is_known).sum(1) / self.agent.unroll

    def _imagine(self, batch: Batch, targets: Unroll) -> Tensor:
        """Unrolls the model along the stored actions. -> latent states [B, U + 1, ...]"""
        model, unroll = self.acting_network, self.agent.unroll
        taken = batch.actions[:, :unroll]
        anything = torch.randint(self._env.action_count, taken.shape, device=self.device)
        actions = torch.where(targets.happened[:, :-1], taken, anything)
        start = observations_at(batch, torch.zeros_like(batch.steps)[:, None])
        with precision(self.device, self._dtype):
            latents = [model.represent(start, self._augment)]
            for step in range(unroll):
                latest = latents[-1]
                # Halving the gradient keeps it from growing with the unroll's length.
                halved = (latest + latest.detach()) / 2 if step else latest
                latents.append(model.advance(halved, actions[:, step]))
        return torch.stack(latents, 1).float()

    def _inconsistency(self, batch: Batch, latents: Tensor) -> Tensor:
        """The consistency loss of each imagined state. -> [B, U]"""
        offsets = torch.arange(1, latents.shape[1], device=self.device).expand(len(latents), -1)
        with torch.no_grad():
            seen = self._each(
                batch, offsets, lambda x: self.acting_network.represent(x, self._augment)
            )
        losses: Tensor = self.consistency(latents[:, 1:].flatten(0, 1), seen.flatten(0, 1))
        return losses.view(offsets.shape)

    def _bootstrap(self, batch: Batch) -> _Bootstrap:
        muzero, target = self.agent, self.target_network
        if muzero.greedy_values and muzero.cut_returns and not muzero.fresh_values:
            return _Bootstrap(*from_stored_searches(batch))
        if not (muzero.fresh_values and muzero.greedy_values):
            return _Bootstrap(partial(self._values_at, batch))
        count, lookahead = batch.rewards.shape
        offsets = torch.arange(lookahead + 1, device=self.device).minimum(batch.steps[:, None])
        latents = self._each(batch, offsets, target.represent)
        values = self._state_values(latents, masks_at(batch, offsets))
        if not (muzero.cut_returns or muzero.widening):
            return _Bootstrap(partial(values.gather, 1))
        left, taken = latents[:, :-1].flatten(0, 1), batch.actions.reshape(-1, 1)
        gaps = values[:, :-1] - target.action_values(left, taken, self.gamma).view(count, -1)
        widening = target.advantage_learning(gaps.relu()) if muzero.widening else None
        regrets = gaps if widening is None else gaps - widening
        is_off_policy = regrets > self.regret_tolerance() if muzero.cut_returns else None
        return _Bootstrap(partial(values.gather, 1), is_off_policy, widening)

    def _values_at(self, batch: Batch, ends: Tensor) -> Tensor:
        def fresh(offsets: Tensor) -> Tensor:
            latents = self._each(batch, offsets, self.target_network.represent)
            return self._state_values(latents, masks_at(batch, offsets))

        if self.agent.fresh_values:
            return fresh(ends)
        # No step of the window leaves its last state, so that one has no stored value.
        last = batch.steps[:, None]
        stored = batch.extras[ROOT_VALUE].gather(1, torch.minimum(ends, last - 1))
        return torch.where(ends == last, fresh(last), stored)

    def _state_values(self, latents: Tensor, masks: Tensor | None) -> Tensor:
        """The target network's values of latent states. [B, K, ...] -> [B, K]"""
        target, flat = self.target_network, latents.flatten(0, 1)
        if self.agent.greedy_values:
            return self._best_step(flat, masks).view(latents.shape[:2])
        return target.scalars(target.predict(flat))[0].view(latents.shape[:2])

    def _best_step(self, latents: Tensor, masks: Tensor | None) -> Tensor:
        """The best action's imagined reward plus the value after it. [N, ...] -> [N]"""
        target, count = self.target_network, self._env.action_count
        actions = torch.arange(count, device=self.device).expand(len(latents), -1)
        if count > _MOST_IMAGINED_ACTIONS:
            logits = only_allowed(target.predict(latents)[0], masks)
            actions = logits.topk(_LIKELIEST_ACTIONS).indices
            masks = None if masks is None else masks.gather(1, actions)
        return only_allowed(target.action_values(latents, actions, self.gamma), masks).amax(1)

    def _each(
        self, batch: Batch, offsets: Tensor, represent: Callable[[Observations], Tensor]
    ) -> Tensor:
        """Represents the observations at offsets [B, K]. Images go one offset at a time, which
        bounds the memory. -> [B, K, ...]"""
        pieces = offsets.split(1, 1) if self._env.observation.has_image else [offsets]  # type: ignore[no-untyped-call]
        with precision(self.device, self._dtype):
            each = [represent(observations_at(batch, piece)) for piece in pieces]
        return torch.cat([x.reshape(len(offsets), -1, *x.shape[1:]) for x in each], 1).float()

    def _augment(self, stacks: Observations) -> Observations:
        muzero = self.agent
        is_on = muzero.consistency_weight and muzero.shift
        return augment(stacks, self._env.observation, muzero.shift) if is_on else stacks
