"""Joining a run. Every process does it the same way, whoever started it."""

import os
from dataclasses import dataclass, field

from ringrl.core.errors import RefusedError
from ringrl.core.specs import RunSpec
from ringrl.protocol.adjustments import Adjustments
from ringrl.protocol.episodes import EpisodeCounts
from ringrl.protocol.link import ClosedError, Link
from ringrl.protocol.messages import Join, Refusal, Welcome
from ringrl.protocol.wire import OtherVersionError


@dataclass(frozen=True, kw_only=True)
class Membership:
    run: RunSpec
    epoch: int
    slot: int = 0
    endpoint: str
    ring_fd: int
    weights_fd: int
    snapshot_fd: int | None = None
    """The memory in which a learner keeps its state for the next learner."""
    results_fd: int | None = None
    """A serial run's second pair of weight slots, for evaluating and saving. No actor reads it."""
    code_fd: int | None = None
    listening_fd: int | None = None
    """The run's listening TCP socket, for the roles that need it."""
    endpoint_fd: int | None = None
    """The listening socket at `endpoint`, for the learner."""
    supervisor: Link | None = None
    """The link to the supervisor. It is None in a serial run, which has no other process."""
    episodes: EpisodeCounts = field(default_factory=EpisodeCounts)
    adjustments: Adjustments = field(default_factory=Adjustments)
    """`episodes` and `adjustments` are the run's state at the time of joining."""

    @property
    def wake_fd(self) -> int | None:
        return self.supervisor.fileno() if self.supervisor else None

    def close(self) -> None:
        """Leaves the run. The supervisor treats that as the death of the process."""
        if self.supervisor:
            self.supervisor.close()
        for fd in (
            self.ring_fd,
            self.weights_fd,
            self.snapshot_fd,
            self.code_fd,
            self.listening_fd,
            self.endpoint_fd,
        ):
            if fd is not None:
                os.close(fd)


def join(
    address: str, role: str, slot: int | None = None, *, is_remote: bool = False
) -> Membership:
    """Raises ClosedError if the run has ended."""
    try:
        link = Link.connect(address)
    except (FileNotFoundError, ConnectionRefusedError):
        raise ClosedError from None
    except PermissionError:
        raise RefusedError("That run belongs to another user.") from None
    if not is_remote:
        # A simulator's forked child must not keep the link open after this process has died.
        os.register_at_fork(after_in_child=link.close)
    link.send(Join(role, slot, is_remote))
    try:
        answer, fds = link.receive_with_fds(Welcome, Refusal)
    except OtherVersionError as error:
        raise RefusedError(f"That run speaks {error}. Use the same ringrl for both.") from None
    if isinstance(answer, Refusal):
        link.close()
        raise RefusedError(answer.reason)
    assert isinstance(answer, Welcome)
    return Membership(
        run=answer.run,
        epoch=answer.epoch,
        slot=answer.slot,
        endpoint=answer.endpoint,
        supervisor=link,
        episodes=answer.episodes,
        adjustments=link.receive(Adjustments),
        **dict(zip(answer.fd_names, fds, strict=True)),
    )
