"""The gateway writes remote actors' rows into the ring, and sends weights to their machines.

Every input is validated: a msgpack message against its dataclass, and a packet word by word. An
invalid input ends its sender's session and affects nothing else.
"""

import contextlib
import os
import time
import zlib
from collections.abc import Callable
from dataclasses import replace

from ringrl.core.errors import RefusedError
from ringrl.core.system import heartbeat
from ringrl.core.user_code import pickled_arguments
from ringrl.core.version import __version__
from ringrl.protocol.curve import GatewaySocket
from ringrl.protocol.keys import Key
from ringrl.protocol.link import ClosedError
from ringrl.protocol.membership import Membership
from ringrl.protocol.messages import Refusal, RemoteLoss, RemoteReport
from ringrl.protocol.remote_messages import (
    ROBOT_SILENCE_S,
    SILENCE_S,
    Admission,
    Answer,
    Delivery,
    Hello,
    Poll,
    RunEnded,
    SessionEnded,
    task_checksum,
)
from ringrl.protocol.wire import (
    MAX_MESSAGE_BYTES,
    MalformedError,
    OtherVersionError,
    decode,
    encode,
)
from ringrl.remote.listening import keep_port
from ringrl.remote.session import Session, most_delivery_bytes
from ringrl.shm.weights import WeightsReader

_TICK_S, _REPORT_EVERY_S, _SHUTDOWN_WAIT_S = 0.1, 1.0, 2.0
_LONGEST_NAME = 64
_MOST_RELAYS = 4096
_TASK_CHANGED = "The run was resumed with another environment. Start this command again."


