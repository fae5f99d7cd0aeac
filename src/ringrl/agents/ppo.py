"""Proximal policy optimization (Schulman et al. 2017), for actors that lag behind the learner.

The actors store each action's log probability, and the ratio is clipped against that. Values and
advantages are computed afresh in every update, with V-trace's correction for the lag.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ringrl
from ringrl import ArraySpec, Batch, EnvSpec, Loss, PolicyInputs, Update, parts, setting
from ringrl.parts import Observations

DRAW, LOG_PROBABILITY = "drawn action", "log probability"
_MOST_LOG_RATIO = 3.0
"""Clipping does not bound the loss of a bad action that has become far likelier, so this does."""
_LEAST_STD_FRACTION = 0.1
"""Until the cooldown, exploration stays wider than the noise of the updates. Otherwise that noise
can move the mean to where no draw finds a better action."""
_ONLY_OFF_POLICY = {"her": "none", "prioritized": False, "n_step": 1, "recency": 1, "tau": 1}
_ONLY_OFF_POLICY |= {"mean_head": False, "cut_returns": False, "unseen_penalty": 0, "curiosity": 0}


class PPOStep(NamedTuple):
    """What the loss gets: every step of a batch, as [N] each."""

    features: Tensor
    """[N, F]"""
    log_ratios: Tensor
    """The log of each action's probability under the policy, over that under the actor's."""
    advantages: Tensor
    value_errors: Tensor
    entropies: Tensor
    excesses: Tensor
    """How far continuous actions' means lie outside their bounds, squared."""
    cooldown: Tensor
    modules: Any
    """The module that `make_extras` gave."""


@dataclass(frozen=True, kw_only=True)
class PPO(ringrl.Agent):
    """To change it, subclass it and override `loss` or a `make_` method."""

    presets = ringrl.PRESETS["ppo"]
    tunable = ("lr", "gamma", "clip_range", "entropy_weight")
    takes_critic_only = True

    minibatches: int = setting(above=0)
    """The batches in a rollout. `--samples-per-insert` is the number of epochs over it."""
    clip_range: float = setting(above=0)
    gae_lambda: float = setting(at_least=0, at_most=1)
    entropy_weight: float = setting(at_least=0)
    value_weight: float = setting(above=0)
    bound_weight: float = setting(at_least=0)
    """Draws a mean back inside its bounds. Outside, all its draws act alike, and give no signal."""
    normalize_returns: bool = setting()
    """Whether values and advantages are learnt in units of their recent standard deviations."""
    initial_std: float = setting(at_least=0.001, at_most=2.5)
    """The first standard deviation of a continuous action, whose bounds are -1 and 1."""
    features: int = setting(above=0)
    """The number of features that the built-in encoder makes of an image."""

    def loss(self, step: PPOStep) -> Loss | Tensor:
        """Returns each step's loss: equations 7 and 9 of the paper."""
        ratios, advantages = step.log_ratios.exp(), step.advantages
        clipped = ratios.clamp(1 - self.clip_range, 1 + self.clip_range)
        is_clipped = clipped * advantages < ratios * advantages
        policy = -torch.where(is_clipped, clipped.detach(), ratios) * advantages
        value = step.value_errors.square()
        bonus = self.entropy_weight * step.cooldown * step.entropies
        metrics = {"value_loss": value, "entropy": step.entropies, "clipped": is_clipped.float()}
        metrics["kl"] = ratios - 1 - step.log_ratios
        penalty = self.value_weight * value + self.bound_weight * step.excesses
        return Loss(policy + penalty - bonus, metrics=metrics)

    def make_network(self, env: EnvSpec, dtype: torch.dtype = torch.float32) -> parts.PlainActor:
        options = {"initial_std": self.initial_std, "image_features": self.features}
        return parts.PlainActor(self, env, dtype, **options)

    def make_policy(self, env: EnvSpec, seed: int) -> "PPOPolicy":
        return PPOPolicy(self, env, seed)

    def make_trainer(self, env: EnvSpec, device: torch.device, dtype: torch.dtype) -> "PPOTrainer":
        return PPOTrainer(self, env, device, dtype)

    def replay_spec(self, env: EnvSpec) -> ringrl.ReplaySpec:
        agent, spec, action = self.with_preset(env), super().replay_spec(env), env.policy_action
        own = {
            DRAW: ArraySpec(action.shape, action.dtype),
            LOG_PROBABILITY: ArraySpec((), "float32"),
        }
        return replace(
            spec,
            lookahead=agent.sequence_length,
            stride=agent.sequence_length,
            minibatches=agent.minibatches,
            extras=spec.extras | own,
        )

    def check_settings(self) -> None:
        super().check_settings()
        for name in (name for name, off in _ONLY_OFF_POLICY.items() if getattr(self, name) != off):
            raise ringrl.RefusedError(
                f"--set {name} is for off-policy agents, and PPO learns only from fresh steps. "
                "Leave it out, or pass --algo dqn or sac."
            )


