"""Real runs in which this process is the learner or an actor.

A "bare loop" does the same updates or environment steps with no ring, messages or weight
publishing. A run and its bare loop take turns in one process, so machine noise affects both
equally. Between the run's turns, flow control pauses its other processes.
"""

import contextlib
import copy
import gc
import itertools
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from ringrl.accel.apply import rounds_products
from ringrl.accel.capture import EAGER_CALLS
from ringrl.actors.actor import Actor
from ringrl.actors.playing import Player
from ringrl.agents.registry import find_algorithm
from ringrl.api.hosted_run import HostedRun
from ringrl.bench.timing import calls_per_cpu_s, calls_per_s, cpu_time_s
from ringrl.core.algorithm import Trainer
from ringrl.core.config import merge_flags, parse_flags
from ringrl.core.errors import RingrlError
from ringrl.core.spaces import Array
from ringrl.core.system.process_tree import descendants
from ringrl.envs.batched import Environments
from ringrl.learner.flow import FlowControl
from ringrl.learner.learner import WARM_UP_UPDATES, Learner
from ringrl.learner.training import Training, make_trainer
from ringrl.protocol.membership import Membership, join
from ringrl.protocol.messages import ACTOR, LEARNER
from ringrl.supervisor import roles

_GPU_BURST, _BARE_BATCHES = 64, 32
_WARM_UP_S = 0.05
"""A turn's warm-up is not timed, because it starts with a full backlog and paused actors."""


@contextlib.contextmanager
def joined(flags: Mapping[str, Any], role: str, *, own_actors: bool) -> Iterator[Membership]:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ringrl-bench-"))
        usual = {"learning_starts": 100, "checkpoint_every": "1d"}
        given = merge_flags({}, parse_flags({**usual, **flags, "run_dir": folder, "time": "1d"}))
        run = HostedRun(given, {}, own_loop=role == LEARNER, own_actors=own_actors, quiet=True)
        stack.callback(run.abandon)
        membership = join(run.address, role)
        stack.callback(membership.close)
        gc.freeze()  # a run's own processes also keep torch's objects out of garbage collection
        stack.callback(gc.unfreeze)
        yield membership


class LearnerTurns:
    def __init__(
        self, membership: Membership, learner: Learner, stack: contextlib.ExitStack
    ) -> None:
        run, self._learner = membership.run, learner
        self.config = config = run.config
        algorithm = find_algorithm(config.algo, config.set, run.env)
        self._trainer = make_trainer(algorithm, run.env, config)
        self._make_trainer = partial(make_trainer, algorithm, run.env)
        self._tuner = roles.make_tuner(config)
        self._training = Training(learner, self._trainer, algorithm.publish_every, self._tuner)
        self._batches = learner.batches()
        self.message_fractions: list[float] = []
        """The fraction of this thread's CPU time that went to messages, in each turn."""
        for _ in range(WARM_UP_UPDATES):
            self.update()
        while self._tuner and self._tuner.is_trying:
            self.update()

    @property
    def steps_per_update(self) -> float:
        return self.config.batch_size / self.config.samples_per_insert

    @property
    def precision(self) -> str:
        return "bf16 products" if rounds_products(self._trainer) else self.config.precision

    def wait_for_actors(self, count: int) -> None:
        while self._learner.actors_heard < count:
            self.update()

    def steps_per_s(
        self, time_s: float, threads: int | None = None, *, drain_backlog: bool = False
    ) -> float:
        """Derives the step rate from the update rate, because steps arrive in bursts.
        `drain_backlog` warms up for all of `time_s`, which a slow environment's backlog needs."""
        self._warm_up(time_s if drain_backlog else _WARM_UP_S, threads)
        return calls_per_s(self.update, time_s) * self.steps_per_update

    def env_steps_per_s(self, time_s: float) -> float:
        """Counts the steps themselves, since a rollout's updates depend on its episodes' lengths.
        The time runs from one commit to a later one."""

        def at_next_commit() -> tuple[int, float]:
            steps = self._learner.env_steps
            while self._learner.env_steps == steps:
                self.update()
            return self._learner.env_steps, time.perf_counter()

        self._warm_up(2 * _WARM_UP_S, threads=None)
        first, began_s = at_next_commit()
        calls_per_s(self.update, time_s)
        last, ended_s = at_next_commit()
        return (last - first) / (ended_s - began_s)

    def steps_per_s_over_bursts(self, time_s: float) -> float:
        """Times whole cycles of one burst of actor steps and the updates that it allows.
        A burst slows the learner if they share cores, so a part of a cycle would be biased."""
        actors = self.config.actors
        steps = actors * FlowControl(self.config, 0).quota(0, actors)
        cycle, updates = max(round(steps / self.steps_per_update), 1), 0
        self._warm_up(_WARM_UP_S, threads=None)
        served_s, worked_s = self._learner.progress().serving_s, time.thread_time()
        began_s = time.perf_counter()
        while (elapsed_s := time.perf_counter() - began_s) < time_s or updates % cycle:
            self.update()
            updates += 1
        served_s = self._learner.progress().serving_s - served_s
        self.message_fractions.append(served_s / (time.thread_time() - worked_s))
        return updates * self.steps_per_update / elapsed_s

    def steps_per_cpu_s(self, time_s: float) -> float:
        """Counts the CPU time of this process and of every process below it."""
        self._warm_up(_WARM_UP_S, threads=None)
        pids, steps = [os.getpid(), *descendants(os.getpid())], self._learner.env_steps
        began_s = sum(map(cpu_time_s, pids))
        calls_per_cpu_s(self.update, time_s)
        return (self._learner.env_steps - steps) / (sum(map(cpu_time_s, pids)) - began_s)

    def copy_of_trainer(self, *, accelerate: bool) -> Trainer:
        """Returns a warmed-up copy, which is already compiled if `accelerate` is set."""
        trainer = self._make_trainer(replace(self.config, accelerate=accelerate))
        trainer.load_state_dict(copy.deepcopy(self._trainer.state_dict()))
        for _ in range(WARM_UP_UPDATES):
            trainer.update(self._batch)
        return trainer

    def bare_steps_per_s(
        self, time_s: float, threads: int = 1, trainer: Trainer | None = None
    ) -> float:
        """Times the trainer alone, cycling through stored batches of the run.
        A single batch would be too fast, because the branch predictor learns its zeros."""
        if self.config.device == "cpu":
            memory, earlier = self._learner.batch_memory, itertools.cycle(self._earlier_batches)
            torch.set_num_threads(threads)

            def update() -> None:
                memory[:] = next(earlier)
                (trainer or self._trainer).update(self._batch)

            updates_per_s = calls_per_s(update, time_s)
        else:
            updates_per_s = _GPU_BURST * calls_per_s(self._bare_burst, time_s)
        return updates_per_s * self.steps_per_update

    def update_flop(self) -> int:
        """Counts the FLOP of one eager update's matrix products and convolutions."""
        from torch.utils.flop_counter import FlopCounterMode

        trainer = self._make_trainer(replace(self.config, accelerate=False))
        with FlopCounterMode(display=False) as counter:
            trainer.update(self._batch)
        return int(counter.get_total_flops())

    @cached_property
    def _earlier_batches(self) -> list[Array]:
        kept = []
        for _ in range(_BARE_BATCHES):
            self.update()
            kept.append(self._learner.batch_memory.copy())
        return kept

    def _bare_burst(self) -> None:
        for _ in range(_GPU_BURST):
            self._trainer.update(self._batch)
        torch.cuda.synchronize()

    def _warm_up(self, time_s: float, threads: int | None) -> None:
        self._training.tuner = None if threads else self._tuner
        torch.set_num_threads(threads or self.config.threads)
        calls_per_s(self.update, time_s)

    def update(self) -> None:
        if (batch := next(self._batches, None)) is None:
            raise RingrlError(f"The benchmark's run of {self.config.env} ended too soon.")
        self._training.learn(batch)
        self._batch = batch


