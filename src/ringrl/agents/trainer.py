"""The base class of an agent's trainer: batch transforms, optimizers, targets and schedules.

`update` does the bookkeeping in Python, and then calls one of the `captured_steps`. Such a step is
tensor work that changes state only in place, so it can be captured once and replayed.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeVar, cast

import torch
from torch import Tensor, nn

from ringrl.agents.agent import Agent
from ringrl.agents.parts.backbone import Backbone, Features
from ringrl.agents.parts.curiosity import Curiosity
from ringrl.agents.parts.optimizers import Optimizer, TorchOptimizer, descend
from ringrl.agents.parts.privileged import make_privileged
from ringrl.agents.parts.progress import Progress
from ringrl.agents.parts.returns import cut_windows
from ringrl.agents.parts.sequences import sequence_priorities, sequence_transitions, unroll
from ringrl.agents.parts.targets import TargetNetworks
from ringrl.agents.parts.untrained import refuse_untrained_parameters
from ringrl.core.algorithm import Loss, Update
from ringrl.core.batch import Batch, Observations, Transitions
from ringrl.core.errors import RefusedError
from ringrl.core.schedules import over_steps
from ringrl.core.specs import EnvSpec

Settings = TypeVar("Settings", bound=Agent)
Network = TypeVar("Network", bound=nn.Module)
Source = TypeVar("Source", bound=nn.Module)


class AgentTrainer(nn.Module, ABC, Generic[Settings, Network]):
    """Every module and optimizer that a subclass keeps as an attribute is checkpointed."""

    captured_steps: ClassVar[tuple[str, ...]] = ("learn",)
    """The methods to capture. Each takes a `Batch` and returns an `Update`."""
    captured_inference: ClassVar[tuple[str, ...]] = ()
    """The methods to compile that take and return only tensors, and compute no gradients."""

    def __init__(
        self, agent: Settings, env: EnvSpec, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.agent = agent = agent.with_preset(env)
        self.device = device
        self.tune()
        self._progress = Progress(agent, device)
        self.gamma = self._progress.gamma
        self.cooldown = self._progress.cooldown
        """The factor by which a cooldown has lowered the learning rate."""
        self._optimizers: list[Optimizer] = []
        self._targets = TargetNetworks()
        self._target_features: list[Features] = []
        self._has_checked_loss = False
        self.acting_network = cast(Network, agent.make_network(env, dtype).to(device))
        self.privileged = make_privileged(agent, env, dtype)
        """The normalizer and the encoder of the parts that `critic_only` hides, if any."""
        if self.privileged:
            self.privileged.to(device)
        self.curiosity = None
        if agent.curiosity:
            self.curiosity = Curiosity(self._backbone.normalizer, agent.curiosity).to(device)
        # Extras have a random stream of their own, so adding them changes no other weights.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(torch.initial_seed() + 1)
            self.extras = agent.make_extras(env)
        self.extras_optimizer = None
        if self.extras is not None:
            self.extras.to(device)
            if any(parameter.requires_grad for parameter in self.extras.parameters()):
                self.extras_optimizer = self.add_optimizer(self.extras)

    def update(self, batch: Batch) -> Update:
        agent, progress = self.agent, self._progress
        progress.follow_schedules(agent, self._optimizers)
        # The first update copies too, since the networks may have been given another run's weights.
        if not progress.updates or (agent.tau == 1 and not progress.updates % agent.target_every):
            self._targets.copy()
        if self.curiosity:
            cooldown = agent.schedules["lr"].cooldown_factor(progress.env_steps)
            batch = self.curiosity.marked(batch, progress.env_steps, progress.updates, cooldown)
        progress.updates += 1
        return self.train_step(batch)

    # What a subclass defines

    def train_step(self, batch: Batch) -> Update:
        """Calls a captured step. It runs as Python in every update, so it may choose among them."""
        return self.learn(batch)

    @abstractmethod
    def learn(self, batch: Batch) -> Update: ...

    def regrets(self, observations: Observations, actions: Tensor, masks: Tensor | None) -> Tensor:
        """How much less each action is worth than the policy's own choice. -> [B]"""
        raise RefusedError(
            f"n_step is {self.agent.n_step}, and cutting those returns needs a method "
            f"{type(self).__name__}.regrets. Add it, or pass --set cut_returns=false."
        )

    # Batches

    def with_learning_rewards(self, batch: Batch) -> Batch:
        """Updates the normalizer. Returns the batch with its rewards normalised and clipped as the
        settings say, and with any bonus of `curiosity`."""
        normalizer = self._backbone.normalizer
        if self.privileged:
            self.privileged.normalizer.observe(batch)
        raw, batch = batch, normalizer.observe(batch)
        if self.agent.clip_rewards:
            batch = replace(batch, rewards=batch.rewards.clamp(-1, 1))
        if batch.is_searching and self.curiosity:
            batch = self.curiosity.with_bonus(raw, batch, normalizer)
        return batch

    def transitions(self, batch: Batch) -> Transitions:
        """Turns the batch into transitions, `with_learning_rewards` and with cut returns. For a
        recurrent agent, each step of each sequence is a transition."""
        agent, features, batch = self.agent, self.critic_features, self.with_learning_rewards(batch)
        cuts = self._is_off_policy if agent.cut_returns and agent.n_step > 1 else None
        if features.core:
            unrolled = unroll(batch, features, self._target_features)
            step = sequence_transitions(batch, unrolled, agent.n_step, self.gamma, cuts)
        else:
            step = (cut_windows(batch, cuts) if cuts else batch).transitions(self.gamma)
        return replace(step, modules=self.extras)

    def regret_tolerance(self) -> Tensor:
        return self._backbone.normalizer.at_resolution(self._progress.regret_tolerance)

    @torch.no_grad()
    def _is_off_policy(
        self, observations: Observations, actions: Tensor, masks: Tensor | None
    ) -> Tensor:
        return self.regrets(observations, actions, masks) > self.regret_tolerance()

    @property
    def critic_features(self) -> Features:
        """The acting network's features, followed by those of any `critic_only` parts."""
        features = self._backbone.features
        return features._replace(privileged=self.privileged.features if self.privileged else None)

    @property
    def _backbone(self) -> Backbone:
        return cast(Backbone, self.acting_network)

    # Optimizers

    def add_optimizer(self, *trained: nn.Module | nn.Parameter | None) -> Optimizer:
        """Builds the agent's optimizer for these modules and parameters, skipping any None."""
        each = (x.parameters() if isinstance(x, nn.Module) else [x] for x in trained)
        parameters = [p for group in each for p in group if p is not None and p.requires_grad]
        schedule = self.agent.schedules["lr"]
        lr = max(schedule.start, schedule.end)  # A warm-up starts at 0.
        made = self.agent.make_optimizer(list(dict.fromkeys(parameters)), lr)
        self._optimizers.append(made if isinstance(made, Optimizer) else TorchOptimizer(made, lr))
        return self._optimizers[-1]

    def minimize(
        self,
        optimizer: Optimizer,
        loss: Loss | Tensor,
        weights: Tensor,
        penalty: Tensor | float = 0.0,
    ) -> Update:
        """Takes one step on the samples' losses plus `penalty`, weighted by importance.

        This is the step that trains the extras, and gives the new priorities."""
        losses, errors, metrics = loss if isinstance(loss, Loss) else Loss(loss)
        errors = losses if errors is None else errors
        if not losses.shape == errors.shape == weights.shape:
            raise RefusedError(
                f"{type(self.agent).__name__}.loss must give one loss and one error for each of "
                f"the {len(weights)} samples, but gave the shapes {list(losses.shape)} and "
                f"{list(errors.shape)}. Leave out the mean: the trainer takes it."
            )
        losses = losses + penalty if isinstance(penalty, Tensor) else losses
        agent, is_recurrent = self.agent, self.agent.recurrent != "none"
        mean = (losses * weights if agent.prioritized or is_recurrent else losses).mean()
        if not self._has_checked_loss:
            self._has_checked_loss = True
            refuse_untrained_parameters(mean, self.parameters(), type(agent).__name__)
        descend(mean, [optimizer, *filter(None, [self.extras_optimizer])], agent.max_grad_norm)
        priorities = errors.detach().abs() if agent.prioritized else None
        if priorities is not None and is_recurrent:
            priorities = sequence_priorities(priorities, weights, agent.sequence_length)
        means = {name: values.detach().mean() for name, values in metrics.items()}
        return Update(priorities, {"loss": mean.detach()} | means | self._progress.metrics)

    def descend(self, optimizer: Optimizer, loss: Tensor) -> None:
        """Takes one step on a scalar loss, such as a policy's."""
        descend(loss, [optimizer], self.agent.max_grad_norm)

    # Target networks

    def add_target(self, network: Source) -> Source:
        """Returns a copy that follows the network, as `tau` and `target_every` say."""
        target = self._targets.add(network)
        if isinstance(target, Backbone):
            self._target_features.append(target.features)
        return target

    def add_target_features(self) -> Features:
        """Returns a target for `critic_features`, without the acting network's head."""
        online = self.critic_features
        self.target_encoder = self.add_target(online.encoder)
        self.target_memory = online.core and self.add_target(online.core)
        target = online._replace(encoder=self.target_encoder, core=self.target_memory)
        if online.privileged:
            self.target_privileged = self.add_target(online.privileged.encoder)
            hidden = online.privileged._replace(encoder=self.target_privileged)
            target = target._replace(privileged=hidden)
        self._target_features.append(target)
        return target

    def move_targets(self) -> None:
        """Makes the soft update, if `tau` is below 1. Otherwise `update` copies the networks."""
        if self.agent.tau < 1:
            self._targets.move(self.agent.tau)

    # Progress

    @property
    def updates(self) -> int:
        """The run's updates so far. During an update, that one counts too."""
        return self._progress.updates

    @property
    def env_steps(self) -> int:
        return self._progress.env_steps

    def set_progress(self, env_steps: int) -> None:
        self._progress.env_steps = env_steps

    @property
    def importance_exponent(self) -> float:
        return self.agent.schedules["importance_exponent"].at(self._progress.env_steps)

    def tune(self, **settings: Any) -> None:
        agent = self.agent.with_settings(settings) if settings else self.agent
        over_steps(vars(agent), None)  # This refuses a schedule that does not know its length.
        self.agent = agent

    def get_extra_state(self) -> int:
        return self._progress.updates

    def set_extra_state(self, state: int) -> None:
        self._progress.updates = state
