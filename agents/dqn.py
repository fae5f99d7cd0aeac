"""Deep Q-learning (Mnih et al. 2015): its settings and loss, network, policy and update.

Double Q-learning, the dueling head, noisy layers, n-step returns and prioritized replay are
settings. QR-DQN and Rainbow are subclasses.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from ringrl.agents.agent import Agent
from ringrl.agents.losses import dueling, huber_loss, of_actions, only_allowed
from ringrl.agents.networks.action_parts import ActionParts
from ringrl.agents.networks.dense import NoisyLinear, set_noise
from ringrl.agents.networks.encoders import describe, encode, make_encoder
from ringrl.agents.networks.normalizer import Normalizer
from ringrl.agents.sequences import Unrolled, unroll
from ringrl.agents.trainer import AgentTrainer
from ringrl.core.algorithm import Loss, PolicyInputs, RunDefaults, Update
from ringrl.core.batch import Batch, Observations, Transitions
from ringrl.core.schedules import Schedule
from ringrl.core.settings import require
from ringrl.core.specs import EnvSpec

if TYPE_CHECKING:
    from ringrl.core.algorithm import Actions

_LARGEST_GAP = 1.0
"""A typical reward. Errors cannot change the order of actions that lie further apart."""


@dataclass(frozen=True, kw_only=True)
class DQN(Agent):
    """To change it, subclass it and override `loss`, `make_head` or `make_optimizer`."""

    tunable: ClassVar[tuple[str, ...]] = (*Agent.tunable, "epsilon", "target_every")

    double: bool = True
    dueling: bool = True
    noisy: bool = False
    epsilon: float | str = "auto"
    """A number or a schedule. "auto" falls from 1 to `epsilon_final` over `epsilon_steps`."""
    epsilon_final: float = 0.02
    epsilon_steps: int = 10_000
    """Of the run's steps, however many actors take them."""
    advantage_learning: float = 0.0
    """A target is lowered by this share of how far its action is behind the best one."""
    conservative: float = 0.0
    """The weight of CQL's term, which lowers the values of actions that the data lacks."""

    def __post_init__(self) -> None:
        require(self, "from 0 to 1", lambda value: 0 <= value <= 1, "epsilon_final")
        require(self, "from 0 to below 1", lambda value: 0 <= value < 1, "advantage_learning")
        require(self, "0 or more", lambda value: value >= 0, "conservative")
        super().__post_init__()

    @classmethod
    def env_defaults(cls, env: EnvSpec) -> dict[str, Any]:
        for_both = {"global_pool": True, "advantage_learning": 0.7}
        for_images = for_both | {
            "lr": cls._default_lr("linear:5e-4:1e-4:500k", 2.5e-4),
            "double": False,
            "prioritized": True,
            "epsilon_final": 0.01,
            "epsilon_steps": 20_000,
            "hidden": (256,),
            "subtract_background": True,
            "publish_every": 32,
        }
        for_images |= {"gamma": 0.97, "n_step": 3, "shift": 4} if env.is_atari else {}
        for_grids = for_both | {
            "lr": cls._default_lr("linear:1e-3:2e-4:1M", 5e-4),
            "n_step": 3,
            "target_every": 250,
            "epsilon_steps": 100_000,
            "hidden": (128,),
        }
        # At a constant rate, a policy that had solved its task may have lost it at the run's end.
        for_vectors = {"lr": cls._default_lr("linear:1e-3:2e-4:100k", 1e-3)}
        # Not where it would shift a distribution of returns, or a user's loss might not apply it.
        for_vectors |= {"advantage_learning": 0.7} if cls.loss is DQN.loss else {}
        space = env.observation
        own = for_images if space.has_image else for_grids if space.has_grid else for_vectors
        # Without layer norm, a few bad ends can make all states like them look bad, and shunned.
        return {"layer_norm": True} | own | super().env_defaults(env)

    @classmethod
    def implied_settings(cls, chosen: Collection[str]) -> dict[str, Any]:
        offline = {"conservative": 1.0, "advantage_learning": 0.0}
        return super().implied_settings(chosen) | (offline if "dataset" in chosen else {})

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

    def loss(self, online: "QNetwork", target: "QNetwork", step: Transitions) -> Loss | Tensor:
        """One loss for each of the B transitions. Both networks give Q-values [B, actions]."""
        with torch.no_grad():
            next_q = self.next_outputs(online, target, step).squeeze(1)
        outputs = online.outputs(step.observations)
        targets = self._rewards(online, outputs, step) + step.discounts * next_q
        q = online.taken(outputs, step.actions).squeeze(1)
        return Loss(huber_loss(q, targets), q - targets, {"mean_target": targets})

    def _rewards(self, online: "QNetwork", outputs: Tensor, step: Transitions) -> Tensor:
        """[B]. Advantage learning (Bellemare et al. 2016) keeps the best action and its value, but
        widens its lead, so that the network's errors less often change the order."""
        if not self.advantage_learning:
            return step.rewards
        q = online.q_values(outputs.detach())
        best, taken = (
            online.taken(q[..., None], actions).squeeze(1)
            for actions in (online.best(q, step.action_masks), step.actions)
        )
        return step.rewards - self.advantage_learning * (best - taken).clamp(max=_LARGEST_GAP)

    def next_outputs(self, online: "QNetwork", target: "QNetwork", step: Transitions) -> Tensor:
        """The target network's outputs [B, N] for the best next action. Double Q-learning (van
        Hasselt et al. 2016) lets the online network choose that action."""
        outputs = target.outputs(step.next_observations)
        q = online(step.next_observations) if self.double else target.q_values(outputs)
        return target.taken(outputs, target.best(q, step.next_action_masks))

    def make_head(self, features: int, outputs: int) -> nn.Module:
        """From the encoder's [B, features] to [B, outputs]."""
        head = (NoisyLinear if self.noisy else nn.Linear)(features, outputs)
        # Small first values, so that early targets are the rewards and not the network's noise.
        nn.init.kaiming_uniform_(head.weight, nonlinearity="relu")
        nn.init.zeros_(head.bias)
        head.weight.data *= 0.1
        return head

    def make_network(self, env: EnvSpec) -> "QNetwork":
        return QNetwork(self, env)

    def make_policy(self, env: EnvSpec, seed: int) -> "EpsilonGreedy":
        return EpsilonGreedy(self, env, seed)

    def make_trainer(self, env: EnvSpec, device: torch.device, dtype: torch.dtype) -> "DQNTrainer":
        return DQNTrainer(self, env, device, dtype)


