"""Equivalent forms of common torch functions, which suit the replay of a user's function."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_MULTIPLIERS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}
"""Each function's keyword that multiplies its second argument."""
_LOSSES = (functional.mse_loss, functional.huber_loss, functional.smooth_l1_loss)


class Rewrites(TorchFunctionMode):
    """Within this context:

    - `x.add_(y, alpha=tensor)` becomes `x.add_(y * tensor)`, and likewise for similar functions.
      SGD and RMSprop pass their learning rate this way, and torch would read it with `.item()`.
    - The mean of a regression loss and `logsumexp` become operators that the compiler has rules
      for. A call back to torch costs about as much as a small layer.
    - `tanh` is taken of the absolute value, where the compiler's rule rounds as torch does. The
      `log(1 - y**2)` of a squashed policy would magnify a difference in the last bit.
    """

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        keyword = _MULTIPLIERS.get(name.removesuffix("_"))
        if len(args) > 1 and isinstance(kwargs.get(keyword), Tensor):
            args = args[0], torch.mul(args[1], kwargs.pop(keyword)), *args[2:]
        elif func in _LOSSES and _is_plain_mean(args, kwargs):
            return _mean_loss(func, args[0], args[1], kwargs.get("delta", kwargs.get("beta")))
        elif (
            name == "logsumexp" and len(args) > 1 and _are_float32(args[:1]) and "out" not in kwargs
        ):
            return _logsumexp(*args, **kwargs)
        elif name == "tanh" and len(args) == 1 and not kwargs and _are_float32(args):
            sign = torch.ones_like(args[0]).masked_fill(args[0] < 0, -1)
            return (args[0] * sign).tanh() * sign
        return func(*args, **kwargs)


def _are_float32(tensors: tuple[Tensor, ...]) -> bool:
    return all(x.dtype == torch.float32 and x.numel() for x in tensors)


def _is_plain_mean(args: tuple[Tensor, ...], options: dict[str, Any]) -> bool:
    has_others = any(options.get(name) is not None for name in ("weight", "size_average", "reduce"))
    is_mean = options.get("reduction") == "mean" and options.get("beta") != 0
    return is_mean and not has_others and len(args) == 2 and _are_float32(args)


def _mean_loss(loss: Any, predicted: Tensor, target: Tensor, width: Any) -> Tensor:
    if loss is functional.mse_loss:
        return (predicted - target).square().mean()
    mean = functional.huber_loss(predicted, target, "none", width).mean()
    return mean if loss is functional.huber_loss else mean / width


def _logsumexp(x: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    largest = x.detach().amax(dim, keepdim=True)
    largest = largest.masked_fill(largest.abs() == torch.inf, 0)
    total = (x - largest).exp().sum(dim, keepdim=True).log() + largest
    return total if keepdim else total.squeeze(dim)
