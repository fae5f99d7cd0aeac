"""All that the learner asks of CUDA: pinned memory, and copies in order on two streams.

No call here waits for the GPU. Only an event's `synchronize` does.
"""

from typing import Protocol, cast

import torch
from torch import Tensor


class Event(Protocol):
    def synchronize(self) -> None: ...


class Streams(Protocol):
    """Updates run on the main stream. The other is for copies to and from the host."""

    @property
    def device(self) -> torch.device: ...

    def pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    def copy(self, target: Tensor, source: Tensor) -> None:
        """On the main stream."""

    def mark(self) -> Event:
        """Passes when the main stream has done all that it has been given so far."""

    def copy_aside(self, pairs: list[tuple[Tensor, Tensor]], after: Event | None) -> Event:
        """Each (target, source), on the other stream."""

    def follow(self, event: Event) -> None:
        """Holds the main stream's later work back until the event has passed."""


class CudaStreams:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._aside = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, pin_memory=True)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def mark(self) -> Event:
        return cast(Event, torch.cuda.current_stream(self.device).record_event())

    def copy_aside(self, pairs: list[tuple[Tensor, Tensor]], after: Event | None) -> Event:
        if after is not None:
            self._aside.wait_event(after)  # type: ignore[arg-type]
        with torch.cuda.stream(self._aside):
            for target, source in pairs:
                self.copy(target, source)
        return cast(Event, self._aside.record_event())

    def follow(self, event: Event) -> None:
        torch.cuda.current_stream(self.device).wait_event(event)  # type: ignore[arg-type]


def streams_of(device: str) -> Streams | None:
    return None if device == "cpu" else CudaStreams(torch.device(device))
