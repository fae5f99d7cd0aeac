"""Records what a call changes, so that the call can be undone and run in another way."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class Journal:
    def __init__(self, device: torch.device, generators: Iterable[torch.Generator] = ()) -> None:
        """`generators` lists the call's known random generators, other than torch's defaults."""
        self.device = device
        self.written: dict[object, tuple[Tensor, Tensor]] = {}
        """Each persistent tensor that the call has changed, and a copy of what it held before."""
        self.generators: dict[torch.Generator, Tensor] = {}
        """Each generator's state before the call."""
        defaults = [torch.default_generator]
        if device.type == "cuda":
            defaults.append(cuda_generator(device))
        for generator in (*defaults, *generators):
            self.before_drawing(generator)

    def before_writing(self, key: Any, tensor: Tensor) -> None:
        if key not in self.written:
            self.written[key] = tensor.detach(), tensor.detach().clone()

    def before_drawing(self, generator: torch.Generator) -> None:
        if generator not in self.generators:
            self.generators[generator] = generator.get_state()

    def undo(self) -> None:
        # Views may overlap, so the earliest copy is restored last.
        for tensor, before in reversed(self.written.values()):
            tensor.copy_(before)
        for generator, state in self.generators.items():
            generator.set_state(state)


def cuda_generator(device: torch.device) -> torch.Generator:
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]