@contextlib.contextmanager
def as_learner(**flags: Any) -> Iterator[LearnerTurns]:
    with joined(flags, LEARNER, own_actors=True) as membership, contextlib.ExitStack() as stack:
        yield LearnerTurns(membership, stack.enter_context(Learner(membership)), stack)


class ActorTurns:
    def __init__(self, membership: Membership, actor: Actor, stack: contextlib.ExitStack) -> None:
        torch.set_num_threads(1)
        self.membership = membership
        self._actor = stack.enter_context(contextlib.closing(actor))
        self._stack = stack
        while actor.steps <= membership.run.config.learning_starts:
            self._turn()

    def bare_loop(self) -> "BareLoop":
        run, count = self.membership.run, self.membership.run.config.envs_per_actor
        environments, policy = roles.make_players(self.membership, count, first_index=count)
        self._stack.callback(environments.close)
        return BareLoop(environments, Player(environments, policy, run.replay.history))

    def steps_per_s(self, time_s: float, warm_up_s: float = 0.0) -> float:
        calls_per_s(self._turn, warm_up_s)
        steps, began_s = self._actor.steps, time.perf_counter()
        calls_per_s(self._turn, time_s)
        return (self._actor.steps - steps) / (time.perf_counter() - began_s)

    def _turn(self) -> None:
        if not self._actor.take_turn():
            raise RingrlError("The benchmark's run ended too soon.")


@contextlib.contextmanager
def as_actor(**flags: Any) -> Iterator[ActorTurns]:
    """Joins as an unthrottled actor, while the learner updates constantly on one thread."""
    alone = {"actors": 1, "samples_per_insert": "free", "threads": 1}
    with (
        joined(flags | alone, ACTOR, own_actors=False) as membership,
        contextlib.ExitStack() as stack,
    ):
        yield ActorTurns(membership, roles.make_actor(membership), stack)


class BareLoop:
    """Steps environments with their policy, and stores and sends nothing."""

    def __init__(self, environments: Environments, player: Player) -> None:
        self._environments, self._player = environments, player
        self._rng = np.random.default_rng(0)
        player.reset_all(list(range(environments.envs)))
        self._calls = self._steps = 0
        for _ in range(EAGER_CALLS):  # so that no turn pays for compiling
            self._play()

    def steps_per_s(self, time_s: float) -> float:
        self._calls = self._steps = 0
        return calls_per_s(self._play, time_s) * self._steps / self._calls

    def random_steps_per_s(self, time_s: float) -> float:
        """Times the environments alone, with random actions."""
        return self._environments.count * calls_per_s(self._play_at_random, time_s)

    def _play(self) -> None:
        _, ended = self._player.step(0, evaluation=False)
        self._calls += 1
        self._steps += int(np.count_nonzero(self._environments.acted))
        if ended.any() or self._environments.has_stream_episodes:
            self._player.reset(ended)

    def _play_at_random(self) -> None:
        ended = self._environments.step(self._environments.random_actions(self._rng))
        if ended.any() or self._environments.has_stream_episodes:
            self._player.reset(ended)
