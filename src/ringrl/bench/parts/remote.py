"""Measures the gateway's peak rate, and compares a remote actor with a local one."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from ringrl.actors.remote_sink import RemoteSink
from ringrl.bench.cases import PONG
from ringrl.bench.parts import transport
from ringrl.bench.peers.peer_transport import LOOK_EVERY_S, Route, transitions_per_s
from ringrl.bench.recording import random_play
from ringrl.bench.results import Bench, Cell
from ringrl.bench.rings import Recording
from ringrl.bench.runs import ActorTurns, as_actor
from ringrl.core.config import split_address
from ringrl.core.version import __version__
from ringrl.protocol.curve import Caller
from ringrl.protocol.keys import ACTOR_KEY, Key, new_keys
from ringrl.protocol.membership import Membership
from ringrl.protocol.remote_messages import Hello
from ringrl.remote.connection import WEIGHTS_EVERY_S, Connection
from ringrl.remote.gateway import Gateway
from ringrl.remote.handshake import ask_for_slot
from ringrl.remote.listening import address_of
from ringrl.shm.memory import reserve
from ringrl.shm.weights import weights_memory_bytes
from ringrl.supervisor import roles

DELAY_S = 0.02
_GATEWAY = "Remote: the most rows a second that the gateway takes, over CURVE on loopback"
_ACTOR = "Remote: an unthrottled actor's steps a second on Pong"
_WIDTH = 8
_WARM_UP_S = 0.15
"""After a pause, a remote actor needs time to refill its send window."""


def measure(bench: Bench) -> None:
    bench.say("Measuring remote actors")
    routes = {game: partial(_gateway_route, random_play(game)) for game in ("Pong", "BattleZone")}
    bench.take_turns(
        {
            Cell(_GATEWAY, game, "rows/s"): partial(transitions_per_s, route, bench.time_s / 3)
            for game, route in routes.items()
        }
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = address_of(free.fileno())
    with as_actor(env=PONG, listen=address) as local, contextlib.ExitStack() as stack:
        actors = {"local": local, "remote": _remote_actor(local.membership, address, stack)}
        delayed = stack.enter_context(_delayed(address))
        actors[f"remote, {DELAY_S * 1000:g} ms each way"] = _remote_actor(
            local.membership, delayed, stack
        )
        cells = {Cell(_ACTOR, name, "steps/s"): actor for name, actor in actors.items()}
        rates = {
            cell: partial(actor.steps_per_s, warm_up_s=_WARM_UP_S) for cell, actor in cells.items()
        }
        bench.take_short_turns(rates, length=2)
    first, *others = cells
    for cell in others:
        bench.compare(f"Actor: {cell.name}, over local", cell, first, least=0.85)


def _hello(machine: str) -> Hello:
    return Hello(__version__, machine, "bench", "actor", os.getpid())


@contextlib.contextmanager
def _gateway_route(recording: Recording) -> Iterator[Route]:
    """The gateway shares a process with the learner's service here, which lowers its rate a bit."""
    with contextlib.ExitStack() as stack:
        slot, serve = stack.enter_context(transport.ring_and_service(recording, _WIDTH))
        port = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        address, (gateway_key, actor_key) = address_of(port.fileno()), new_keys()
        stack.callback(os.close, weights_fd := reserve("ringrl-bench", weights_memory_bytes({})))

        def take_slot() -> Membership:
            return replace(slot, ring_fd=os.dup(slot.ring_fd), weights_fd=os.dup(weights_fd))

        def send() -> Iterator[None]:
            ask_for_slot(caller := Caller(address, actor_key), _hello("machine"), lifeline=None)
            width = slot.run.config.streams_per_actor
            yield from transport.send(RemoteSink(caller, slot.run), recording, width)

        def receive() -> Iterator[int]:
            own = replace(slot, weights_fd=weights_fd, listening_fd=port.fileno())
            gateway = stack.enter_context(contextlib.closing(Gateway(own, gateway_key, take_slot)))
            for count in serve(0):
                gateway.step(LOOK_EVERY_S / 10)
                yield count

        yield Route(send, receive)


@contextlib.contextmanager
def _delayed(address: str) -> Iterator[str]:
    command = [sys.executable, "-P", "-m", "ringrl.bench.delay", str(split_address(address)[1])]
    with subprocess.Popen([*command, str(DELAY_S)], stdout=subprocess.PIPE, text=True) as relay:
        assert relay.stdout is not None
        try:
            yield f"127.0.0.1:{int(relay.stdout.readline())}"
        finally:
            relay.kill()


def _remote_actor(local: Membership, address: str, stack: contextlib.ExitStack) -> ActorTurns:
    """Makes a remote actor, with a thread that fetches its weights over the network."""
    key = Key.read(Path(local.run.config.run_dir or "", ACTOR_KEY))
    connection = stack.enter_context(contextlib.closing(Connection(Caller(address, key))))
    is_over = threading.Event()

    def keep_up() -> None:
        while not is_over.wait(WEIGHTS_EVERY_S):
            connection.step({"actor": 0})

    (relay := threading.Thread(target=keep_up, daemon=True)).start()
    stack.callback(relay.join)
    stack.callback(is_over.set)
    admission = ask_for_slot(
        caller := Caller(address, key), _hello(connection.machine), local.supervisor
    )
    while not connection.fds and relay.is_alive():
        time.sleep(WEIGHTS_EVERY_S)
    membership = replace(
        local, epoch=admission.epoch, slot=admission.slot, weights_fd=connection.fds[0]
    )
    return ActorTurns(membership, roles.make_actor(membership, caller), stack)
