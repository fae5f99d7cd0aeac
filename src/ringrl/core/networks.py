"""A network's weights as arrays: what travels to the actors, and into a policy file."""

import warnings
from collections.abc import Collection, Mapping

import numpy as np
import torch

from ringrl.core.errors import RingrlWarning
from ringrl.core.spaces import Array

_LEAST_FROZEN_BYTES = 256 << 10
"""Frozen weights that are smaller than this in all cost less to copy than to keep apart."""
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def as_array(values: torch.Tensor | Array) -> Array:
    return values.detach().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)


def tensors_of(network: torch.nn.Module, without: Collection[str] = ()) -> dict[str, torch.Tensor]:
    """The network's state, converted to dtypes that numpy has."""
    tensors = {}
    for name, value in network.state_dict().items():
        if name in without:
            continue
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


def weights_of(network: torch.nn.Module, without: Collection[str] = ()) -> dict[str, Array]:
    return {name: tensor.cpu().numpy() for name, tensor in tensors_of(network, without).items()}


def trained_names(module: torch.nn.Module) -> set[str]:
    """The names of the trained parameters. Infinity in one of them means divergence, while in a
    buffer it may be a mask or a running minimum."""
    parameters = module.named_parameters(remove_duplicate=False)
    return {name for name, parameter in parameters if parameter.requires_grad}


def frozen_parameters(network: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The parameters that are worth sending and saving apart from the trained ones. A network with
    no trained parameter has none, since it must learn in another way, such as by averaging."""
    state = network.state_dict(keep_vars=True)
    parameters = {name: x for name, x in state.items() if isinstance(x, torch.nn.Parameter)}
    frozen: dict[str, torch.Tensor] = {n: x for n, x in parameters.items() if not x.requires_grad}
    is_large = sum(tensor.nbytes for tensor in frozen.values()) >= _LEAST_FROZEN_BYTES
    return frozen if is_large and len(frozen) < len(parameters) else {}


def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """Two sums of a tensor's bits, on its own device, which show whether it has changed.

    torch's version counter would miss a write through `.data`, or by compiled code. The first sum
    wraps around, which makes it fast. The second, over a sample, sees signs flip and values move.
    """
    words = tensor.detach().reshape(-1).view(_WORDS.get(tensor.element_size(), torch.int64))
    every = words.sum(dtype=torch.promote_types(words.dtype, torch.int32))
    return torch.stack([every.long(), words[::7].sum()])


def is_finite(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    # Unlike `isfinite`, this allocates nothing of the tensor's size.
    return all(extreme.isfinite() for extreme in tensor.aminmax())


class WeightsLoader:
    """Loads weights into one network repeatedly. If loading only copies tensors, it skips torch's
    checks, which take as long as several steps of a small network. It keeps the weights that a
    publication leaves out, which are the frozen ones."""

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
            update_weights(self._network, weights)
            return
        for key, table, name in self._slots:
            if key in weights:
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


def update_weights(network: torch.nn.Module, weights: Mapping[str, Array]) -> None:
    """Works like `load_weights`, but the network keeps any weight that `weights` lacks."""
    given = {name: torch.from_numpy(array) for name, array in weights.items()}
    network.load_state_dict(network.state_dict() | given)
