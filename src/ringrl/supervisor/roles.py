"""Building a learner, an actor or an evaluator from a run's description."""

import contextlib
import os
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ringrl.accel.apply import accelerate_policy
from ringrl.accel.function import set_enabled
from ringrl.actors.actor import Actor
from ringrl.actors.evaluation import Evaluator, Rivals
from ringrl.actors.opponents import find_opponent
from ringrl.actors.persistent_sink import PersistentSink
from ringrl.actors.playing import policy_seeds, seed_process
from ringrl.actors.remote_sink import RemoteSink
from ringrl.actors.robot import RobotActor
from ringrl.actors.sink import Sink
from ringrl.agents.registry import find_algorithm
from ringrl.core.algorithm import Policy
from ringrl.core.config import RunConfig
from ringrl.core.errors import RefusedError, RingrlError
from ringrl.core.specs import RunSpec, first_difference
from ringrl.core.system.files import HeldPath
from ringrl.core.system.heartbeat import ROBOT_PATIENCE_S
from ringrl.core.system.machine import available_cores
from ringrl.core.system.process_tree import WORKER_VARIABLE
from ringrl.core.user_code import (
    generators,
    library_defaults,
    pickled_arguments,
    script_modules,
    variables,
)
from ringrl.envs.batched import Environments
from ringrl.envs.gym import GymEnvironments
from ringrl.envs.sources import EnvSource
from ringrl.learner.learner import Learner
from ringrl.learner.threads import ThreadTuner
from ringrl.learner.training import Training, make_hindsight, make_trainer
from ringrl.protocol.curve import Caller
from ringrl.protocol.keys import GATEWAY_KEY, Key
from ringrl.protocol.link import ClosedError
from ringrl.protocol.membership import Membership, join
from ringrl.protocol.messages import (
    ACTOR,
    EVALUATOR,
    GATEWAY,
    LEARNER,
    RAY_DRIVER,
    REMOTE_ACTOR,
    ROBOT,
    SAVER,
)
from ringrl.remote.gateway import Gateway
from ringrl.remote.handshake import handshake
from ringrl.storage.run_folder import CONFIG
from ringrl.supervisor.hosts.ray_driver import drive
from ringrl.supervisor.jobs import (
    ActorFacts,
    Job,
    LearnerFacts,
    ProbeActor,
    ProbeLearner,
    ReadScriptState,
    RunRole,
    ScriptFacts,
)
from ringrl.supervisor.plan.probe import probe_actor, probe_learner
from ringrl.supervisor.robot_role import held_robot, making_robot, read_script_state

_CLOSE_PATIENCE_S = 3


def perform(job: Job) -> ActorFacts | LearnerFacts | ScriptFacts | None:
    match job:
        case ProbeActor():
            try:
                with variables.watching() as reads, library_defaults.refusing_late_changes():
                    facts = probe_actor(job)
                read = reads.stored_form(script_modules.users_modules())
                return replace(facts, script_state=facts.script_state | read)
            except RingrlError as error:  # an error here, such as a bad observation, is bad input
                raise RefusedError(str(error)) from None
        case ProbeLearner():
            return probe_learner(job)
        case ReadScriptState(flags):
            return read_script_state(flags)
        case RunRole(address, role) if role == ROBOT:
            with held_robot(address) as (next_job, robot):
                if next_job:
                    _run_role(next_job, robot)
            return None
        case RunRole():
            _run_role(job)
            return None


def make_training(learner: Learner, run: RunSpec, closing: contextlib.ExitStack) -> Training:
    algorithm = find_algorithm(run.config.algo, run.config.set, run.env)
    trainer = make_trainer(algorithm, run.env, run.config)
    tuner, hindsight = make_tuner(run.config), make_hindsight(algorithm, run.config, closing)
    return Training(learner, trainer, algorithm.publish_every, tuner, hindsight)


def make_tuner(config: RunConfig) -> ThreadTuner | None:
    return ThreadTuner(config.threads, available_cores()) if config.tune_threads else None


def make_actor(membership: Membership, gateway: Caller | None = None) -> Actor:
    config = membership.run.config
    count, streams = config.envs_per_actor, config.streams_per_actor
    environments, policy = make_players(membership, count, membership.slot * count)
    if environments.count != streams:
        raise RefusedError(
            f"This actor's environments have {environments.count} agents between them, but the run "
            f"was planned for {streams}. Make the same number in every process."
        )
    sink = RemoteSink(gateway, membership.run) if gateway else Sink(membership, streams)
    return Actor(membership, environments, policy, sink)


