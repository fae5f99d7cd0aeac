"""Soft actor-critic with a learnt temperature: settings and losses, networks, policy, update.

It follows Haarnoja et al. 2018, "Soft Actor-Critic Algorithms and Applications". The policy and
both critics read one encoder, which only the critics train (Yarats et al. 2021). For vectors that
encoder has no weights: it lays the observation's parts end to end.

Unit-length weights, categorical critics and batch norm are settings, as in XQC.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from ringrl.agents.agent import Agent
from ringrl.agents.losses import (
    compressed_support,
    cross_entropy,
    project,
    soft_values,
    temperature_loss,
)
from ringrl.agents.parts.action_parts import ActionParts
from ringrl.agents.parts.critics import Critics
from ringrl.agents.parts.dense import dense_layers, running_statistics, scale_rows_to_one
from ringrl.agents.parts.distributions import Exploration, Hybrid, SquashedGaussian
from ringrl.agents.parts.encoders import describe, encode, make_encoder
from ringrl.agents.parts.mean_head import MeanHead
from ringrl.agents.parts.normalizer import Normalizer
from ringrl.agents.parts.sequences import Unrolled, unroll
from ringrl.agents.trainer import AgentTrainer
from ringrl.core.algorithm import Loss, PolicyInputs, RunDefaults, Update
from ringrl.core.batch import Batch, Observations, Transitions
from ringrl.core.errors import RefusedError
from ringrl.core.settings import require
from ringrl.core.spaces import map_parts
from ringrl.core.specs import EnvSpec

if TYPE_CHECKING:
    from ringrl.core.algorithm import Actions

_LARGEST_REWARD, _SHORTEST_HORIZON, _LONGEST_HORIZON = 4.0, 100, 10_000
"""The outermost atoms are worth this normalised reward, paid over the discount's horizon. Even a
short horizon needs room for one rare reward, which normalisation can leave at several hundred."""
_MANY_NUMBERS = 12
"""The action dimension from which 3-step returns are the default."""
_BODY_INPUTS, _BODY_JOINTS = 10, 3
"""The observation and action dimensions from which critics have batch norm. It learns a gait much
sooner than layer norm, but its noise costs the precision that small control tasks need."""
_STANDBY_WEIGHT = 1e-4
"""An unused mean head must be ready to take over. At this weight Adam trains its own rows at the
full rate, and the layers below hardly notice it."""
_PLAIN: dict[str, Any] = {"batch_norm": False, "layer_norm": True, "unit_weights": False}
_PLAIN |= {"atoms": 0, "tau": 0.01, "recency": 1, "random_steps": 1_000, "bf16_products": False}
_WITH_PLAIN_CRITICS = {"loss", "make_head", "recurrent", "her", "dataset", "demonstrations"}


@dataclass(frozen=True, kw_only=True)
class SAC(Agent):
    """To change it, subclass it and override `loss`, `policy_loss`, `make_head` or
    `make_optimizer`."""

    in_reward_units: ClassVar[tuple[str, ...]] = (*Agent.in_reward_units, "temperature")

    lr: float | str = "linear:1e-3:3e-4:100k,cooldown"
    n_step: int = 1
    tau: float = 0.03
    target_every: int = 1
    recency: int = 4
    recent_share: float = 0.5
    normalize_rewards: bool = True
    bf16_products: bool = True
    damp_spikes: bool = True
    """Whether `normalize_observations` keeps a rare spike near the size of the other inputs."""
    layer_norm: bool = True
    batch_norm: bool = False
    policy_batch_norm: bool = False
    """Whether `batch_norm` is for the policy too. Otherwise that has layer norm. Actors use a batch
    norm's running statistics, whose lag it magnifies where observations hardly vary."""
    unit_weights: bool = True
    """After each update, each row of the dense layers is scaled back to length 1."""
    atoms: int = 64
    """With `normalize_rewards`, the critics learn a distribution over this many returns. Without
    it, or with 0, they learn its mean."""
    policy_share: float = 0.5
    """The share of each batch from which the policy learns."""
    features: int = 64
    """What the built-in encoder makes of an observation that has an image."""
    temperature: float = 0.2
    """At the start."""
    learn_temperature: bool = True
    entropy_per_action: float = -0.5
    """The temperature aims at this entropy, for each number in an action."""
    choice_entropy: float = 0.2
    """And for an action's discrete parts, at this share of the most that they could have."""
    cloning: float = 0.0
    """The weight of a term that keeps the policy near the stored actions."""
    random_steps: int = 1_000
    """The run's first steps take uniformly random actions."""
    noise_repeat: float = 0.5
    """The chance that an environment explores with the noise of its last step again."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "above 0", lambda value: value > 0, "features", "temperature")
        require(self, "0, or 2 or more", lambda value: value == 0 or value >= 2, "atoms")
        require(self, "above 0, and 1 at most", lambda value: 0 < value <= 1, "policy_share")
        require(
            self,
            "from 0 to below 1",
            lambda value: 0 <= value < 1,
            "choice_entropy",
            "noise_repeat",
        )
        require(self, "0 or more", lambda value: value >= 0, "cloning")

    @classmethod
    def env_defaults(cls, env: EnvSpec) -> dict[str, Any]:
        for_images = {
            "lr": "5e-4,cooldown",
            "hidden": (256, 256),
            "n_step": 5,
            "entropy_per_action": -1.0,
        }
        for_images |= {"policy_share": 1.0, "noise_repeat": 0.0}
        numbers = env.action_coding.numbers
        # With fewer, a body may first learn to move on its back, and keep to that.
        for_vectors: dict[str, Any] = {"random_steps": 1_000 * min(max(numbers, 1), 5)}
        if numbers >= _MANY_NUMBERS:
            # Such a body is still learning to stand when a cooldown would begin.
            for_vectors |= {"n_step": 3, "regret_tolerance": 1.0, "lr": "linear:1e-3:3e-4:100k"}
        inputs = sum(math.prod(leaf.shape) for _, leaf in env.observation.leaves())
        if inputs >= _BODY_INPUTS and numbers >= _BODY_JOINTS:
            for_vectors |= {"batch_norm": True, "layer_norm": False}
        own = _PLAIN | for_images if env.observation.has_image else for_vectors
        return own | super().env_defaults(env)

    @classmethod
    def implied_settings(cls, chosen: Collection[str]) -> dict[str, Any]:
        is_plain = _WITH_PLAIN_CRITICS.intersection(chosen)
        implied = super().implied_settings(chosen) | (_PLAIN if is_plain else {})
        implied |= {"bf16_products": False} if "encoder" in chosen else {}
        # What helps a body to find its gait makes reaching a goal less precise.
        implied |= {"noise_repeat": 0.0, "damp_spikes": False} if "her" in chosen else {}
        # A batch has its demonstrations at its end.
        implied |= {"policy_share": 1.0} if "demonstrations" in chosen else {}
        # A file's rows are all as old, and a fixed temperature may leave recent actions all alike.
        implied |= {"recency": 1} if {"prefill", "learn_temperature"}.intersection(chosen) else {}
        return implied

    def run_defaults(self, env: EnvSpec) -> RunDefaults:
        usual = replace(super().run_defaults(env), learning_starts=1_000)
        if env.observation.has_image:
            usual = replace(usual, batch_size=64, samples_per_insert=32, steps=1_000_000)
        else:
            ratio = 128 if self.recurrent == "none" else 64
            few = self.recurrent == "none" and self.her == "none"
            usual = replace(
                usual, samples_per_insert=ratio, replay_capacity=1_000_000, few_envs=few
            )
        return self.in_sequences(usual)

    def loss(self, networks: "SACTrainer", features: Tensor, step: Transitions) -> Loss | Tensor:
        """The critics' loss for each of the B transitions, whose observations are `features`."""
        critics, temperature = networks.critics, networks.temperature
        present = features, step.actions
        if (resolution := critics.resolution()) is not None:
            temperature = temperature * resolution  # the policy weighs it against raw outputs
        with torch.no_grad():
            next_features = networks.features(step.next_observations)
            policy, masks = networks.acting_network, step.next_action_masks
            next_actions, log_densities = policy.sample(next_features, masks)
            next_pairs = networks.target_features(step.next_observations), next_actions
            next_outputs = networks.target_critics.outputs(next_pairs, beside=present)
            next_q = torch.stack([critics.value(each) for each in next_outputs], 1)
            next_values = soft_values(next_q, log_densities, temperature)
            targets = step.rewards + step.discounts * next_values
        outputs = critics.outputs(present, beside=(next_features, next_actions))
        q = torch.stack([critics.value(each) for each in outputs], 1)

        if (support := critics.support) is None:
            losses = critics.mean_loss(outputs, targets)
        else:  # the same target, for each return that the lesser critic thinks possible
            first, second = map(critics.logits, next_outputs)
            lesser = torch.where(next_q[:, :1] < next_q[:, 1:], first, second).softmax(1)
            soft = support - temperature * log_densities[:, None]
            returns = step.rewards[:, None] + step.discounts[:, None] * soft
            shares = project(returns, lesser, support)
            first, second = map(critics.logits, outputs)
            losses = cross_entropy(first, shares) + cross_entropy(second, shares)
            if critics.mean_head:
                share, of_mean = critics.mean_share(), critics.mean_loss(outputs, targets)
                losses = (1 - share) * losses + (share + _STANDBY_WEIGHT) * of_mean
        return Loss(losses, (q - targets[:, None]).abs().mean(1), {"mean_target": targets})

    def policy_loss(self, q: Tensor, log_densities: Tensor, temperature: Tensor) -> Tensor:
        """From both critics' values [B, 2] of actions that the policy has just drawn. -> [B]"""
        return -soft_values(q, log_densities, temperature)

    def make_head(self, features: int, outputs: int) -> nn.Module:
        """From [B, features] to [B, outputs], for the policy and for each critic."""
        layers = dense_layers(features, self.hidden, self.layer_norm, batch_norm=self.batch_norm)
        return layers.append(nn.Linear(self.hidden[-1], outputs))

    def make_critics(self, features: int, normalizer: Normalizer) -> Critics:
        gamma, env = self.schedules["gamma"], normalizer.env
        horizon = 1 / max(1 - max(gamma.start, gamma.end), 1 / _LONGEST_HORIZON)
        top = _LARGEST_REWARD * max(horizon, _SHORTEST_HORIZON)
        atoms = self.atoms if self.normalize_rewards else 0
        support = compressed_support(-top, top, atoms) if atoms else None
        outputs = atoms + MeanHead.OUTPUTS if self.mean_head else atoms or 1
        twins = [self.make_head(features + env.action_coding.width, outputs) for _ in range(2)]
        # Unlike a bound method, a function is not copied along with the target critics.
        resolution = (lambda: normalizer.resolution()) if self.mean_head else None
        return Critics(twins, support, self.batch_norm, ActionParts(env), resolution)

    def make_policy(self, env: EnvSpec, seed: int) -> "SACPolicy":
        return SACPolicy(self, env, seed)

    def make_trainer(self, env: EnvSpec, device: torch.device, dtype: torch.dtype) -> "SACTrainer":
        return SACTrainer(self, env, device, dtype)


