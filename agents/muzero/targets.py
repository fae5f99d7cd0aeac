"""From windows to the targets of an unroll of U steps, with n-step values.

A window looks U + n steps ahead, or fewer where its episode ended or was cut. Past termination the
model is taught an absorbing state, with no reward and no value, whatever is done there. Past a
truncation or a cut nothing is known, and so nothing is taught.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ringrl.core.batch import Batch, Observations, without_single_history
from ringrl.core.spaces import map_parts


class Unroll(NamedTuple):
    """State k is k steps after the start, and step k leaves it."""

    values: Tensor
    """[B, U + 1]"""
    rewards: Tensor
    """[B, U]"""
    happened: Tensor
    """[B, U + 1]: step k did, so it has an action, a search policy and a next observation."""
    is_known: Tensor
    """[B, U + 1]: the value of state k, and the reward of step k."""


class Predictions(NamedTuple):
    """What the model says of the same states, as logits [B, U + 1, ...]."""

    policies: Tensor
    values: Tensor
    rewards: Tensor
    """Of the step that led to each state."""


def unroll_targets(
    batch: Batch,
    unroll: int,
    gamma: float | Tensor,
    values_at: Callable[[Tensor], Tensor],
    clip_rewards: bool = False,
) -> Unroll:
    """`values_at` takes offsets [B, U + 1] from the start, and values the states there."""
    lookahead, device = batch.rewards.shape[1], batch.rewards.device
    rewards = batch.rewards.clamp(-1, 1) if clip_rewards else batch.rewards
    n_step, states = lookahead - unroll, torch.arange(unroll + 1, device=device)
    steps, terminated = batch.steps[:, None], batch.terminated[:, None]
    powers = gamma ** torch.arange(n_step + 1.0, device=device)
    ends = torch.minimum(states + n_step, steps)
    discounts = powers.take((ends - states).clamp_min(0)).masked_fill(
        terminated & (ends == steps), 0
    )
    values = (rewards.unfold(1, n_step, 1) * powers[:-1]).sum(2) + discounts * values_at(ends)
    happened = states < steps
    return Unroll(values, rewards[:, :unroll], happened, happened | terminated)


def observations_at(batch: Batch, offsets: Tensor) -> Observations:
    """The stacks so many steps after the first N starts. [N, K] -> [N x K, ...]."""
    count, lookahead = batch.rewards.shape
    window, device = batch.history + lookahead, offsets.device
    oldest = offsets + window * torch.arange(len(offsets), device=device)[:, None]
    picks = (oldest[..., None] + torch.arange(batch.history, device=device)).flatten()

    def stacks(frames: Tensor) -> Tensor:
        picked = frames.reshape(count * window, -1).index_select(0, picks)
        return without_single_history(picked.view(-1, batch.history, *frames.shape[2:]))

    return map_parts(stacks, batch.frames)


def masks_at(batch: Batch, offsets: Tensor) -> Tensor | None:
    """Their action masks. One that allows nothing, as at an episode's end, allows everything."""
    if batch.action_masks is None:
        return None
    windows = torch.arange(len(offsets), device=offsets.device)[:, None]
    masks = batch.action_masks[windows, offsets].flatten(0, 1)
    return masks | ~masks.any(1, keepdim=True)
