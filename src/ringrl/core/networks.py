"""A network's weights as arrays: what travels to the actors, and into a policy file."""

import warnings
from collections.abc import Mapping

import numpy as np
import torch

from ringrl.core.errors import RingrlWarning
from ringrl.core.spaces import Array


def as_array(values: torch.Tensor | Array) -> Array:
    return values.detach().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)


def tensors_of(network: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The network's state, converted to dtypes that numpy has."""
    tensors = {}
    for name, value in network.state_dict().items():
        if isinstance(value, torch.Tensor):
            tensors[name] = value.float() if value.dtype == torch.bfloat16 else value
        else:
            warnings.warn(
                f"The network's {name} is a {type(value).__name__}, so actors and stored policies "
                "keep their own and never get the learner's. Have get_extra_state give a tensor.",
                RingrlWarning,
                stacklevel=1,
            )
    return tensors


def weights_of(network: torch.nn.Module) -> dict[str, Array]:
    return {name: tensor.cpu().numpy() for name, tensor in tensors_of(network).items()}


def trained_names(module: torch.nn.Module) -> set[str]:
    """The names of the trained parameters. Infinity in one of them means divergence, while in a
    buffer it may be a mask or a running minimum."""
    parameters = module.named_parameters(remove_duplicate=False)
    return {name for name, parameter in parameters if parameter.requires_grad}


def is_finite(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    # Unlike `isfinite`, this allocates nothing of the tensor's size.
    return all(extreme.isfinite() for extreme in tensor.aminmax())


class WeightsLoader:
    """Loads weights into one network repeatedly. If loading only copies tensors, it skips torch's
    checks, which take as long as several steps of a small network."""

    def __init__(self, network: torch.nn.Module) -> None:
        self._network = network
        self._slots = [
            (f"{prefix}.{name}".lstrip("."), table, name)
            for prefix, module in network.named_modules(remove_duplicate=False)
            for table in (module._parameters, module._buffers)
            for name, tensor in table.items()
            if tensor is not None and name not in module._non_persistent_buffers_set
        ]
        has_bf16 = any(table[name].dtype == torch.bfloat16 for _, table, name in self._slots)
        self._is_plain = not has_bf16 and loads_by_copying(network)

    def load(self, weights: Mapping[str, Array]) -> None:
        if not self._is_plain:
            load_weights(self._network, weights)
            return
        for key, table, name in self._slots:
            table[name].detach().numpy()[...] = weights[key]


def loads_by_copying(network: torch.nn.Module) -> bool:
    """Whether loading a state does nothing but fill the tensors that are there."""
    return all(map(_only_copies, network.modules()))


def _only_copies(module: torch.nn.Module) -> bool:
    methods = ("load_state_dict", "_load_from_state_dict", "state_dict", "set_extra_state")
    hooks = (module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks)
    # torch's norm layers override loading, but only to read states from old versions of torch.
    homes = (getattr(type(module), method).__module__ for method in methods)
    return not any(hooks) and all(home.startswith("torch.nn.modules.") for home in homes)


def load_weights(network: torch.nn.Module, weights: Mapping[str, Array]) -> None:
    own = {name: x for name, x in network.state_dict().items() if not isinstance(x, torch.Tensor)}
    network.load_state_dict(own | {name: torch.from_numpy(x) for name, x in weights.items()})
