"""A sample as a Batch of tensors on the learner's device, built once."""

import numpy as np
import torch

from ringrl.batch import Batch
from ringrl.learner.sampler import Sample
from ringrl.specs import Array


class Staging:
    """On the CPU the tensors are the sample's own memory. On another device they are a mirror,
    and the windows cross in one copy, still in their stored dtype."""

    def __init__(self, sample: Sample, device: torch.device) -> None:
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._device = device
        record = sample.windows.dtype
        windows = self._on_device(sample.windows[..., None].view(np.uint8))

        def column(name: str) -> torch.Tensor:
            assert record.fields is not None
            dtype, offset = record.fields[name][:2]
            values = windows[..., offset : offset + dtype.itemsize]
            values = values.view(torch.from_numpy(np.empty(0, dtype.base)).dtype)
            return values.view(*windows.shape[:2], *dtype.shape)

        # A row holds what led to it, so the start's action is in the row after the start.
        after_start = np.s_[:, sample.replay.history :]
        self.batch = Batch(
            frames=column("observation"),
            actions=column("action")[after_start],
            rewards=column("reward")[after_start],
            extras={name: column(name)[after_start] for name in sample.replay.extras},
            steps=self._on_device(sample.steps),
            terminated=self._on_device(sample.terminated),
            weights=self._on_device(sample.weights),
        )

    def upload(self) -> None:
        for mirror, source in self._copies:
            mirror.copy_(source)

    def _on_device(self, array: Array) -> torch.Tensor:
        source = torch.from_numpy(array)
        if self._device == source.device:
            return source
        mirror = torch.empty_like(source, device=self._device)
        self._copies.append((mirror, source))
        return mirror
