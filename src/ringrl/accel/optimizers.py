"""Makes the optimizers of `torch.optim` capturable. By default they read tensors from Python."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

Group = dict[str, Any]
_MULTIPLIERS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}
"""Each function's keyword that multiplies its second argument."""


def make_capturable(group: Group) -> bool:
    """Changes a parameter group in place. Returns whether it now uses Adam's fused kernel, which
    reads both the step count and the learning rate from tensors."""
    if "capturable" in group:
        group["capturable"] = group["params"][0].is_cuda
    if is_adam := "betas" in group and "fused" in group:
        group["fused"], group["foreach"] = True, None
    return is_adam


@contextlib.contextmanager
def capturable(optimizers: list[Optimizer]) -> Iterator[None]:
    """Makes the optimizers capturable for the duration of the block. Their groups are restored
    afterwards, so eager calls and checkpoints see the options that the user chose."""
    saved = [(group, group.copy()) for each in optimizers for group in each.param_groups]
    for group, _ in saved:
        if group["params"] and not make_capturable(group) and "foreach" in group:
            group["foreach"] = False  # The foreach functions refuse a tensor as learning rate.
    try:
        with _TensorMultipliers():
            yield
    finally:
        for group, options in saved:
            group.update(options)


def step_counts(optimizers: list[Optimizer]) -> list[Tensor]:
    """Returns the step counts, each moved to its parameter's device as a CUDA graph requires."""
    counts = []
    for optimizer in optimizers:
        for parameter, state in optimizer.state.items():
            if isinstance(state, dict) and isinstance(state.get("step"), Tensor):
                state["step"] = state["step"].to(parameter.device)
                counts.append(state["step"])
    return counts


class _TensorMultipliers(TorchFunctionMode):
    """Turns `x.add_(y, alpha=tensor)` into `x.add_(y * tensor)`, and likewise for similar
    functions. SGD and RMSprop pass their learning rate this way, and torch would call `.item()`."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        keyword = _MULTIPLIERS.get(getattr(func, "__name__", "").removesuffix("_"))
        if len(args) > 1 and isinstance(kwargs.get(keyword), Tensor):
            args = args[0], torch.mul(args[1], kwargs.pop(keyword)), *args[2:]
        return func(*args, **kwargs)
