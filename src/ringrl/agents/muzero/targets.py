"""The targets for an unroll of U steps, with n-step values.

A window looks U + n steps ahead, or fewer where its episode ended or was cut. Past termination the
model learns an absorbing state, with no reward and no value for any action. Past a truncation or a
cut nothing is known, so there is no loss.

In a two-player game, each value and reward is that of the player who is to move.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringrl import Batch
from ringrl.parts import steps_until_cut


class Unroll(NamedTuple):
    """State k is k steps after the start, and step k leaves it."""

    values: Tensor
    """[B, U + 1]"""
    rewards: Tensor
    """[B, U]"""
    happened: Tensor
    """[B, U + 1]: whether step k took place, and so has an action and a search policy."""
    is_known: Tensor
    """[B, U + 1]: whether the value of state k and the reward of step k are known."""
    modules: Any = None
    """The module that the agent's `make_extras` gave, for its loss to call."""


class Predictions(NamedTuple):
    """The model's predictions for the states of an `Unroll`, as logits [B, U + 1, ...]."""

    policies: Tensor
    values: Tensor
    rewards: Tensor
    """The logits for the reward of the step that led to each state."""
    latents: Tensor
    """The latent states themselves."""


def unroll_targets(
    batch: Batch,
    unroll: int,
    gamma: float | Tensor,
    values_at: Callable[[Tensor], Tensor],
    is_off_policy: Tensor | None = None,
) -> Unroll:
    """`values_at` takes offsets [B, U + 1] from the start, and values the states there. A return
    is cut before a step for which `is_off_policy` [B, L] is true. The targets are state values, so
    a return can be cut before its first step too."""
    rewards, lookahead, device = batch.rewards, batch.rewards.shape[1], batch.rewards.device
    n_step, states = lookahead - unroll, torch.arange(unroll + 1, device=device)
    steps, terminated = batch.steps[:, None], batch.terminated[:, None]
    powers = gamma ** torch.arange(n_step + 1.0, device=device)
    ends = torch.minimum(states + n_step, steps)
    # Returns are summed for the start's player, and then turned to each state's own.
    signs = batch.signs()
    signed = rewards if signs is None else rewards * signs[:, :-1]
    if is_off_policy is not None:
        ends = states + steps_until_cut(ends - states, is_off_policy.unfold(1, n_step, 1), first=0)
    is_counted = torch.arange(n_step, device=device) < (ends - states)[..., None]
    sums = (signed.unfold(1, n_step, 1) * is_counted * powers[:-1]).sum(2)
    discounts = powers.take((ends - states).clamp_min(0)).masked_fill(
        terminated & (ends == steps), 0
    )
    if signs is None:
        values = sums + discounts * values_at(ends)
    else:
        values = (sums + discounts * signs.gather(1, ends) * values_at(ends)) * signs[
            :, : unroll + 1
        ]
    happened = states < steps
    return Unroll(values, rewards[:, :unroll], happened, happened | terminated)
