"""Handing the acting network's weights to the actors, unless training has diverged."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from typing import SupportsFloat

import numpy as np
import torch
from torch import Tensor, nn

from ringrl.core.errors import diverged
from ringrl.core.networks import fingerprint, tensors_of, trained_names, weights_of
from ringrl.core.spaces import Array
from ringrl.learner.gpu.streams import Event, Streams
from ringrl.shm.memory import round_up
from ringrl.shm.weights import WeightsWriter

_LOSS, _FINGERPRINT = ".loss", ".fingerprint"  # no weight's name begins with a dot
_ALIGNMENT = 64


def require_finite_loss(loss: SupportsFloat, updates: int) -> None:
    if not math.isfinite(loss):
        raise diverged(f"The loss of update {updates} is {float(loss)}")


class Publisher:
    def __init__(self, writer: WeightsWriter, network: nn.Module) -> None:
        self._writer, self._network = writer, network
        self._trained = trained_names(network)
        self._published: list[list[int]] | None = None
        """The fingerprint of the frozen weights that the actors have, if that is known."""

    def publish(self, loss: SupportsFloat, env_steps: int, updates: int) -> None:
        frozen = self._writer.frozen_names
        present = self._fingerprint().tolist() if frozen else []
        kept = frozen if present == self._published else ()
        self._write(weights_of(self._network, kept), float(loss), env_steps, updates)
        self._published = present

    def publish_soon(self, loss: SupportsFloat, env_steps: int, updates: int) -> bool:
        """Starts publishing. Returns False if an earlier publication is still under way."""
        self.publish(loss, env_steps, updates)
        return True

    def close(self) -> None:
        """Does nothing, since this publisher has no thread."""

    def _fingerprint(self) -> Tensor:
        state = self._network.state_dict()
        return torch.stack([fingerprint(state[name]) for name in self._writer.frozen_names])

    def _write(self, weights: dict[str, Array], loss: float, env_steps: int, updates: int) -> None:
        require_finite_loss(loss, updates)
        for name, array in weights.items():
            # A buffer that is not trained, such as a mask, may be infinite on purpose.
            if not np.isfinite(array).all() and (name in self._trained or np.isnan(array).any()):
                raise diverged(f"After update {updates}, {name} holds NaN or infinity")
        self._writer.publish(weights, env_steps, updates)


class OverlappedPublisher(Publisher):
    """Publishes from a GPU while updates go on. The main stream only copies the weights within the
    GPU. A second stream brings the copy to the host, where a thread checks and writes it.

    Only a fingerprint of the frozen weights is copied. If they are new, publishing waits instead.
    """

    def __init__(self, writer: WeightsWriter, network: nn.Module, streams: Streams) -> None:
        super().__init__(writer, network)
        self._streams = streams
        state = self._changing_state() | {_LOSS: torch.zeros(())}
        size = sum(round_up(tensor.nbytes, _ALIGNMENT) for tensor in state.values())
        self._on_gpu = torch.zeros(size, dtype=torch.uint8, device=streams.device)
        self._on_host = streams.pinned((size,), torch.uint8)
        self._snapshot = _views_like(self._on_gpu, state)
        self._landed = {k: v.numpy() for k, v in _views_like(self._on_host, state).items()}
        self._thread = ThreadPoolExecutor(1, "ringrl-weights")
        self._writing: Future[None] | None = None

    def publish(self, loss: SupportsFloat, env_steps: int, updates: int) -> None:
        self._wait()
        self.publish_soon(loss, env_steps, updates)
        self._wait()
        if self._lacks_frozen():
            super().publish(loss, env_steps, updates)

    def publish_soon(self, loss: SupportsFloat, env_steps: int, updates: int) -> bool:
        if self._writing is not None and not self._writing.done():
            return False
        self._wait()
        if self._lacks_frozen():
            super().publish(loss, env_steps, updates)
            return True
        state = self._changing_state()
        state[_LOSS] = loss.reshape(()) if isinstance(loss, Tensor) else torch.tensor(float(loss))
        for name, tensor in state.items():
            self._streams.copy(self._snapshot[name], tensor)
        landed = self._streams.copy_out(self._on_host, self._on_gpu)
        self._writing = self._thread.submit(self._write_landed, landed, env_steps, updates)
        return True

    def close(self) -> None:
        self._thread.shutdown()

    def _lacks_frozen(self) -> bool:
        return bool(self._writer.frozen_names) and self._published is None

    def _changing_state(self) -> dict[str, Tensor]:
        state = tensors_of(self._network, frozen := self._writer.frozen_names)
        return state | ({_FINGERPRINT: self._fingerprint()} if frozen else {})

    def _wait(self) -> None:
        """Waits for the writing thread, and raises any error that it met."""
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def _write_landed(self, landed: Event, env_steps: int, updates: int) -> None:
        landed.synchronize()
        weights = dict(self._landed)
        if _FINGERPRINT in weights and weights.pop(_FINGERPRINT).tolist() != self._published:
            self._published = None
            return
        self._write(weights, float(weights.pop(_LOSS)), env_steps, updates)


def _views_like(memory: Tensor, likes: dict[str, Tensor]) -> dict[str, Tensor]:
    views, start = {}, 0
    for name, like in likes.items():
        views[name] = memory[start : start + like.nbytes].view(like.dtype).view(like.shape)
        start += round_up(like.nbytes, _ALIGNMENT)
    return views


def make_publisher(writer: WeightsWriter, network: nn.Module, streams: Streams | None) -> Publisher:
    return OverlappedPublisher(writer, network, streams) if streams else Publisher(writer, network)
