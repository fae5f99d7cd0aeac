"""The learner's side of a run, as one object. Any training loop can be its client:

    with Learner(membership) as learner:
        learner.publish(network)
        for batch in learner.batches():
            ...
            learner.update_priorities(errors)
            learner.publish(network)

Actors are served between batches, in the caller's thread. That is what keeps a block from being
leased again while it is read, with no lock.
"""

import time
from collections.abc import Iterator, Mapping
from typing import Self, SupportsFloat

import numpy as np
import torch

from ringrl.algorithm import weights_of
from ringrl.batch import Batch
from ringrl.learner.flow import FlowControl
from ringrl.learner.ledger import Ledger
from ringrl.learner.sampler import Sample, Sampler
from ringrl.learner.service import ActorService
from ringrl.learner.staging import Staging
from ringrl.protocol.link import ClosedError
from ringrl.protocol.membership import Membership
from ringrl.protocol.messages import Progress, Roster, Stop
from ringrl.protocol.sockets import LearnerSocket
from ringrl.shm.weights import WeightsWriter

REPORT_EVERY_S = 0.2


class Learner:
    def __init__(self, membership: Membership) -> None:
        run = membership.run
        config = run.config
        rng = np.random.default_rng([config.seed, membership.epoch])
        sample = Sample(run.env, run.replay, config.batch_size)

        self._supervisor = membership.supervisor
        self._ledger = Ledger(membership.ring_fd, run.ring, run.replay.lookahead)
        self._sampler = Sampler(self._ledger, sample, rng)
        self._staging = Staging(sample, torch.device(config.device))
        self._weights = WeightsWriter(membership.weights_fd, run.weights)
        self._flow = FlowControl(config, self._ledger.env_steps)
        self._socket = LearnerSocket(membership.endpoint, membership.wake_fd)
        self._actors = ActorService(
            config, membership.epoch, self._socket, self._ledger, self._flow
        )
        self._metrics: dict[str, SupportsFloat] = {}
        self._told_to_stop = False
        self._next_report_s = 0.0
        self.updates = 0
        """Batches handed out so far."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()
        if self._supervisor:
            self._supervisor.send(self.progress())

    @property
    def env_steps(self) -> int:
        return self._ledger.env_steps

    @property
    def finished(self) -> bool:
        return self._told_to_stop or self._reached() is not None

    def batches(self) -> Iterator[Batch]:
        """Yields batches at the configured ratio until the run ends. Each is valid until the
        next one is asked for."""
        while not self.finished:
            if (batch := self.poll()) is not None:
                yield batch
            elif not self.finished:
                self._socket.wait(REPORT_EVERY_S)

    def poll(self) -> Batch | None:
        """Serves the actors, then gives a batch if one is due. Never waits."""
        if not self._weights.version:
            raise RuntimeError("call publish(network) first: actors cannot start without weights")
        self._talk_to_supervisor()
        self._actors.serve()
        if self.finished or not self._is_batch_due():
            return None
        self._sampler.draw()
        self._staging.upload()
        self._flow.count_update()
        self.updates += 1
        return self._staging.batch

    def update_priorities(self, priorities: torch.Tensor) -> None:
        """One for each window of the last batch, such as its absolute TD error."""
        self._sampler.update_priorities(priorities.detach().float().cpu().numpy())

    def publish(self, network: torch.nn.Module) -> None:
        self._weights.publish(weights_of(network), self.env_steps)

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """The latest value of each goes into the next report."""
        self._metrics.update(metrics)

    def progress(self) -> Progress:
        return Progress(
            env_steps=self.env_steps,
            updates=self.updates,
            episodes=self._actors.episodes,
            mean_return=self._actors.mean_return,
            transitions=self._ledger.transitions,
            bytes_used=self._ledger.bytes_used(),
            out_of_blocks=self._ledger.out_of_blocks,
            dropped_messages=self._socket.dropped,
            metrics={name: float(value) for name, value in self._metrics.items()},
            reached=self._reached(),
        )

    def _is_batch_due(self) -> bool:
        return self._ledger.transitions > 0 and self._flow.may_update(self.env_steps)

    def _reached(self) -> str | None:
        if self._actors.reached_return:
            return "stop_return"
        if self._flow.has_all_steps(self.env_steps) and not self._is_batch_due():
            return "steps"
        return None

    def _talk_to_supervisor(self) -> None:
        if self._supervisor is None:
            return
        while not self._told_to_stop and self._supervisor.readable():
            try:
                message = self._supervisor.receive(Roster, Stop)
            except ClosedError:
                message = Stop()
            if isinstance(message, Roster):
                self._actors.follow(message)
            else:
                self._told_to_stop = True
        if (now_s := time.monotonic()) >= self._next_report_s:
            self._supervisor.send(self.progress(), wait=False)
            self._next_report_s = now_s + REPORT_EVERY_S
