"""A Unix socket to or from a supervisor. It carries whole messages and file descriptors.

It doubles as a lifeline: the kernel closes it when the process at the other end dies, and only
after that process has stopped running.
"""

import os
import select
import socket
import struct
from collections.abc import Sequence
from typing import Self

from ringrl.protocol.wire import MAX_MESSAGE_BYTES, Message, decode, encode

_MOST_FDS = 4


class ClosedError(ConnectionError):
    """The other end is gone."""


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)

    @classmethod
    def connect(cls, path: str) -> Self:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            connection.connect(path)
        except OSError:
            connection.close()
            raise
        return cls(connection)

    @classmethod
    def pair(cls) -> tuple[Self, Self]:
        one, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return cls(one), cls(other)

    @classmethod
    def inherited(cls, fd: int) -> Self:
        """The end of a pair that a parent passed down. It is passed down no further."""
        os.set_inheritable(fd, False)
        return cls(socket.socket(fileno=fd))

    def fileno(self) -> int:
        return self._socket.fileno()

    def peer(self) -> tuple[int, int]:
        """The other end's process id and user id, as the kernel knows them."""
        credentials = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, uid, _ = struct.unpack("iII", credentials)
        return pid, uid

    def send(self, message: object, fds: Sequence[int] = (), *, wait: bool = True) -> bool:
        """False if the other end is gone, or is not reading and `wait` is off."""
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))]
        flags = socket.MSG_NOSIGNAL | (0 if wait else socket.MSG_DONTWAIT)
        try:
            self._socket.sendmsg([encode(message)], rights if fds else [], flags)
        except (ConnectionError, BlockingIOError):
            return False
        return True

    def readable(self, timeout_s: float = 0) -> bool:
        """Whether `receive` would return, or raise, at once."""
        return bool(self._readable.poll(timeout_s * 1000))

    def receive(self, *expected: type[Message]) -> Message:
        data, fds = self._receive_bytes()
        for fd in fds:
            os.close(fd)
        return decode(data, *expected)

    def receive_with_fds(self, *expected: type[Message]) -> tuple[Message, list[int]]:
        data, fds = self._receive_bytes()
        return decode(data, *expected), fds

    def close(self) -> None:
        self._socket.close()

    def _receive_bytes(self) -> tuple[bytes, list[int]]:
        try:
            data, fds, _, _ = socket.recv_fds(self._socket, MAX_MESSAGE_BYTES, _MOST_FDS)
        except ConnectionResetError:
            # The other end left with something unread. What it had sent is still queued.
            return self._receive_bytes()
        if not data:
            raise ClosedError
        for fd in fds:
            os.set_inheritable(fd, False)
        return data, fds


class Listener:
    def __init__(self, path: str | int) -> None:
        """A number is the descriptor of one that a parent passed down."""
        if isinstance(path, int):
            os.set_inheritable(path, False)
            self._socket = socket.socket(fileno=path)
            return
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.bind(path)
        self._socket.listen(socket.SOMAXCONN)

    def fileno(self) -> int:
        return self._socket.fileno()

    def accept(self) -> Link:
        return Link(self._socket.accept()[0])

    def close(self) -> None:
        self._socket.close()
