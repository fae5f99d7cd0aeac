"""A batch of windows, as a trainer receives it."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Batch:
    """B windows. Each has H observations that end at its start, and up to L steps after it.

    Whatever lies outside the start's episode is zero. The tensors are views of one buffer that
    the next sample overwrites: clone what you keep.
    """

    frames: Tensor
    """[B, H + L, *observation]. The start is at index H - 1."""
    actions: Tensor
    """[B, L]. `actions[:, 0]` was taken at the start."""
    rewards: Tensor
    """[B, L], unclipped."""
    extras: dict[str, Tensor]
    """[B, L, *shape] each: what the policy recorded beside each action."""
    steps: Tensor
    """[B]. How many of the L steps happened: fewer where the episode ended or was cut."""
    terminated: Tensor
    """[B]. Whether the last of those steps reached a terminal state."""
    weights: Tensor
    """[B]. Importance weights, scaled so that the largest is 1."""

    @property
    def history(self) -> int:
        return self.frames.shape[1] - self.rewards.shape[1]

    def observations(self) -> Tensor:
        """[B, H, *observation]: the stack that the policy saw at the start. A view."""
        return self.frames[:, : self.history]

    def next_observations(self) -> Tensor:
        """[B, H, *observation]: the stack after the last step that happened."""
        count, window = self.frames.shape[:2]
        device = self.frames.device
        oldest = torch.arange(0, count * window, window, device=device) + self.steps
        picks = oldest[:, None] + torch.arange(self.history, device=device)
        stacks = self.frames.reshape(count * window, -1).index_select(0, picks.flatten())
        return stacks.view(count, self.history, *self.frames.shape[2:])

    def n_step_return(self, gamma: float, clip_rewards: bool = False) -> tuple[Tensor, Tensor]:
        """The target is `returns + discounts * value(next_observations())`. Gives both, [B] each.

        The discount is 0 after termination. A truncated episode bootstraps from its final
        observation.
        """
        rewards = self.rewards.clamp(-1, 1) if clip_rewards else self.rewards
        powers = gamma ** torch.arange(rewards.shape[1] + 1, device=rewards.device)
        return (rewards * powers[:-1]).sum(1), powers[self.steps] * ~self.terminated
