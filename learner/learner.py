"""The learner's side of a run, as one object. Any training loop can be its client:

    with Learner(membership) as learner:
        learner.begin(network, 16, trainer=trainer)
        for batch in learner.batches():
            ...
            learner.update_priorities(errors)

`Learner` only decides what happens when. A `DataSource` gives the batches, a `Publication` hands
out the weights, `Checkpoints` saves the state, and a `SupervisorClient` carries the messages.

Actors are served, and checkpoints saved, between batches and in the caller's thread. So no block
is leased again while it is being read, and no lock is needed.
"""

import enum
import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self, SupportsFloat

import numpy as np
import torch

from ringrl.core.algorithm import Stateful
from ringrl.core.batch import Batch
from ringrl.core.errors import RingrlWarning
from ringrl.core.spaces import Array
from ringrl.core.system import heartbeat
from ringrl.learner.adjustment_relay import AdjustmentRelay
from ringrl.learner.checkpoints import Checkpoints
from ringrl.learner.counters import Counters, Label
from ringrl.learner.data_source import DataSource, SourceContext
from ringrl.learner.fixed_data import FixedData
from ringrl.learner.ledger import Ledger
from ringrl.learner.live_data import LiveData
from ringrl.learner.publication import Publication
from ringrl.learner.publisher import require_finite_loss
from ringrl.learner.random_state import RandomState
from ringrl.learner.supervisor_client import REPORT_EVERY_S, SupervisorClient
from ringrl.protocol.adjustments import Adjustments, Call
from ringrl.protocol.membership import Membership
from ringrl.protocol.messages import LiveActors, Pause, Progress, Saved, SaveNow

_LONGEST_BURST_S = 0.008
WARM_UP_UPDATES = 5
"""After this many updates the optimizer has its state, the update is captured, and the heap has
stopped growing."""


class _Request(enum.IntEnum):
    SAVE = enum.auto()
    """Save a checkpoint before the next batch."""
    RETIRE = enum.auto()
    """End this learner, but not the run."""
    STOP = enum.auto()
    """End the run."""


