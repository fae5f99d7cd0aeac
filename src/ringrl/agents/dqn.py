"""Deep Q-learning (Mnih et al. 2015): its settings and loss, policy and update.

Double Q-learning, the dueling head, noisy layers, n-step returns and prioritized replay are
settings. QR-DQN and Rainbow are subclasses.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from ringrl.agents.agent import Agent
from ringrl.agents.losses import huber_loss, only_allowed
from ringrl.agents.parts.dense import NoisyLinear, set_noise
from ringrl.agents.parts.held_noise import HeldNoise
from ringrl.agents.parts.q_network import LARGEST_GAP, QNetwork
from ringrl.agents.parts.sequences import Unrolled, unroll
from ringrl.agents.trainer import AgentTrainer
from ringrl.core.algorithm import Loss, PolicyInputs, RunDefaults, Update
from ringrl.core.batch import Batch, Observations, Transitions
from ringrl.core.schedules import Schedule
from ringrl.core.settings import require
from ringrl.core.specs import EnvSpec

if TYPE_CHECKING:
    from ringrl.core.algorithm import Actions

_UNSEEN_MARGIN = 0.1
"""Offline, an action that the data lacks is kept this far below the action that it has."""


@dataclass(frozen=True, kw_only=True)
class DQN(Agent):
    """To change it, subclass it and override `loss`, `make_head` or `make_optimizer`."""

    tunable: ClassVar[tuple[str, ...]] = (*Agent.tunable, "epsilon", "target_every")
    prioritizes_losses: ClassVar[bool] = False
    """Without a mean head, whether a priority is the loss and not the TD error."""

    double: bool = True
    dueling: bool = True
    noisy: bool = False
    epsilon: float | str = "auto"
    """A number or a schedule. "auto" falls from 1 to `epsilon_final` over `epsilon_steps`."""
    epsilon_final: float = 0.02
    epsilon_steps: int = 10_000
    """Of the run's steps, however many actors take them."""
    longest_hold: int = 1
    """The most steps for which an environment keeps a random action."""
    advantage_learning: float = 0.0
    """A target is lowered by this share of how far its action is behind the best one."""
    conservative: float = 0.0
    """The weight of CQL's term, which lowers the values of actions that the data lacks."""

    def __post_init__(self) -> None:
        require(self, "from 0 to 1", lambda value: 0 <= value <= 1, "epsilon_final")
        require(self, "from 0 to below 1", lambda value: 0 <= value < 1, "advantage_learning")
        require(self, "0 or more", lambda value: value >= 0, "conservative")
        require(self, "from 1 to 10,000", lambda value: 1 <= value <= 10_000, "longest_hold")
        super().__post_init__()

    @classmethod
    def env_defaults(cls, env: EnvSpec) -> dict[str, Any]:
        for_both = {"global_pool": True, "advantage_learning": 0.7}
        for_images = for_both | {
            "lr": cls._default_lr("linear:5e-4:1e-4:500k,cooldown", 2.5e-4),
            "double": False,
            "prioritized": True,
            "epsilon_final": 0.01,
            "epsilon_steps": 20_000,
            "hidden": (256,),
            "subtract_background": True,
            "publish_every": 32,
        }
        if env.is_atari:
            for_images |= {"gamma": 0.97, "n_step": 3, "shift": 4}
            for_images["lr"] = cls._default_lr("linear:5e-4:1e-4:500k", 2.5e-4)
            # Pong needs these two. Its clipped rewards and short horizon limit their bias.
            for_images |= {"importance_exponent": "linear:0.4:1:10M", "regret_tolerance": 0.5}
        for_grids = for_both | {
            "lr": cls._default_lr("linear:1e-3:2e-4:1M,cooldown", 5e-4),
            "n_step": 3,
            "target_every": 250,
            "epsilon_steps": 100_000,
            "hidden": (128,),
        }
        for_vectors: dict[str, Any] = {"n_step": 3, "target_every": 25}
        for_vectors["lr"] = cls._default_lr("linear:1e-3:2e-4:100k,cooldown", 1e-3)
        # A user's loss might not apply it.
        for_vectors |= {"advantage_learning": 0.7} if cls.loss is DQN.loss else {}
        space = env.observation
        if space.is_tabular:  # one category says nothing of another, so each needs visits
            for_vectors |= {"epsilon_final": 0.1, "epsilon_steps": 20_000, "longest_hold": 64}
        own = for_images if space.has_image else for_grids if space.has_grid else for_vectors
        # Without layer norm, a few bad ends can make all states like them look bad, and shunned.
        return {"layer_norm": True} | own | super().env_defaults(env)

    @classmethod
    def implied_settings(cls, chosen: Collection[str]) -> dict[str, Any]:
        offline = {"advantage_learning": 0.0} if "dataset" in chosen else {}
        return super().implied_settings(chosen) | offline

    def run_defaults(self, env: EnvSpec) -> RunDefaults:
        usual = super().run_defaults(env)
        if env.observation.has_grid and not env.observation.has_image:
            usual = replace(usual, batch_size=64, samples_per_insert=8, replay_capacity=200_000)
        return self.in_sequences(usual)

    @cached_property
    def schedules(self) -> dict[str, Schedule]:
        final, steps = self.epsilon_final, self.epsilon_steps
        usual = f"linear:1:{final}:{steps}" if steps else final
        epsilon = Schedule.parse("epsilon", usual if self.epsilon == "auto" else self.epsilon)
        return super().schedules | {"epsilon": epsilon}

    def loss(self, online: QNetwork, target: QNetwork, step: Transitions) -> Loss | Tensor:
        """One loss for each of the B transitions. Both networks give Q-values [B, actions]."""
        with torch.no_grad():
            following = target.estimate(step.next_observations)
            # Double Q-learning (van Hasselt et al. 2016) lets the online network choose.
            choosing = online(step.next_observations) if self.double else following.q
            following = target.select(following, target.best(choosing, step.next_action_masks))
        present = online.estimate(step.observations)
        taken, rewards = online.select(present, step.actions), step.rewards
        if self.advantage_learning:
            gaps = online.gaps(present.q.detach(), step.actions, step.action_masks)
            rewards = rewards - self.widening(gaps)
        targets = rewards + step.discounts * following.q
        errors, metrics = taken.q - targets, {"mean_target": targets}
        if online.mean_head is None:
            step = replace(step, rewards=rewards)
            losses = self.output_loss(online, taken.outputs, following.outputs, step)
            return Loss(losses, losses if self.prioritizes_losses else errors, metrics)
        losses = online.mean_head.loss(errors, taken.precisions, online.normalizer.resolution())
        if online.distribution_size:
            losses = losses + self.output_loss(online, taken.outputs, following.outputs, step)
        return Loss(losses, errors, metrics)

    def output_loss(
        self, online: QNetwork, outputs: Tensor, next_outputs: Tensor, step: Transitions
    ) -> Tensor:
        """The paper's loss, from the outputs [B, N] of the taken and of the best next action."""
        return huber_loss(outputs[:, 0], step.rewards + step.discounts * next_outputs[:, 0])

    def widening(self, gaps: Tensor) -> Tensor:
        """What advantage learning (Bellemare et al. 2016) takes off the value of an action that is
        so far behind the best one. The best action keeps its value and gets a wider lead, so the
        network's errors less often change the order."""
        return self.advantage_learning * gaps.clamp(max=LARGEST_GAP)

    @property
    def applied_advantage_learning(self) -> float:
        """0 with a user's own loss, which may not apply it."""
        is_built_in = type(self).loss.__module__.startswith("ringrl.")
        return self.advantage_learning if is_built_in else 0.0

    def make_head(self, features: int, outputs: int) -> nn.Module:
        """From the encoder's [B, features] to [B, outputs]."""
        head = (NoisyLinear if self.noisy else nn.Linear)(features, outputs)
        # Small first values, so that early targets are the rewards and not the network's noise.
        nn.init.kaiming_uniform_(head.weight, nonlinearity="relu")
        nn.init.zeros_(head.bias)
        head.weight.data *= 0.1
        return head

    def make_network(self, env: EnvSpec) -> QNetwork:
        return QNetwork(self, env)

    def make_policy(self, env: EnvSpec, seed: int) -> "EpsilonGreedy":
        return EpsilonGreedy(self, env, seed)

    def make_trainer(self, env: EnvSpec, device: torch.device, dtype: torch.dtype) -> "DQNTrainer":
        return DQNTrainer(self, env, device, dtype)


