"""Losses and targets, as pure functions of tensors."""

import torch
from torch import Tensor


def only_allowed(q: Tensor, masks: Tensor | None) -> Tensor:
    """[B, A] -> [B, A], with minus infinity where the mask is false."""
    return q if masks is None else q.masked_fill(~masks, -torch.inf)


def bootstrap_values(
    target_q: Tensor, online_q: Tensor | None = None, masks: Tensor | None = None
) -> Tensor:
    """The next state's value, over its allowed actions. [B, A] -> [B].

    The target network's best (Mnih et al. 2015), or, given the online network's values, the
    target network's value of the online network's choice (van Hasselt et al. 2016, equation 4).
    """
    if online_q is None:
        return only_allowed(target_q, masks).amax(1)
    return target_q.gather(1, only_allowed(online_q, masks).argmax(1, keepdim=True)).squeeze(1)


def td_errors(q: Tensor, actions: Tensor, targets: Tensor) -> Tensor:
    """Q(s, a) - target, with no gradient through the target. [B, A], [B], [B] -> [B]."""
    if q.ndim != 2 or not actions.shape == targets.shape == q.shape[:1]:
        raise ValueError(
            f"need [B, A], [B] and [B], got {q.shape}, {actions.shape} and {targets.shape}"
        )
    return q.gather(1, actions[:, None]).squeeze(1) - targets.detach()


def huber_loss(errors: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean of e² / 2 up to |e| = 1, and of |e| - 1/2 beyond. [B], [B] -> []."""
    losses = torch.nn.functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")
    return (weights * losses).mean()


def dueling_q(value: Tensor, advantages: Tensor) -> Tensor:
    """Wang et al. 2016, equation 9. [B, 1], [B, A] -> [B, A]."""
    return value + advantages - advantages.mean(1, keepdim=True)
