"""`Batch.transitions`, compiled. As plain PyTorch it costs about half of a small replay."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ringrl.accel.capture import Captured
from ringrl.accel.compiler.loops import map_nested
from ringrl.core.batch import Batch, Transitions


def compiled_transitions(
    gamma: float | Tensor, clip_rewards: bool, device: torch.device
) -> Callable[[Batch], Transitions]:
    """Returns a function for the learner's batch, which is the same object in every call. Its
    result is valid until the next call. It is compiled only on a CPU, and for a fixed `gamma`."""
    plain = partial(Batch.transitions, gamma=gamma, clip_rewards=clip_rewards)
    if device.type != "cpu" or isinstance(gamma, Tensor):
        return plain

    def as_fields(batch: Batch) -> dict[str, Any]:
        return vars(plain(batch))

    captured = Captured(as_fields)
    # Each call gives new tensor objects, since a loop may reshape them in place with `unsqueeze_`.
    return lambda batch: Transitions(**map_nested(Tensor.detach, Tensor, captured(batch)))
