"""Starts a remote actor: it gets an assignment from its relay, then a slot from the gateway."""

import os
import socket
import time

from ringrl.core.errors import RefusedError
from ringrl.core.system import heartbeat
from ringrl.core.version import __version__
from ringrl.protocol.curve import Caller
from ringrl.protocol.keys import Key
from ringrl.protocol.link import ClosedError, Link
from ringrl.protocol.membership import Membership
from ringrl.protocol.messages import Refusal
from ringrl.protocol.remote_messages import (
    REFUSALS,
    Admission,
    Assignment,
    Credit,
    Hello,
    RunEnded,
    SessionEnded,
)

_ASK_EVERY_S, _POLL_EVERY_S = 1.0, 0.02


def handshake(relay: str, name: str) -> tuple[Membership, Caller, Hello]:
    """Joins the run. Raises ClosedError if the run ends first."""
    try:
        link = Link.connect(relay)
    except (FileNotFoundError, ConnectionRefusedError):
        raise ClosedError from None
    os.register_at_fork(after_in_child=link.close)
    assignment, (weights_fd, *code_fds) = link.receive_with_fds(Assignment)
    caller = Caller(assignment.address, Key.parse(assignment.key, "The key"), [link.fileno()])
    hello = Hello(__version__, assignment.machine, socket.gethostname(), name, os.getpid())
    admission = ask_for_slot(caller, hello, link, waits_for_room=assignment.waits_for_room)
    membership = Membership(
        run=assignment.run,
        epoch=admission.epoch,
        slot=admission.slot,
        endpoint=assignment.address,
        ring_fd=-1,
        weights_fd=weights_fd,
        code_fd=code_fds[0] if code_fds else None,
        supervisor=link,
    )
    return membership, caller, hello


def ask_for_slot(
    caller: Caller, hello: Hello, lifeline: Link | None, *, waits_for_room: bool = False
) -> Admission:
    next_asking_s, refusals = 0.0, 0
    while lifeline is None or not lifeline.readable():
        heartbeat.beat()
        if time.monotonic() >= next_asking_s and caller.send(hello):
            next_asking_s = time.monotonic() + _ASK_EVERY_S
        caller.wait(_POLL_EVERY_S)
        # Take one message at a time, so that the first Credit is left for the sink.
        match next(caller.receive(Admission, Refusal, RunEnded, Credit, SessionEnded), [None])[0]:
            case Admission() as admission:
                return admission
            case Refusal(reason) if (refusals := refusals + 1) >= REFUSALS and not waits_for_room:
                raise RefusedError(reason)
    raise ClosedError
