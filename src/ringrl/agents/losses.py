"""Losses and targets, as pure functions of tensors. No gradient flows through a target."""

import math

import torch
from torch import Tensor


def _require(wanted: str, holds: bool, *tensors: Tensor) -> None:
    if not holds:
        raise ValueError(f"need {wanted}, got {[list(tensor.shape) for tensor in tensors]}")


def only_allowed(q: Tensor, masks: Tensor | None) -> Tensor:
    """Puts minus infinity where the mask is false. [B, A] -> [B, A]."""
    return q if masks is None else q.masked_fill(~masks, -torch.inf)


def of_actions(outputs: Tensor, actions: Tensor) -> Tensor:
    """Selects the outputs of the given actions. [B, A, N], [B] -> [B, N]."""
    _require(
        "[B, A, N] and [B]",
        (outputs.ndim, actions.shape) == (3, outputs.shape[:1]),
        outputs,
        actions,
    )
    return outputs.gather(1, actions[:, None, None].expand(-1, 1, outputs.shape[2])).squeeze(1)


def dueling(outputs: Tensor) -> Tensor:
    """Wang et al. 2016, equation 9, with the state's value first. [B, 1 + A, N] -> [B, A, N]."""
    value, advantages = outputs.split([1, outputs.shape[1] - 1], 1)  # type: ignore[no-untyped-call]
    return advantages + (value - advantages.mean(1, keepdim=True))  # type: ignore[no-any-return]


def huber_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """e² / 2 up to |e| = 1, and |e| - 1/2 beyond (Mnih et al. 2015). [B], [B] -> [B]."""
    _require(
        "[B] and [B]", predicted.ndim == 1 and predicted.shape == target.shape, predicted, target
    )
    return torch.nn.functional.huber_loss(predicted, target.detach(), reduction="none")


def quantile_huber_loss(predicted: Tensor, target: Tensor, kappa: float) -> Tensor:
    """Dabney et al. 2018, equation 10: summed over the quantiles, and averaged over the target's
    samples. A kappa of 0 gives plain quantile regression. [B, N], [B, M] -> [B]."""
    is_fit = predicted.ndim == target.ndim == 2 and len(predicted) == len(target)
    _require("[B, N] and [B, M]", is_fit, predicted, target)
    count = predicted.shape[1]
    levels = (torch.arange(count, device=predicted.device) + 0.5) / count
    own, theirs = torch.broadcast_tensors(predicted[:, None], target.detach()[:, :, None])  # type: ignore[no-untyped-call]
    if kappa:
        sizes = torch.nn.functional.huber_loss(own, theirs, reduction="none", delta=kappa)
    else:
        sizes = (own - theirs).abs()
    return (torch.where(theirs < own, 1 - levels, levels) * sizes).mean(1).sum(1)


def project(values: Tensor, probabilities: Tensor, support: Tensor) -> Tensor:
    """Splits each value's probability between its two neighbours in the rising `support`, so that
    the mean is kept (Bellemare et al. 2017, equation 7). [B, M], [B, M], [N] -> [B, N]."""
    _require(
        "[B, M] twice",
        values.ndim == 2 and values.shape == probabilities.shape,
        values,
        probabilities,
    )
    above = torch.bucketize(values, support).clamp(1, len(support) - 1)
    below = above - 1
    low = support.take(below)
    upward = probabilities * ((values - low) / (support.take(above) - low)).clamp(0, 1)
    projected = probabilities.new_zeros(len(values), len(support))
    return projected.scatter_add_(1, below, probabilities - upward).scatter_add_(1, above, upward)


def squash(values: Tensor, slope: float = 0.001) -> Tensor:
    """Brings large values closer together: sign(v) (sqrt(|v| + 1) - 1) + slope v (Pohlen et al.
    2018)."""
    return ((values.abs() + 1).sqrt() - 1).copysign(values) + slope * values


def unsquash(squashed: Tensor, slope: float = 0.001) -> Tensor:
    # The usual closed form subtracts nearly equal numbers, and loses three digits in float32.
    shifted = squashed.abs() + (1 + slope)
    root = shifted / ((slope * shifted + 0.25).sqrt() + 0.5)
    return (root * root - 1).copysign(squashed)


def compressed_support(low: float, high: float, atoms: int) -> Tensor:
    """Atoms that lie closer together near 0, so that one support suits rewards of many sizes."""
    start, end = squash(torch.tensor([low, high], dtype=torch.float64), slope=0)
    return unsquash(torch.linspace(start, end, atoms, dtype=torch.float64), slope=0).float()


def divergence(logits: Tensor, target: Tensor) -> Tensor:
    """KL(target, softmax(logits)): Hessel et al. 2018, equation 3. [B, N], [B, N] -> [B]."""
    _require("[B, N] twice", logits.ndim == 2 and logits.shape == target.shape, logits, target)
    target = target.detach()
    return (target * (target.clamp_min(1e-12).log() - logits.log_softmax(1))).sum(1)


def squashed_sample(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """tanh of a Gaussian's sample, and its log density (Haarnoja et al. 2018, equation 26).
    [B, D] each -> [B, D], [B]."""
    sample = mean.addcmul(log_std.exp(), noise)
    # log(1 - tanh² x) = 2 (log 2 + x - softplus 2x), which stays finite where tanh rounds to 1.
    squashing = sample - torch.nn.functional.softplus(sample + sample)
    varying = log_std.addcmul(noise, noise, value=0.5).add(squashing, alpha=2).sum(1)
    return sample.tanh(), -mean.shape[1] * math.log(4 * math.sqrt(2 * math.pi)) - varying


def critic_loss(twins: Tensor, targets: Tensor) -> Tensor:
    """Haarnoja et al. 2018, equation 5, summed over both critics. [B, 2], [B] -> [B]."""
    _require("[B, 2] and [B]", (*targets.shape, 2) == twins.shape, twins, targets)
    errors = twins - targets.detach()[:, None]
    return (errors * errors).sum(1) / 2


def temperature_loss(
    log_temperature: Tensor, log_densities: Tensor, entropy: float | Tensor
) -> Tensor:
    """Haarnoja et al. 2018, equation 18, in the temperature's logarithm. [], [B] -> []."""
    return log_temperature * (-entropy - log_densities.detach().mean())


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """The cross-entropy of logits against target probabilities. [B, N], [B, N] -> [B]."""
    _require("[B, N] twice", logits.ndim == 2 and logits.shape == target.shape, logits, target)
    return -(target.detach() * logits.log_softmax(1)).sum(1)