class PPOPolicy(ringrl.AgentPolicy[PPO, parts.PlainActor]):
    captured_inference = (*ringrl.AgentPolicy.captured_inference, "explore")

    def __init__(self, agent: PPO, env: EnvSpec, seed: int) -> None:
        super().__init__(agent, env)
        self._generator = torch.Generator().manual_seed(seed)

    def choose(self, outputs: Tensor, inputs: PolicyInputs) -> Tensor:
        return self.network.greedy(outputs, inputs.action_masks)

    def act(self, inputs: PolicyInputs) -> Any:
        if inputs.evaluation:
            return super().act(inputs)
        return self.explore(inputs.observations, inputs.state, inputs.action_masks)

    def explore(
        self, observations: Observations, state: Tensor | None, masks: Tensor | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        network = self.network
        features, kept = network.features.step(observations, state)
        outputs = network.from_features(features)
        draws = network.draw(outputs, masks, self._generator)
        columns = {DRAW: draws, LOG_PROBABILITY: network.evaluate(outputs, masks, draws)[0]}
        actions = network.bounded(draws)
        if network.memory and kept is not None:
            columns |= network.memory.columns(kept, actions)
        return actions, columns


class PPOTrainer(ringrl.AgentTrainer[PPO, parts.PlainActor]):
    narrowing: Tensor

    def __init__(self, agent: PPO, env: EnvSpec, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(agent, env, device, dtype)
        ppo, policy = self.agent, self.acting_network
        width = policy.width + (self.privileged.width if self.privileged else 0)
        self.critic = parts.StateValues(ppo, width, ppo.normalize_returns).to(device)
        self.register_buffer("narrowing", torch.ones((), device=device))
        self.advantage_units = parts.RunningMoments().to(device)
        self.optimizer = self.add_optimizer(policy, self.critic, self.privileged)

    def learn(self, batch: Batch) -> Update:
        ppo, policy, weights = self.agent, self.acting_network, parts.step_weights(batch)
        features, rewards = parts.window_features(policy, batch, self.privileged)
        batch = replace(batch, rewards=rewards.clamp(-1, 1) if ppo.clip_rewards else rewards)

        acted = features[:, :-1].flatten(0, 1)
        masks = None if batch.action_masks is None else batch.action_masks[:, :-1].flatten(0, 1)
        draws = batch.extras[DRAW].flatten(0, 1)
        outputs = policy.from_features(acted)
        log_probabilities, entropies = policy.evaluate(outputs, masks, draws)
        log_ratios = log_probabilities.view_as(weights) - batch.extras[LOG_PROBABILITY]
        log_ratios = log_ratios.clamp(max=_MOST_LOG_RATIO)

        (values, hidden), ratios = self.critic(features), log_ratios.detach().exp()
        advantages = parts.vtrace_advantages(batch, values, ratios, self.gamma, ppo.gae_lambda)
        targets = values[:, :-1] + ratios.clamp(max=1) * advantages
        errors = self.critic.errors(hidden, targets, weights)
        if ppo.normalize_returns:
            advantages = self.advantage_units.standardize(advantages, weights)

        flat = log_ratios.flatten(), advantages.flatten(), errors.flatten(), entropies
        loss = ppo.loss(PPOStep(acted, *flat, policy.excesses(outputs), self.cooldown, self.extras))
        update = self.minimize(self.optimizer, *parts.weighted(loss, weights.flatten()))
        # A cooldown narrows the exploration, since the best mean of wide draws keeps off any edge.
        narrowing = self.cooldown.sqrt()
        least = _LEAST_STD_FRACTION * ppo.initial_std * narrowing
        policy.scale_std((narrowing / self.narrowing).clamp_max(1), least)
        self.narrowing.copy_(narrowing)
        return update
