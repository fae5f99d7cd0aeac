"""State that a user's module holds outside its state_dict, which is not sent with its weights."""

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from ringrl.core.system import global_generators

_BASE_ATTRIBUTES = frozenset(vars(nn.Module()))


def hidden_state(module: nn.Module) -> dict[str, object]:
    """A fingerprint of each non-persistent buffer and each plain attribute, by name."""
    registered = {id(part) for part in (*module.modules(), *module.parameters())}

    def fingerprint(value: object) -> object:
        if id(value) in registered:
            return None
        match value:
            case Tensor():
                dense = (
                    value
                    if value.layout == torch.strided
                    else value.to_sparse().coalesce().values()
                )
                return fingerprint(
                    dense.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
                )
            case np.ndarray() if not value.dtype.hasobject:
                return hashlib.sha256(value.tobytes()).digest()
            case int() | float() | np.number():
                return repr(value)
            case nn.Module():
                return fingerprint(value.state_dict())
            case dict():
                return fingerprint(list(value.values()))
            case list() | tuple():
                return list(map(fingerprint, value))
        return None

    saved = module.state_dict()
    hidden: dict[str, object] = {n: x for n, x in module.named_buffers() if n not in saved}
    for prefix, part in module.named_modules():
        for name in vars(part).keys() - _BASE_ATTRIBUTES:
            hidden[f"{prefix}.{name}".lstrip(".")] = vars(part)[name]
    return {name: fingerprint(value) for name, value in hidden.items()}


def hidden_differences(one: nn.Module, other: nn.Module) -> list[str]:
    first, second = hidden_state(one), hidden_state(other)
    return sorted(name for name in first | second if first.get(name) != second.get(name))


@contextlib.contextmanager
def fixed_seed() -> Iterator[None]:
    """Seeds the global random generators alike in every process, and restores them afterwards."""
    with global_generators.preserved():
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        yield
