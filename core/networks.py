"""A network's weights as arrays: what travels to the actors, and into a policy file."""

from collections.abc import Mapping

import numpy as np
import torch

from ringrl.spaces import Array


def as_array(values: torch.Tensor | Array) -> Array:
    return values.detach().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)


def weights_of(network: torch.nn.Module) -> dict[str, Array]:
    return {name: tensor.cpu().numpy() for name, tensor in network.state_dict().items()}


def load_weights(network: torch.nn.Module, weights: Mapping[str, Array]) -> None:
    network.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
