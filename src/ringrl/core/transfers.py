"""Moves data between a GPU and the host with as few waits as possible.

Each blocking copy drains the GPU's queue, and the GPU then idles until the host has sent more work.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ringrl.core.spaces import Array


def download(tensors: Sequence[Tensor]) -> list[Array]:
    """Returns the tensors as arrays, after one wait. Arrays of CPU tensors share their memory."""
    if tensors[0].is_cpu:
        return [tensor.numpy(force=True) for tensor in tensors]
    return _download_packed(tensors)


def _download_packed(tensors: Sequence[Tensor]) -> list[Array]:
    # With the widest dtypes first, every part is aligned.
    order = sorted(range(len(tensors)), key=lambda i: -tensors[i].element_size())
    parts = [tensors[i].detach().contiguous().view(-1).view(torch.uint8) for i in order]
    packed, starts = torch.cat(parts).cpu(), itertools.accumulate(map(len, parts), initial=0)
    arrays = {
        i: packed[start : start + len(part)].view(tensors[i].dtype).view(tensors[i].shape).numpy()
        for i, start, part in zip(order, starts, parts, strict=False)
    }
    return [arrays[i] for i in range(len(tensors))]


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copies a CPU tensor to `device` with no wait. On the CPU, it is returned as it is."""
    if device.type == "cpu":
        return values
    if device.type == "cuda":  # torch reuses pinned memory only once its copy has finished.
        values = values.pin_memory()
    return values.to(device, non_blocking=True)
