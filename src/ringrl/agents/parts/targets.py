"""Target networks: copies that follow the trained networks with a delay."""

import copy
from typing import TypeVar

import torch
from torch import nn

from ringrl.agents.parts.normalizer import Normalizer

Network = TypeVar("Network", bound=nn.Module)


class TargetNetworks:
    def __init__(self) -> None:
        self._pairs: list[tuple[nn.Module, nn.Module, list[str]]] = []

    def add(self, source: Network) -> Network:
        """Returns a frozen copy, which shares the source's normalizer."""
        shared = {id(part): part for part in source.modules() if isinstance(part, Normalizer)}
        target = copy.deepcopy(source, shared).requires_grad_(False).eval()
        saved = target.state_dict(keep_vars=True)
        buffers = [name for name, new in source.named_buffers() if saved.get(name, new) is not new]
        self._pairs.append((target, source, buffers))
        return target

    def copy(self) -> None:
        for target, source, _ in self._pairs:
            target.load_state_dict(source.state_dict())

    @torch.no_grad()
    def move(self, tau: float) -> None:
        """The soft update. Frozen parameters stay as they are, and buffers are copied."""
        for target, source, buffers in self._pairs:
            for slow, fast in zip(target.parameters(), source.parameters(), strict=True):
                if fast.requires_grad:
                    slow.lerp_(fast, tau)
            for name in buffers:
                target.get_buffer(name).copy_(source.get_buffer(name))
