"""Soft actor-critic (Haarnoja et al. 2018, "Soft Actor-Critic Algorithms and Applications").

The policy and both critics read one encoder, which only the critics train (Yarats et al. 2021).
With `critic_only`, the policy's loss trains it too.
Unit-length weights, categorical critics and batch norm, as in XQC, are settings. `preset="paper"`
gives the paper's set-up.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

import ringrl
from ringrl import Batch, EnvSpec, Loss, PolicyInputs, Transitions, Update, parts, setting
from ringrl.parts import Observations


@dataclass(frozen=True, kw_only=True)
class SAC(ringrl.Agent):
    """To change it, subclass it and override `loss`, `policy_loss` or a `make_` method."""

    presets = ringrl.PRESETS["sac"]
    takes_critic_only = True

    temperature: float = setting(above=0)
    """The entropy bonus's weight at the start of the run."""
    learn_temperature: bool = setting()
    entropy_per_action: float = setting()
    """The target entropy for each continuous action dimension."""
    choice_entropy: float = setting(at_least=0, below=1)
    """The target entropy for discrete choices, as a fraction of the most that they can have."""
    pessimistic: bool = setting()
    """Whether an action is worth the lesser of the two critics' values, or else their mean."""
    policy_share: float = setting(above=0, at_most=1)
    """The fraction of each batch that the policy learns from."""
    cloning: float = setting(at_least=0)
    """The weight of a term that keeps the policy near the stored actions."""
    random_steps: int = setting()
    noise_repeat: float = setting(at_least=0, below=1)
    """The probability that an environment explores with its last step's noise again."""
    atoms: int = setting()
    """The size of the critics' categorical distribution. With 0, they learn only its mean."""
    batch_norm: bool = setting()
    policy_batch_norm: bool = setting()
    """Whether `batch_norm` applies to the policy too, which otherwise has layer norm."""
    unit_weights: bool = setting()
    """Whether each row of the dense layers is scaled back to length 1 after each update."""
    features: int = setting(above=0)
    """The number of features that the built-in encoder makes of an image."""
    damp_spikes: bool = setting()
    """Whether normalisation keeps a rare spike in an observation near the other inputs' size."""

    def loss(self, networks: "SACTrainer", features: Tensor, step: Transitions) -> Loss | Tensor:
        """Returns the critics' loss for each transition, whose observations gave `features`."""
        policy, stored = networks.acting_network, (features, step.actions)
        temperature = policy.normalizer.at_resolution(networks.temperature)
        with torch.no_grad():
            # The policy reads the target's features too, which saves a pass through the encoder.
            next_features = networks.target_features(step.next_observations)
            next_actions, log_densities = policy.sample(next_features, step.next_action_masks)
            twins = networks.target_critics
            returns_of = twins.lesser if self.pessimistic else twins.mixed
            following = returns_of(next_features, next_actions, beside=stored)
            targets = step.rewards + step.discounts * (following - temperature * log_densities)
        return networks.critics.loss(*stored, targets, beside=(next_features, next_actions))

    def policy_loss(self, q: Tensor, log_densities: Tensor, temperature: Tensor) -> Tensor:
        """`q` [B, 2] has both critics' values of actions that the policy just drew. -> [B]"""
        return temperature * log_densities - self.worth(q)

    def worth(self, q: Tensor) -> Tensor:
        """What an action is worth, given both critics' values. [B, 2] -> [B]"""
        return q.min(1).values if self.pessimistic else q.mean(1)

    def make_network(
        self, env: EnvSpec, dtype: torch.dtype = torch.float32
    ) -> parts.StochasticActor:
        swaps_norm = self.batch_norm and not self.policy_batch_norm
        actor = replace(self, batch_norm=False, layer_norm=True) if swaps_norm else self
        return parts.StochasticActor(
            actor, env, dtype, image_features=self.features, damp_spikes=self.damp_spikes
        )

    def make_head(self, features: int, outputs: int) -> nn.Module:
        norms = {"layer_norm": self.layer_norm, "batch_norm": self.batch_norm}
        layers = parts.dense_layers(features, self.hidden, **norms)
        return layers.append(nn.Linear(self.hidden[-1], outputs))

    def make_policy(self, env: EnvSpec, seed: int) -> "SACPolicy":
        return SACPolicy(self, env, seed)

    def make_trainer(self, env: EnvSpec, device: torch.device, dtype: torch.dtype) -> "SACTrainer":
        return SACTrainer(self, env, device, dtype)

    def check_settings(self) -> None:
        super().check_settings()
        if self.atoms == 1:
            raise ringrl.RefusedError("--set atoms got 1, but must be 0, or 2 or more.")