class EpsilonGreedy:
    _inference_methods = ("_q_values",)

    def __init__(self, agent: DQN, env: EnvSpec, seed: int) -> None:
        self.agent = agent
        self.network = agent.make_network(env).requires_grad_(False)
        self.recurrent_state_size = self.network.memory.state_size if self.network.memory else 0
        self._parts = len(env.action_coding.choices)
        self._noise = HeldNoise(seed, env.action_coding.options, agent.longest_hold)

    def act(self, inputs: PolicyInputs) -> "Actions":
        network, masks = self.network, inputs.action_masks
        q, cell_state = self._q_values(inputs.observations, inputs.state, not inputs.evaluation)
        actions = network.best(q, masks)
        if not inputs.evaluation:
            epsilon = self.agent.schedules["epsilon"].at(inputs.env_steps)
            of_parts, of_options = self._noise.next(len(actions), self._parts)
            exploring = of_parts.reshape(actions.shape) < epsilon  # each part on its own
            if exploring.any():
                at_random = network.best(torch.from_numpy(of_options), masks)
                actions.numpy()[exploring] = at_random.numpy()[exploring]
        return (actions, network.memory.columns(cell_state, actions)) if network.memory else actions

    def values(self, inputs: PolicyInputs) -> Tensor:
        """[N, actions], in the rewards' own units. Minus infinity where an action is masked."""
        q, _ = self._q_values(inputs.observations, inputs.state, False)
        network, masks = self.network, inputs.action_masks
        return only_allowed(network.as_returns(q, masks) if network.has_masks else q, masks)

    def tune(self, **settings: Any) -> None:
        self.agent = self.agent.with_settings(settings)

    def _q_values(
        self, observations: Observations, state: Tensor | None, with_noise: bool
    ) -> tuple[Tensor, Any]:
        network = self.network
        if self.agent.noisy:
            set_noise(network, with_noise)
        if network.memory is None:
            return network(observations), None
        features, cell_state = network.memory(network.encode(observations), state)
        return network(Unrolled(features, features)), cell_state


