"""Joining a run. Every process does it the same way, whoever started it."""

import os
from dataclasses import dataclass

from ringrl.errors import RefusedError
from ringrl.protocol.link import ClosedError, Link
from ringrl.protocol.messages import Join, Refusal, Welcome
from ringrl.protocol.wire import OtherVersionError
from ringrl.specs import RunSpec


@dataclass(frozen=True, kw_only=True)
class Membership:
    run: RunSpec
    epoch: int
    seat: int = 0
    endpoint: str
    ring_fd: int
    weights_fd: int
    code_fd: int | None = None
    supervisor: Link | None = None
    """None in a serial run, which has no other process."""

    @property
    def wake_fd(self) -> int | None:
        return self.supervisor.fileno() if self.supervisor else None


def join(address: str, role: str, seat: int | None = None) -> Membership:
    """Raises ClosedError if the run has ended."""
    try:
        link = Link.connect(address)
    except (FileNotFoundError, ConnectionRefusedError):
        raise ClosedError from None
    except PermissionError:
        raise RefusedError("That run belongs to another user.") from None
    # A simulator's forked child must not keep the link open after this process has died.
    os.register_at_fork(after_in_child=link.close)
    link.send(Join(role, seat))
    try:
        answer, fds = link.receive_with_fds(Welcome, Refusal)
    except OtherVersionError as error:
        raise RefusedError(f"That run speaks {error}. Use the same ringrl for both.") from None
    if isinstance(answer, Refusal):
        raise RefusedError(answer.reason)
    assert isinstance(answer, Welcome)
    return Membership(
        run=answer.run,
        epoch=answer.epoch,
        seat=answer.seat,
        endpoint=answer.endpoint,
        ring_fd=fds[0],
        weights_fd=fds[1],
        code_fd=fds[2] if len(fds) > 2 else None,
        supervisor=link,
    )
