"""One relay for all the slots that a scheduler puts on a machine.

A slot is a connection to the relay's socket, and the relay runs one actor for each slot. A slot
that finds no relay starts one. So the slots share one copy of torch and one copy of the weights.
"""

import contextlib
import errno
import itertools
import os
import selectors
import socket
import subprocess
import sys
import time
import zlib
from dataclasses import dataclass
from functools import partial

from ringrl.core.errors import RingrlError
from ringrl.core.system.signals import Interrupted, StopSignals
from ringrl.protocol.keys import Key
from ringrl.protocol.link import Link, Listener
from ringrl.protocol.messages import Refusal
from ringrl.protocol.remote_messages import RunEnded
from ringrl.protocol.wire import decode, encode
from ringrl.reporting.console import Console
from ringrl.supervisor.hosts.relay import Relay
from ringrl.supervisor.processes.workers import Workers

_RETRY_S = 0.2
_IDLE_EXIT_AFTER_S = 2.0
_MOST_DEATHS = 5
_LONGEST_ERROR = 20_000


@dataclass(frozen=True)
class Orders:
    address: str
    key: str
    moved: dict[str, str]


def hold_slot(orders: Orders) -> None:
    """Returns when the run has ended. Raises RingrlError if this machine cannot run its actors."""
    # An abstract socket vanishes with the process that holds it, however that process ends.
    name = f"@ringrl-{os.geteuid()}-{zlib.crc32(orders.key.encode()):08x}"
    for _ in range(_MOST_DEATHS):
        relay = _start_relay_if_absent(name, orders)
        try:
            with contextlib.closing(Link.connect(name)) as link:
                final_message = link.receive(RunEnded, Refusal)
        except PermissionError:
            raise RingrlError("Another user holds the socket of this run's relay.") from None
        except ConnectionError:
            final_message = None
        if isinstance(final_message, Refusal):
            raise RingrlError(f"On {socket.gethostname()}: {final_message.reason}")
        if final_message is not None:
            return
        if relay:
            relay.wait()
        time.sleep(_RETRY_S)
    raise RingrlError(f"On {socket.gethostname()}, the actors' relay died {_MOST_DEATHS} times.")


def _start_relay_if_absent(name: str, orders: Orders) -> subprocess.Popen[bytes] | None:
    try:
        listener = Listener(name)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    with contextlib.closing(listener):
        command = [sys.executable, "-P", "-m", __name__, str(listener.fileno())]
        relay = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
    assert relay.stdin is not None
    with relay.stdin:  # any user could read the key on a command line
        relay.stdin.write(encode(orders))
    return relay


class _Slots:
    def __init__(self, listener: Listener, workers: Workers, relay: Relay) -> None:
        self.links: set[Link] = set()
        self._listener, self._selector, self._relay = listener, workers.selector, relay
        self._numbers = itertools.count()
        self._selector.register(listener, selectors.EVENT_READ, self._accept)

    def _accept(self) -> None:
        if (link := self._listener.accept()) is None:
            return
        self.links.add(link)
        self._relay.add(name := f"actor {next(self._numbers)}")
        self._selector.register(link, selectors.EVENT_READ, partial(self._leave, link, name))

    def _leave(self, link: Link, name: str) -> None:
        self.links.remove(link)
        self._selector.unregister(link)
        link.close()
        self._relay.remove(name)


def _serve(listener: Listener, orders: Orders) -> None:
    console, key = Console(sys.stdout), Key.parse(orders.key, "The key")
    with (
        Workers(console) as workers,
        contextlib.closing(
            Relay(workers, console, orders.address, key, moved=orders.moved)
        ) as relay,
    ):
        slots, wanted_s = _Slots(listener, workers, relay), time.monotonic()
        final_message: object = RunEnded()
        try:
            while relay.step():
                if slots.links:
                    wanted_s = time.monotonic()
                elif time.monotonic() - wanted_s > _IDLE_EXIT_AFTER_S:
                    break
        except RingrlError as error:
            final_message = Refusal(str(error)[-_LONGEST_ERROR:])
        for link in slots.links:
            link.send(final_message)


if __name__ == "__main__":
    StopSignals()
    with contextlib.suppress(Interrupted):
        _serve(Listener(int(sys.argv[1])), decode(sys.stdin.buffer.read(), Orders))
