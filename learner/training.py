"""ringrl's own training loop: an algorithm's trainer as a client of the Learner."""

import torch

from ringrl import libc
from ringrl.algorithm import Algorithm, Trainer
from ringrl.batch import Batch
from ringrl.config import RunConfig
from ringrl.learner.learner import Learner
from ringrl.specs import EnvSpec


def make_trainer(algorithm: Algorithm, env: EnvSpec, config: RunConfig) -> Trainer:
    """Sets this process up for fast updates, and builds the trainer from the run's seed."""
    libc.keep_freed_memory()
    # A dead unit's Adam moments decay into denormals, which processors handle slowly.
    torch.set_flush_denormal(True)
    torch.set_num_threads(config.threads)
    torch.manual_seed(config.seed)
    dtype = torch.bfloat16 if config.precision == "bf16" else torch.float32
    return algorithm.make_trainer(env, torch.device(config.device), dtype)


class Training:
    def __init__(self, learner: Learner, trainer: Trainer, publish_every: int) -> None:
        self._learner = learner
        self._trainer = trainer
        self._publish_every = publish_every
        self.publish()

    def run(self) -> None:
        for batch in self._learner.batches():
            self._learn(batch)
        self.publish()

    def step(self) -> None:
        """One update, if one is due. Never waits."""
        if (batch := self._learner.poll()) is not None:
            self._learn(batch)

    def publish(self) -> None:
        self._learner.publish(self._trainer.acting_network)

    def _learn(self, batch: Batch) -> None:
        priorities, metrics = self._trainer.update(batch)
        if priorities is not None:
            self._learner.update_priorities(priorities)
        self._learner.log(metrics)
        if self._learner.updates % self._publish_every == 0:
            self.publish()
