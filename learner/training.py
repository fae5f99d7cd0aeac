"""ringrl's own training loop: an algorithm's trainer as a client of the Learner."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from ringrl.accel.apply import accelerate
from ringrl.accel.function import set_enabled
from ringrl.agents.agent import Agent
from ringrl.agents.parts.hindsight import Hindsight
from ringrl.core.algorithm import Algorithm, ImportanceScheduled, Scheduled, Trainer, Tunable
from ringrl.core.batch import Batch
from ringrl.core.config import RunConfig
from ringrl.core.specs import EnvSpec
from ringrl.core.system import libc
from ringrl.envs.goals import GoalRules, in_this_process
from ringrl.envs.sources import EnvSource
from ringrl.learner.learner import Learner
from ringrl.learner.threads import ThreadTuner
from ringrl.protocol.adjustments import Call


def make_trainer(algorithm: Algorithm, env: EnvSpec, config: RunConfig) -> Trainer:
    """Sets this process up for fast updates, and builds the trainer from the run's seed."""
    libc.keep_freed_memory()
    # A dead unit's Adam moments decay into denormals, which processors handle slowly.
    torch.set_flush_denormal(True)
    torch.set_num_threads(config.threads)
    torch.manual_seed(config.seed)
    device = torch.device(config.device)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        torch.backends.cudnn.benchmark = not config.serial  # Its choice depends on timings.
        torch.backends.cudnn.deterministic = config.serial
    dtype = torch.bfloat16 if config.precision == "bf16" else torch.float32
    set_enabled(config.accelerate)
    trainer = algorithm.make_trainer(env, device, dtype)
    if config.accelerate:
        accelerate(trainer)
    return trainer


def make_hindsight(algorithm: Algorithm, config: RunConfig, closing: ExitStack) -> Hindsight | None:
    """Builds the transform that relabels each batch's goals, if the agent uses hindsight replay.

    Only an environment knows what another goal would have paid, so this makes one for `closing`."""
    if not isinstance(algorithm, Agent) or algorithm.her == "none":
        return None
    index = config.streams + config.envs_per_actor
    environments = in_this_process(EnvSource(config).make(1, index), index)
    closing.callback(environments.close)
    return Hindsight(algorithm, GoalRules(environments))


class Training:
    def __init__(
        self,
        learner: Learner,
        trainer: Trainer,
        publish_every: int,
        tuner: ThreadTuner | None,
        hindsight: Hindsight | None = None,
    ) -> None:
        self._learner, self._trainer, self._hindsight = learner, trainer, hindsight
        self._scheduled = trainer if isinstance(trainer, Scheduled) else None
        self._with_importance = trainer if isinstance(trainer, ImportanceScheduled) else None
        self._scheduled_step = -1
        self.tuner = tuner
        learner.begin(trainer.acting_network, publish_every, trainer=trainer)
        learner.follow_settings(self.tune)
        learner.follow_calls(self._call_goal_rules)
        self._follow_schedules()

    def run(self) -> None:
        for batch in self._learner.batches():
            self.learn(batch)

    def step(self) -> None:
        """Makes one update if one is due, and never waits."""
        if (batch := self._learner.poll()) is not None:
            self.learn(batch)

    def tune(self, settings: Mapping[str, Any]) -> None:
        """Applies the settings that a callback has changed."""
        if isinstance(self._trainer, Tunable):
            self._trainer.tune(**settings)
            self._follow_schedules()

    def learn(self, batch: Batch) -> None:
        if self._learner.env_steps != self._scheduled_step:
            self._follow_schedules()
        if self._hindsight:
            batch = self._hindsight(batch)
        if self.tuner is None:
            priorities, metrics = self._trainer.update(batch)
        else:
            threads = self.tuner.threads(self._learner.working_actors)
            if threads != torch.get_num_threads():
                torch.set_num_threads(threads)
            began_s = time.perf_counter()
            priorities, metrics = self._trainer.update(batch)
            self.tuner.record(time.perf_counter() - began_s)
        if priorities is not None:
            self._learner.update_priorities(priorities)
        self._learner.log(metrics)

    def _call_goal_rules(self, call: Call) -> None:
        if self._hindsight:
            call.apply(self._hindsight.rules.call)

    def _follow_schedules(self) -> None:
        self._scheduled_step = self._learner.env_steps
        if self._scheduled is not None:
            self._scheduled.set_progress(self._scheduled_step)
        trainer = self._with_importance
        if trainer is not None and (beta := trainer.importance_exponent) is not None:
            self._learner.set_importance_exponent(beta)
