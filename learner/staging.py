"""A sample as a Batch of tensors on the learner's device. The tensors are built once."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ringrl.core.batch import Batch, Observations
from ringrl.core.spaces import Array, Space
from ringrl.core.specs import SEAT, STATE
from ringrl.learner.sampler import Sample


class Staging:
    """On the CPU, the tensors are views of the sample's own memory. On another device they are
    views of a copy of that memory, so frames cross the bus in their stored dtype."""

    def __init__(self, sample: Sample, device: torch.device, *, mirrored: bool = False) -> None:
        self._sample, self._host = sample, torch.from_numpy(sample.memory)
        self._memory = self._host.to(device, copy=mirrored)
        self._windows = self._part(sample.windows[..., None].view(np.uint8))
        fields: Any = sample.windows.dtype.fields
        history = sample.replay.past

        def after_start(name: str) -> torch.Tensor:
            # A row holds the action that led to it, so the start's action is in the next row.
            return self._column(*fields[name])[:, history:]

        self._stored_rewards = after_start("reward")
        rewards = self._stored_rewards.float()
        if self._memory is self._host:
            self._reward_arrays = rewards.numpy(), self._stored_rewards.numpy()
        masks = self._column(*fields["action_mask"]) if sample.env.has_action_masks else None
        unrolled = ("action", *sample.replay.extras) if STATE in sample.replay.extras else ()
        self.batch = Batch(
            history=history,
            frames=self._frames(sample.env.observation, *fields["observation"]),
            actions=after_start("action"),
            rewards=rewards,
            action_masks=None if masks is None else masks[:, history - 1 :],
            seats=self._column(*fields[SEAT])[:, history - 1 :] if SEAT in fields else None,
            extras={name: after_start(name) for name in sample.replay.extras},
            steps=self._part(sample.steps),
            terminated=self._part(sample.terminated),
            weights=self._part(sample.weights),
            burn_in=sample.replay.burn_in,
            earlier={name: self._column(*fields[name])[:, :history] for name in unrolled},
        )

    def upload(
        self,
        source: torch.Tensor | None = None,
        copy: Callable[[torch.Tensor, torch.Tensor], object] = torch.Tensor.copy_,
    ) -> None:
        """Refreshes the batch from its sample, or from another sample's memory in `source`."""
        if self._memory is self._host:  # from cold caches, numpy copies in a third of torch's time
            rewards, stored = self._reward_arrays
            rewards[...] = stored
        else:
            copy(self._memory, self._host if source is None else source)
            copy(self.batch.rewards, self._stored_rewards)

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

    def _part(self, array: Array) -> torch.Tensor:
        offset = array.ctypes.data - self._sample.memory.ctypes.data
        dtype = torch.from_numpy(array).dtype
        return self._memory[offset : offset + array.nbytes].view(dtype).view(array.shape)
