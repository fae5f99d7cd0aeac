"""A worker that makes a real-time run's environment before the run is planned, and then waits.

    parent  -- MakeRobot -->  worker       the worker makes the environment, and never resets it
    parent  <-- RobotFacts --              the plan needs its spaces
    parent  -- RunRole -->                 the worker joins the run as its actor

So the environment is made once. If the link closes first, the worker closes the environment.
"""

import contextlib
import selectors
from collections.abc import Sequence

from ringrl.protocol.link import ClosedError, Link, Listener, new_address
from ringrl.protocol.messages import ACTOR, ROBOT
from ringrl.supervisor.jobs import MakeRobot, RobotFacts, RunRole
from ringrl.supervisor.processes.worker import Worker

ROBOT_NAME = f"{ACTOR} 0"


class HeldRobot:
    def __init__(
        self, selector: selectors.BaseSelector, order: MakeRobot, code_fds: Sequence[int]
    ) -> None:
        self.job = RunRole(new_address(), ROBOT)
        self.worker: Worker
        self._selector, self._order, self._code_fds = selector, order, code_fds
        self._listener = Listener(self.job.address)
        self._link: Link | None = None
        self._facts: RobotFacts | None = None
        selector.register(self._listener, selectors.EVENT_READ, self._send_order)

    def facts(self) -> RobotFacts | None:
        """Returns None until the environment is made. Raises the worker's error if it has ended."""
        if self.worker.exit_code is not None:
            raise self.worker.failure()
        if self._facts is None and self._link and self._link.readable():
            with contextlib.suppress(ClosedError):  # The worker's exit will say why.
                self._facts = self._link.receive(RobotFacts)
        return self._facts

    def release(self, job: RunRole) -> None:
        assert self._link is not None
        self._link.send(job)
        self._link.close()

    def _send_order(self) -> None:
        if link := self._listener.accept():
            self._selector.unregister(self._listener)
            self._listener.close()
            self._link = link
            link.send(self._order, self._code_fds)