class SACPolicy(ringrl.AgentPolicy[SAC, parts.StochasticActor]):
    def __init__(self, agent: SAC, env: EnvSpec, seed: int) -> None:
        super().__init__(agent, env)
        self._noise = parts.GaussianNoise(seed, self.agent.noise_repeat)

    def choose(self, outputs: Tensor, inputs: PolicyInputs) -> Tensor:
        distribution = self.network.distribution(outputs, inputs.action_masks)
        if inputs.evaluation:
            return distribution.greedy()
        self._noise.is_urgent = inputs.real_time
        return distribution.explore(self._noise, inputs.env_steps < self.agent.random_steps)


class SACTrainer(ringrl.AgentTrainer[SAC, parts.StochasticActor]):
    def __init__(self, agent: SAC, env: EnvSpec, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(agent, env, device, dtype)
        sac, policy = self.agent, self.acting_network
        self.critics = parts.Critics(sac, policy, sac.atoms, sac.batch_norm, self.privileged)
        self.critics.to(device)
        self._project_weights()
        self.features, self.target_features = self.critic_features, self.add_target_features()
        self.target_critics = self.add_target(self.critics)
        first = torch.tensor(math.log(sac.temperature), device=device)
        self.log_temperature = nn.Parameter(first, requires_grad=sac.learn_temperature)
        self.critic_optimizer = self.add_optimizer(
            *policy.feature_parameters(), self.critics, self.privileged
        )
        is_trained = any(each.requires_grad for each in policy.feature_parameters())
        self._policy_trains_encoder = is_trained and self.privileged is not None
        self.behaviour = parts.make_behaviour(sac, policy.normalizer, device)
        self.policy_optimizer = self.add_optimizer(
            policy.head, self.behaviour, self.log_temperature
        )

    @property
    def temperature(self) -> Tensor:
        """It falls with the learning rate's cooldown, so the last policy maximises only rewards."""
        return self.log_temperature.detach().exp() * self.cooldown

    def target_q(self, observations: Observations, actions: Tensor) -> Tensor:
        q: Tensor = self.target_critics(self.target_features(observations), actions)
        return q

    def learn(self, batch: Batch) -> Update:
        step = self.transitions(batch)
        features = self.features(step.observations)
        loss = self.agent.loss(self, features, step)
        pull = self._pull_of_policy(features, step) if self._policy_trains_encoder else 0.0
        update = self.minimize(self.critic_optimizer, loss, step.weights, pull)
        update.metrics.update(self._improve_policy(features.detach(), step))
        self._project_weights()
        self.move_targets()
        return update

    def regrets(self, observations: Observations, actions: Tensor, masks: Tensor | None) -> Tensor:
        features = self.target_features(observations)
        drawn, _ = self.acting_network.sample(features, masks)
        return self.target_critics.regrets(features, drawn, actions)

    def _improve_policy(self, features: Tensor, step: Transitions) -> dict[str, Tensor]:
        sac, policy, temperature = self.agent, self.acting_network, self.temperature
        rows = slice(max(round(len(features) * sac.policy_share), 2))
        features, masks = features[rows], step.action_masks
        outputs = policy.from_features(features)
        drawn = policy.distribution(outputs, None if masks is None else masks[rows])
        losses, q, log_densities = self._policy_losses(drawn, features, temperature)
        weights = {"cloning": sac.cloning, "unseen": sac.unseen_penalty}
        penalty = parts.offline_policy_penalty(policy, self.behaviour, step, drawn, q, **weights)
        loss = (losses + penalty).mean()

        entropy = drawn.target_entropy(sac.entropy_per_action, sac.choice_entropy)
        tuning = parts.temperature_loss(self.log_temperature, log_densities, entropy)
        # A cooldown lowers the entropy on purpose, so the temperature is not learnt during it.
        self.descend(self.policy_optimizer, loss + tuning * (self.cooldown == 1))
        entropy = -log_densities.detach().mean()
        return {"policy_loss": loss.detach(), "entropy": entropy, "temperature": temperature}

    def _policy_losses(
        self, drawn: Any, features: Tensor, temperature: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Draws actions, and returns their losses, their values and their log densities."""
        actions, log_densities = drawn.sample()
        q, worth = self.critics(features, actions), self.agent.worth
        losses = self.agent.policy_loss(q, log_densities, temperature)
        if self.acting_network.parts.coding.choices:
            losses = losses + drawn.choice_loss(
                actions, worth(q), lambda others: worth(self.critics(features, others))
            )
        return losses, q, log_densities

    def _pull_of_policy(self, features: Tensor, step: Transitions) -> Tensor:
        """Returns zeros [B] whose gradient is that of the policy's loss in the encoder. Critics
        that see the true state have no need of the encoder, so they alone would not train it."""
        policy, seen = self.acting_network, features.detach().requires_grad_()
        drawn = policy.distribution(policy.from_features(seen), step.action_masks)
        losses, *_ = self._policy_losses(drawn, features.detach(), self.temperature)
        (gradient,) = torch.autograd.grad(losses.sum(), seen)
        return ((features - features.detach()) * gradient).sum(1)

    def _project_weights(self) -> None:
        if self.agent.unit_weights:
            parts.scale_rows_to_one(self.acting_network.head)
            self.critics.scale_rows_to_one()
