"""Dense layers, plain or noisy."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

_BATCH_NORM_MOMENTUM = 0.01


class NoisyLinear(nn.Linear):
    """Factorised Gaussian noise on the weights: Fortunato et al. 2018, equations 9 to 11.

    Each call draws new noise, which its whole batch shares.
    """

    FIRST_SIGMA = 0.5

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        sigma = self.FIRST_SIGMA / math.sqrt(inputs)
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma))
        self.is_noisy = False
        """Noise has its own switch, since actors and target networks need it in eval mode."""
        self.noise_scale: Tensor | float = 1.0

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.is_noisy:
            return super().forward(inputs)
        noise = self.weight.new_empty(self.in_features + self.out_features).normal_()
        noise = noise.abs().sqrt().copysign(noise)
        of_inputs, of_outputs = noise.split([self.in_features, self.out_features])  # type: ignore[no-untyped-call]
        of_outputs = of_outputs * self.noise_scale
        weight = self.weight.addcmul(self.weight_sigma, of_outputs[:, None] * of_inputs)
        return nn.functional.linear(inputs, weight, self.bias.addcmul(self.bias_sigma, of_outputs))


def set_noise(network: nn.Module, is_noisy: bool, scale: Tensor | float = 1.0) -> None:
    for layer in network.modules():
        if isinstance(layer, NoisyLinear):
            layer.is_noisy, layer.noise_scale = is_noisy, scale


def value_layer(features: int, outputs: int, noisy: bool = False) -> nn.Linear:
    """A last layer with small first values, so that early targets are rewards and not noise."""
    layer = (NoisyLinear if noisy else nn.Linear)(features, outputs)
    nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
    nn.init.zeros_(layer.bias)
    layer.weight.data *= 0.1
    return layer


def dense_layers(
    features: int,
    hidden: Sequence[int],
    layer_norm: bool = False,
    noisy: bool = False,
    batch_norm: bool = False,
) -> nn.Sequential:
    """An MLP whose layers each end in a ReLU.

    Batch norm is never applied to the input. If a feature hardly varies, it would magnify the lag
    of its running mean."""
    layers = nn.Sequential()
    for size in hidden:
        layers.append((NoisyLinear if noisy else nn.Linear)(features, size))
        if batch_norm:
            layers.append(nn.BatchNorm1d(size, momentum=_BATCH_NORM_MOMENTUM))
        if layer_norm:
            layers.append(nn.LayerNorm(size))
        layers.append(nn.ReLU(inplace=True))
        features = size
    return layers


@contextlib.contextmanager
def running_statistics(network: nn.Module) -> Iterator[None]:
    """Makes the network's batch norms use their running statistics, and leave them unchanged."""
    norms = [m for m in network.modules() if isinstance(m, nn.BatchNorm1d) and m.training]
    for norm in norms:
        norm.eval()
    try:
        yield
    finally:
        for norm in norms:
            norm.train()


@torch.no_grad()
def scale_rows_to_one(network: nn.Module, value_rows: int = 0) -> None:
    """Scales each weight row to length 1. Before a norm layer, growing weights only slow learning.

    A single output needs its scale, so it is skipped, as are the last layer's last `value_rows`."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    for layer in layers:
        rows = layer.weight[: layer.out_features - value_rows * (layer is layers[-1])]
        if len(rows) > 1 and layer.weight.requires_grad:
            rows.div_(rows.norm(dim=1, keepdim=True).clamp_min(1e-12))