class Learner:
    def __init__(
        self, membership: Membership, report: Callable[[Any], object] = lambda message: None
    ) -> None:
        """`report` takes the messages for the supervisor in a serial run, which has no link."""
        run, config = membership.run, membership.run.config
        rng = np.random.default_rng([config.seed, membership.epoch])
        ledger = Ledger(membership.ring_fd, run.ring, run.replay.lookahead)

        self._membership = membership
        self._supervisor = SupervisorClient(membership.supervisor, report)
        self._counters = Counters(ledger.counters)
        self._checkpoints = Checkpoints(
            run, ledger, self._counters, self._supervisor.warn, membership.snapshot_fd
        )
        self._checkpoints.add_parts({"random state": RandomState(rng, config.device)})
        context = SourceContext(
            membership, ledger, self._counters, self._checkpoints, self._supervisor, rng
        )
        self._data: DataSource = FixedData(context) if config.dataset else LiveData(context)
        self._adjustments = AdjustmentRelay(membership.adjustments)
        self._publication: Publication | None = None

        self.on_serving: Callable[[], object] = lambda: None
        """Called between batches, and while waiting for one."""
        self._metrics: dict[str, SupportsFloat] = {}
        self._requests = {_Request.STOP} if ledger.counters["is_sealed"] else set()
        self._first_update = 0
        self._next_evaluation_step = self._evaluation_step_after(self.env_steps)
        self._burst_end_updates, self._burst_end_s = 0.0, 0.0
        self._has_ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._publication:
            self._publication.close()
        progress = self.progress()
        self._data.close()  # a recording is on the disk before the last report says so
        if self._supervisor.is_linked:
            self._supervisor.report(progress)

    @property
    def env_steps(self) -> int:
        return self._data.ledger.env_steps

    @property
    def updates(self) -> int:
        """The batches handed out so far, less those whose updates died with an earlier learner."""
        return self._counters.updates

    @property
    def actors_heard(self) -> int:
        return self._data.actors_heard

    @property
    def working_actors(self) -> int:
        return self._data.working_actors

    @property
    def batch_memory(self) -> Array:
        """The bytes behind every tensor of a batch on the CPU."""
        return self._data.feed.host_memory

    @property
    def finished(self) -> bool:
        is_ending = _Request.STOP in self._requests or _Request.RETIRE in self._requests
        # A robot steps on after the last update, so its rows are taken until it has been stopped.
        awaits_robot = self._membership.run.config.real_time and self._reached() == "updates"
        return is_ending or (self._reached() is not None and not awaits_robot)

    def begin(self, network: torch.nn.Module, publish_every: int, /, **saved: Stateful) -> None:
        """Takes the network that actors receive, and the objects that belong in a checkpoint.
        Restores those from the latest snapshot or checkpoint. If there is neither, the network
        starts from the weights that the actors have, if any."""
        self._publication = Publication(
            self._membership, network, publish_every, self._data.streams
        )
        self._checkpoints.use_network(network)
        self._checkpoints.add_parts(saved)
        if label := self._checkpoints.restore_latest():
            self._rewind(label)
        else:
            self._checkpoints.inherit(saved)
            self._rewind(self._publication.load_published())
            self._counters.note_new_trainer()
            if not self.updates:  # a new trainer may mark what it has yet to learn with NaN
                self._checkpoints.take_snapshot(must_be_finite=False)
        self._publication.start(self._label())

    def also_save(self, saved: Mapping[str, Stateful]) -> None:
        """Adds parts to every checkpoint. A part with a new name first gets its stored state."""
        restored = self._checkpoints.add_parts(saved)
        if restored and self.updates > self._first_update + 1:
            warnings.warn(
                f"The stored state of {', '.join(restored)} was loaded only now, and replaces what "
                "this loop has trained. Call learner.checkpoint(...) once, before the first batch.",
                RingrlWarning,
                stacklevel=3,
            )

    def save_soon(self) -> None:
        """Has a checkpoint saved before the next batch."""
        self._requests.add(_Request.SAVE)

    def retire(self) -> None:
        """Ends the batches, but not the run: a new learner takes over. Safe in a signal handler."""
        self._requests.add(_Request.RETIRE)

    def follow_settings(self, tune: Callable[[dict[str, Any]], object]) -> None:
        """Calls `tune` with the settings that callbacks have changed, now and at each change."""
        self._adjustments.follow_settings(tune)

    def follow_calls(self, on_call: Callable[[Call], object]) -> None:
        """Gives `on_call` every call that callbacks have made to the environments, in order: the
        earlier ones now, and later ones between batches."""
        self._adjustments.follow_calls(on_call)

    def adjust(self, adjustments: Adjustments) -> None:
        self._adjustments.apply(adjustments)

    def batches(self) -> Iterator[Batch]:
        """Yields batches at the configured ratio until the run ends, then saves a checkpoint.
        Each batch is valid until the next one is asked for."""
        while self._is_in_burst() or not self.finished:
            if (batch := self.poll()) is not None:
                yield batch
            elif not self.finished:
                self._data.wait(REPORT_EVERY_S)
        self.end()

    def poll(self) -> Batch | None:
        """Serves the actors, then returns a batch if one is due. Never waits for one."""
        heartbeat.beat()
        return self._data.next_batch() if self._is_in_burst() or self._serve() else None

    def update_priorities(self, priorities: torch.Tensor) -> None:
        """Takes a priority, such as the absolute TD error, for each sample of the last batch."""
        self._data.feed.take_priorities(priorities)

    def set_importance_exponent(self, beta: float) -> None:
        self._data.feed.set_importance_exponent(beta)

    def publish(self) -> None:
        """Gives the evaluator and the supervisor the network's present weights. The actors get
        them too, except in a serial run, which neither evaluating nor saving may change."""
        if self._publication is None:
            raise RuntimeError("call begin(network) first")
        self._publication.publish_results(self._loss(), self._label())

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Puts the latest value of each metric into the next report."""
        self._metrics.update(metrics)

    def end(self) -> None:
        """Saves this learner's last checkpoint. Unless the learner is retiring, the run ends."""
        if self._has_ended:
            return
        self._data.feed.settle()
        if _Request.RETIRE in self._requests and _Request.STOP not in self._requests:
            self._save(save_replay=None)
            return
        self._requests.add(_Request.STOP)
        self._data.seal()
        self._save(self._data.save_replay)
        self._has_ended = True

    def end_for_predecessor(self) -> None:
        """Saves the last checkpoint from a dead learner's snapshot. Call it in place of `begin`."""
        self._checkpoints.parts.clear()  # so that the stored random state is saved as it is
        if label := self._checkpoints.restore_latest():
            self._rewind(label)
            self.end()

    def recover(self) -> None:
        """Repairs a change that an exception, such as KeyboardInterrupt, may have cut short."""
        self._data.recover()

    def progress(self) -> Progress:
        return replace(
            self._data.progress(),
            is_serving=True,
            updates=self.updates,
            metrics={name: float(value) for name, value in self._metrics.items()},
            reached=self._reached(),
            checkpoints=self._checkpoints.saved,
            checkpoint_failure=self._checkpoints.failure,
            is_last=self._has_ended,
        )

    def _serve(self) -> bool:
        """Does all the work between two bursts of updates. Returns whether a batch is due."""
        self._burst_end_updates = 0
        self._take_messages()
        if _Request.STOP in self._requests:
            return False
        publication = self._publication
        assert publication is not None, "call begin(network) first"
        # Actors begin the next rollout as soon as they are served, so its weights go out first.
        if self._data.is_between_rollouts and publication.is_behind(self.updates):
            publication.publish_to_actors(self._loss(), self._label(), 0)
        self._data.serve()
        self._report_if_due()
        self._save_if_due()
        if self.updates >= publication.due_at_updates:
            sleep_updates = self._data.updates_while_actors_sleep()
            publication.publish_to_actors(self._loss(), self._label(), sleep_updates)
        is_done = self.finished or self.updates >= self._last_update()
        if is_done or self._data.is_paused or not self._data.is_batch_due():
            return False
        if self.updates == (warm_at_updates := self._first_update + WARM_UP_UPDATES):
            heartbeat.reach(heartbeat.Stage.WARM)
        if self._supervisor.is_linked:  # a serial run must not depend on the clock
            self._begin_burst(publication.due_at_updates, warm_at_updates, self._last_update())
        return True

    def _begin_burst(self, *stops: float) -> None:
        """Lets fast updates follow each other with no call to `_serve`, up to the next of the
        update counts in `stops`. An update evicts the caches, so even an idle check is costly."""
        coming = (stop for stop in stops if stop > self.updates)
        self._burst_end_updates = min([self.updates + self._data.burst_updates(), *coming])
        self._burst_end_s = time.monotonic() + _LONGEST_BURST_S

    def _is_in_burst(self) -> bool:
        return (
            self._counters.updates < self._burst_end_updates
            and not self._requests
            and time.monotonic() < self._burst_end_s
        )

    def _take_messages(self) -> None:
        self.on_serving()
        if _Request.STOP in self._requests:
            return
        for message in self._supervisor.receive():
            match message:
                case LiveActors():
                    self._data.follow(message)
                case Adjustments():
                    self.adjust(message)
                case Pause(is_paused):
                    self._data.is_paused = is_paused
                case SaveNow():
                    self.save_soon()
                case _:
                    self._requests.add(_Request.STOP)

    def _report_if_due(self) -> None:
        """The supervisor starts an evaluation when a report passes the evaluation's step. So that
        report is sent at once, and only after the weights of that step are published."""
        is_evaluation_due = self.env_steps >= self._next_evaluation_step and self.updates
        if is_evaluation_due and self._supervisor.is_linked:
            self._next_evaluation_step = self._evaluation_step_after(self.env_steps)
            self.publish()
            self._supervisor.report(self.progress())
        else:
            self._supervisor.report_progress_if_due(self.progress)

    def _save_if_due(self) -> None:
        if _Request.SAVE in self._requests:
            self._save(self._data.save_replay)
        elif self._checkpoints.is_due():
            self._save(partial(self._data.save_replay, only_if_due=True))
        elif self._checkpoints.is_snapshot_due():
            require_finite_loss(self._loss(), self.updates)
            self._checkpoints.take_snapshot()

    def _save(self, save_replay: Callable[[int], None] | None) -> None:
        self._requests.discard(_Request.SAVE)
        if self._publication:
            self.publish()
        if self._checkpoints.save(save_replay):
            # Progress makes the supervisor save the policy, which must exist before Saved arrives.
            self._supervisor.report(self.progress())
            self._supervisor.report(Saved(self.env_steps, self.updates))

    def _rewind(self, label: Label) -> None:
        self._counters.go_back_to(label)
        self._data.sync_steps()
        self._first_update = self.updates

    def _reached(self) -> str | None:
        """Returns the stop criterion that the learner has met, by its flag's name."""
        if self.updates >= self._last_update():
            return "updates"
        if not self._data.has_all_steps():
            return None
        return "steps" if _Request.STOP in self._requests or not self._data.is_batch_due() else None

    def _last_update(self) -> float:
        return self._membership.run.config.updates or math.inf

    def _evaluation_step_after(self, env_steps: int) -> float:
        every = self._membership.run.config.eval_every
        return (env_steps // every + 1) * every if every else math.inf

    def _label(self) -> Label:
        return self._counters.label(self.env_steps)

    def _loss(self) -> SupportsFloat:
        return self._metrics.get("loss", 0)
