"""The zmq sockets between the actors and the learner. Sending never blocks.

Only the run's own user can reach these sockets, so they set no limit on a message's size. With a
limit, zmq would drop longer messages silently.
"""

import contextlib
import math
import os
from collections.abc import Iterator

import zmq

from ringrl.protocol.messages import Commit, Grant
from ringrl.protocol.wire import MalformedError, decode, encode

MOST_QUEUED = 64
# These are plain ints, because arithmetic on zmq's enums costs more than the calls themselves.
_EVENTS, _POLLIN, _NOBLOCK = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)


def receive_waiting(socket: zmq.Socket[bytes]) -> Iterator[list[bytes]]:
    # The loop is bounded, so that busy senders cannot keep the receiver from its own work.
    for _ in range(4 * MOST_QUEUED):
        if not socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
            return
        yield socket.recv_multipart()


class _Socket:
    def __init__(
        self, kind: int, endpoint: str, wake_fd: int | None, shares_context: bool = False
    ) -> None:
        self.dropped = 0
        """The number of malformed messages received."""
        self._owns_context = not (shares_context or endpoint.startswith("inproc:"))
        context = zmq.Context() if self._owns_context else zmq.Context.instance()
        self._socket: zmq.Socket[bytes] = context.socket(kind)
        self._socket.set(zmq.LINGER, 0)  # otherwise exiting would wait for a dead peer
        self._socket.set_hwm(MOST_QUEUED)
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        if wake_fd is not None:
            self._poller.register(wake_fd, zmq.POLLIN)

    @property
    def waitable(self) -> object:
        """The zmq socket, for another socket's poller to watch."""
        return self._socket

    def wait(self, timeout_s: float) -> None:
        """Sleeps until a message comes, `wake_fd` is readable, or the time is up."""
        self._poller.poll(math.ceil(timeout_s * 1000))

    def close(self, linger_s: float = 0.0) -> None:
        """Closes the socket, after waiting up to `linger_s` for queued messages to be sent."""
        self._socket.close(round(linger_s * 1000))
        if self._owns_context:
            self._socket.context.term()


class LearnerSocket(_Socket):
    def __init__(
        self, endpoint: str, wake_fd: int | None = None, listening_fd: int | None = None
    ) -> None:
        super().__init__(zmq.ROUTER, endpoint, wake_fd)
        if listening_fd is not None:
            self._socket.set(zmq.IPC_FILTER_UID, os.geteuid())
            self._socket.set(zmq.USE_FD, os.dup(listening_fd))
        self._socket.bind(endpoint)

    def receive(self) -> Iterator[tuple[bytes, Commit]]:
        """Yields each waiting commit, with the address to reply to."""
        for address, *frames in receive_waiting(self._socket):
            try:
                yield address, decode(b"".join(frames), Commit)
            except MalformedError:
                self.dropped += 1

    def send(self, address: bytes, grant: Grant) -> None:
        # A ROUTER drops what it cannot deliver. That is safe: a waiting actor commits again.
        self._socket.send_multipart([address, encode(grant)], _NOBLOCK)


class ActorSocket(_Socket):
    def __init__(
        self, endpoint: str, wake_fd: int | None = None, shares_context: bool = False
    ) -> None:
        super().__init__(zmq.DEALER, endpoint, wake_fd, shares_context)
        self._socket.set(zmq.IMMEDIATE, 1)  # queue nothing while there is no learner
        self._socket.set(zmq.RECONNECT_IVL, 20)
        self._socket.connect(endpoint)

    def receive(self) -> Iterator[Grant]:
        for frames in receive_waiting(self._socket):
            try:
                yield decode(b"".join(frames), Grant)
            except MalformedError:
                self.dropped += 1

    def send(self, commit: Commit) -> bool:
        """Returns False if no learner is listening."""
        with contextlib.suppress(zmq.Again):
            self._socket.send(encode(commit), _NOBLOCK)
            return True
        return False
