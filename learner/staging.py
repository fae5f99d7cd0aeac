"""A sample as a Batch of tensors on the learner's device, built once."""

from typing import Any

import numpy as np
import torch

from ringrl.batch import Batch, Observations
from ringrl.learner.sampler import Sample
from ringrl.spaces import Array, Space


class Staging:
    """On the CPU the tensors are the sample's own memory. On another device they are a mirror,
    and the windows cross in one copy, still in their stored dtype."""

    def __init__(self, sample: Sample, device: torch.device) -> None:
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._device = device
        self._windows = self._on_device(sample.windows[..., None].view(np.uint8))
        fields: Any = sample.windows.dtype.fields
        history = sample.replay.history

        def after_start(name: str) -> torch.Tensor:
            # A row holds what led to it, so the start's action is in the row after the start.
            return self._column(*fields[name])[:, history:]

        rewards = after_start("reward").float()
        self._copies.append((rewards, after_start("reward")))
        masks = self._column(*fields["action_mask"]) if sample.env.has_action_masks else None
        self.batch = Batch(
            history=history,
            frames=self._frames(sample.env.observation, *fields["observation"]),
            actions=after_start("action"),
            rewards=rewards,
            action_masks=None if masks is None else masks[:, history - 1 :],
            extras={name: after_start(name) for name in sample.replay.extras},
            steps=self._on_device(sample.steps),
            terminated=self._on_device(sample.terminated),
            weights=self._on_device(sample.weights),
        )

    def upload(self) -> None:
        for mirror, source in self._copies:
            mirror.copy_(source)

    def _column(self, dtype: np.dtype[Any], offset: int) -> torch.Tensor:
        values = self._windows[..., offset : offset + dtype.itemsize]
        values = values.view(torch.from_numpy(np.empty(0, dtype.base)).dtype)
        return values.view(*values.shape[:2], *dtype.shape)

    def _frames(self, space: Space, dtype: Any, offset: int) -> Observations:
        if not space.parts:
            return self._column(dtype, offset)
        parts = {
            name: self._frames(part, dtype[name], offset + dtype.fields[name][1])
            for name, part in space.parts.items()
        }
        return space.nest(parts)

    def _on_device(self, array: Array) -> torch.Tensor:
        source = torch.from_numpy(array)
        if self._device == source.device:
            return source
        mirror = torch.empty_like(source, device=self._device)
        self._copies.append((mirror, source))
        return mirror
