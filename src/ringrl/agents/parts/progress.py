"""A trainer's progress, and its scheduled settings as tensors that a captured update can read."""

import warnings
from collections.abc import Iterable

import torch

from ringrl.agents.parts.optimizers import Optimizer
from ringrl.agents.parts.settings import AgentSettings
from ringrl.core.errors import RingrlWarning


class Progress:
    """This is not part of the trainer's module, since setting a module's attribute is slow."""

    def __init__(self, agent: AgentSettings, device: torch.device) -> None:
        self.updates = self.env_steps = 0
        self.gamma = torch.tensor(agent.schedules["gamma"].start, device=device)
        self.cooldown = torch.ones((), device=device)
        self.regret_tolerance = torch.zeros((), device=device)
        self.metrics = {
            name: torch.tensor(schedule.start, dtype=torch.float64)
            for name, schedule in agent.schedules.items()
            if name in ("lr", "epsilon") or not schedule.is_constant
        }
        self._followed: AgentSettings | None = None
        self._followed_at = 0
        self._values: dict[str, float] = {}

    def follow_schedules(self, agent: AgentSettings, optimizers: Iterable[Optimizer]) -> None:
        """Brings the tensors and the optimizers' learning rates up to date."""
        if agent is self._followed and self.env_steps == self._followed_at:
            return
        lr = agent.schedules["lr"]
        if agent is not self._followed and lr.end == lr.at(self.env_steps) == 0:
            warnings.warn(
                f"The learning rate reached 0 at step {lr.steps:,}, so further updates change "
                f"nothing. Pass another, such as --set lr={lr.start:g}.",
                RingrlWarning,
                stacklevel=1,
            )
        self._followed, self._followed_at = agent, self.env_steps
        for name, schedule in agent.schedules.items():
            value = schedule.at(self.env_steps)
            if value == self._values.get(name):
                continue
            self._values[name] = value
            if name in self.metrics:
                self.metrics[name].fill_(value)
            if name == "gamma":
                self.gamma.fill_(value)
            if name == "lr":
                self.cooldown.fill_(lr.cooldown_factor(self.env_steps))
                self.regret_tolerance.fill_(
                    agent.regret_tolerance * (value / max(lr.start, lr.end))
                )
                for optimizer in optimizers:
                    optimizer.set_lr(value)
