"""The data source of an online run: actors write the ring, and flow control paces the updates."""

import time
from dataclasses import replace
from pathlib import Path

from ringrl.core.batch import Batch
from ringrl.learner import fixed_data
from ringrl.learner.data_source import DataSource, SourceContext
from ringrl.learner.flow import FlowControl
from ringrl.learner.interventions import Interventions
from ringrl.learner.ledger import Ledger
from ringrl.learner.recorder import Recorder
from ringrl.learner.replay_checkpoints import ReplayCheckpoints
from ringrl.learner.replay_store import Loader
from ringrl.learner.rollouts import RolloutFlow
from ringrl.learner.service import ActorService
from ringrl.protocol.messages import LiveActors, Progress, Stop
from ringrl.protocol.sockets import LearnerSocket
from ringrl.storage.datasets.reading import read_rows


class LiveData(DataSource):
    def __init__(self, context: SourceContext) -> None:
        membership, ledger, run = context.membership, context.ledger, context.membership.run
        self._replays = ReplayCheckpoints(run, ledger, context.checkpoints, context.supervisor)
        self._demonstrations: Ledger | None = None
        ledger.keeps_overridden = not run.replay.is_on_policy
        super().__init__(context)
        self._recorder = Recorder(run, ledger) if run.config.record else None
        self._flow = (
            RolloutFlow(run.config, run.replay, ledger.env_steps, self._rollouts)
            if self._rollouts
            else FlowControl(run.config, ledger.env_steps, ledger.transitions, run.replay.lookahead)
        )
        self._socket = LearnerSocket(
            membership.endpoint, membership.wake_fd, membership.endpoint_fd
        )
        self._actors = ActorService(
            run.config,
            membership.epoch,
            self._socket,
            ledger,
            context.counters,
            self._flow,
            self.feed.finish_reading,
            context.supervisor.report,
        )
        self._idle_s = 0.0
        self._supervisor = context.supervisor
        # An on-policy agent draws each window once an epoch, whoever chose its actions.
        self._interventions = None if run.replay.is_on_policy else Interventions(ledger, run.replay)
        self._is_mixing = False
        self._follow_interventions()

    @property
    def actors_heard(self) -> int:
        return self._actors.count

    @property
    def working_actors(self) -> int:
        return len(self._actors.limits)

    def next_batch(self) -> Batch:
        batch = self.feed.next_batch()
        self._flow.count_update()
        self._counters.count_update()
        return batch

    def is_batch_due(self) -> bool:
        if self._run.config.real_time and self.has_all_steps():
            return False  # The ratio is only an upper limit, so no backlog is worked off.
        return self.ledger.can_sample and self._flow.may_update(self.ledger.env_steps)

    def has_all_steps(self) -> bool:
        return self._flow.has_all_steps(self.ledger.env_steps)

    def burst_updates(self) -> float:
        if self._rollouts:  # the actors already have their limits for the next rollout
            return self._rollouts.batches_left
        unserved = max(self._updates_between_serving, self.updates_while_actors_sleep())
        return min(self._flow.updates_owed(self.ledger.env_steps), unserved)

    def updates_while_actors_sleep(self) -> float:
        return 0 if self.working_actors else self._flow.updates_until_grant(self.ledger.env_steps)

    def serve(self) -> None:
        self._actors.serve(is_paused=self.is_paused)
        self._follow_interventions()

    def follow(self, live_actors: LiveActors) -> None:
        self._actors.follow(live_actors)
        self._follow_interventions()

    def wait(self, timeout_s: float) -> None:
        began_s = time.monotonic()
        self._socket.wait(timeout_s)
        self._idle_s += 0 if self.is_paused else time.monotonic() - began_s

    def save_replay(self, number: int, *, only_if_due: bool = False) -> None:
        if not only_if_due or self._replays.is_due():
            self._replays.save(number)

    def seal(self) -> None:
        """Also closes every open block, so that the run's last steps become transitions. Actors
        may still append to those blocks, so no learner may serve them afterwards."""
        if self._run.config.real_time:
            self._supervisor.report(Stop())
        super().seal()
        for epoch in self.ledger.owners():
            self.ledger.cut(epoch)

    def recover(self) -> None:
        super().recover()
        if self._recorder:
            self._recorder.drop_unfinished()

    def progress(self) -> Progress:
        return replace(
            super().progress(),
            idle_s=self._idle_s,
            serving_s=self._actors.busy_s,
            dropped_messages=self._socket.dropped,
            actors=list(self._actors.reports.values()),
        )

    def close(self) -> None:
        self._socket.close()
        if self._recorder:
            self._recorder.close()
        super().close()
        if self._demonstrations:
            self._demonstrations.close()

    def _follow_interventions(self) -> None:
        """A run in which no step was ever overridden pays nothing for the index."""
        if self._interventions is None:
            return
        if not self._is_mixing:
            reports = self._actors.reports.values()
            if not (self._interventions.count or any(each.overridden_steps for each in reports)):
                return
            self._is_mixing = True
            self.feed.mix_in(self._interventions)
        self._interventions.refresh()

    def _fill_ring(self, context: SourceContext) -> None:
        run, ledger = self._run, self.ledger
        if context.checkpoints.newest_note:
            self._replays.load_newest()
        elif (prefill := run.config.prefill) is not None:
            ledger.clear()  # a learner that was killed while loading may have left rows
            Loader(ledger, run.env, run.replay).write_stream(read_rows(Path(prefill), run.env))
            context.supervisor.say(
                f"The replay buffer begins with {ledger.transitions:,} transitions from {prefill}."
            )

    def _open_demonstrations(self) -> Ledger | None:
        run = self._run
        if run.demonstrations is None:
            return None
        ledger = Ledger(self.ledger.fd, run.demonstrations, run.replay.lookahead)
        if not ledger.counters["is_restored"]:
            fixed_data.fill(ledger, Path(run.config.demonstrations or ""), run.env, run.replay)
            ledger.counters["is_restored"] = 1
        self._demonstrations = ledger
        return ledger