class Gateway:
    def __init__(
        self, membership: Membership, key: Key, take_slot: Callable[[], Membership]
    ) -> None:
        """`take_slot` joins the run on a remote actor's behalf."""
        assert membership.listening_fd is not None
        run = self._run = membership.run
        self._supervisor, self._code_fd = membership.supervisor, membership.code_fd
        self._take_slot = take_slot
        fd = membership.code_fd
        code = b"" if fd is None else os.pread(fd, os.fstat(fd).st_size, 0)
        self._task = task_checksum(run)
        self._edition = f"{self._task}/{zlib.crc32(code, zlib.crc32(encode(run))):08x}"
        keep_port(run.config, membership.listening_fd)
        # zmq drops a longer message unread, and closes its connection. For an admitted actor, that
        # leaves a gap in its deliveries, which is counted. Other senders are not counted.
        most_bytes = most_delivery_bytes(run) + MAX_MESSAGE_BYTES
        self._socket = GatewaySocket(membership.listening_fd, key, most_bytes)
        if membership.wake_fd is not None:
            self._socket.watch(membership.wake_fd)
        self._weights = WeightsReader(membership.weights_fd, run.weights)
        self._snapshot = b""
        self._sessions: dict[bytes, Session] = {}
        self._relays: dict[bytes, float] = {}
        """The time of each relay's last message."""
        self._next_tick_s = self._next_report_s = 0.0
        self.rejected = 0

    def run(self) -> None:
        assert self._supervisor is not None
        with contextlib.suppress(ClosedError):  # The run may end while an actor is joining.
            while not self._supervisor.readable():
                self.step(_TICK_S)
        self._socket.forget(self._supervisor.fileno())
        # A supervisor that sent no RunEnded has crashed, so the relays wait for a resumed run.
        with contextlib.suppress(ClosedError):
            self._announce_end(self._supervisor.receive(RunEnded))
        self.close()

    def close(self) -> None:
        for session in self._sessions.values():
            session.close()
        self._socket.close()

    def step(self, timeout_s: float) -> None:
        heartbeat.beat()
        ready = self._socket.wait(timeout_s)
        senders = set()
        for sender, frames in self._socket.receive():
            senders.add(sender)
            self.take(sender, frames)
        for sender, session in list(self._sessions.items()):
            if sender in senders or session.sink.waitable in ready:
                self._advance(sender, session)
        if (now_s := time.monotonic()) >= self._next_tick_s:
            self._next_tick_s = now_s + _TICK_S
            self.advance_all()
        if now_s >= self._next_report_s:
            self._next_report_s = now_s + _REPORT_EVERY_S
            self._expire_and_report(now_s)

    def advance_all(self) -> None:
        for sender, session in list(self._sessions.items()):
            self._advance(sender, session)

    def take(self, sender: bytes, frames: list[bytes]) -> None:
        try:
            if len(frames) not in (1, 2):
                raise MalformedError(f"a message has {len(frames)} frames")
            match decode(frames[0], Delivery, Poll, Hello):
                case Delivery() as delivery if sender in self._sessions:
                    packet = frames[1] if frames[1:] else None
                    if resend := self._sessions[sender].receive(delivery, packet):
                        self._socket.send(sender, resend)
                case Delivery():
                    self._socket.send(sender, SessionEnded("the gateway no longer had its session"))
                case Poll(version=version) | Hello(version=version) if version != __version__:
                    theirs = version[:_LONGEST_NAME]
                    self._refuse(
                        sender, f"The run has ringrl {__version__}, and this actor has {theirs}."
                    )
                case Poll(machine=name) | Hello(machine=name) if not self._has_this_task(name):
                    self._socket.send(sender, Refusal(_TASK_CHANGED))
                case Poll() as poll:
                    self._answer(sender, poll)
                case Hello() as hello if not self._is_outdated(hello.machine):
                    self._admit(sender, hello)
        except OtherVersionError as error:
            self._refuse(sender, f"This actor uses {str(error)[: 2 * _LONGEST_NAME]}.")
        except MalformedError as error:
            self._reject(sender, error)

    def _has_this_task(self, machine: str) -> bool:
        return machine.split("/")[1:2] in ([], [self._task])

    def _is_outdated(self, machine: str) -> bool:
        """Whether the relay's copy of the run predates a resume.

        An outdated relay is sent the run again, and restarts its actors.
        """
        return machine.partition("/")[2] not in ("", self._edition)

    def _announce_end(self, ending: RunEnded) -> None:
        """Announces the run's end, and waits for each relay to leave.

        zmq would drop the unread announcement if the connection closed first.
        """
        for sender in list(self._sessions):
            self._socket.send(sender, ending)
            self._end(sender, "the run has ended", is_loss=False)
        for relay in self._relays:
            self._socket.send(relay, ending)
        deadline_s = time.monotonic() + _SHUTDOWN_WAIT_S
        while self._relays and time.monotonic() < deadline_s:
            self._socket.wait(_TICK_S)
            for sender, frames in self._socket.receive():
                with contextlib.suppress(MalformedError):
                    if decode(frames[0], Poll).is_leaving:
                        self._relays.pop(sender, None)
                    else:
                        self._socket.send(sender, ending)

    def _advance(self, sender: bytes, session: Session) -> None:
        try:
            if (credit := session.advance()) is not None:
                self._socket.send(sender, credit)
                if credit.taken_bytes:
                    heartbeat.reach(heartbeat.Stage.WARM | heartbeat.Stage.PRODUCTIVE)
        except MalformedError as error:
            self._reject(sender, error)

    def _answer(self, sender: bytes, poll: Poll) -> None:
        if sender in self._relays or len(self._relays) < _MOST_RELAYS:
            self._relays[sender] = time.monotonic()
        if poll.is_leaving:
            self._relays.pop(sender, None)
        for caller, session in list(self._sessions.items()):
            if session.hello.machine != poll.machine:
                continue
            if poll.is_leaving:
                self._end(caller, "its relay is exiting", is_loss=False)
            # The actor is alive, though it may be in a long step.
            elif session.hello.name in poll.private_bytes:
                session.heard_s = time.monotonic()
                session.private_bytes = max(poll.private_bytes[session.hello.name], 0)
        wants_weights = poll.wants_weights_after is not None
        if poll.wants_run or (wants_weights and self._is_outdated(poll.machine)):
            answer = Answer(poll.number, self._run, edition=self._edition)
            self._socket.send(sender, answer, *self._code())
            return
        if wants_weights:
            if self._weights.read_newer() is not None:
                self._snapshot = self._weights.as_bytes()
            if self._weights.version not in (0, poll.wants_weights_after):
                answer = Answer(poll.number, weights_version=self._weights.version)
                frozen = b"" if poll.wants_weights_after else self._weights.frozen_bytes()
                self._socket.send(sender, answer, self._snapshot + frozen)
                return
        self._socket.send(sender, Answer(poll.number))

    def _code(self) -> list[bytes]:
        fd, used = self._code_fd, self._run.config.script_state
        return [] if fd is None else [pickled_arguments.for_other_machines(fd, used)]

    def _admit(self, sender: bytes, hello: Hello) -> None:
        if sender not in self._sessions:
            for caller, session in list(self._sessions.items()):
                if (session.hello.machine, session.hello.name) == (hello.machine, hello.name):
                    self._end(caller, "its relay replaced it")
                elif time.monotonic() - session.heard_s > SILENCE_S:
                    self._end(caller, "it was silent, and another actor has come")
            try:
                membership = self._take_slot()
            except RefusedError as error:
                self._socket.send(sender, Refusal(str(error)))
                return
            host = " ".join(hello.host.split())[:_LONGEST_NAME]
            self._sessions[sender] = Session(replace(hello, host=host), membership)
            self._socket.watch(self._sessions[sender].sink.waitable)
            self._report()  # Report now, so that the actor counts as lost if the gateway dies.
        membership = self._sessions[sender].membership
        self._socket.send(sender, Admission(membership.epoch, membership.slot))

    def _refuse(self, sender: bytes, difference: str) -> None:
        self._socket.send(sender, Refusal(f"{difference} Use the same ringrl for both."))

    def _reject(self, sender: bytes, error: MalformedError) -> None:
        self.rejected += 1
        if sender in self._sessions:
            self._end(sender, str(error)[: 4 * _LONGEST_NAME])

    def _end(self, sender: bytes, reason: str, *, is_loss: bool = True) -> None:
        session = self._sessions.pop(sender)
        self._socket.forget(session.sink.waitable)
        session.close()
        if is_loss:
            self._socket.send(sender, SessionEnded(reason))
            if self._supervisor:
                self._supervisor.send(RemoteLoss(session.describe(), reason))
                self._report()

    def _expire_and_report(self, now_s: float) -> None:
        patience_s = ROBOT_SILENCE_S if self._run.config.real_time else SILENCE_S
        for sender, session in list(self._sessions.items()):
            if now_s - session.heard_s > patience_s:
                self._end(sender, f"it sent nothing for {patience_s:g} s")
        self._relays = {k: s for k, s in self._relays.items() if now_s - s <= SILENCE_S}
        self._report()

    def _report(self) -> None:
        if self._supervisor:
            actors = [session.describe() for session in self._sessions.values()]
            self._supervisor.send(RemoteReport(actors, self.rejected), wait=False)
