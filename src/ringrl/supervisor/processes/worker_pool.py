"""A pool that restarts each worker that ends, until the restarts make no progress."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from ringrl.core.errors import RefusedError, RingrlError
from ringrl.core.system.heartbeat import Stage
from ringrl.reporting.console import Console
from ringrl.supervisor.jobs import RunRole
from ringrl.supervisor.processes.worker import Worker
from ringrl.supervisor.processes.workers import Workers

MOST_FUTILE_FAILURES = 3
"""The pool gives up after this many failures in a row with no new rows or saved updates."""
MOST_FUTILE_KILLS = 20
"""The pool gives up after this many kills in a row, each before any work. The limit is higher,
since a kill is seldom the process's own fault."""
_FIRST_DELAY_S, _LONGEST_DELAY_S = 0.1, 5.0
SETTLED_AFTER_S = 5.0


@dataclass
class _RestartPolicy:
    job: RunRole
    due_s: float | None = 0.0
    """When to start the next process. It is None while a process is running."""
    delay_s: float = 0.0
    futile_failures: int = 0
    futile_kills: int = 0


class WorkerPool:
    def __init__(
        self,
        workers: Workers,
        console: Console,
        on_restart: Callable[[str, str, str], None] = lambda name, role, reason: None,
    ) -> None:
        self._workers = workers
        self._console = console
        self._on_restart = on_restart
        self._policies: dict[str, _RestartPolicy] = {}

    def add(self, name: str, job: RunRole) -> None:
        self._policies[name] = _RestartPolicy(job)

    def dismiss(self, name: str) -> None:
        """Stops restarting this worker. Its present process keeps running."""
        self._policies.pop(name, None)

    def dismiss_all_but(self, role: str) -> None:
        self._policies = {k: v for k, v in self._policies.items() if v.job.role == role}

    def __len__(self) -> int:
        return len(self._policies)

    @property
    def is_empty(self) -> bool:
        return not self._policies

    def is_on_last_try(self, name: str) -> bool:
        """Whether one more failure with no progress will end the run."""
        return self._policies[name].futile_failures == MOST_FUTILE_FAILURES - 1

    def step(self) -> None:
        """Restarts the workers that have ended. Raises RingrlError on giving up on one."""
        while self._workers.ended:
            worker = self._workers.ended.pop(0)
            if worker.name in self._policies:
                self._plan_successor(worker)
        for name, policy in self._policies.items():
            if policy.due_s is not None and time.monotonic() >= policy.due_s:
                policy.due_s = None
                self._workers.start(name, policy.job)

    def _plan_successor(self, worker: Worker) -> None:
        policy = self._policies[worker.name]
        if error := self._reason_to_give_up(policy, worker):
            self.dismiss(worker.name)
            raise error
        is_settled = time.monotonic() - worker.started_s >= SETTLED_AFTER_S
        longer_s = min(2 * policy.delay_s, _LONGEST_DELAY_S) or _FIRST_DELAY_S
        policy.delay_s = 0.0 if is_settled else longer_s
        policy.due_s = time.monotonic() + policy.delay_s
        self._console.log(str(worker.failure()))
        when = "now" if is_settled else f"in {policy.delay_s:g} s"
        self._console.say(f"Restarting the {worker.name} process {when}. It {worker.reason()}")
        self._on_restart(worker.name, policy.job.role, worker.reason())

    def _reason_to_give_up(self, policy: _RestartPolicy, worker: Worker) -> RingrlError | None:
        failure = worker.failure()
        if Stage.NOT_TO_RESTART in worker.stage:
            return RingrlError(
                f"{failure}\nWith --real-time, it is not started again unasked. Check the robot, "
                "and then resume the run or start `ringrl actor` again."
            )
        if isinstance(failure, RefusedError):
            return failure
        if Stage.PRODUCTIVE in worker.stage:
            policy.futile_failures = 0
        if Stage.WARM in worker.stage or Stage.PRODUCTIVE in worker.stage:
            policy.futile_kills = 0
        killed = worker.exit_code in (-signal.SIGKILL, -signal.SIGTERM) and not worker.is_at_fault
        if killed or worker.exit_code == 0:
            policy.futile_kills += 1
        elif Stage.PRODUCTIVE not in worker.stage:
            policy.futile_failures += 1
        if (
            policy.futile_failures < MOST_FUTILE_FAILURES
            and policy.futile_kills < MOST_FUTILE_KILLS
        ):
            return None
        times = max(policy.futile_failures, policy.futile_kills)
        return RingrlError(
            f"Giving up after {times} tries with no progress between them. {failure}"
        )
