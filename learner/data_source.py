"""The learner's one source of data: live actors (`live_data.py`) or a data set (`fixed_data.py`).

A source fills the ring, draws the batches, and decides when a batch is due. The rest of the
learner does not know which kind it has.
"""

# ruff: noqa: B027 (a source with no actors has nothing to do in several methods)

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from ringrl.core.batch import Batch
from ringrl.learner.checkpoints import Checkpoints
from ringrl.learner.counters import Counters
from ringrl.learner.feed import make_feed
from ringrl.learner.flow import updates_between_serving
from ringrl.learner.gpu.streams import streams_of
from ringrl.learner.ledger import Ledger
from ringrl.learner.rollouts import Rollouts
from ringrl.learner.supervisor_client import SupervisorClient
from ringrl.protocol.membership import Membership
from ringrl.protocol.messages import LiveActors, Progress


@dataclass(frozen=True)
class SourceContext:
    """The parts of the learner that a data source works with."""

    membership: Membership
    ledger: Ledger
    counters: Counters
    checkpoints: Checkpoints
    supervisor: SupervisorClient
    rng: np.random.Generator


class DataSource(ABC):
    """The methods that are not abstract describe a source with no actors."""

    def __init__(self, context: SourceContext) -> None:
        run = self._run = context.membership.run
        self.ledger, self._counters = context.ledger, context.counters
        self.is_paused = False
        """Whether the run waits for its callbacks to catch up."""
        self.streams = streams_of(run.config.device)
        self._updates_between_serving = updates_between_serving(run.config)
        if not self.ledger.counters["is_restored"]:  # a restarted learner finds the ring filled
            self._restore(context)
        self._counters.episode_counts = context.membership.episodes
        windows, self._rollouts = run.replay.batch_windows(run.config.batch_size), None
        if run.replay.is_on_policy:
            epochs = run.config.samples_per_insert
            self._rollouts = Rollouts(self.ledger, windows, epochs, context.rng)
        self.feed = make_feed(
            self.ledger,
            run.env,
            run.replay,
            windows,
            context.rng,
            self.streams,
            context.supervisor.say,
            most_ahead=self._updates_between_serving,  # the ring hardly changes in that time
            demonstrations=self._open_demonstrations(),
            rollouts=self._rollouts,
        )

    @property
    def actors_heard(self) -> int:
        """The number of live actors that have committed to this learner."""
        return 0

    @property
    def working_actors(self) -> int:
        """The number of actors that are stepping, and not waiting for the learner."""
        return 0

    @property
    def is_between_rollouts(self) -> bool:
        return self._rollouts is not None and not self._rollouts.batches_left

    @abstractmethod
    def next_batch(self) -> Batch:
        """Draws a batch, and counts its update."""

    def is_batch_due(self) -> bool:
        return True

    def has_all_steps(self) -> bool:
        """Whether the source has collected the run's `--steps`."""
        return False

    def burst_updates(self) -> float:
        """The number of batches that may be drawn before `serve` must be called again."""
        return self._updates_between_serving

    def updates_while_actors_sleep(self) -> float:
        """The number of updates until an actor next needs weights."""
        return 0

    def sync_steps(self) -> None:
        """Updates the step count, in a source whose steps follow from the update count."""

    def serve(self) -> None:
        """Takes in new transitions."""

    def follow(self, live_actors: LiveActors) -> None:
        """Takes the supervisor's list of the actors that are alive."""

    def wait(self, timeout_s: float) -> None:
        """Waits until a batch may have become due."""
        time.sleep(timeout_s)

    def save_replay(self, number: int, *, only_if_due: bool = False) -> None:
        """Adds the transitions that a resumed run could not read again to checkpoint `number`."""

    def seal(self) -> None:
        """Marks the run as ended, so that no later learner trains on."""
        self.ledger.counters["is_sealed"] = 1

    def recover(self) -> None:
        """Repairs a change that an exception cut short."""
        self.ledger.rebuild()

    def progress(self) -> Progress:
        """Returns a report with the fields that describe the data filled in."""
        return Progress(
            env_steps=self.ledger.env_steps,
            transitions=self.ledger.transitions,
            bytes_used=self.ledger.bytes_used(),
            out_of_blocks=self.ledger.out_of_blocks,
        )

    def close(self) -> None:
        self.feed.close()
        self.ledger.close()

    @abstractmethod
    def _fill_ring(self, context: SourceContext) -> None:
        """Writes the transitions that the run starts or resumes with."""

    def _open_demonstrations(self) -> Ledger | None:
        return None

    def _restore(self, context: SourceContext) -> None:
        ledger, note = self.ledger, context.checkpoints.newest_note
        self._fill_ring(context)
        ledger.set_env_steps(note.env_steps if note else 0)
        if note:
            self._counters.set(note.updates, note.episodes, note.recent_returns)
            context.supervisor.say(
                f"Resumed at step {note.env_steps:,} with {ledger.transitions:,} transitions."
            )
        ledger.counters["is_restored"] = 1