def make_evaluator(membership: Membership) -> Evaluator:
    config = membership.run.config
    count = min(config.envs_per_actor, config.eval_episodes)
    environments, policy = make_players(membership, count, config.streams, evaluation=True)
    if config.eval_opponent is None:
        return Evaluator(membership, environments, policy)
    env = membership.run.env
    opponent = find_opponent(config.eval_opponent, env, config.seed)
    champion = find_algorithm(config.algo, config.set, env).make_policy(env, config.seed)
    if config.accelerate:
        accelerate_policy(champion)
    return Evaluator(membership, environments, policy, Rivals(opponent, champion))


def make_players(
    membership: Membership,
    count: int,
    first_index: int,
    *,
    evaluation: bool = False,
    made: Environments | None = None,
) -> tuple[Environments, Policy]:
    run = membership.run
    config = run.config
    seed, process_seed = policy_seeds(config, membership.epoch)
    seed_process(process_seed)
    if (environments := made) is None:
        source = EnvSource(config, evaluation=evaluation)
        _seed_generators(process_seed)  # importing the user's modules may have seeded them
        environments = source.make(count, first_index)
    here = replace(environments.spec, has_action_masks=run.env.has_action_masks)
    if difference := first_difference(here.spaces(), run.env.spaces()):
        raise RefusedError(f"Environment {first_index} has {difference}.")
    environments.match_masks_of(run.env)
    algorithm = find_algorithm(config.algo, config.set, run.env)
    set_enabled(config.accelerate)
    policy = algorithm.make_policy(run.env, seed)
    if config.accelerate:
        accelerate_policy(policy)
    _seed_generators(process_seed + 1)  # constructors and the algorithm's module may seed them too
    advice = "Set it here too, or start the run with --send-env {name}."
    variables.warn_of_differences(config.script_state, advice, only_read=True)
    with contextlib.suppress(OSError):  # another machine has no such file
        script_modules.warn_of_edits(HeldPath(config.run_dir or "", CONFIG).stat().st_mtime)
    return environments, policy


def _seed_generators(seed: int) -> None:
    seed_process(seed)
    generators.reseed_shared(seed)


def _run_role(job: RunRole, robot: GymEnvironments | None = None) -> None:
    """A process that comes with its `robot` has its working folder and its code already."""
    gateway = hello = None
    try:
        if job.role == REMOTE_ACTOR:
            membership, gateway, hello = handshake(job.address, os.environ[WORKER_VARIABLE])
        else:
            membership = join(job.address, LEARNER if job.role == SAVER else job.role, job.slot)
    except ClosedError:
        return  # the run ended first
    if job.role == GATEWAY:
        key = Key.read(HeldPath(membership.run.config.run_dir or "", GATEWAY_KEY))
        Gateway(membership, key, partial(join, job.address, ACTOR, is_remote=True)).run()
        return
    if job.role == SAVER:
        with Learner(membership) as learner:
            # The saver is already saving and about to end.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            learner.end_for_predecessor()
        return
    with contextlib.suppress(OSError):
        os.chdir(membership.run.working_dir)
    variables.receive(membership.run.variables)
    if membership.code_fd is not None and robot is None:
        pickled_arguments.unpack(membership.code_fd)
    if job.role == RAY_DRIVER:
        drive(membership)
    elif job.role == LEARNER:
        with contextlib.ExitStack() as stack, Learner(membership) as learner:
            signal.signal(signal.SIGTERM, lambda *_: learner.retire())
            make_training(learner, membership.run, stack).run()
    elif membership.run.config.real_time and job.role != EVALUATOR:
        sink = PersistentSink(gateway, membership.run, hello) if gateway and hello else None
        _drive_robot(membership, robot, sink or Sink(membership, 1))
    else:
        _play(job.role, membership, gateway)


def _drive_robot(
    membership: Membership, robot: GymEnvironments | None, sink: Sink | PersistentSink
) -> None:
    """The actor makes the robot itself if it joins a run that an earlier robot has left."""
    config = membership.run.config
    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        if robot is None:
            making = making_robot(EnvSource(config), may_restart=config.restart_actor)
            robot = stack.enter_context(making)
        _, policy = make_players(membership, 1, 0, made=robot)
        _run_to_end(RobotActor(membership, robot, policy, sink))


def _play(role: str, membership: Membership, gateway: Caller | None) -> None:
    torch.set_num_threads(1)
    # When a simulator leaks, the kernel should kill an actor, and not the larger learner.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    player = make_evaluator(membership) if role == EVALUATOR else make_actor(membership, gateway)
    _run_to_end(player)


def _run_to_end(player: Actor | Evaluator) -> None:
    try:
        player.run()
    except Exception:
        _close_broken(player)
        raise
    player.close()


def _close_broken(player: Actor | Evaluator) -> None:
    """Closes a failed simulator, which may fail again or hang. Only its first error is reported."""

    def give_up(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, give_up)
    with contextlib.suppress(Exception):
        signal.alarm(int(ROBOT_PATIENCE_S) if isinstance(player, RobotActor) else _CLOSE_PATIENCE_S)
        try:
            player.close()
        finally:
            signal.alarm(0)
