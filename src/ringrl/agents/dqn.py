"""Deep Q-learning (Mnih et al. 2015), with its usual extensions as settings.

QR-DQN and Rainbow are subclasses. `preset="paper"` gives the paper's set-up.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

import ringrl
from ringrl import Batch, EnvSpec, Loss, PolicyInputs, Transitions, Update, parts, setting
from ringrl.parts import Observations


@dataclass(frozen=True, kw_only=True)
class DQN(ringrl.Agent):
    """To change it, subclass it and override `loss` or one of the `make_` methods."""

    presets = ringrl.PRESETS["dqn"]
    plays_games = True
    tunable: ClassVar[tuple[str, ...]] = (*ringrl.Agent.tunable, "epsilon", "target_every")

    double: bool = setting()
    dueling: bool = setting()
    noisy: bool = setting()
    atoms: int = setting(at_least=0)
    """How many values from `v_min` to `v_max` a return can take. 0 learns no distribution."""
    v_min: float = setting()
    v_max: float = setting()
    compress_values: bool = setting()
    """Puts the atoms closer together near 0, so that one support suits rewards of many sizes."""
    compress_rewards: bool = setting()
    """Learns from each reward's square root. Unlike clipping, that keeps larger rewards better."""
    advantage_learning: float = setting(at_least=0, below=1)
    """A target is lowered by this fraction of its action's gap to the best action."""
    conservative: float = setting(at_least=0)
    """The weight of CQL's term, which lowers the values of actions that the data lacks."""
    optimizer: Literal["adam", "rmsprop"] = setting()
    epsilon: float | str = setting()
    """A number or a schedule. "auto" falls from 1 to `epsilon_final` over `epsilon_steps`."""
    epsilon_final: float = setting(at_least=0, at_most=1)
    epsilon_steps: int = setting()
    longest_hold: int = setting(at_least=1, at_most=10_000)
    """The most steps for which an environment keeps a random action."""

    def check_settings(self) -> None:
        super().check_settings()
        if self.atoms == 1:
            raise ringrl.RefusedError("--set atoms got 1, but must be 0 for none, or at least 2.")
        if self.atoms and self.v_max <= self.v_min:
            raise ringrl.RefusedError(
                f"--set v_max got {self.v_max}, but must be above v_min, {self.v_min}."
            )

    def loss(
        self, online: parts.QValues, target: parts.QValues, step: Transitions
    ) -> Loss | Tensor:
        """Returns a loss for each transition. Calling either network gives Q, as [B, actions]."""
        with torch.no_grad():
            following = target.estimate(step.next_observations)
            # Double Q-learning (van Hasselt et al. 2016) lets the online network choose.
            choosing = online.estimate(step.next_observations) if self.double else following
            following = following.of(choosing.best(step.next_action_masks))
        present = online.estimate(step.observations)
        taken, gaps = present.of(step.actions), present.gaps(step.actions, step.action_masks)
        # The target is rewards + discounts * following, less advantage learning's widening.
        return online.regress(taken, step, following, widening=online.advantage_learning(gaps))

    def make_network(self, env: EnvSpec, dtype: torch.dtype = torch.float32) -> parts.QNetwork:
        return parts.QNetwork(
            self,
            env,
            dtype,
            self.make_distribution(env),
            dueling=self.dueling,
            noisy=self.noisy,
            advantage_learning=self.advantage_learning,
        )

    def make_distribution(self, env: EnvSpec) -> parts.ReturnDistribution | None:
        if not self.atoms:
            return None
        env.require_one_choice()  # A mean of several choices' logits has no best option.
        return parts.CategoricalReturns(self.v_min, self.v_max, self.atoms, self.compress_values)

    def make_head(self, features: int, outputs: int) -> nn.Module:
        return parts.value_layer(features, outputs, self.noisy)

    def make_optimizer(
        self, parameters: list[nn.Parameter], lr: float
    ) -> parts.Optimizer | torch.optim.Optimizer:
        if self.optimizer == "rmsprop":
            return parts.CenteredRMSprop(parameters, lr)
        return super().make_optimizer(parameters, lr)

    def make_policy(self, env: EnvSpec, seed: int) -> "EpsilonGreedy":
        return EpsilonGreedy(self, env, seed)

    def make_trainer(self, env: EnvSpec, device: torch.device, dtype: torch.dtype) -> "DQNTrainer":
        return DQNTrainer(self, env, device, dtype)

    @cached_property
    def schedules(self) -> dict[str, ringrl.Schedule]:
        final, steps = self.epsilon_final, self.epsilon_steps
        usual = f"linear:1:{final}:{steps}" if steps else final
        epsilon = ringrl.Schedule.parse(
            "epsilon", usual if self.epsilon == "auto" else self.epsilon
        )
        return super().schedules | {"epsilon": epsilon}


class EpsilonGreedy(ringrl.AgentPolicy[DQN, parts.QNetwork]):
    def __init__(self, agent: DQN, env: EnvSpec, seed: int) -> None:
        super().__init__(agent, env)
        self._random = parts.RandomActions(self.network.parts, seed, self.agent.longest_hold)

    def choose(self, outputs: Tensor, inputs: PolicyInputs) -> Tensor:
        actions = self.network.parts.best(outputs, inputs.action_masks)
        if not inputs.evaluation:
            epsilon = self.agent.schedules["epsilon"].at(inputs.env_steps)
            self._random.mix_into(actions, inputs.action_masks, epsilon)
        return actions

    def infer(
        self, observations: Observations, state: Tensor | None, evaluation: bool
    ) -> tuple[Tensor, Any]:
        if self.agent.noisy:
            parts.set_noise(self.network, not evaluation)
        return super().infer(observations, state, evaluation)

    def values(self, inputs: PolicyInputs) -> Tensor:
        q, _ = self.infer(inputs.observations, inputs.state, True)
        return self.network.allowed_returns(q, inputs.action_masks)


class DQNTrainer(ringrl.AgentTrainer[DQN, parts.QNetwork]):
    def __init__(self, agent: DQN, env: EnvSpec, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(agent, env, device, dtype)
        online = self.acting_network
        self.target_network = self.add_target(online)
        self._noise_scale = torch.ones((), device=device)
        for network in (online, self.target_network):
            parts.set_noise(network, True, self._noise_scale)
        self.behaviour = parts.make_behaviour(self.agent, online.normalizer, device)
        self.optimizer = self.add_optimizer(online, self.behaviour)

    def learn(self, batch: Batch) -> Update:
        if self.agent.compress_rewards:
            batch = replace(batch, rewards=batch.rewards.abs().sqrt().copysign(batch.rewards))
        agent, online, step = self.agent, self.acting_network, self.transitions(batch)
        # Evaluation has no noise, so noisy layers must fade for the final values to be right.
        self._noise_scale.copy_(online.normalizer.at_resolution(self.cooldown))
        with online.requiring_trained_values():
            target = parts.QValues(self.target_network, step)
            loss = agent.loss(parts.QValues(online, step), target, step)
            weights = {"conservative": agent.conservative, "unseen": agent.unseen_penalty}
            penalty = parts.offline_value_penalty(online, self.behaviour, step, **weights)
            update = self.minimize(self.optimizer, loss, step.weights, penalty)
        self.move_targets()
        return update

    def regrets(self, observations: Observations, actions: Tensor, masks: Tensor | None) -> Tensor:
        gaps = self.target_network.estimate(observations).gaps(actions, masks)
        regrets: Tensor = gaps - self.target_network.advantage_learning(gaps)
        return regrets
