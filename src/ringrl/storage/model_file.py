"""Stores nested state, such as a module's or an optimizer's, as safetensors and JSON.

Nothing is pickled. In the JSON, lists and plain values are stored as they are. Any other value is
an object whose one key names its type: {"tensor": NAME}, {"array": NAME}, {"tuple": [...]} or
{"dict": [[KEY, VALUE]...]}.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch

from ringrl.core.errors import RingrlError, diverged
from ringrl.core.networks import is_finite
from ringrl.storage.checkpoint_folder import ModelNote
from ringrl.storage.damage import reading
from ringrl.storage.frozen_file import FROZEN, find_frozen
from ringrl.storage.policy_file import saving_tensors


@dataclass(frozen=True)
class FlatState:
    tree: Any
    """The state's structure as JSON, with names in place of its tensors."""
    tensors: dict[str, torch.Tensor]
    """The state's tensors by name. They are not copies, and are still on their own devices."""
    trained: Collection[str] = ()
    must_be_finite: bool = True
    frozen: Mapping[str, str] = field(default_factory=dict)
    """The digest of each tensor that is in the file of frozen weights, and not in `tensors`."""

    def on_host(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields contiguous CPU tensors one at a time, so that at most one copy takes memory.

        With `must_be_finite`, it refuses NaN anywhere, and infinity in the `trained` tensors and
        in an optimizer's state.
        """
        for name, tensor in self.tensors.items():
            tensor = tensor.cpu().contiguous()
            # A sum is the fastest test, but large finite values can overflow it.
            is_suspect = tensor.is_floating_point() and not math.isfinite(tensor.sum())
            if self.must_be_finite and is_suspect and not is_finite(tensor):
                is_trained = name in self.trained or "optimizer" in name
                if is_trained or tensor.isnan().any():
                    raise diverged(f"{name} holds NaN or infinity, so the state was not saved")
            yield name, tensor

    def for_a_file(self) -> dict[str, torch.Tensor]:
        """Returns the tensors to save. Tied weights are copied, since safetensors refuses them."""
        tensors, storages = {}, set()
        for name, tensor in self.on_host():
            address = tensor.untyped_storage().data_ptr()
            tensors[name] = tensor.clone() if address in storages else tensor
            storages.add(address)
        return tensors


def split_state(
    state: object, trained: Collection[str] = (), must_be_finite: bool = True
) -> tuple[Any, dict[str, torch.Tensor]]:
    """Returns the JSON and the tensors that a model file holds for `state`."""
    flat = flat_state(state, trained, must_be_finite)
    return flat.tree, flat.for_a_file()


def flat_state(
    state: object, trained: Collection[str] = (), must_be_finite: bool = True
) -> FlatState:
    tensors: dict[str, torch.Tensor] = {}

    def take(tensor: torch.Tensor, path: str) -> str:
        name = f"{path}#{len(tensors)}" if path in tensors else path
        tensors[name] = tensor.detach()
        return name

    def walk(value: object, path: str) -> Any:
        match value:
            case torch.Tensor():
                return {"tensor": take(value, path)}
            case np.ndarray():
                return {"array": take(torch.from_numpy(value.copy()), path)}
            case np.generic():
                return value.item()
            case None | bool() | int() | float() | str():
                return value
            case Mapping():
                prefix = f"{path}." if path else ""
                pairs = value.items()
                return {"dict": [[walk(k, path), walk(v, f"{prefix}{k}")] for k, v in pairs]}
            case list() | tuple():
                items = [walk(item, f"{path}.{index}") for index, item in enumerate(value)]
                return items if isinstance(value, list) else {"tuple": items}
        raise RingrlError(
            f"{path} is a {type(value).__name__}, which a checkpoint cannot hold. A state_dict may "
            "have tensors, arrays, numbers and text, in dicts, lists and tuples."
        )

    return FlatState(walk(state, ""), tensors, trained, must_be_finite)


def write_model(path: Path, note: ModelNote, tensors: dict[str, torch.Tensor]) -> None:
    with saving_tensors():
        safetensors.torch.save_file(tensors, path, note.as_metadata())


def read_state(path: Path, note: ModelNote, spare: Iterable[torch.Tensor] = ()) -> Any:
    """`spare` may stand in for a lost file of frozen weights."""
    frozen = find_frozen(path.with_name(FROZEN), note.frozen.values(), spare)
    with reading(path):
        tensors = safetensors.torch.load_file(path)
        tensors |= {name: frozen[digest] for name, digest in note.frozen.items()}
        # The loaded tensors map the file, which later checkpoints will remove, so they are copied.
        return nested_state(note.state, lambda name: tensors[name].clone())


def nested_state(tree: Any, tensor_of: Callable[[str], torch.Tensor]) -> Any:
    """Rebuilds the state that `flat_state` flattened."""

    def build(value: Any) -> Any:
        match value:
            case {"tensor": name}:
                return tensor_of(name)
            case {"array": name}:
                return tensor_of(name).numpy().copy()
            case {"tuple": items}:
                return tuple(map(build, items))
            case {"dict": pairs}:
                return {build(key): build(item) for key, item in pairs}
            case list():
                return list(map(build, value))
        return value

    return build(tree)