class QNetwork(nn.Module):
    """Has N outputs for each action: one for DQN, and a distribution's for its subclasses.

    Where actions have too many combinations, it has them for each option of each part, and an
    action's are the mean of its parts'. Then the best action is each part's best option.
    """

    def __init__(self, agent: DQN, env: EnvSpec, outputs_per_action: int = 1) -> None:
        super().__init__()
        env.require_discrete()
        self.is_dueling, self.has_masks = agent.dueling, env.has_action_masks
        has_own_loss = not type(agent).loss.__module__.startswith("ringrl.")
        self._advantage_learning = 0.0 if has_own_loss else agent.advantage_learning
        self.parts = None if env.action_coding.is_one_choice else ActionParts(env)
        self.shape = (env.action_coding.options + agent.dueling, outputs_per_action)
        self.precision = torch.float32
        """Of the encoder. Actions often differ by less than bf16 could tell apart in the head."""
        self.is_learning = self.is_target = False
        self.normalizer = Normalizer(env, agent.normalize_observations, agent.normalize_rewards)
        self.encoder, features = make_encoder(
            self.normalizer, agent, agent.hidden, agent.noisy, agent.shift
        )
        self.memory = agent.make_memory(env, features, agent.hidden[-1:])
        features = self.memory.features if self.memory else features
        self.head = agent.make_head(features, self.shape[0] * self.shape[1])
        self.description = describe(self.encoder, *filter(None, [self.memory]))

    def forward(self, observations: Observations) -> Tensor:
        """[B, actions]"""
        q = self.q_values(self.outputs(observations))
        return q if self.has_masks else self.as_returns(q, None)  # which would need the masks

    def outputs(self, observations: Observations) -> Tensor:
        """[B, actions, N]"""
        return self.in_own_units(self.head_outputs(observations))

    def encode(self, observations: Observations) -> Tensor:
        return encode(self.encoder, self.normalizer(observations), self.precision)

    def head_outputs(self, observations: Observations) -> Tensor:
        if isinstance(observations, Unrolled):
            features = observations.target if self.is_target else observations.online
        else:
            features = self.encode(observations)
            features = self.memory(features, None)[0] if self.memory else features
        outputs: Tensor = self.head(features).unflatten(1, self.shape)
        return dueling(outputs) if self.is_dueling else outputs

    def in_own_units(self, values: Tensor) -> Tensor:
        """A loss works in normalised rewards, and everything else in the environment's."""
        return values if self.is_learning else self.normalizer.in_reward_units(values)

    def q_values(self, outputs: Tensor) -> Tensor:
        """[..., N] -> [...]"""
        return outputs.mean(-1) if self.shape[1] > 1 else outputs.squeeze(-1)

    def taken(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """[B, actions, N] -> [B, N]"""
        if self.parts is None:
            return of_actions(outputs, actions)
        return (outputs * self.parts.one_hot(actions)[..., None]).sum(1) / actions.shape[1]

    def best(self, q: Tensor, masks: Tensor | None) -> Tensor:
        if self.parts is None:
            return only_allowed(q, masks).argmax(1)
        return self.parts.by_choice(q, masks).argmax(2)

    def as_returns(self, q: Tensor, masks: Tensor | None) -> Tensor:
        """Adds what advantage learning took off, which keeps the actions' order. [B, actions]"""
        if self.is_learning or not self._advantage_learning:
            return q
        if self.parts is None:
            best, count = only_allowed(q, masks).amax(1, keepdim=True), 1
        else:
            each = self.parts.by_choice(q, masks).amax(2)
            best, count = each.index_select(1, self.parts.choice_of), each.shape[1]
        largest = self.in_own_units(torch.full_like(q, count * _LARGEST_GAP))
        return q + self._advantage_learning * (best - q).minimum(largest)

    def conservative_loss(self, step: Transitions) -> Tensor:
        """Kumar et al. 2020, equation 4. -> [B]"""
        q, masks = self(step.observations), step.action_masks
        options = only_allowed(q, masks)[:, None]
        options = options if self.parts is None else self.parts.by_choice(q, masks)
        return options.logsumexp(2).mean(1) - self.taken(q[..., None], step.actions).squeeze(1)


class EpsilonGreedy:
    _inference_methods = ("_q_values",)

    def __init__(self, agent: DQN, env: EnvSpec, seed: int) -> None:
        self.agent = agent
        self.network = agent.make_network(env).requires_grad_(False)
        self.recurrent_state_size = self.network.memory.state_size if self.network.memory else 0
        self._options = env.action_coding.options
        self._rng = np.random.default_rng(seed)

    def act(self, inputs: PolicyInputs) -> "Actions":
        network, masks = self.network, inputs.action_masks
        q, cell_state = self._q_values(inputs.observations, inputs.state, not inputs.evaluation)
        actions = network.best(q, masks)
        if not inputs.evaluation:
            epsilon = self.agent.schedules["epsilon"].at(inputs.env_steps)
            exploring = self._rng.random(actions.shape) < epsilon  # each part on its own
            if exploring.any():
                draws = torch.from_numpy(self._rng.random((len(actions), self._options)))
                actions.numpy()[exploring] = network.best(draws, masks).numpy()[exploring]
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
        set_noise(online, True)
        self.target_network = self.add_target(online)
        self.target_network.is_target = True
        self.optimizer = self.add_optimizer(online.parameters())

    def learn(self, batch: Batch) -> Update:
        online = self.acting_network
        step = self.transitions(online.normalizer.observe(batch))
        loss = self.agent.loss(online, self.target_network, step)
        if weight := self.agent.conservative:
            loss = loss if isinstance(loss, Loss) else Loss(loss)
            loss = loss._replace(losses=loss.losses + weight * online.conservative_loss(step))
        update = self.minimize(self.optimizer, loss, step.weights)
        self.move_targets()
        return update

    def unroll(self, batch: Batch) -> Unrolled:
        online, target = self.acting_network, self.target_network
        return unroll(batch, (online.encode, online.memory), (target.encode, target.memory))
