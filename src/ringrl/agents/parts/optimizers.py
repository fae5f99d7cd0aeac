"""Optimizers as modules, so that their state is saved with the trainer that holds them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw


class Optimizer(nn.Module, ABC):
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        self.trained = list(parameters)

    @abstractmethod
    def step(self) -> None: ...

    @abstractmethod
    def set_lr(self, lr: float) -> None:
        """Changes the rate in place, so that a captured update sees the change."""


def descend(loss: Tensor, optimizers: Sequence[Optimizer], max_grad_norm: float) -> None:
    """Takes one step with each optimizer. Other parameters get no gradient."""
    trained = [parameter for optimizer in optimizers for parameter in optimizer.trained]
    for parameter in trained:
        parameter.grad = None
    loss.backward(inputs=trained)  # type: ignore[no-untyped-call]
    for optimizer in optimizers:
        if max_grad_norm:
            nn.utils.clip_grad_norm_(optimizer.trained, max_grad_norm)
        optimizer.step()


class AdamW(Optimizer):
    """torch's fused AdamW, which equals Adam without weight decay. It avoids `torch.optim.AdamW`,
    which imports torch's compiler and so doubles a run's start-up time.

    A scalar parameter, such as SAC's temperature, is not a weight and never decays.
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


class CenteredRMSprop(Optimizer):
    """The optimizer of Mnih et al. 2015. Unlike torch's, its epsilon is inside the square root."""

    DECAY = 0.95
    EPSILON = 0.01 / 32**2
    """The paper's 0.01 is for a loss that is summed over a batch of 32, and ours is the mean."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__(parameters)
        self.lr = torch.tensor(lr, device=self.trained[0].device)
        for index, parameter in enumerate(self.trained):
            self.register_buffer(f"mean_{index}", torch.zeros_like(parameter))
            self.register_buffer(f"square_{index}", torch.zeros_like(parameter))

    @torch.no_grad()
    def step(self) -> None:
        for index, parameter in enumerate(self.trained):
            if (gradient := parameter.grad) is not None:
                mean = self.get_buffer(f"mean_{index}").lerp_(gradient, 1 - self.DECAY)
                square = self.get_buffer(f"square_{index}").lerp_(gradient**2, 1 - self.DECAY)
                parameter.sub_(self.lr * gradient / (square - mean**2 + self.EPSILON).sqrt())

    def set_lr(self, lr: float) -> None:
        self.lr.fill_(lr)


class TorchOptimizer(Optimizer):
    """Wraps a `torch.optim.Optimizer` that was built with the learning rate `lr`. A parameter group
    with a rate of its own keeps its ratio to the scheduled rate."""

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
        """Leaves out the hyperparameters, which a resumed run takes from its own settings."""
        return self.optimizer.state_dict()["state"]

    def set_extra_state(self, state: Any) -> None:
        groups = self.optimizer.param_groups
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        self.optimizer.param_groups = groups  # Loading copied the groups and their rate tensors.
