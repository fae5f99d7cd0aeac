"""Where processes join a run: each gets an epoch, the run's description and its memory.

A member stays connected for as long as it lives, so the end of its link confirms its death.
"""

import selectors
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import get_args

from ringrl.protocol.episodes import Episodes
from ringrl.protocol.link import ClosedError, Link, Listener, new_address
from ringrl.protocol.messages import (
    ACTOR,
    EVALUATOR,
    GATEWAY,
    LEARNER,
    RAY_DRIVER,
    Evaluation,
    Join,
    LiveActors,
    NewLearner,
    Notice,
    Progress,
    Refusal,
    RemoteLoss,
    RemoteReport,
    Saved,
    Stop,
    Welcome,
)
from ringrl.protocol.wire import MalformedError, OtherVersionError
from ringrl.supervisor.live_run import LiveRun
from ringrl.supervisor.processes.worker import Worker
from ringrl.supervisor.processes.workers import Workers

Report = Progress | Episodes | Saved | Evaluation | Notice | RemoteReport | RemoteLoss | Stop

_SETTLING_S = 10.0


@dataclass(frozen=True)
class Member:
    role: str
    slot: int
    epoch: int
    pid: int
    is_remote: bool
    joined_s: float = field(default_factory=time.monotonic)

    @property
    def has_settled(self) -> bool:
        """Guesses whether an external actor has warmed up, since its heartbeat is out of reach."""
        return time.monotonic() - self.joined_s >= _SETTLING_S


class Rendezvous:
    def __init__(
        self,
        run: LiveRun,
        workers: Workers,
        own_actors: int,
        on_report: Callable[[Report], None],
    ) -> None:
        self._fds = {"ring_fd": run.ring_fd, "weights_fd": run.weights_fd}
        if workers.code_fds:
            self._fds["code_fd"] = workers.code_fds[0]
        self.address, learner_address = new_address(), new_address()
        self._endpoint = f"ipc://{learner_address}"
        # The supervisor holds the learner's socket, so its name stays taken during a restart.
        self._learner_listener = Listener(learner_address, socket.SOCK_STREAM)
        self._run = run
        self._selector = workers.selector
        self._own_actors = own_actors
        self._on_report = on_report
        self._links: dict[Link, Member | None] = {}
        self._adjusted: dict[Link, int] = {}
        """The version of the adjustments that each actor and the learner have been sent."""
        self._roles_seen: set[str] = set()
        self._listener = Listener(self.address)
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept)
        workers.on_exit = self._drain_messages

    def members(self, role: str) -> list[Member]:
        return [member for member in self._links.values() if member and member.role == role]

    def has_lost(self, role: str) -> bool:
        return role in self._roles_seen and not self.members(role)

    def live_actors(self) -> LiveActors:
        return LiveActors(
            [member.epoch for member in self.members(ACTOR)], self._run.monitor.next_epoch
        )

    def tell(self, role: str, message: object) -> bool:
        """Sends to the member that has `role`. Returns False if there is none, or it is busy."""
        links = [link for link, member in self._links.items() if member and member.role == role]
        return bool(links) and links[0].send(message, wait=False)

    def send_adjustments(self) -> None:
        """Sends new adjustments. A member that is not reading gets them in a later call."""
        adjustments = self._run.monitor.subscriber.adjustments
        for link, version in self._adjusted.items():
            if version < adjustments.version and link.send(adjustments.after(version), wait=False):
                self._adjusted[link] = adjustments.version

    def close(self) -> None:
        """Closes every link, which tells the members that the run has ended."""
        for link in list(self._links):
            self._drop(link)
        self._selector.unregister(self._listener)
        self._listener.close()
        self._learner_listener.close()

    def _drain_messages(self, worker: Worker) -> None:
        """Reads all that an ended process had sent. Otherwise a link gives one message a poll, and
        a learner that finished the run could be restarted before its last report was read."""
        for link, member in list(self._links.items()):
            while member and member.pid == worker.pid and link in self._links and link.readable():
                self._receive(link)

    def _accept(self) -> None:
        if (link := self._listener.accept()) is None:
            return
        self._links[link] = None
        self._selector.register(link, selectors.EVENT_READ, partial(self._receive, link))

    def _receive(self, link: Link) -> None:
        try:
            if self._links[link] is None:
                self._admit(link, link.receive(Join))
            else:
                self._on_report(link.receive(*get_args(Report)))
        except ClosedError:
            self._drop(link)
        except MalformedError as error:
            if self._links[link] is None:
                same = (
                    "Use the same ringrl for both." if isinstance(error, OtherVersionError) else ""
                )
                self._refuse(link, f"The run cannot read this request ({error}). {same}")

    def _admit(self, link: Link, join: Join) -> None:
        taken = {member.slot for member in self.members(join.role)}
        slot = next((slot for slot in self._slots_for(join) if slot not in taken), None)
        if slot is None:
            config = self._run.spec.config
            flag = "--remote-actors" if join.is_remote else "--max-actors"
            most = config.remote_actors if join.is_remote else config.max_actors
            reason = f"it was planned with {flag} {most}. Start it with {flag} {most + 1} or more."
            if config.real_time:
                reason = "it has --real-time, and its one robot's place is taken."
            self._refuse(link, f"The run has no room for another {join.role}: {reason}")
            return
        epoch = self._run.monitor.take_epoch()
        self._links[link] = Member(join.role, slot, epoch, link.peer()[0], join.is_remote)
        if join.role == LEARNER and LEARNER in self._roles_seen:
            self._wake_actors()
        self._roles_seen.add(join.role)
        fds, port = self._fds, self._run.listening_fd
        if join.role in (GATEWAY, RAY_DRIVER) and port is not None:
            fds = fds | {"listening_fd": port}
        if join.role == LEARNER:
            fds = fds | {"endpoint_fd": self._learner_listener.fileno()}
        if join.role == LEARNER and self._run.snapshot_fd is not None:
            fds = fds | {"snapshot_fd": self._run.snapshot_fd}
        monitor, live_actors = self._run.monitor, self.live_actors().live_actors
        counts, adjustments = monitor.training.counts, monitor.subscriber.adjustments
        counts.by_actor = {each: counts.by_actor.get(each, 0) for each in live_actors}
        welcome = Welcome(self._run.spec, epoch, slot, self._endpoint, [*fds], counts)
        link.send(welcome, [*fds.values()])
        link.send(adjustments)
        if join.role in (ACTOR, LEARNER):
            self._adjusted[link] = adjustments.version

    def _wake_actors(self) -> None:
        """Tells local actors of a new learner. The others soon repeat their commits unasked."""
        for link, member in self._links.items():
            if member and member.role == ACTOR and not member.is_remote:
                link.send(NewLearner(), wait=False)

    def _slots_for(self, join: Join) -> Sequence[int]:
        config = self._run.spec.config
        if join.role != ACTOR:
            return range(1 if join.role in (LEARNER, EVALUATOR, GATEWAY, RAY_DRIVER) else 0)
        if join.slot is not None:
            return range(max(join.slot, 0), min(join.slot + 1, self._own_actors))
        spare = range(self._own_actors, config.max_actors)
        remote = range(config.max_actors, config.max_actors + config.remote_actors)
        return [*remote, *spare] if join.is_remote else spare

    def _refuse(self, link: Link, reason: str) -> None:
        link.send(Refusal(reason))
        self._drop(link)

    def _drop(self, link: Link) -> None:
        del self._links[link]
        self._adjusted.pop(link, None)
        self._selector.unregister(link)
        link.close()
