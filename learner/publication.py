"""When the learner publishes its weights, and to whom."""

from typing import SupportsFloat

from torch import nn

from ringrl.core.networks import load_weights
from ringrl.learner.counters import Label
from ringrl.learner.gpu.streams import Streams
from ringrl.learner.publisher import Publisher, make_publisher
from ringrl.protocol.membership import Membership
from ringrl.shm.weights import WeightsReader, WeightsWriter


class Publication:
    """Actors get new weights at a fixed interval of updates. The evaluator and the supervisor
    get them on request, as "results". Both use the same shared slots, except in a serial run,
    where evaluating or saving must not change the weights that actors play."""

    def __init__(
        self, membership: Membership, network: nn.Module, every: int, streams: Streams | None
    ) -> None:
        run = membership.run
        self._membership, self._network, self._every = membership, network, every
        self._writer = WeightsWriter(membership.weights_fd, run.weights)
        # Weights that a thread publishes would reach a serial run's actor at no fixed step.
        streams = None if run.config.serial else streams
        self._for_actors = self._for_results = make_publisher(self._writer, network, streams)
        if membership.results_fd is not None:
            results = WeightsWriter(membership.results_fd, run.weights)
            self._for_results = Publisher(results, network)
        self.due_at_updates = 0
        """The update count at which the actors are next owed weights."""

    def load_published(self) -> Label:
        """Loads the weights that the actors have, if any, into the network. They come from
        `--init-from` or from an earlier learner."""
        reader = WeightsReader(self._membership.weights_fd, self._membership.run.weights)
        if (weights := reader.read_newer()) is not None:
            load_weights(self._network, weights)
        return Label(reader.env_steps, reader.updates)

    def start(self, label: Label) -> None:
        self.due_at_updates = label.updates + self._every
        # A predecessor's weights are newer than these, so they stay until this learner has trained.
        if not self._writer.version:
            self._for_actors.publish(0, *label)

    def publish_to_actors(self, loss: SupportsFloat, label: Label, sleep_updates: float) -> None:
        """Publishes without waiting for a GPU. `sleep_updates` is how long every actor will sleep:
        weights that would be replaced before an actor wakes are skipped."""
        if sleep_updates > self._every or self._for_actors.publish_soon(loss, *label):
            self.due_at_updates = label.updates + self._every

    def is_behind(self, updates: int) -> bool:
        """Whether the actors' weights lack some of these updates."""
        return updates > self.due_at_updates - self._every

    def publish_results(self, loss: SupportsFloat, label: Label) -> None:
        self._for_results.publish(loss, *label)
        if self._for_results is self._for_actors:
            self.due_at_updates = label.updates + self._every

    def close(self) -> None:
        self._for_actors.close()
