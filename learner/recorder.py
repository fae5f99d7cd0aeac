"""`--record`: every block is appended to one file, just before the block closes."""

import contextlib
import os
import shutil
import warnings

import numpy as np

from ringrl.core.errors import RingrlError, RingrlWarning
from ringrl.core.specs import RunSpec
from ringrl.core.system.files import HeldPath, drafting, writing
from ringrl.learner.ledger import Ledger
from ringrl.shm.layout import LEASED
from ringrl.storage.damage import DamagedError, reading, set_aside, unused_name
from ringrl.storage.replay_file import RECORDING, ReplayReader, ReplayWriter

_NO_PRIORITIES = np.zeros(0, np.float32)


class Recorder:
    def __init__(self, run: RunSpec, ledger: Ledger) -> None:
        assert run.config.run_dir is not None
        self._run, self._ledger = run, ledger
        self._path = HeldPath(run.config.run_dir, RECORDING)
        if self._path.exists():
            self._set_aside_if_damaged()
        if not self._path.exists():
            with drafting(self._path) as draft, draft.open("wb") as file:
                ReplayWriter(file, run.env, run.replay)
        with writing(self._path):
            self._file = self._path.open("ab")
        self._writer = ReplayWriter(self._file, run.env, run.replay)
        self.drop_unfinished()
        ledger.before_closing = self._record

    def drop_unfinished(self) -> None:
        """Truncates what a killed learner left at the end of the file: half a chunk, or the chunk
        of a block that was never closed. That block is recorded again when it closes."""
        self._file.flush()
        reader = self._read()
        counters, chunks, end = self._ledger.counters, reader.chunks, reader.end
        if not counters["first_recorded_stream"]:
            counters["first_recorded_stream"] = max((c.stream for c in chunks), default=0) + 1
            # The tail predates this start, so it may be damage and not a torn write.
            if end < reader.size:
                self._keep_tail(end)
        entries = self._ledger.entries
        for block in np.flatnonzero((entries["state"] == LEASED) & (entries["rows"] > 0)).tolist():
            if chunks and (chunks[-1].stream, chunks[-1].serial) == self._name_of(block):
                end = chunks[-1].offset
        os.ftruncate(self._file.fileno(), end)

    def close(self) -> None:
        with contextlib.suppress(OSError), self._file:  # `_record` has reported a full disk
            os.fsync(self._file.fileno())

    def _read(self) -> ReplayReader:
        with reading(self._path), self._path.open("rb") as file:
            return ReplayReader(file, is_recording=True)

    def _set_aside_if_damaged(self) -> None:
        try:
            self._read()
        except DamagedError as error:
            aside = set_aside(self._path)
            text = f"{error} It is set aside as {aside.name}, and the recording begins again."
            warnings.warn(text, RingrlWarning, stacklevel=1)

    def _keep_tail(self, offset: int) -> None:
        aside = unused_name(self._path.with_name(f"damaged-end-of-{RECORDING}"))
        with drafting(aside) as draft, self._path.open("rb") as file, draft.open("wb") as copy:
            file.seek(offset)
            shutil.copyfileobj(file, copy)

    def _name_of(self, block: int) -> tuple[int, int]:
        entry = self._ledger.entries[block]
        stream = entry["owner"] * self._run.config.streams_per_actor + entry["stream"]
        return int(self._ledger.counters["first_recorded_stream"] + stream), int(entry["serial"])

    def _record(self, block: int) -> None:
        words, rows = self._ledger.blocks[block], int(self._ledger.entries[block]["rows"])
        table_rows = self._run.ring.rows_per_block
        try:
            self._writer.add(*self._name_of(block), words, table_rows, rows, _NO_PRIORITIES)
            self._file.flush()
        except OSError as error:
            raise RingrlError(
                f"Cannot write {self._path}: {error.strerror}. Make room, or resume the run with "
                "--no-record."
            ) from None