class DQNTrainer(AgentTrainer[DQN]):
    def __init__(self, agent: DQN, env: EnvSpec, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(agent, device)
        self.acting_network = online = agent.make_network(env).to(device)
        online.precision, online.is_learning = dtype, True
        self.target_network = self.add_target(online)
        self.target_network.is_target = True
        self._noise_scale = torch.ones((), device=device)
        for network in (online, self.target_network):
            set_noise(network, True, self._noise_scale)
        self.behaviour = self.make_behaviour(online.normalizer)
        trained = nn.ModuleList(filter(None, [online, self.behaviour]))
        self.optimizer = self.add_optimizer(trained.parameters())

    def learn(self, batch: Batch) -> Update:
        agent, online = self.agent, self.acting_network
        step = self.transitions(online.normalizer.observe(batch))
        if agent.noisy:
            self._scale_noise()
        loss = agent.loss(online, self.target_network, step)
        if agent.conservative or agent.unseen_penalty:
            loss = loss if isinstance(loss, Loss) else Loss(loss)
            loss = loss._replace(losses=loss.losses + self._offline_loss(step))
        update = self.minimize(self.optimizer, loss, step.weights)
        self.move_targets()
        return update

    def _scale_noise(self) -> None:
        """Evaluation has no noise, so values that were learnt under it are slightly wrong. It fades
        in a cooldown, and where rewards need a finer resolution than it would leave."""
        resolution = self.acting_network.normalizer.resolution()
        self._noise_scale.copy_(self.warmth if resolution is None else self.warmth * resolution)

    def regrets(self, observations: Observations, actions: Tensor, masks: Tensor | None) -> Tensor:
        target = self.target_network
        gaps = target.gaps(target(observations), actions, masks)
        return gaps - self.agent.widening(gaps) if self.agent.applied_advantage_learning else gaps

    def _offline_loss(self, step: Transitions) -> Tensor:
        agent, online = self.agent, self.acting_network
        q = online(step.observations)
        losses = torch.zeros_like(step.rewards)
        if agent.conservative:
            losses = agent.conservative * online.conservative_loss(q, step)
        if self.behaviour is None:
            return losses
        seen = self.behaviour(online.normalizer(step.observations))
        ceiling = online.value_of(q.detach(), step.actions)[:, None] - _UNSEEN_MARGIN
        excess = ((q - ceiling).relu() * seen.unseen_options()).mean(1)
        return losses + seen.loss(step.actions) + agent.unseen_penalty * excess  # type: ignore[no-any-return]

    def unroll(self, batch: Batch) -> Unrolled:
        online, target = self.acting_network, self.target_network
        return unroll(batch, (online.encode, online.memory), (target.encode, target.memory))
