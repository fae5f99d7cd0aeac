"""Where processes join a run: each gets an epoch, the run's description and its memory.

A member stays connected for as long as it lives, so the end of its link confirms its death.
"""

import os
import selectors
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from ringrl.launcher.live_run import LiveRun
from ringrl.launcher.workers import Workers
from ringrl.protocol.link import ClosedError, Link, Listener
from ringrl.protocol.messages import (
    ACTOR,
    EVALUATOR,
    LEARNER,
    Evaluation,
    Join,
    Notice,
    Progress,
    Refusal,
    Roster,
    Welcome,
)
from ringrl.protocol.wire import MalformedError, OtherVersionError

Report = Progress | Evaluation | Notice

_SETTLING_S = 10.0


@dataclass(frozen=True)
class Member:
    role: str
    seat: int
    epoch: int
    pid: int
    joined_s: float = field(default_factory=time.monotonic)

    @property
    def has_settled(self) -> bool:
        """For a visitor, whose pulse another command reads: a guess that it has warmed up."""
        return time.monotonic() - self.joined_s >= _SETTLING_S


class Door:
    def __init__(
        self,
        run: LiveRun,
        workers: Workers,
        own_actors: int,
        on_report: Callable[[Report], None],
    ) -> None:
        sockets_dir, selector = workers.sockets_dir, workers.selector
        self._fds = [run.ring_fd, run.weights_fd, *workers.code_fds]
        self.address = str(sockets_dir / "door")
        self._endpoint = f"ipc://{sockets_dir}/learner"
        self._run = run
        self._selector = selector
        self._own_actors = own_actors
        self._on_report = on_report
        self._links: dict[Link, Member | None] = {}
        self._roles_seen: set[str] = set()
        self._listener = Listener(self.address)
        selector.register(self._listener, selectors.EVENT_READ, self._accept)

    def members(self, role: str) -> list[Member]:
        return [member for member in self._links.values() if member and member.role == role]

    def has_lost(self, role: str) -> bool:
        return role in self._roles_seen and not self.members(role)

    def roster(self) -> Roster:
        return Roster(
            [member.epoch for member in self.members(ACTOR)], self._run.monitor.next_epoch
        )

    def tell(self, role: str, message: object) -> bool:
        """False if nobody has that role, or is reading."""
        links = [link for link, member in self._links.items() if member and member.role == role]
        return bool(links) and links[0].send(message, wait=False)

    def close(self) -> None:
        """Every member takes this as the end of the run."""
        for link in list(self._links):
            self._drop(link)
        self._selector.unregister(self._listener)
        self._listener.close()

    def _accept(self) -> None:
        link = self._listener.accept()
        self._links[link] = None
        self._selector.register(link, selectors.EVENT_READ, partial(self._hear, link))

    def _hear(self, link: Link) -> None:
        try:
            if self._links[link] is None:
                self._admit(link, link.receive(Join))
            else:
                self._on_report(cast(Report, link.receive(Progress, Evaluation, Notice)))
        except ClosedError:
            self._drop(link)
        except MalformedError as error:
            if self._links[link] is None:
                same = (
                    "Use the same ringrl for both." if isinstance(error, OtherVersionError) else ""
                )
                self._refuse(link, f"The run cannot read this request ({error}). {same}")

    def _admit(self, link: Link, join: Join) -> None:
        pid, uid = link.peer()
        if uid != os.geteuid():
            self._refuse(link, "That run belongs to another user.")
            return
        taken = {member.seat for member in self.members(join.role)}
        seat = next((seat for seat in self._seats_for(join) if seat not in taken), None)
        if seat is None:
            most = self._run.spec.config.max_actors
            self._refuse(
                link,
                f"The run has no room for another {join.role}: it was planned for {most} actors. "
                f"Start it with --max-actors {most + 1} or more.",
            )
            return
        member = self._links[link] = Member(join.role, seat, self._run.monitor.take_epoch(), pid)
        self._roles_seen.add(join.role)
        welcome = Welcome(self._run.spec, member.epoch, seat, self._endpoint)
        link.send(welcome, self._fds)

    def _seats_for(self, join: Join) -> range:
        if join.role != ACTOR:
            return range(1 if join.role in (LEARNER, EVALUATOR) else 0)
        if join.seat is not None:
            return range(max(join.seat, 0), min(join.seat + 1, self._own_actors))
        return range(self._own_actors, self._run.spec.config.max_actors)

    def _refuse(self, link: Link, reason: str) -> None:
        link.send(Refusal(reason))
        self._drop(link)

    def _drop(self, link: Link) -> None:
        del self._links[link]
        self._selector.unregister(link)
        link.close()
