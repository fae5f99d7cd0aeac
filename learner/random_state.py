"""The random generators that a learner may draw from, as one part of its saved state."""

from typing import Any

import numpy as np
import torch

from ringrl.core.system import global_generators


class RandomState:
    """The sampler's own generator, and the global ones of torch, NumPy and Python."""

    def __init__(self, sampling: np.random.Generator, device: str) -> None:
        self._sampling = sampling
        self._gpu = None if device == "cpu" else device

    def state_dict(self) -> dict[str, Any]:
        state = {"sampling": self._sampling.bit_generator.state, **global_generators.get_state()}
        return state | ({"cuda": torch.cuda.get_rng_state(self._gpu)} if self._gpu else {})

    def load_state_dict(self, state: Any, /) -> None:
        self._sampling.bit_generator.state = state["sampling"]
        global_generators.set_state(state)
        if self._gpu and "cuda" in state:
            torch.cuda.set_rng_state(state["cuda"], self._gpu)
