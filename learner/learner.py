"""The learner's side of a run, as one object. Any training loop can be its client:

    with Learner(membership) as learner:
        learner.begin(network, publish_every=16, trainer=trainer)
        for batch in learner.batches():
            ...
            learner.update_priorities(errors)

Actors are served, and checkpoints saved, between batches and in the caller's thread. That is what
keeps a block from being leased again while it is read, with no lock.
"""

import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, SupportsFloat

import numpy as np
import torch

from ringrl.core.algorithm import Stateful
from ringrl.core.batch import Batch
from ringrl.core.errors import RingrlWarning
from ringrl.core.networks import load_weights
from ringrl.core.system import heartbeat
from ringrl.learner.checkpoints import Checkpoints
from ringrl.learner.counters import Counters, Label
from ringrl.learner.feed import make_feed
from ringrl.learner.flow import FlowControl
from ringrl.learner.gpu.streams import streams_of
from ringrl.learner.ledger import Ledger
from ringrl.learner.publisher import Publisher, make_publisher, require_finite_loss
from ringrl.learner.random_state import RandomState
from ringrl.learner.recorder import Recorder
from ringrl.learner.service import ActorService
from ringrl.protocol.adjustments import Adjustments, Call
from ringrl.protocol.link import ClosedError
from ringrl.protocol.membership import Membership
from ringrl.protocol.messages import LiveActors, Notice, Pause, Progress, Saved, SaveNow, Stop
from ringrl.protocol.sockets import LearnerSocket
from ringrl.shm.weights import WeightsReader, WeightsWriter

REPORT_EVERY_S = 0.2
_SERVE_EVERY_S = 0.008
WARM_UP_UPDATES = 5
"""By then an optimizer has its state, an update has been captured, and the heap has settled."""


