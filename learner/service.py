"""Serving the actors: taking their commits, and granting them leases and step limits."""

import time
from collections.abc import Callable
from dataclasses import replace

from ringrl.core.config import RunConfig
from ringrl.core.specs import BlockRows
from ringrl.learner.counters import Counters
from ringrl.learner.flow import FlowControl
from ringrl.learner.ledger import Ledger
from ringrl.protocol.actor_report import ActorReport
from ringrl.protocol.episodes import Episodes
from ringrl.protocol.messages import Commit, Grant, LiveActors
from ringrl.protocol.sockets import LearnerSocket
from ringrl.protocol.wire import batches, pack_table, unpack_table
from ringrl.shm.layout import LEASES_PER_STREAM

_NO_LIMIT_STEPS = 1 << 40
_MOST_REPORTS = 1024  # They must fit in one message.


class ActorService:
    def __init__(
        self,
        config: RunConfig,
        epoch: int,
        socket: LearnerSocket,
        ledger: Ledger,
        counters: Counters,
        flow: FlowControl,
        finish_reading: Callable[[], None] = lambda: None,
        report: Callable[[Episodes], object] = lambda episodes: None,
    ) -> None:
        self._config = config
        self._epoch = epoch
        self._socket = socket
        self._ledger = ledger
        self._counters = counters
        self._flow = flow
        self._finish_reading = finish_reading
        self._report = report
        self._live_actors = LiveActors([], 0)
        self._addresses: dict[int, bytes] = {}
        self._committed_steps: dict[int, int] = {}
        self._unanswered: dict[int, int] = {}
        """The committed steps of each actor that has committed since its last grant."""
        self.limits: dict[int, int] = {}
        """The step limit of each actor that, as far as the learner knows, has not reached it."""
        self.reports: dict[int, ActorReport] = {}
        """The latest report of each actor that sends any."""
        self.busy_s = 0.0
        """The CPU time spent serving. Wall time would include actors that take over this core."""

    @property
    def count(self) -> int:
        """The number of live actors that have committed to this learner."""
        return len(self._addresses)

    def follow(self, live_actors: LiveActors) -> None:
        self._take_commits()  # a dead actor's last commits still count
        self._live_actors = live_actors
        for epoch in filter(live_actors.confirms_death, self._ledger.owners()):
            self._ledger.cut(epoch)
            self._addresses.pop(epoch, None)
            self._committed_steps.pop(epoch, None)
            self._unanswered.pop(epoch, None)
            self.limits.pop(epoch, None)
            self._counters.episode_counts.by_actor.pop(epoch, None)

    def serve(self, *, is_paused: bool = False) -> None:
        began_s = time.thread_time()
        self._take_commits()
        env_steps = self._ledger.env_steps
        self._flow.follow(env_steps, self._ledger.transitions)
        # With no complete window the learner cannot reduce its backlog, so the actors must go on.
        is_wanted = self._flow.may_grant(env_steps) or not self._ledger.can_sample
        is_held = is_paused or self._flow.has_all_steps(env_steps)
        if self._config.real_time:  # Holding a robot's grant back would only lose its steps.
            is_wanted, is_held = True, False
        if self._unanswered and is_wanted and not is_held:
            self._grant(env_steps)
        self.busy_s += time.thread_time() - began_s

    def _take_commits(self) -> None:
        for address, commit in self._socket.receive():
            if not self._live_actors.confirms_death(commit.actor_epoch):
                self._take(address, commit)

    def _take(self, address: bytes, commit: Commit) -> None:
        before = self._ledger.env_steps
        self._ledger.commit(commit.actor_epoch, unpack_table(commit.blocks, BlockRows))
        if self._config.action_repeat > 1:
            self._count_repeats(commit, self._ledger.env_steps - before)
        self._addresses[commit.actor_epoch] = address
        self._unanswered[commit.actor_epoch] = commit.steps
        if commit.steps >= self.limits.get(commit.actor_epoch, 0):
            self.limits.pop(commit.actor_epoch, None)
        if commit.report:
            self.reports[commit.report.actor] = replace(commit.report, epoch=commit.actor_epoch)
            if len(self.reports) > _MOST_REPORTS:
                del self.reports[min(self.reports)]
        if commit.episodes:
            self._pass_on_episodes(commit)

    def _count_repeats(self, commit: Commit, new_transitions: int) -> None:
        """The ledger counts a step for each transition. This adds the steps that repeated one."""
        # A restarted learner never saw an actor's previous commit, and assumes whole repeats.
        assumed = max(commit.steps - new_transitions * self._config.action_repeat, 0)
        earlier = self._committed_steps.get(commit.actor_epoch, assumed)
        self._committed_steps[commit.actor_epoch] = commit.steps
        repeats = commit.steps - earlier - new_transitions
        self._ledger.set_env_steps(self._ledger.env_steps + repeats)
        self._flow.ignore_steps(repeats)

    def _pass_on_episodes(self, commit: Commit) -> None:
        counts, epoch = self._counters.episode_counts, commit.actor_epoch
        known = counts.by_actor.setdefault(epoch, commit.earlier_episodes)
        for records in batches(commit.episodes[known - commit.earlier_episodes :]):
            self._report(Episodes(epoch, self._ledger.env_steps - commit.steps, records))
            counts.add(epoch, records)

    def _grant(self, env_steps: int) -> None:
        self._finish_reading()  # a lease may evict the block that a GPU is decoding
        quota = self._flow.quota(env_steps, len(self._addresses))
        quota = _NO_LIMIT_STEPS if self._config.real_time else quota
        blocks = LEASES_PER_STREAM * self._config.streams_per_actor
        for epoch, steps in self._unanswered.items():
            leases = pack_table(self._ledger.lease_up_to(epoch, blocks))
            episodes = self._counters.episode_counts.by_actor.get(epoch, 0)
            limit, commit_at = self._flow.limits(steps, quota)
            grant = Grant(self._epoch, epoch, limit, leases, env_steps, episodes, commit_at)
            self.limits[epoch] = grant.limit
            self._socket.send(self._addresses[epoch], grant)
        self._unanswered.clear()
