"""The supervisor's record of one process that the fork server started."""

import signal
import time
from dataclasses import dataclass, field

from ringrl.core.errors import RefusedError, RingrlError
from ringrl.core.spaces import Array
from ringrl.core.system import heartbeat
from ringrl.core.system.process_tree import stat_fields
from ringrl.supervisor.jobs import Outcome

_SETTING_UP_PATIENCE_S = 900.0
"""The timeout for anything but a step or a reset: a constructor, an update or a checkpoint."""
_IDLE_BEATS_S = 0.5
"""A waiting process beats at least this often."""


@dataclass(frozen=True)
class Warned:
    """A worker's RingrlWarning, on its way to the user."""

    text: str


@dataclass
class Worker:
    name: str
    """The name that the user sees, such as "actor 3"."""
    role: str
    output_fd: int | None
    heartbeat_words: Array
    started_s: float = field(default_factory=time.monotonic)
    pid: int | None = None
    output_tail: bytes = b""
    outcome: Outcome | None = None
    exit_code: int | None = None
    ended_because: str | None = None
    """Why the supervisor ended the worker, as a phrase that completes "It ..."."""
    is_at_fault: bool = False
    is_being_killed: bool = False
    kill_at_s: float | None = None
    """The time at which a robot's process is killed, if it has not ended as asked."""
    _beats: int = 0
    _silent_s: float = 0.0

    @property
    def stage(self) -> heartbeat.Stage:
        return heartbeat.Stage(int(self.heartbeat_words[heartbeat.STAGES]))

    @property
    def holds_robot(self) -> bool:
        return heartbeat.Stage.REAL_TIME in self.stage

    def check_heartbeat(self, passed_s: float, step_timeout_s: float) -> tuple[str, bool] | None:
        """Returns None unless the worker has been silent for too long. Then it returns a
        description, and whether the worker is at fault."""
        beats = int(self.heartbeat_words[heartbeat.BEATS])
        self._silent_s = self._silent_s + passed_s if beats == self._beats and self.pid else 0.0
        self._beats = beats
        if self._silent_s < step_timeout_s + _IDLE_BEATS_S:
            return None
        past = f"for longer than --step-timeout {step_timeout_s:g}s"
        if stat_fields(self.pid or 0)[:1] == [b"T"]:
            return f"was stopped {past}", False
        if heartbeat.Stage.STEPPING in self.stage:
            return f"hung in a step or a reset {past}", True
        if self._silent_s >= _SETTING_UP_PATIENCE_S:
            return (
                f"hung for {self._silent_s:.0f} s, which a longer --step-timeout would allow",
                True,
            )
        return None

    def reason(self) -> str:
        """Says why the worker ended, in one line that completes "It ..."."""
        if self.ended_because:
            return f"{self.ended_because}."
        if self.outcome and self.outcome.error:
            return f"failed: {self.outcome.headline}"
        assert self.exit_code is not None
        if self.exit_code == 0 and self.outcome:
            return "was asked to end."
        return f"{describe_exit(self.exit_code)}."

    def failure(self) -> RingrlError:
        """Returns why the worker ended, with its own error or last output if it left any."""
        if self.outcome and self.outcome.error:
            if self.exit_code == RefusedError.exit_code:
                return RefusedError(self.outcome.error)
            return RingrlError(f"The {self.name} process failed:\n{self.outcome.error}")
        tail = self.output_tail.decode(errors="replace").rstrip()
        last_output = f" Its last output:\n{tail}" if tail else ""
        return RingrlError(f"The {self.name} process {self.reason()}{last_output}")


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"died of {name} ({signal.strsignal(-code)})"
