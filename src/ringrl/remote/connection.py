"""A relay's connection to the gateway. It fetches the run and its weights, and sends heartbeats.

A relay is the process that `ringrl actor --connect` runs to serve that machine's actors.
"""

import os
import time
import uuid
from collections.abc import Mapping
from dataclasses import replace

from ringrl.core.errors import RefusedError, RingrlError
from ringrl.core.specs import RunSpec
from ringrl.core.system import libc
from ringrl.core.version import __version__
from ringrl.protocol.curve import Caller
from ringrl.protocol.messages import Refusal
from ringrl.protocol.remote_messages import Answer, Poll, RunEnded
from ringrl.shm.memory import reserve
from ringrl.shm.weights import WeightsWriter, weights_memory_bytes

_HEARTBEAT_EVERY_S = 1.0
WEIGHTS_EVERY_S = 0.05
_LINGER_S = 0.5


class Connection:
    def __init__(self, caller: Caller) -> None:
        self.machine = self._name = uuid.uuid4().hex
        self.run: RunSpec | None = None
        self.fds: list[int] = []
        """The descriptor of the weights, followed by that of any code passed from Python."""
        self.order: tuple[bytes, list[int]] | None = None
        """A real-time run's order for its robot, and the descriptor of any code."""
        self.robot: bytes | None = None
        """The reply to that order, which is sent until the run arrives."""
        self.heard_s = time.monotonic()
        self.has_ended = False
        self._caller = caller
        self._weights: WeightsWriter | None = None
        self._number = self._version = 0
        self._request: tuple[int, float] | None = None
        """The number and send time of the request that is awaiting an answer."""
        self._next_request_s = self._next_poll_s = 0.0

    def step(self, private_bytes: Mapping[str, int]) -> None:
        for message, attached in self._caller.receive(Answer, Refusal, RunEnded):
            self.heard_s = time.monotonic()
            match message:
                case Answer():
                    self._handle_answer(message, attached)
                case Refusal(reason):
                    raise RefusedError(reason)
                case RunEnded(error):
                    self.has_ended = True
                    if error is not None:
                        raise RingrlError(f"The run at {self._caller.address} failed: {error}")
        now_s = time.monotonic()
        asks = self._request is None and now_s >= self._next_request_s
        if asks or now_s >= self._next_poll_s:
            wants_run, after = asks and not self.run, self._version if asks and self.run else None
            number, robot = self._number + 1, None if self.run else self.robot
            poll = Poll(__version__, self.machine, number, {**private_bytes}, wants_run, after)
            if self._caller.send(replace(poll, robot=robot)):
                self._number, self._next_poll_s = number, now_s + _HEARTBEAT_EVERY_S
                self._request = (number, now_s) if asks else self._request

    def close(self) -> None:
        self._caller.send(Poll(__version__, self.machine, 0, {}, is_leaving=True))
        self._caller.close(_LINGER_S)
        self._close_fds()

    def _close_fds(self) -> None:
        while self.fds:
            os.close(self.fds.pop())

    def _handle_answer(self, answer: Answer, attached: list[bytes]) -> None:
        if answer.run and self.machine != (machine := f"{self._name}/{answer.edition}"):
            self.run, self.machine, self._version = answer.run, machine, 0
            self._close_fds()
            self.fds.append(reserve("ringrl-weights", weights_memory_bytes(self.run.weights)))
            self._weights = WeightsWriter(self.fds[0], self.run.weights)
            self.fds += map(_code_fd, attached)
        elif answer.order and self.order is None:
            self.order, self.robot = (answer.order, list(map(_code_fd, attached))), b""
        elif answer.weights_version and self._weights:
            # A relay that has no version is also sent the frozen weights.
            is_whole = self._weights.publish_bytes(attached[0])
            self._version = answer.weights_version if is_whole else 0
        # Answers arrive in order, so an answer to a later poll means that the request was lost.
        if self._request and answer.number >= self._request[0]:
            now_s = time.monotonic()
            # Wait as long as the request took, so that weights use at most half of a slow link.
            self._next_request_s = now_s + max(WEIGHTS_EVERY_S, now_s - self._request[1])
            self._request = None


def _code_fd(code: bytes) -> int:
    with open(fd := libc.memfd_create("ringrl-code"), "wb", closefd=False) as file:
        file.write(code)
    return fd