class Learner:
    def __init__(
        self, membership: Membership, report: Callable[[Any], object] | None = None
    ) -> None:
        """`report` takes the supervisor's messages in a serial run, which has no link."""
        run = membership.run
        config = run.config
        rng = np.random.default_rng([config.seed, membership.epoch])

        self._membership = membership
        self._supervisor = membership.supervisor
        self._report = self._supervisor.send if self._supervisor else report or (lambda _: None)
        self._ledger = ledger = Ledger(membership.ring_fd, run.ring, run.replay.lookahead)
        self._counters = Counters(ledger.counters)
        self._checkpoints = Checkpoints(
            run, ledger, self._counters, self._say, membership.snapshot_fd
        )
        self._checkpoints.restore_ring()
        self._counters.episode_counts = membership.episodes
        self._recorder = Recorder(run, ledger) if config.record else None
        self._streams = streams_of(config.device)
        self._flow = FlowControl(config, ledger.env_steps, ledger.transitions, run.replay.lookahead)
        self._demonstrations = self._checkpoints.open_demonstrations()
        self._feed = make_feed(
            ledger,
            run.env,
            run.replay,
            config.batch_size,
            rng,
            self._streams,
            self._say,
            most_ahead=self._flow.updates_between_serving,  # the ring hardly changes in so few
            demonstrations=self._demonstrations,
        )
        self._is_offline, self._most_updates = bool(config.dataset), config.updates or math.inf
        self._socket = LearnerSocket(
            membership.endpoint, membership.wake_fd, membership.endpoint_fd
        )
        self._actors = ActorService(
            config,
            membership.epoch,
            self._socket,
            ledger,
            self._counters,
            self._flow,
            self._feed.finish_reading,
            self._report,
        )
        self.on_serving: Callable[[], object] = lambda: None
        """Called between batches, and while waiting for one."""
        self._adjustments = membership.adjustments
        self._tune: Callable[[dict[str, Any]], object] = lambda settings: None
        self._on_call: Callable[[Call], object] = lambda call: None
        self._publisher: Publisher | None = None
        self._results_publisher: Publisher | None = None
        self._publish_every = self._published_at_updates = 0
        self._saved_parts: dict[str, Stateful] = {"random state": RandomState(rng, config.device)}
        self._metrics: dict[str, SupportsFloat] = {}
        self._first_update = self._warm_at_updates = 0
        self._next_evaluation_step = self._evaluation_step_after(self.env_steps)
        self._next_report_s = self._idle_s = 0.0
        self._serve_at_updates, self._serve_by_s = 0.0, 0.0
        self._told_to_stop = bool(ledger.counters["is_sealed"])
        self._retiring = self._is_save_wanted = self._has_ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()
        if self._publisher:
            self._publisher.close()
        if self._recorder:
            self._recorder.close()
        if self._supervisor:
            self._supervisor.send(self.progress())
        self._feed.close()
        for ledger in filter(None, (self._ledger, self._demonstrations)):
            ledger.close()

    @property
    def env_steps(self) -> int:
        return self._ledger.env_steps

    @property
    def updates(self) -> int:
        """Batches handed out so far, without those whose updates died with an earlier learner."""
        return self._counters.updates

    @property
    def actors_heard(self) -> int:
        return self._actors.count

    @property
    def working_actors(self) -> int:
        return len(self._actors.limits)

    @property
    def finished(self) -> bool:
        return self._told_to_stop or self._retiring or self._reached() is not None

    def begin(self, network: torch.nn.Module, publish_every: int, /, **saved: Stateful) -> None:
        """Takes the network that actors receive, and what belongs in a checkpoint. Loads the
        latest snapshot or checkpoint into that; with none, the weights that the run has, if any."""
        membership = self._membership
        fd, specs = membership.weights_fd, membership.run.weights
        # Weights that a thread publishes would reach a serial run's actor at no fixed step.
        streams = None if membership.run.config.serial else self._streams
        writer = WeightsWriter(fd, specs)
        self._publisher = self._results_publisher = make_publisher(writer, network, streams)
        if membership.results_fd is not None:
            results = WeightsWriter(membership.results_fd, specs)
            self._results_publisher = Publisher(results, network)
        self._publish_every = publish_every
        self._saved_parts |= saved
        if label := self._checkpoints.carry_on(self._saved_parts):
            self._go_back_to(label)
        else:
            self._checkpoints.inherit(saved)
            reader = WeightsReader(fd, specs)
            if (weights := reader.read_newer()) is not None:
                load_weights(network, weights)
            self._go_back_to(Label(reader.env_steps, reader.updates))
            self._counters.note_new_trainer()
            if not self.updates:  # a new trainer may mark what it has yet to learn with NaN
                self._checkpoints.take_snapshot(self._saved_parts, must_be_finite=False)
        # A predecessor's weights are newer than these, and stay until this learner is working.
        if not writer.version:
            self._publisher.publish(0, *self._label())

    def also_save(self, saved: Mapping[str, Stateful]) -> None:
        """Loads each part's stored state, if there is one, only when its name is new."""
        new = {name: part for name, part in saved.items() if name not in self._saved_parts}
        self._saved_parts |= saved
        if new and self._checkpoints.restore(new) and self.updates > self._first_update + 1:
            warnings.warn(
                f"The stored state of {', '.join(new)} was loaded only now, over what this loop "
                "had done to it. Call learner.checkpoint(...) once, before the first batch.",
                RingrlWarning,
                stacklevel=3,
            )

    def save_soon(self) -> None:
        self._is_save_wanted, self._serve_at_updates = True, 0

    def follow_settings(self, tune: Callable[[dict[str, Any]], object]) -> None:
        """Has `tune` told of the settings that callbacks have changed, now and from now on."""
        self._tune = tune
        if self._adjustments.settings:
            tune(self._adjustments.settings)

    def follow_calls(self, on_call: Callable[[Call], object]) -> None:
        """Gives `on_call` every call that callbacks have made to the environments, in order: the
        earlier ones now, and later ones between batches."""
        self._on_call = on_call
        for call in self._adjustments.calls:
            on_call(call)

    def adjust(self, adjustments: Adjustments) -> None:
        before, self._adjustments = self._adjustments, self._adjustments.merged(adjustments)
        if self._adjustments.settings != before.settings:
            self._tune(self._adjustments.settings)
        for call in adjustments.after(before.version).calls:
            self._on_call(call)

    def batches(self) -> Iterator[Batch]:
        """Yields batches at the configured ratio until the run ends, then saves a checkpoint.
        Each batch is valid until the next one is asked for."""
        while self.updates < self._serve_at_updates or not self.finished:
            if (batch := self.poll()) is not None:
                yield batch
            elif not self.finished:
                began_s = time.monotonic()
                self._socket.wait(REPORT_EVERY_S)
                self._idle_s += 0 if self._actors.is_paused else time.monotonic() - began_s
        self.end()

    def poll(self) -> Batch | None:
        """Serves the actors, then gives a batch if one is due. Never waits for one."""
        heartbeat.beat()
        is_in_burst = self.updates < self._serve_at_updates and time.monotonic() < self._serve_by_s
        if not ((is_in_burst and not self._retiring) or self._serve()):
            return None
        batch = self._feed.next_batch()
        self._flow.count_update()
        self._counters.count_update()
        if self._is_offline:  # schedules, evaluations and curves all go by steps
            self._ledger.set_env_steps(self.updates)
        return batch

    def update_priorities(self, priorities: torch.Tensor) -> None:
        """One for each window of the last batch, such as its absolute TD error."""
        self._feed.take_priorities(priorities)

    def set_importance_exponent(self, beta: float) -> None:
        self._feed.set_importance_exponent(beta)

    def publish(self) -> None:
        """Gives the evaluator and the supervisor the network's present weights. The actors get
        them too, except in a serial run, which neither evaluating nor saving may change."""
        if self._results_publisher is None:
            raise RuntimeError("call begin(network) first")
        self._results_publisher.publish(self._metrics.get("loss", 0), *self._label())
        if self._results_publisher is self._publisher:
            self._published_at_updates = self.updates

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """The latest value of each goes into the next report."""
        self._metrics.update(metrics)

    def retire(self) -> None:
        """Ends the batches, but not the run: a successor carries on. Safe in a signal handler."""
        self._retiring = True

    def end(self) -> None:
        """Saves the last checkpoint."""
        self._serve_at_updates = 0
        if self._has_ended:
            return
        self._feed.settle()
        if self._retiring and not self._told_to_stop:
            self._save(with_replay=False)
            return
        self._told_to_stop = True
        self._actors.seal()
        self._save(with_replay=True)
        self._has_ended = True

    def end_for_predecessor(self) -> None:
        """Instead of `begin`: saves the last checkpoint from what a dead learner has left."""
        self._saved_parts = {}
        if label := self._checkpoints.carry_on({}):
            self._go_back_to(label)
            self.end()

    def recover(self) -> None:
        """After an exception, such as KeyboardInterrupt, that may have come in mid-change."""
        self._ledger.rebuild()
        if self._recorder:
            self._recorder.drop_unfinished()

    def progress(self) -> Progress:
        return Progress(
            is_serving=True,
            env_steps=self.env_steps,
            updates=self.updates,
            idle_s=self._idle_s,
            serving_s=self._actors.busy_s,
            transitions=self._ledger.transitions,
            bytes_used=self._ledger.bytes_used(),
            out_of_blocks=self._ledger.out_of_blocks,
            dropped_messages=self._socket.dropped,
            metrics={name: float(value) for name, value in self._metrics.items()},
            reached=self._reached(),
            checkpoints=self._checkpoints.saved,
            checkpoint_failure=self._checkpoints.failure,
            is_last=self._has_ended,
        )

    def _label(self) -> Label:
        return self._counters.label(self.env_steps)

    def _go_back_to(self, label: Label) -> None:
        self._counters.go_back_to(label)
        self._first_update = self._published_at_updates = self.updates
        self._warm_at_updates = self.updates + WARM_UP_UPDATES
        if self._is_offline:
            self._ledger.set_env_steps(self.updates)

    def _save(self, *, with_replay: bool) -> None:
        self._is_save_wanted = False
        if self._publisher:
            self.publish()
        saved_before = self._checkpoints.saved
        self._checkpoints.save(self._saved_parts, with_replay=with_replay)
        if self._checkpoints.saved > saved_before:
            self._report(self.progress())  # first, since it has the policy saved too
            self._report(Saved(self.env_steps, self.updates))

    def _report_if_due(self) -> None:
        """The supervisor starts an evaluation when a report passes its step. So that report goes
        at once, and only after the weights of that step."""
        if self._supervisor is None:
            return
        if self.env_steps >= self._next_evaluation_step and self.updates:
            self._next_evaluation_step = self._evaluation_step_after(self.env_steps)
            self.publish()
            self._supervisor.send(self.progress())
        elif (now_s := time.monotonic()) >= self._next_report_s:
            self._supervisor.send(self.progress(), wait=False)
            self._next_report_s = now_s + REPORT_EVERY_S

    def _evaluation_step_after(self, env_steps: int) -> float:
        every = self._membership.run.config.eval_every
        return (env_steps // every + 1) * every if every else math.inf

    def _serve(self) -> bool:
        """Does all that lies between two updates, and says whether a batch is due."""
        self._serve_at_updates = 0
        self._hear_supervisor()
        if self._told_to_stop:
            return False
        self._actors.serve()
        self._report_if_due()
        if self._is_save_wanted or self._checkpoints.is_due():
            self._save(with_replay=self._is_save_wanted or self._checkpoints.is_replay_due())
        elif self._checkpoints.is_snapshot_due():
            require_finite_loss(self._metrics.get("loss", 0), self.updates)
            self._checkpoints.take_snapshot(self._saved_parts)
        if self.updates >= self._published_at_updates + self._publish_every:
            self._publish_soon()
        if self.finished or self._actors.is_paused or not self._is_batch_due():
            return False
        if self.updates == self._warm_at_updates:
            heartbeat.reach(heartbeat.Stage.WARM)
        if self._supervisor and not self._is_save_wanted:
            self._begin_burst()
        return True

    def _begin_burst(self) -> None:
        """Quick updates follow each other with no look at anything else, for as long as nothing
        else can be due. An update cools the caches, so even a look that finds nothing is costly."""
        owed = math.inf if self._is_offline else self._flow.updates_owed(self.env_steps)
        unserved = max(self._flow.updates_between_serving, self._updates_while_all_sleep())
        last = self.updates + min(owed, unserved)
        events = self._published_at_updates + self._publish_every, self._warm_at_updates
        coming = (at for at in events if at > self.updates)
        self._serve_at_updates = min(last, self._most_updates, *coming)
        self._serve_by_s = time.monotonic() + _SERVE_EVERY_S

    def _publish_soon(self) -> None:
        assert self._publisher is not None
        # Where every actor sleeps until after the next weights are due, none would see these.
        if self._updates_while_all_sleep() > self._publish_every or self._publisher.publish_soon(
            self._metrics.get("loss", 0), *self._label()
        ):
            self._published_at_updates = self.updates

    def _updates_while_all_sleep(self) -> float:
        return 0 if self.working_actors else self._flow.updates_until_grant(self.env_steps)

    def _is_batch_due(self) -> bool:
        return self._is_offline or (
            self._ledger.can_sample and self._flow.may_update(self.env_steps)
        )

    def _reached(self) -> str | None:
        if self.updates >= self._most_updates:
            return "updates"
        if not self._flow.has_all_steps(self._ledger.env_steps):
            return None
        return "steps" if self._told_to_stop or not self._is_batch_due() else None

    def _say(self, text: str) -> None:
        is_warning = text.startswith(("Warning: ", "Cannot "))
        self._report(Notice(text.removeprefix("Warning: "), is_warning))

    def _hear_supervisor(self) -> None:
        if self._supervisor is None:
            return
        self.on_serving()
        while not self._told_to_stop and self._supervisor.readable():
            try:
                message = self._supervisor.receive(LiveActors, Adjustments, Pause, SaveNow, Stop)
            except ClosedError:
                message = Stop()
            match message:
                case LiveActors():
                    self._actors.follow(message)
                case Adjustments():
                    self.adjust(message)
                case Pause(is_paused):
                    self._actors.is_paused = is_paused
                case SaveNow():
                    self.save_soon()
                case _:
                    self._told_to_stop = True
