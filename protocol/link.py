"""A Unix socket to or from a supervisor. It carries whole messages and file descriptors.

The socket also detects a death: the kernel closes it when the process at the other end dies, and
only after that process has stopped running.
"""

import os
import secrets
import select
import socket
import struct
from collections.abc import Sequence
from typing import Self

from ringrl.protocol.wire import MAX_MESSAGE_BYTES, Message, decode, encode

_MOST_FDS = 5


class ClosedError(ConnectionError):
    """The other end is gone."""


def new_address() -> str:
    """Returns a new abstract socket address.

    An abstract socket is not a file, so nothing can delete it, and it disappears with its holder.
    Any user can connect to it, so each end checks the other's user id.
    """
    return f"@ringrl-{secrets.token_hex(8)}"


def _native(address: str) -> str:
    return "\0" + address[1:] if address.startswith("@") else address


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)

    @classmethod
    def connect(cls, address: str) -> Self:
        """Raises PermissionError if another user listens there."""
        link = cls(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        try:
            link._socket.connect(_native(address))
            if link.peer()[1] != os.geteuid():
                raise PermissionError
        except OSError:
            link.close()
            raise
        return link

    @classmethod
    def pair(cls) -> tuple[Self, Self]:
        one, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return cls(one), cls(other)

    @classmethod
    def inherited(cls, fd: int) -> Self:
        """Wraps a socket that the parent process passed down. Child processes do not inherit it."""
        os.set_inheritable(fd, False)
        return cls(socket.socket(fileno=fd))

    def fileno(self) -> int:
        return self._socket.fileno()

    def peer(self) -> tuple[int, int]:
        """Returns the other end's process id and user id, as the kernel reports them."""
        credentials = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, uid, _ = struct.unpack("iII", credentials)
        return pid, uid

    def send(self, message: object, fds: Sequence[int] = (), *, wait: bool = True) -> bool:
        """Returns False if the other end is gone, or if its queue is full and `wait` is False."""
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))]
        flags = socket.MSG_NOSIGNAL | (0 if wait else socket.MSG_DONTWAIT)
        if len(data := encode(message)) > MAX_MESSAGE_BYTES:
            kind = type(message).__name__
            raise ValueError(f"a {kind} of {len(data)} bytes is over {MAX_MESSAGE_BYTES}")
        try:
            self._socket.sendmsg([data], rights if fds else [], flags)
        except (ConnectionError, BlockingIOError):
            return False
        return True

    def readable(self, timeout_s: float = 0) -> bool:
        """Whether `receive` would return, or raise, at once."""
        return bool(self._readable.poll(timeout_s * 1000))

    def wait_until_closed(self) -> None:
        """Blocks until the other end closes. It reads nothing, so another thread can still read."""
        hangup = select.poll()
        hangup.register(self._socket, select.POLLRDHUP)
        hangup.poll()

    def receive(self, *expected: type[Message]) -> Message:
        data, fds = self._receive_bytes()
        for fd in fds:
            os.close(fd)
        return decode(data, *expected)

    def receive_with_fds(self, *expected: type[Message]) -> tuple[Message, list[int]]:
        data, fds = self._receive_bytes()
        return decode(data, *expected), fds

    def stop_sending(self) -> None:
        """Closes the sending direction. The other end sees a closed link, but can still reply."""
        self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._socket.close()

    def _receive_bytes(self) -> tuple[bytes, list[int]]:
        try:
            data, fds, _, _ = socket.recv_fds(self._socket, MAX_MESSAGE_BYTES, _MOST_FDS)
        except ConnectionResetError:
            # The other end closed with input unread. The messages that it sent are still queued.
            return self._receive_bytes()
        if not data:
            raise ClosedError
        for fd in fds:
            os.set_inheritable(fd, False)
        return data, fds


class Listener:
    def __init__(self, address: str | int, kind: int = socket.SOCK_SEQPACKET) -> None:
        """An integer `address` is a listening descriptor that the parent process passed down."""
        if isinstance(address, int):
            os.set_inheritable(address, False)
            self._socket = socket.socket(fileno=address)
            return
        self._socket = socket.socket(socket.AF_UNIX, kind)
        self._socket.bind(_native(address))
        self._socket.listen(socket.SOMAXCONN)

    def fileno(self) -> int:
        return self._socket.fileno()

    def accept(self) -> Link | None:
        """Accepts a connection, or closes it and returns None if it comes from another user."""
        link = Link(self._socket.accept()[0])
        if link.peer()[1] == os.geteuid():
            return link
        link.close()
        return None

    def close(self) -> None:
        self._socket.close()
