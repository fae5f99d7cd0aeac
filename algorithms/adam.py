"""torch's fused Adam, without its Optimizer class.

That class imports torch's compiler on first use, which doubles a run's start-up time, and its
hooks cost as much as a small network's whole step.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim.adam import adam


class FusedAdam(nn.Module):
    """Its moments are buffers, so they are saved with whichever module holds it."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, eps: float) -> None:
        super().__init__()
        self._lr, self._eps = lr, eps
        self._trained = [parameter for parameter in parameters if parameter.requires_grad]
        self._means = [torch.zeros_like(parameter) for parameter in self._trained]
        self._squares = [torch.zeros_like(parameter) for parameter in self._trained]
        self._steps = [torch.zeros((), device=parameter.device) for parameter in self._trained]
        state = {"mean": self._means, "square": self._squares, "step": self._steps}
        for name, buffers in state.items():
            for index, buffer in enumerate(buffers):
                self.register_buffer(f"{name}_{index}", buffer)

    def minimize(self, loss: Tensor, max_grad_norm: float = 0.0) -> None:
        """One step down the loss. No other parameter's gradient is worked out.

        A `max_grad_norm` of 0 clips nothing.
        """
        for parameter in self._trained:
            parameter.grad = None
        loss.backward(inputs=self._trained)  # type: ignore[no-untyped-call]
        if max_grad_norm:
            nn.utils.clip_grad_norm_(self._trained, max_grad_norm)
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._trained]
        with torch.no_grad():
            adam(
                self._trained,
                gradients,
                self._means,
                self._squares,
                [],
                self._steps,
                fused=True,
                capturable=loss.is_cuda,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=self._lr,
                weight_decay=0.0,
                eps=self._eps,
                maximize=False,
            )
