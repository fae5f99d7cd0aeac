"""Converts between NumPy and the tensors of a simulator that is written in torch.

The supervisor imports this package and must not import torch. An environment that has given a
tensor has imported it already.
"""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ringrl.core.spaces import map_parts


def device_of(observation: Any) -> Any:
    """Returns the device of an observation's first tensor, or None if it has no tensor."""
    if isinstance(observation, Mapping | tuple):
        parts = observation if isinstance(observation, tuple) else observation.values()
        return next((device for device in map(device_of, parts) if device is not None), None)
    return observation.device if hasattr(observation, "detach") else None


def on_device(actions: Any, device: Any) -> Any:
    """Returns actions as tensors on `device`, or unchanged if that is None."""
    if device is None:
        return actions
    torch = sys.modules["torch"]
    return map_parts(lambda part: torch.from_numpy(np.array(part)).to(device), actions)


def on_host(value: Any) -> Any:
    """Converts every tensor in nested dicts to an array, with one transfer for each."""
    if isinstance(value, Mapping):
        return {key: on_host(part) for key, part in value.items()}
    if not hasattr(value, "detach"):
        return value
    is_bfloat16 = str(value.dtype) == "torch.bfloat16"  # NumPy has no such type.
    return (value.float() if is_bfloat16 else value).numpy(force=True)
