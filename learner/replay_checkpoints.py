"""The replay buffer's part of a checkpoint: when it is saved, and which file a resume loads."""

import time
from pathlib import Path

from ringrl.core.specs import RunSpec
from ringrl.learner.checkpoints import Checkpoints
from ringrl.learner.ledger import Ledger
from ringrl.learner.replay_store import load_replay, save_replay
from ringrl.learner.supervisor_client import SupervisorClient
from ringrl.storage.damage import DamagedError

_MAX_TIME_FRACTION = 0.05
"""Periodic checkpoints include the replay only as often as fits in this fraction of the time."""


class ReplayCheckpoints:
    def __init__(
        self, run: RunSpec, ledger: Ledger, checkpoints: Checkpoints, supervisor: SupervisorClient
    ) -> None:
        self._run, self._ledger = run, ledger
        self._checkpoints, self._supervisor = checkpoints, supervisor

    def is_due(self) -> bool:
        return bool(time.monotonic() >= self._ledger.counters["next_replay_s"])

    def save(self, number: int) -> None:
        self._checkpoints.folder.add_replay(number, self._write)

    def load_newest(self) -> None:
        """Fills the ring from the newest file that is not damaged."""
        ledger = self._ledger
        for path in self._checkpoints.folder.replays():
            ledger.clear()  # a damaged file, or a learner killed while loading, may have left rows
            try:
                saved = load_replay(path, ledger, self._run.env, self._run.replay)
            except DamagedError as error:
                self._checkpoints.skip_damaged(path, error)
                continue
            if ledger.transitions < saved * 0.9:
                self._supervisor.say(
                    f"This replay buffer keeps only the newest of the {saved:,} saved transitions."
                )
            return
        ledger.clear()
        self._supervisor.warn("There is no saved replay, so learning waits for new transitions.")

    def _write(self, path: Path) -> None:
        began_s = time.monotonic()
        try:
            save_replay(path, self._ledger, self._run.env, self._run.replay)
        finally:
            wait_s = (time.monotonic() - began_s) / _MAX_TIME_FRACTION
            self._ledger.counters["next_replay_s"] = began_s + wait_s
