"""Learning an action's expected return, however its rewards are distributed.

A squared error has the mean as its minimum, where a Huber loss, a few quantiles or a bounded set
of atoms all discount rare, large outcomes. With ordinary rewards, this is a squared error and no
more. With a heavy tail, the errors of a few states would swamp all the others, so two things
change, neither of which moves the minimum:

- The value is a cubic of the network's output, which has a fine resolution near 0. Where the value
  is large, its error is divided by it.
- A second output learns how small the errors of each state and action are, and they are weighted
  by that precision. Unlike a Huber loss's, this weight does not depend on the outcome.
"""

import torch
from torch import Tensor, nn

_KNEE = 20.0
"""The output that the cubic leaves unchanged, at every resolution."""
_TARGET_ERROR = 1 / 16
"""The mean size of a weighted error, towards which the precision is trained."""
_THRESHOLD_GROWTH = 1.03


class MeanHead(nn.Module):
    """Interprets two network outputs for each estimate: its value and its precision.

    The `resolution` comes from the normalizer, and is None if rewards are not normalised."""

    OUTPUTS = 2
    threshold: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("threshold", torch.ones(()))

    def forward(self, outputs: Tensor, resolution: Tensor | None) -> Tensor:
        """Turns outputs into values. The gradient skips the cubic, whose slope would make it
        vanish where the resolution is fine."""
        if resolution is None:
            return outputs
        fixed = outputs.detach()
        values = fixed * (resolution + (1 - resolution) * (fixed / _KNEE).square())
        return values + (outputs - fixed)

    def loss(
        self, values: Tensor, targets: Tensor, precisions: Tensor, resolution: Tensor | None
    ) -> Tensor:
        """Half the square of each weighted error. [B], [B], [B] -> [B]"""
        errors = values - targets.detach()
        if resolution is None:
            clipped = self._clip(errors.detach())
            return _with_gradient(clipped.square() / 2, clipped * errors)
        # The cubic turns a slight error in a large output into a huge one. Undivided, the errors of
        # a few such states would drown all the others.
        sizes = ((1 - resolution) * values.detach().abs()).clamp_min(1)
        # A precision runs from 0 to 1, and its weight from 1 to the inverse of the resolution.
        depth, fixed = -resolution.log(), precisions.detach()
        weights = (depth * fixed.clamp(0, 1)).exp() / sizes
        clipped = self._clip(errors.detach() * weights)
        excess = clipped.abs() - _TARGET_ERROR
        is_at_limit = torch.where(excess > 0, fixed <= 0, fixed >= 1)
        slopes = torch.where(is_at_limit, 0.0, excess * depth.clamp_max(1))
        return _with_gradient(clipped.square() / 2, clipped * errors + slopes * precisions)

    def _clip(self, errors: Tensor) -> Tensor:
        """One huge error would swell Adam's second moments for thousands of updates, so errors are
        clipped. The threshold rises in every update that clips one, and never falls. An error
        that learning removes is gone before it has risen far, and one that keeps coming back is
        soon counted in full."""
        threshold = self.threshold
        clipped = errors.minimum(threshold).maximum(-threshold)
        is_low = errors.abs().amax() > threshold
        threshold.copy_(torch.where(is_low, threshold * _THRESHOLD_GROWTH, threshold))
        return clipped


def _with_gradient(value: Tensor, of: Tensor) -> Tensor:
    """A tensor that equals `value`, and has the gradient of `of`."""
    return value + (of - of.detach())
