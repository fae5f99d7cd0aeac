"""A ring that holds one whole data set: the demonstrations, or the data of an offline run."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

from ringrl.core.batch import Batch
from ringrl.core.errors import RefusedError
from ringrl.core.specs import EnvSpec, ReplaySpec, RingShape
from ringrl.learner.data_source import DataSource, SourceContext
from ringrl.learner.ledger import Ledger
from ringrl.learner.replay_store import Loader
from ringrl.shm.layout import LEASES_PER_STREAM, WORD_BYTES, RingLayout, record_dtype
from ringrl.shm.memory import PAGE_BYTES, reserve, round_up
from ringrl.storage.datasets.reading import read_rows

_USUAL_ROWS, _USUAL_BYTES = 2048, 256 << 10
_SPARE_BLOCKS = LEASES_PER_STREAM + 1


class FixedData(DataSource):
    """The data source of an offline run. A batch is always due. Each update counts as a step,
    since schedules, evaluations and curves all go by steps."""

    def next_batch(self) -> Batch:
        batch = self.feed.next_batch()
        self._counters.count_update()
        self.sync_steps()
        return batch

    def sync_steps(self) -> None:
        self.ledger.set_env_steps(self._counters.updates)

    def _fill_ring(self, context: SourceContext) -> None:
        run = self._run
        fill(self.ledger, Path(run.config.dataset or ""), run.env, run.replay)


def ring_for(path: Path, env: EnvSpec, replay: ReplaySpec) -> tuple[RingShape, int]:
    """Returns the shape of a ring that holds the whole data set, and its number of transitions.
    Both are found by writing the data through a ring of a few blocks."""
    raw, least_rows = record_dtype(env, replay).itemsize, 8 * replay.window
    rows = max(_USUAL_ROWS, least_rows)
    data_bytes = min(rows * raw, _USUAL_BYTES + least_rows * raw)
    shape = RingShape(
        blocks=_SPARE_BLOCKS,
        block_bytes=round_up(rows * WORD_BYTES + data_bytes, PAGE_BYTES),
        rows_per_block=rows,
    )
    filled: list[int] = []
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, fd := reserve("ringrl-trial", RingLayout(shape).total_bytes))
        ledger = stack.enter_context(contextlib.closing(Ledger(fd, shape, replay.lookahead)))
        ledger.before_closing = filled.append
        (loader := Loader(ledger, env, replay)).write_stream(read_rows(path, env))
    if not loader.transitions:
        raise RefusedError(f"{path} holds no transition.")
    return replace(shape, blocks=len(filled) + _SPARE_BLOCKS), loader.transitions


def fill(ledger: Ledger, path: Path, env: EnvSpec, replay: ReplaySpec) -> None:
    ledger.clear()  # a learner that was killed while loading may have left rows
    Loader(ledger, env, replay).write_stream(read_rows(path, env))
    if ledger.out_of_blocks:
        raise RefusedError(f"{path} has grown since the run was planned. Start the run again.")
