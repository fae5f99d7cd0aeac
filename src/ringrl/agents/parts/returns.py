"""Cutting a multi-step return where its actions leave the policy, as in Watkins' Q(lambda).

A stored return also holds the later actions of an exploring or outdated policy, and would pass
their mistakes on to its first action. Each of them has a regret: the value of its state less its
own value. A return is cut before the first one whose regret is above a tolerance, and bootstraps
from that state instead. The cut never depends on what followed the action, so it adds no bias.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ringrl.core.batch import Batch, Observations, without_single_history
from ringrl.core.spaces import map_parts

IsOffPolicy = Callable[[Observations, Tensor, Tensor | None], Tensor]
"""Takes B observations, the actions taken there and their masks, and returns [B] booleans."""


def steps_until_cut(steps: Tensor, is_off_policy: Tensor, first: int = 1) -> Tensor:
    """Shortens each return's `steps` to end before its first off-policy action. `is_off_policy`
    [..., K] covers the return's actions from index `first` on. [...] -> [...]"""
    # These are floats because the compiler has no minimum over integers.
    places = first + torch.arange(float(is_off_policy.shape[-1]), device=steps.device)
    cuts = torch.where(is_off_policy, places, steps[..., None].float())
    return steps.minimum(cuts.amin(-1).long())


def cut_windows(batch: Batch, is_off_policy: IsOffPolicy) -> Batch:
    """Returns the batch with each window shortened to where its return is cut."""
    count, lookahead = batch.rewards.shape
    places = torch.arange(lookahead, device=batch.steps.device)
    # A window holds zeros past its end, so its last real state stands in for those.
    offsets = places[1:].minimum(batch.steps[:, None])
    actions = batch.actions[:, 1:].flatten(0, 1)
    is_off = is_off_policy(observations_at(batch, offsets), actions, masks_at(batch, offsets))
    steps = steps_until_cut(batch.steps, is_off.view(count, -1))
    return replace(
        batch,
        rewards=torch.where(places < steps[:, None], batch.rewards, 0.0),
        steps=steps,
        terminated=batch.terminated & (steps == batch.steps),
    )


def observations_at(batch: Batch, offsets: Tensor) -> Observations:
    """The frame stacks at these offsets from the first N windows' starts. [N, K] -> [N x K, ...]"""
    count, lookahead = batch.rewards.shape
    window, device = batch.history + lookahead, offsets.device
    oldest = offsets + window * torch.arange(len(offsets), device=device)[:, None]
    picks = (oldest[..., None] + torch.arange(batch.history, device=device)).flatten()

    def stacks(frames: Tensor) -> Tensor:
        picked = frames.reshape(count * window, -1).index_select(0, picks)
        return without_single_history(picked.view(-1, batch.history, *frames.shape[2:]))

    return map_parts(stacks, batch.frames)


def newest_at(batch: Batch, offsets: Tensor) -> Observations:
    """Like `observations_at`, but with only the newest frame of each stack."""
    frames = map_parts(lambda each: each[:, batch.history - 1 :], batch.frames)
    return observations_at(replace(batch, history=1, frames=frames), offsets)


def masks_at(batch: Batch, offsets: Tensor) -> Tensor | None:
    """The action masks at these offsets. An empty mask, as at an episode's end, becomes full."""
    if batch.action_masks is None:
        return None
    windows = torch.arange(len(offsets), device=offsets.device)[:, None]
    masks = batch.action_masks[windows, offsets].flatten(0, 1)
    return masks | ~masks.any(1, keepdim=True)
