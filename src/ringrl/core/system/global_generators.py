"""Saving and restoring the global random generators of Python, NumPy and torch (on the CPU).

torch's generator is included only in a process that has imported torch. The supervisor imports
this module, and must not import torch.
"""

import contextlib
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


def get_state() -> dict[str, Any]:
    """Returns the state of each generator, in types that a checkpoint can store."""
    state: dict[str, Any] = {}
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state()
    state["numpy"] = np.random.get_state(legacy=False)
    state["numpy"]["state"] = {  # not every version of safetensors can store uint32
        key: value.astype(np.int64) if isinstance(value, np.ndarray) else value
        for key, value in state["numpy"]["state"].items()
    }
    version, words, next_gaussian = random.getstate()
    return state | {"python": (version, np.array(words), next_gaussian)}


def set_state(state: Mapping[str, Any]) -> None:
    """Restores the generators that `state` names, and leaves the others as they are."""
    if "torch" in state:
        sys.modules["torch"].set_rng_state(state["torch"])
    if "numpy" in state:
        np.random.set_state(state["numpy"])
    if "python" in state:
        version, words, next_gaussian = state["python"]
        random.setstate((version, tuple(words.tolist()), next_gaussian))


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Undoes the block's draws from the global generators, and any seeding of them."""
    state = get_state()
    try:
        yield
    finally:
        set_state(state)
