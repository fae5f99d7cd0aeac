"""Plans a real-time run whose robot belongs to a `ringrl actor` command, here or elsewhere.

The plan needs the environment's spaces, but the learner's command must not make the environment.
So it waits for the actor's command, and sends that the order to make it. That command keeps the
environment for its actor.
"""

import contextlib
import os
import select
import shlex
import socket
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ringrl.core.errors import RefusedError, RingrlError
from ringrl.core.user_code import pickled_arguments
from ringrl.core.version import __version__
from ringrl.protocol.curve import GatewaySocket
from ringrl.protocol.keys import ACTOR_KEY, GATEWAY_KEY, Key
from ringrl.protocol.link import ClosedError, Link, Listener, new_address
from ringrl.protocol.messages import Refusal
from ringrl.protocol.remote_messages import SILENCE_S, Answer, Poll, RunEnded
from ringrl.protocol.wire import (
    MAX_MESSAGE_BYTES,
    MalformedError,
    Message,
    OtherVersionError,
    decode,
    encode,
)
from ringrl.remote.listening import address_of
from ringrl.reporting.console import Console
from ringrl.storage.run_folder import RunFolder
from ringrl.supervisor.jobs import MakeRobot, Probe, ReadScriptState, RobotFacts, ScriptFacts
from ringrl.supervisor.plan.plan import Caller

_POLL_S = 0.1
_LONGEST_ERROR = 2000
_STARTED_AGAIN = "The run was started again, so the robot has stopped. Start this command again."
_HAS_A_ROBOT = "That run has --real-time, and another actor is already making its one robot."


def join_command(folder: RunFolder, listening_fd: int | None) -> str:
    if listening_fd is None:
        return shlex.join(["ringrl", "actor", "--run-dir", str(folder.path)])
    key = str(folder.path / ACTOR_KEY)
    return shlex.join(["ringrl", "actor", "--connect", address_of(listening_fd), "--key", key])


def claim_robot(run_identity: str, actors: int) -> Listener:
    """Keeps a second command on this machine from making the same run's robot, for as long as the
    returned socket is open."""
    if actors > 1:
        raise RefusedError("That run has --real-time, and so one actor. Leave out --actors.")
    try:
        return Listener(f"@ringrl-robot-{zlib.crc32(os.fsencode(run_identity)):08x}")
    except OSError:
        raise RefusedError(
            "That run has --real-time, and another `ringrl actor` on this machine has its robot."
        ) from None


class ExternalRobot:
    """Use it as the plan's `Caller`, inside `with`. On leaving, it tells the actor's command
    whether the run has begun."""

    def __init__(
        self,
        call: Caller,
        console: Console,
        folder: RunFolder,
        port: socket.socket | None,
        code_fds: Sequence[int],
    ) -> None:
        self._call, self._console, self._folder = call, console, folder
        self._port, self._code_fds = port, code_fds
        self._command = join_command(folder, port.fileno() if port else None)
        self._link: Link | None = None
        self._socket: GatewaySocket | None = None
        self._relay: bytes | None = None

    def __enter__(self) -> "ExternalRobot":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        text = str(error)[-_LONGEST_ERROR:] if isinstance(error, RingrlError) else "it was stopped."
        ending = RunEnded(text if error else None)
        if self._link:
            self._link.send(ending)
            self._link.close()
        if self._socket:
            if error and self._relay:
                self._socket.send(self._relay, ending)
                time.sleep(5 * _POLL_S)  # Closing the socket would drop the message.
            self._socket.close()

    def __call__(self, job: Probe | MakeRobot, result: type[Message], purpose: str) -> Message:
        if not isinstance(job, MakeRobot):
            return self._call(job, result, purpose)
        self._console.say(f"The run is planned once its robot is made. Start: {self._command}")
        data = self._ask_remote(job, self._port) if self._port else self._ask_local(job)
        return decode(data, result)

    def _ask_local(self, order: MakeRobot) -> bytes:
        with contextlib.closing(Listener(address := new_address())) as listener:
            self._folder.publish_address(address, for_robot=True)
            for _ in self._waiting():
                if not select.select([self._link or listener], [], [], _POLL_S)[0]:
                    continue
                if self._link is None:
                    if link := listener.accept():
                        self._link = link
                        link.send(order, self._code_fds)
                    continue
                try:
                    return encode(self._link.receive(RobotFacts))
                except (ClosedError, MalformedError):  # That command has failed, and says why.
                    self._link.close()
                    self._link = None
        raise AssertionError

    def _ask_remote(self, order: MakeRobot, port: socket.socket) -> bytes:
        used: dict[str, str] = {}
        if self._code_fds:  # Another machine gets only what the run uses of the script's state.
            used = self._call(ReadScriptState(order.flags), ScriptFacts, "torch to load").state
        code = [pickled_arguments.for_other_machines(fd, used) for fd in self._code_fds]
        key = Key.read(self._folder.path / GATEWAY_KEY)
        gateway = self._socket = GatewaySocket(port.fileno(), key, 2 * MAX_MESSAGE_BYTES)
        heard_s = 0.0
        for _ in self._waiting():
            gateway.wait(_POLL_S)
            for sender, poll in _polls(gateway):
                if self._relay not in (None, sender) and time.monotonic() - heard_s < SILENCE_S:
                    gateway.send(sender, Refusal(_HAS_A_ROBOT))
                    continue
                self._relay, heard_s = None if poll.is_leaving else sender, time.monotonic()
                if poll.robot is None:
                    gateway.send(sender, Answer(poll.number, order=encode(order)), *code)
                elif poll.robot:
                    # A script's state names code to run, so it is never taken from a network.
                    return encode(replace(_checked(poll.robot), script_state=used, private_bytes=0))
                else:
                    gateway.send(sender, Answer(poll.number))
        raise AssertionError

    def _waiting(self) -> Iterator[None]:
        began_s = time.monotonic()
        while True:
            self._console.waiting(f"the robot: {self._command}", time.monotonic() - began_s)
            yield


def _polls(gateway: GatewaySocket) -> Iterator[tuple[bytes, Poll]]:
    """Yields the polls of the relays that could make the robot, and turns the others away."""
    other_version = Refusal(f"The run has ringrl {__version__}. Use the same ringrl for both.")
    for sender, frames in gateway.receive():
        try:
            poll = decode(frames[0], Poll)
        except OtherVersionError:
            gateway.send(sender, other_version)
            continue
        except MalformedError:  # An actor of the run's last start still sends rows.
            continue
        if poll.version != __version__:
            gateway.send(sender, other_version)
        elif "/" in poll.machine:
            gateway.send(sender, Refusal(_STARTED_AGAIN))
        else:
            yield sender, poll


def _checked(data: bytes) -> RobotFacts:
    try:
        facts = decode(data, RobotFacts)
        for space in (facts.env.observation, facts.env.action):
            if any(np.dtype(leaf.dtype).kind not in "biuf" for _, leaf in space.leaves()):
                raise MalformedError("a space does not hold numbers")
    except (ValueError, TypeError) as error:
        raise RefusedError(f"The robot's actor sent spaces that cannot be read: {error}.") from None
    return facts
