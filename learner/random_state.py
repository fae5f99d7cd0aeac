"""The random generators that a learner may draw from, as one part of its saved state."""

import random
from typing import Any

import numpy as np
import torch


class RandomState:
    """The sampler's own generator, and the global ones of torch, NumPy and Python."""

    def __init__(self, sampling: np.random.Generator, device: str) -> None:
        self._sampling = sampling
        self._gpu = None if device == "cpu" else device

    def state_dict(self) -> dict[str, Any]:
        version, words, next_gaussian = random.getstate()
        numpy_state: Any = np.random.get_state(legacy=False)
        numpy_state["state"] = {  # as int64, since not every safetensors has uint32
            key: value.astype(np.int64) if isinstance(value, np.ndarray) else value
            for key, value in numpy_state["state"].items()
        }
        state = {
            "sampling": self._sampling.bit_generator.state,
            "torch": torch.get_rng_state(),
            "numpy": numpy_state,
            "python": (version, np.array(words), next_gaussian),
        }
        return state | ({"cuda": torch.cuda.get_rng_state(self._gpu)} if self._gpu else {})

    def load_state_dict(self, state: Any, /) -> None:
        self._sampling.bit_generator.state = state["sampling"]
        torch.set_rng_state(state["torch"])
        if "numpy" in state:  # version 1 of the model file has neither
            np.random.set_state(state["numpy"])
            version, words, next_gaussian = state["python"]
            random.setstate((version, tuple(words.tolist()), next_gaussian))
        if self._gpu and "cuda" in state:
            torch.cuda.set_rng_state(state["cuda"], self._gpu)
