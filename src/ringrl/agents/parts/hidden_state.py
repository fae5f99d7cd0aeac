"""What a user's module holds outside its state_dict, and so does not travel with its weights."""

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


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
        for name in vars(part).keys() - _OF_EVERY_MODULE:
            hidden[f"{prefix}.{name}".lstrip(".")] = vars(part)[name]
    return {name: fingerprint(value) for name, value in hidden.items()}


def hidden_differences(one: nn.Module, other: nn.Module) -> list[str]:
    first, second = hidden_state(one), hidden_state(other)
    return sorted(name for name in first | second if first.get(name) != second.get(name))


@contextlib.contextmanager
def fixed_seed() -> Iterator[None]:
    """The global generators draw the same in every process, and then go on where they were."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
