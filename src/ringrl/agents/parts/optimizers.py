"""Optimizers as modules, so that their state is saved with the trainer that holds them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw


class Optimizer(nn.Module, ABC):
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        self.trained = list(parameters)

    def minimize(self, loss: Tensor, max_grad_norm: float = 0.0) -> None:
        """One step down the loss, with no gradient for any other parameter. A `max_grad_norm` of
        0 clips nothing."""
        for parameter in self.trained:
            parameter.grad = None
        loss.backward(inputs=self.trained)  # type: ignore[no-untyped-call]
        if max_grad_norm:
            nn.utils.clip_grad_norm_(self.trained, max_grad_norm)
        self.step()

    @abstractmethod
    def step(self) -> None: ...

    @abstractmethod
    def set_lr(self, lr: float) -> None:
        """In place, so that a captured update sees it."""


class AdamW(Optimizer):
    """torch's fused AdamW, which with no weight decay is Adam. `torch.optim.AdamW` itself imports
    torch's compiler, which doubles a run's start-up time.

    A parameter that is a single number, such as SAC's temperature, is no weight and never decays.
    """

    def __init__(
        self, parameters: Iterable[Tensor], lr: float, eps: float, weight_decay: float = 0.0
    ) -> None:
        super().__init__(parameters)
        device = self.trained[0].device
        self.lr, self.eps = torch.tensor(lr, device=device), eps
        self.decays = [weight_decay if parameter.ndim else 0.0 for parameter in self.trained]
        for index, parameter in enumerate(self.trained):
            self.register_buffer(f"mean_{index}", torch.zeros_like(parameter))
            self.register_buffer(f"square_{index}", torch.zeros_like(parameter))
            self.register_buffer(f"step_{index}", torch.zeros((), device=device))

    @torch.no_grad()
    def step(self) -> None:
        for decay in set(self.decays):
            gradients = {
                index: parameter.grad
                for index, parameter in enumerate(self.trained)
                if parameter.grad is not None and self.decays[index] == decay
            }
            adamw(
                params=[self.trained[index] for index in gradients],
                grads=list(gradients.values()),
                exp_avgs=[getattr(self, f"mean_{index}") for index in gradients],
                exp_avg_sqs=[getattr(self, f"square_{index}") for index in gradients],
                max_exp_avg_sqs=[],
                state_steps=[getattr(self, f"step_{index}") for index in gradients],
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=self.lr,
                weight_decay=decay,
                eps=self.eps,
                maximize=False,
            )

    def set_lr(self, lr: float) -> None:
        self.lr.fill_(lr)


class TorchOptimizer(Optimizer):
    """Any `torch.optim.Optimizer` that was made for the learning rate `lr`. A group with a rate of
    its own keeps its ratio to that one."""

    def __init__(self, optimizer: torch.optim.Optimizer, lr: float) -> None:
        groups = optimizer.param_groups
        super().__init__(parameter for group in groups for parameter in group["params"])
        self.optimizer = optimizer
        self._ratios = [float(group["lr"]) / lr for group in groups]
        device = self.trained[0].device
        self._rates = [torch.tensor(float(group["lr"]), device=device) for group in groups]
        for group, rate in zip(groups, self._rates, strict=True):
            group["lr"] = rate

    def step(self) -> None:
        self.optimizer.step()

    def set_lr(self, lr: float) -> None:
        for rate, ratio in zip(self._rates, self._ratios, strict=True):
            rate.fill_(lr * ratio)

    def get_extra_state(self) -> Any:
        """Without the hyperparameters: a resumed run takes those from its own settings."""
        return self.optimizer.state_dict()["state"]

    def set_extra_state(self, state: Any) -> None:
        groups = self.optimizer.param_groups
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        self.optimizer.param_groups = groups  # loading copied them, and the rates with them
