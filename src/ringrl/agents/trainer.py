"""What the built-in trainers share: target networks, optimizers and schedules.

`update` does all the bookkeeping in Python, and ends by calling `learn`. `learn` is tensor work
that changes state only in place, so it can be captured once and replayed.
"""

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from ringrl.agents.agent import Agent
from ringrl.agents.parts.behaviour import Behaviour
from ringrl.agents.parts.normalizer import Normalizer
from ringrl.agents.parts.optimizers import Optimizer, TorchOptimizer
from ringrl.agents.parts.returns import cut_windows
from ringrl.agents.parts.sequences import Unrolled, sequence_priorities, sequence_transitions
from ringrl.core.algorithm import Loss, Update
from ringrl.core.batch import Batch, Observations, Transitions
from ringrl.core.errors import RefusedError, RingrlWarning
from ringrl.core.schedules import over_steps

Settings = TypeVar("Settings", bound=Agent)
Network = TypeVar("Network", bound=nn.Module)


@dataclass
class _Progress:
    """Apart from the trainer, since setting a module's attribute takes microseconds."""

    updates: int = 0
    env_steps: int = 0
    filled_at: int | None = None
    """The `env_steps` for which the schedules were last worked out."""
    values: dict[str, float] = field(default_factory=dict)


class AgentTrainer(nn.Module, ABC, Generic[Settings]):
    def __init__(self, agent: Settings, device: torch.device) -> None:
        super().__init__()
        self.agent = agent
        self._progress = _Progress()
        self._targets: list[tuple[nn.Module, nn.Module, list[str]]] = []
        self._optimizers: list[Optimizer] = []
        self.relabel: Callable[[Batch], Batch] | None = None
        """For hindsight replay. Only the environment knows what another goal would have paid."""
        self.gamma = torch.tensor(agent.schedules["gamma"].start, device=device)
        self.warmth = torch.ones((), device=device)
        """The factor by which the learning rate's cooldown has lowered it."""
        self._regret_tolerance = torch.zeros((), device=device)
        self.schedule_metrics = {
            name: torch.tensor(schedule.start, dtype=torch.float64)
            for name, schedule in agent.schedules.items()
            if name in ("lr", "epsilon") or not schedule.is_constant
        }
        self.tune()

    def update(self, batch: Batch) -> Update:
        agent, progress = self.agent, self._progress
        if progress.filled_at != progress.env_steps:
            self._follow_schedules()
        # Before the first update too: the networks may have been given another run's weights.
        if not progress.updates or (agent.tau == 1 and not progress.updates % agent.target_every):
            for target, source, _ in self._targets:
                target.load_state_dict(source.state_dict())
        progress.updates += 1
        batch = self.relabel(batch) if self.relabel else batch
        self.prepare(batch)
        return self.learn(batch)

    def prepare(self, batch: Batch) -> None:
        """Work on the batch that needs Python each time."""

    @abstractmethod
    def learn(self, batch: Batch) -> Update: ...

    def transitions(self, batch: Batch) -> Transitions:
        agent = self.agent
        if agent.clip_rewards:
            batch = replace(batch, rewards=batch.rewards.clamp(-1, 1))
        cuts = self._is_off_policy if agent.cut_returns and agent.n_step > 1 else None
        if agent.recurrent != "none":
            return sequence_transitions(batch, self.unroll(batch), agent.n_step, self.gamma, cuts)
        return (cut_windows(batch, cuts) if cuts else batch).transitions(self.gamma)

    @torch.no_grad()
    def _is_off_policy(
        self, observations: Observations, actions: Tensor, masks: Tensor | None
    ) -> Tensor:
        return self.regrets(observations, actions, masks) > self.regret_tolerance()

    def regret_tolerance(self) -> Tensor:
        """Where a few huge rewards set the scale, the usual regrets are a small part of it."""
        normalizer = self.get_submodule("acting_network.normalizer")
        assert isinstance(normalizer, Normalizer)
        resolution = normalizer.resolution()
        return self._regret_tolerance if resolution is None else self._regret_tolerance * resolution

    def regrets(self, observations: Observations, actions: Tensor, masks: Tensor | None) -> Tensor:
        """How much less each action is worth than the policy's own choice. -> [B]"""
        raise NotImplementedError

    def unroll(self, batch: Batch) -> Unrolled:
        raise NotImplementedError

    def make_behaviour(self, normalizer: Normalizer) -> Behaviour | None:
        if not self.agent.unseen_penalty:
            return None
        return Behaviour(normalizer, self.agent, self.agent.hidden[-1]).to(self.gamma.device)

    # Optimizers

    def add_optimizer(self, parameters: Iterable[nn.Parameter]) -> Optimizer:
        schedule = self.agent.schedules["lr"]
        lr = max(schedule.start, schedule.end)  # a warm-up starts at 0
        made = self.agent.make_optimizer([p for p in parameters if p.requires_grad], lr)
        self._optimizers.append(made if isinstance(made, Optimizer) else TorchOptimizer(made, lr))
        return self._optimizers[-1]

    def minimize(self, optimizer: Optimizer, loss: Loss | Tensor, weights: Tensor) -> Update:
        """One step down the mean of the samples' losses, each with its importance weight."""
        losses, errors, metrics = loss if isinstance(loss, Loss) else Loss(loss)
        errors = losses if errors is None else errors
        if not losses.shape == errors.shape == weights.shape:
            raise RefusedError(
                f"{type(self.agent).__name__}.loss must give one loss and one error for each of "
                f"the {len(weights)} samples, but gave the shapes {list(losses.shape)} and "
                f"{list(errors.shape)}. Leave out the mean: the trainer takes it."
            )
        agent, is_recurrent = self.agent, self.agent.recurrent != "none"
        mean = (losses * weights if agent.prioritized or is_recurrent else losses).mean()
        optimizer.minimize(mean, agent.max_grad_norm)
        priorities = errors.detach().abs() if agent.prioritized else None
        if priorities is not None and is_recurrent:
            priorities = sequence_priorities(priorities, weights, agent.sequence_length)
        means = {name: values.detach().mean() for name, values in metrics.items()}
        return Update(priorities, {"loss": mean.detach()} | means | self.schedule_metrics)

    # Target networks

    def add_target(self, network: Network) -> Network:
        """A copy that follows the network at a distance, but shares its normalizer."""
        shared = {id(part): part for part in network.modules() if isinstance(part, Normalizer)}
        target = copy.deepcopy(network, shared).requires_grad_(False).eval()
        saved = target.state_dict(keep_vars=True)
        buffers = [name for name, new in network.named_buffers() if saved.get(name, new) is not new]
        self._targets.append((target, network, buffers))
        return target

    @torch.no_grad()
    def move_targets(self) -> None:
        """The soft update. Frozen parameters stay as they are, and buffers are copied."""
        for target, source, buffers in self._targets if self.agent.tau < 1 else ():
            for slow, fast in zip(target.parameters(), source.parameters(), strict=True):
                if fast.requires_grad:
                    slow.lerp_(fast, self.agent.tau)
            for name in buffers:
                target.get_buffer(name).copy_(source.get_buffer(name))

    # Schedules

    @property
    def env_steps(self) -> int:
        return self._progress.env_steps

    def set_progress(self, env_steps: int) -> None:
        self._progress.env_steps = env_steps

    def tune(self, **settings: Any) -> None:
        agent = self.agent.with_settings(settings) if settings else self.agent
        over_steps(vars(agent), None)  # refuses a schedule that does not know its steps
        self.agent, self._progress.filled_at = agent, None

    @property
    def importance_exponent(self) -> float:
        return self.agent.schedules["importance_exponent"].at(self._progress.env_steps)

    def _follow_schedules(self) -> None:
        progress = self._progress
        lr = self.agent.schedules["lr"]
        if progress.filled_at is None and lr.end == lr.at(progress.env_steps) == 0:
            warnings.warn(
                f"The learning rate reached 0 at step {lr.steps:,}, so further updates change "
                f"nothing. Pass another, such as --set lr={lr.start:g}.",
                RingrlWarning,
                stacklevel=1,
            )
        progress.filled_at = progress.env_steps
        for name, schedule in self.agent.schedules.items():
            value = schedule.at(progress.env_steps)
            if value == progress.values.get(name):
                continue
            progress.values[name] = value
            if name in self.schedule_metrics:
                self.schedule_metrics[name].fill_(value)
            if name == "gamma":
                self.gamma.fill_(value)
            if name == "lr":
                self.warmth.fill_(schedule.warmth(progress.env_steps))
                share = value / max(schedule.start, schedule.end)
                self._regret_tolerance.fill_(self.agent.regret_tolerance * share)
                for optimizer in self._optimizers:
                    optimizer.set_lr(value)

    # Checkpoints

    @property
    def updates(self) -> int:
        return self._progress.updates

    def get_extra_state(self) -> int:
        return self._progress.updates

    def set_extra_state(self, state: int) -> None:
        self._progress.updates = state

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        # Version 1 stored no count for SAC, which only needs to know that training has begun.
        return super().load_state_dict({"_extra_state": 1, **state_dict}, *args, **kwargs)
