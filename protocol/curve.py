"""The TCP sockets of the gateway and its clients, encrypted and authenticated with CURVE."""

import contextlib
import hmac
import math
import os
from collections.abc import Iterator, Sequence

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from ringrl.core.errors import RefusedError
from ringrl.protocol.keys import Key
from ringrl.protocol.remote_messages import SILENCE_S
from ringrl.protocol.sockets import MOST_QUEUED, receive_waiting
from ringrl.protocol.wire import Message, OtherVersionError, decode, encode

_AUTHENTICATOR = "inproc://zeromq.zap.01"
_FAILED_HANDSHAKES = 3
"""The failed handshakes that show a wrong key. A single one may mean that the gateway just died."""
_CONNECT_TIMEOUT_MS = 3000


def _secured(context: zmq.Context[zmq.Socket[bytes]], kind: int, key: Key) -> zmq.Socket[bytes]:
    socket = context.socket(kind)
    socket.set(zmq.LINGER, 0)
    socket.set(zmq.IPV6, 1)
    socket.set_hwm(MOST_QUEUED)
    socket.set(zmq.CURVE_SECRETKEY, key.secret.encode())
    # A network outage closes no socket. Without these timeouts, it would stay open for 15 minutes.
    socket.set(zmq.TCP_MAXRT, round(SILENCE_S * 1000))
    socket.set(zmq.TCP_KEEPALIVE, 1)
    socket.set(zmq.TCP_KEEPALIVE_IDLE, round(SILENCE_S))
    return socket


class GatewaySocket:
    def __init__(self, listening_fd: int, key: Key, most_bytes: int) -> None:
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._allowed = z85.decode(key.peer)
        # CURVE alone admits anyone who knows the gateway's public key. This is the allow-list.
        self._authenticator = self._context.socket(zmq.REP)
        self._authenticator.bind(_AUTHENTICATOR)
        self._socket = _secured(self._context, zmq.ROUTER, key)
        self._socket.set(zmq.CURVE_SERVER, 1)
        self._socket.set(zmq.ZAP_DOMAIN, b"ringrl")
        with contextlib.suppress(zmq.ZMQError):  # some builds leave this option out
            self._socket.set(zmq.ZAP_ENFORCE_DOMAIN, 1)
        self._socket.set(zmq.ROUTER_HANDOVER, 1)
        self._socket.set(zmq.MAXMSGSIZE, most_bytes)
        self._socket.set(zmq.USE_FD, os.dup(listening_fd))
        self._socket.bind("tcp://127.0.0.1:1")  # the descriptor has the real address
        self._poller = zmq.Poller()
        for socket in (self._socket, self._authenticator):
            self.watch(socket)

    def watch(self, other: object) -> None:
        """Makes `wait` also return when this socket or descriptor is readable."""
        self._poller.register(other, zmq.POLLIN)

    def forget(self, other: object) -> None:
        self._poller.unregister(other)

    def wait(self, timeout_s: float) -> set[object]:
        """Waits for input, and returns the watched sockets and descriptors that are readable."""
        return {ready for ready, _ in self._poller.poll(math.ceil(timeout_s * 1000))}

    def receive(self) -> Iterator[tuple[bytes, list[bytes]]]:
        """Yields each waiting message's sender and frames. The frames are not yet validated."""
        for version, request, *_, public in receive_waiting(self._authenticator):
            status = b"200" if hmac.compare_digest(public, self._allowed) else b"400"
            self._authenticator.send_multipart([version, request, status, b"", b"", b""])
        for sender, *frames in receive_waiting(self._socket):
            yield sender, frames

    def send(self, to: bytes, message: object, *attached: bytes) -> None:
        self._socket.send_multipart([to, encode(message), *attached], zmq.NOBLOCK, copy=False)

    def close(self) -> None:
        self._socket.close()
        self._authenticator.close(0)
        self._context.term()


class Caller:
    """A client of the gateway. It reconnects by itself, and messages in flight are then lost."""

    def __init__(self, address: str, key: Key, wake_fds: Sequence[int] = ()) -> None:
        self.address = address
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._socket = _secured(self._context, zmq.DEALER, key)
        self._socket.set(zmq.CURVE_PUBLICKEY, zmq.curve_public(key.secret.encode()))
        self._socket.set(zmq.CURVE_SERVERKEY, key.peer.encode())
        self._socket.set(zmq.IPV6, int("[" in address))  # with IPV6, a name resolves only to IPv6
        self._socket.set(zmq.ROUTING_ID, os.urandom(16).hex().encode())
        self._socket.set(zmq.CONNECT_TIMEOUT, _CONNECT_TIMEOUT_MS)
        self._socket.set(zmq.IMMEDIATE, 1)
        self._events = self._socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED
            | zmq.EVENT_HANDSHAKE_FAILED_AUTH
            | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
            | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
        )
        self._failures, self._has_connected = 0, False
        try:
            self._socket.connect(f"tcp://{address}")
        except zmq.ZMQError as error:
            self.close()
            raise RefusedError(f"Cannot connect to {address}: {error.strerror}.") from None
        self._poller = zmq.Poller()
        for readable in (self._socket, *wake_fds):
            self._poller.register(readable, zmq.POLLIN)

    def send(self, message: object, *attached: bytes) -> bool:
        """Returns False if there is no connection, or the send queue is full."""
        with contextlib.suppress(zmq.Again):
            self._socket.send_multipart([encode(message), *attached], zmq.NOBLOCK)
            return True
        return False

    def receive(self, *expected: type[Message]) -> Iterator[tuple[Message, list[bytes]]]:
        for head, *attached in receive_waiting(self._socket):
            try:
                yield decode(head, *expected), attached
            except OtherVersionError as error:
                raise RefusedError(
                    f"The run at {self.address} speaks {error}. Use the same ringrl for both."
                ) from None

    def wait(self, timeout_s: float) -> None:
        """Waits for input. Raises RefusedError once the handshakes show that the key is wrong."""
        self._poller.poll(math.ceil(timeout_s * 1000))
        while self._events.poll(0):
            event = recv_monitor_message(self._events)["event"]
            self._has_connected |= event == zmq.EVENT_HANDSHAKE_SUCCEEDED
            self._failures += _FAILED_HANDSHAKES if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH else 1
        if self._failures >= _FAILED_HANDSHAKES and not self._has_connected:
            raise RefusedError(
                f"{self.address} does not accept this key. Each run has its own: pass the "
                "actor.key of the run that listens there, and check the port."
            )

    def close(self, linger_s: float = 0.0) -> None:
        self._socket.disable_monitor()
        self._events.close(0)
        self._socket.close(round(linger_s * 1000))
        self._context.term()