class PolicyNetwork(nn.Module):
    def __init__(self, sac: SAC, env: EnvSpec) -> None:
        super().__init__()
        self.parts = ActionParts(env)
        hidden = (sac.features,) if env.observation.has_image else ()
        self.normalizer = sac.make_normalizer(env, sac.damp_spikes)
        self.encoder, features = make_encoder(self.normalizer, sac, hidden, shift=sac.shift)
        self.memory = sac.make_memory(env, features, ())
        self.features = self.memory.features if self.memory else features
        coding = env.action_coding
        if sac.batch_norm and not sac.policy_batch_norm:
            sac = replace(sac, batch_norm=False, layer_norm=True)
        self.head = sac.make_head(self.features, 2 * coding.numbers + coding.options)
        self.description = describe(self.encoder, *filter(None, [self.memory]), self.head)

    def forward(self, observations: Observations) -> tuple[Tensor, Tensor]:
        """The mean and the log of the standard deviation, before the tanh. [B, D] each."""
        features = self.encoder(self.normalizer(observations))
        outputs = self.head(self.memory(features, None)[0] if self.memory else features)
        gaussian = SquashedGaussian(outputs[:, : 2 * self.parts.coding.numbers], self.draw_noise)
        return gaussian.mean, gaussian.log_std

    def distribution(self, outputs: Tensor, masks: Tensor | None) -> SquashedGaussian | Hybrid:
        """From the head's outputs."""
        if self.parts.coding.choices:
            return Hybrid(outputs, self.draw_noise, self.parts, masks)
        return SquashedGaussian(outputs, self.draw_noise)

    def sample(self, features: Tensor, masks: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Actions, and their log densities [B]. Batch norm keeps to its running statistics, as in
        an actor: final observations would pull them away from those that the policy learns on."""
        with running_statistics(self.head):
            return self.distribution(self.head(features), masks).sample()

    def draw_noise(self, mean: Tensor) -> Tensor:
        return torch.empty(
            mean.shape, device=mean.device
        ).normal_()  # in place is quicker to replay


class SACPolicy:
    _inference_methods = ("_outputs",)

    def __init__(self, sac: SAC, env: EnvSpec, seed: int) -> None:
        self.agent = sac
        self.network = PolicyNetwork(sac, env).requires_grad_(False)
        self.recurrent_state_size = self.network.memory.state_size if self.network.memory else 0
        self._exploration = Exploration(seed, sac.noise_repeat)

    def act(self, inputs: PolicyInputs) -> "Actions":
        network, memory = self.network, self.network.memory
        outputs, cell_state = self._outputs(inputs.observations, inputs.state)
        distribution = network.distribution(outputs, inputs.action_masks)
        if inputs.evaluation:
            actions = distribution.greedy()
        else:
            is_uniform = inputs.env_steps < self.agent.random_steps
            actions = distribution.explore(self._exploration, is_uniform)
        return (actions, memory.columns(cell_state, actions)) if memory else actions

    def _outputs(self, observations: Observations, state: Tensor | None) -> tuple[Tensor, Any]:
        network, cell_state = self.network, None
        features = network.encoder(network.normalizer(observations))
        if network.memory:
            features, cell_state = network.memory(features, state)
        return network.head(features), cell_state


class SACTrainer(AgentTrainer[SAC]):
    def __init__(self, sac: SAC, env: EnvSpec, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(sac, device)
        self._precision = dtype
        self.acting_network = policy = PolicyNetwork(sac, env).to(device)
        self.critics = sac.make_critics(policy.features, policy.normalizer).to(device)
        self._project_weights()
        self.target_encoder = self.add_target(policy.encoder)
        self.target_memory = self.add_target(policy.memory) if policy.memory else None
        self.target_critics = self.add_target(self.critics)
        first = torch.tensor(math.log(sac.temperature), device=device)
        self.log_temperature = nn.Parameter(first, requires_grad=sac.learn_temperature)
        of_critics = filter(None, [policy.encoder, policy.memory, self.critics])
        self.critic_optimizer = self.add_optimizer(nn.ModuleList(of_critics).parameters())
        self.behaviour = self.make_behaviour(policy.normalizer)
        of_policy = nn.ModuleList(filter(None, [policy.head, self.behaviour]))
        self.policy_optimizer = self.add_optimizer([*of_policy.parameters(), self.log_temperature])

    @property
    def temperature(self) -> Tensor:
        """It cools with the learning rate, so the last policy maximises the rewards alone."""
        return self.log_temperature.detach().exp() * self.warmth

    def features(self, observations: Observations) -> Tensor:
        if isinstance(observations, Unrolled):
            return observations.online
        policy = self.acting_network
        return encode(policy.encoder, policy.normalizer(observations), self._precision)

    def target_features(self, observations: Observations) -> Tensor:
        if isinstance(observations, Unrolled):
            return observations.target
        normalized = self.acting_network.normalizer(observations)
        return encode(self.target_encoder, normalized, self._precision)

    def target_q(self, observations: Observations, actions: Tensor) -> Tensor:
        """Both target critics' values. -> [B, 2]"""
        q: Tensor = self.target_critics(self.target_features(observations), actions)
        return q

    def learn(self, batch: Batch) -> Update:
        if self.agent.batch_norm and len(batch.steps) < 2:
            raise RefusedError(
                "Batch norm needs --batch-size 2 or more, or --set batch_norm=false."
            )
        step = self.transitions(self.acting_network.normalizer.observe(batch))
        features = self.features(step.observations)
        loss = self.agent.loss(self, features, step)
        update = self.minimize(self.critic_optimizer, loss, step.weights)
        update.metrics.update(self._improve_policy(features.detach(), step))
        self._project_weights()
        self.move_targets()
        return update

    def regrets(self, observations: Observations, actions: Tensor, masks: Tensor | None) -> Tensor:
        drawn, _ = self.acting_network.sample(self.features(observations), masks)
        features = self.target_features(observations)
        q = self.target_critics(torch.cat([features, features]), torch.cat([drawn, actions]))
        of_drawn, of_stored = q.mean(1).chunk(2)
        return of_drawn - of_stored  # type: ignore[no-any-return]

    def _improve_policy(self, features: Tensor, step: Transitions) -> dict[str, Tensor]:
        sac, policy, temperature = self.agent, self.acting_network, self.temperature
        rows = slice(max(round(len(features) * sac.policy_share), 2))
        features, masks = features[rows], step.action_masks
        masks = None if masks is None else masks[rows]
        distribution = policy.distribution(policy.head(features), masks)
        actions, log_densities = distribution.sample()
        q = self.critics(features, actions)
        losses = sac.policy_loss(q, log_densities, temperature)
        aim: float | Tensor = sac.entropy_per_action * policy.parts.coding.numbers
        if isinstance(distribution, Hybrid):
            losses = losses + distribution.choice_loss(actions, q, partial(self.critics, features))
            aim += sac.choice_entropy * distribution.largest_entropy()
        if sac.cloning:  # in the values' own scale, as in TD3+BC (Fujimoto and Gu 2021)
            weight = sac.cloning * q.detach().abs().mean()
            losses = losses + weight * distribution.cloning_loss(step.actions[rows])
        if self.behaviour:
            seen = self.behaviour(
                policy.normalizer(map_parts(lambda x: x[rows], step.observations))
            )
            weight = sac.unseen_penalty * q.detach().abs().mean()
            losses = (
                losses + weight * distribution.unseen_loss(seen) + seen.loss(step.actions[rows])
            )
        loss, tuning = losses.mean(), temperature_loss(self.log_temperature, log_densities, aim)
        # A cooldown lowers the entropy on purpose, so the temperature stops making up for that.
        self.policy_optimizer.minimize(loss + tuning * (self.warmth == 1), sac.max_grad_norm)
        entropy = -log_densities.detach().mean()
        return {"policy_loss": loss.detach(), "entropy": entropy, "temperature": temperature}

    def _project_weights(self) -> None:
        if self.agent.unit_weights:
            scale_rows_to_one(self.acting_network.head)
            for twin in self.critics.twins:
                scale_rows_to_one(twin, MeanHead.OUTPUTS if self.agent.mean_head else 0)

    def unroll(self, batch: Batch) -> Unrolled:
        online = self.features, self.acting_network.memory
        return unroll(batch, online, (self.target_features, self.target_memory))
