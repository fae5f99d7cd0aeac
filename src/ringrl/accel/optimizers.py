"""Makes the optimizers of `torch.optim` capturable. By default they read tensors from Python."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

Group = dict[str, Any]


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
