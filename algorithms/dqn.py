"""DQN (Mnih et al. 2015). Double, dueling, n-step and prioritized replay are its options."""

import copy
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from ringrl.algorithm import Algorithm, PolicyInputs, Update
from ringrl.algorithms.adam import FusedAdam
from ringrl.algorithms.encoders import make_encoder
from ringrl.algorithms.losses import (
    bootstrap_values,
    dueling_q,
    huber_loss,
    only_allowed,
    td_errors,
)
from ringrl.batch import Batch, Observations
from ringrl.settings import require
from ringrl.specs import EnvSpec, ReplaySpec


@dataclass(frozen=True, kw_only=True)
class DQN(Algorithm):
    """The defaults here are for vectors. `defaults_for` has those for images."""

    lr: float = 1e-3
    adam_eps: float = 1e-8
    max_grad_norm: float = 0.0
    """0 clips nothing."""
    gamma: float = 0.99
    n_step: int = 5
    double: bool = True
    dueling: bool = True
    target_every: int = 100
    """Updates between copies to the target network."""
    clip_rewards: bool = False

    prioritized: bool = False
    priority_exponent: float = 0.6
    importance_exponent: float = 0.4

    epsilon_final: float = 0.02
    epsilon_steps: int = 10_000
    """Epsilon falls from 1 over this many of the run's steps, however many actors take them."""

    encoder: str = ""
    """What `--encoder` gave. It takes the place of the next three."""
    hidden: tuple[int, ...] = (128, 128)
    channels: int = 16
    """Of the CNN's first layer. The others have twice as many."""
    layer_norm: bool = False
    publish_every: int = 16

    def __post_init__(self) -> None:
        positive = ("lr", "adam_eps", "n_step", "target_every", "channels", "publish_every")
        require(self, "above 0", lambda value: value > 0, *positive)
        require(self, "0 or more", lambda value: value >= 0, "max_grad_norm")
        fractions = ("gamma", "priority_exponent", "importance_exponent", "epsilon_final")
        require(self, "from 0 to 1", lambda value: 0 <= value <= 1, *fractions)

    @classmethod
    def defaults_for(cls, env: EnvSpec) -> Self:
        if not env.observation.has_image:
            return cls(clip_rewards=env.is_atari)
        return cls(
            clip_rewards=env.is_atari,
            lr=2.5e-4,
            double=False,
            target_every=250,
            prioritized=True,
            epsilon_final=0.01,
            epsilon_steps=40_000,
            hidden=(256,),
            publish_every=32,
        )

    def replay_spec(self, env: EnvSpec) -> ReplaySpec:
        return ReplaySpec(
            history=env.frame_stack,
            lookahead=self.n_step,
            priority_exponent=self.priority_exponent if self.prioritized else 0.0,
            importance_exponent=self.importance_exponent,
        )

    def make_policy(self, env: EnvSpec, seed: int) -> "EpsilonGreedy":
        return EpsilonGreedy(self, env, seed)

    def make_trainer(self, env: EnvSpec, device: torch.device, dtype: torch.dtype) -> "DQNTrainer":
        return DQNTrainer(self, env, device, dtype)


class QNetwork(nn.Module):
    def __init__(self, dqn: DQN, env: EnvSpec, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self._dueling = dqn.dueling
        self._dtype = dtype
        self.encoder, features = make_encoder(env, dqn)
        self.head = nn.Linear(features, env.action_count + dqn.dueling)
        # Small first values, so that early targets are the rewards and not the network's noise.
        nn.init.kaiming_uniform_(self.head.weight, nonlinearity="relu")
        nn.init.zeros_(self.head.bias)
        self.head.weight.data *= 0.1

    def forward(self, stacks: Observations) -> Tensor:
        if self._dtype == torch.float32:
            features = self.encoder(stacks)
        else:
            # The head stays in float32: actions often differ by less than bf16 can tell apart.
            with torch.autocast(self.head.weight.device.type, self._dtype):
                features = self.encoder(stacks).float()
        outputs: Tensor = self.head(features)
        return dueling_q(outputs[:, :1], outputs[:, 1:]) if self._dueling else outputs


class EpsilonGreedy:
    def __init__(self, dqn: DQN, env: EnvSpec, seed: int) -> None:
        self.network = QNetwork(dqn, env).requires_grad_(False)
        self._dqn = dqn
        self._action_count = env.action_count
        self._rng = np.random.default_rng(seed)

    def epsilon(self, env_steps: int) -> float:
        remaining = max(1 - env_steps / max(self._dqn.epsilon_steps, 1), 0)
        return self._dqn.epsilon_final + (1 - self._dqn.epsilon_final) * remaining

    def act(self, inputs: PolicyInputs) -> Tensor:
        masks = inputs.action_masks
        actions = only_allowed(self.network(inputs.observations), masks).argmax(1)
        if not inputs.evaluation:
            exploring = self._rng.random(len(actions)) < self.epsilon(inputs.env_steps)
            if count := np.count_nonzero(exploring):
                draws = self._rng.random((count, self._action_count))
                allowed = True if masks is None else masks.numpy()[exploring]
                actions.numpy()[exploring] = np.where(allowed, draws, -1).argmax(1)
        return actions


class DQNTrainer(nn.Module):
    def __init__(self, dqn: DQN, env: EnvSpec, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self._dqn = dqn
        self.acting_network = QNetwork(dqn, env, dtype).to(device)
        self.target_network = copy.deepcopy(self.acting_network).requires_grad_(False).eval()
        # Kept in the compute dtype, these need no cast on each forward pass.
        for layer in self.target_network.encoder.modules():
            if isinstance(layer, nn.Linear) and not dqn.encoder:
                layer.to(dtype)
        self.optimizer = FusedAdam(self.acting_network.parameters(), dqn.lr, dqn.adam_eps)
        self._updates = 0

    def update(self, batch: Batch) -> Update:
        dqn, online = self._dqn, self.acting_network
        # Before the first update too: the network may have been given another run's weights.
        if self._updates % dqn.target_every == 0:
            self.target_network.load_state_dict(online.state_dict())
        self._updates += 1

        with torch.no_grad():
            step = batch.transitions(dqn.gamma, dqn.clip_rewards)
            after = step.next_observations
            values = bootstrap_values(
                self.target_network(after),
                online(after) if dqn.double else None,
                step.next_action_masks,
            )
            targets = step.rewards + step.discounts * values
        errors = td_errors(online(step.observations), step.actions, targets)
        loss = huber_loss(errors, step.weights)
        self.optimizer.minimize(loss, dqn.max_grad_norm)
        return Update(errors.detach().abs(), {"loss": loss.detach(), "mean_target": targets.mean()})

    def get_extra_state(self) -> int:
        return self._updates

    def set_extra_state(self, state: int) -> None:
        self._updates = state
