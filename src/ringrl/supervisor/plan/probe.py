"""Measuring a run before it starts: its spaces, how its frames compress, and its memory."""

import contextlib
import json
import math
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ringrl.accel.apply import accelerate_policy, captured_steps, rounds_products
from ringrl.accel.capture import EAGER_CALLS
from ringrl.accel.compiler.cache import spared_bytes
from ringrl.accel.function import set_enabled
from ringrl.actors.playing import ActionSelector, Decision, seed_process
from ringrl.actors.rehearsal import rehearse_policy
from ringrl.agents.agent import Agent
from ringrl.agents.registry import find_algorithm
from ringrl.core.algorithm import Algorithm, Policy
from ringrl.core.config import NO_ENV, RunConfig
from ringrl.core.errors import RefusedError
from ringrl.core.networks import frozen_parameters, weights_of
from ringrl.core.settings import ATARI_PREFIX, list_settings
from ringrl.core.spaces import pick
from ringrl.core.specs import EnvSpec, ReplaySpec, backlog_rows, specs_of
from ringrl.core.system import libc
from ringrl.core.system.process_memory import can_see_sharing, unshared_tree_bytes
from ringrl.core.user_code import script_modules
from ringrl.envs.atari import AtariSettings
from ringrl.envs.batched import Environments
from ringrl.envs.hosted import HostedEnvironments
from ringrl.envs.running_statistics import StatisticsCheck
from ringrl.envs.shared_simulators import require_independent
from ringrl.envs.sources import EnvSource, require_same_spaces
from ringrl.learner.feed import STAGING_BUFFERS
from ringrl.learner.fixed_data import ring_for
from ringrl.learner.frozen_weights import bytes_beside
from ringrl.learner.gpu import gpu_decoder
from ringrl.learner.gpu.cuda_driver import DriverError
from ringrl.learner.gpu.streams import Streams, streams_of
from ringrl.learner.learner import WARM_UP_UPDATES
from ringrl.learner.sampler import Sample
from ringrl.learner.staging import Staging
from ringrl.learner.training import make_hindsight, make_trainer
from ringrl.shm.layout import WORD_BYTES, as_words, record_dtype
from ringrl.storage.checkpoint_folder import CheckpointFolder
from ringrl.storage.datasets.reading import spec_of_data
from ringrl.storage.model_file import split_state
from ringrl.storage.replay_file import RECORDING, ReplayReader
from ringrl.storage.run_folder import RunFolder
from ringrl.supervisor.jobs import (
    ActorFacts,
    ActorSizing,
    DataSetSize,
    LearnerFacts,
    ProbeActor,
    ProbeLearner,
    RobotFacts,
    RowCosts,
)
from ringrl.supervisor.plan.actor_sizing import leaves_learner_idle, size_actors
from ringrl.supervisor.plan.algorithm_choice import (
    AS_SETTING,
    choose_algorithm,
    follow_width_and_steps,
    preset_of,
)
from ringrl.supervisor.plan.device import choose_device
from ringrl.supervisor.plan.games import choose_opponent
from ringrl.supervisor.plan.guard import Guard
from ringrl.supervisor.plan.ring_sizing import RingSizer
from ringrl.supervisor.plan.row_costs import measure_rows
from ringrl.supervisor.plan.sizes import Raised, raised_sizes
from ringrl.supervisor.plan.width import Width

_PLAY_FOR_S = 1.0
_MOST_WARM_UP_UPDATES = 64


def probe_actor(job: ProbeActor) -> ActorFacts:
    torch.set_num_threads(1)
    seed_process(0)
    set_enabled(job.accelerate)
    if job.robot:
        return _with_data(_probe_for_robot(job, job.robot), job)
    is_played = job.env != NO_ENV or job.dataset is None
    return _with_data(_play(job) if is_played else _probe_without_env(job), job)


def _probe_without_env(job: ProbeActor) -> ActorFacts:
    guard = Guard(job.limits)
    guard.doing = f"Reading --dataset {job.dataset}"
    with guard.watching():
        env = replace(spec_of_data(Path(job.dataset or "")), frame_stack=job.frame_stack or 1)
        env = replace(env, action_repeat=job.action_repeat)
        if (had_masks := _resumed_with_masks(job)) is not None:
            env = replace(env, has_action_masks=had_masks)
        algo, algorithm = choose_algorithm(job, env, guard)
        guard.doing = "The network"
        with guard.counting_parameters():
            network = algorithm.make_policy(env, seed=0).network
    return ActorFacts(
        **_facts_of(job, algo, algorithm, env, network),
        settings=list_settings(algorithm),
        script_state={},
        raised_sizes=guard.raised,
        device=choose_device(job.device),
        sizing=ActorSizing(envs_per_actor=1),
        agents=1,
        rows=RowCosts(raw_bytes=0, typical_bytes=0, rows_per_step=1),
        private_bytes=0,
    )


def _probe_for_robot(job: ProbeActor, robot: RobotFacts) -> ActorFacts:
    """Measures the policy on blank observations. No frame has been seen, so the ring is planned for
    frames that do not compress, as a real camera's do not."""
    before, guard, env = _bytes_before(job.serial), Guard(job.limits), robot.env
    with guard.watching():
        algo, algorithm = choose_algorithm(job, env, guard)
        replay = algorithm.replay_spec(env)
        _require_real_time(algorithm, replay, job)
        row_bytes = record_dtype(env, replay).itemsize
        backlog_bytes = backlog_rows(job.actor_buffer, row_bytes) * (row_bytes + WORD_BYTES)
        guard.doing = "The network"
        with guard.counting_parameters():
            policy = algorithm.make_policy(env, seed=0)
        guard.lift_deadline()
        if job.accelerate:
            accelerate_policy(policy)
        rehearse_policy(policy, env, replay.history)
        libc.return_freed_memory()
        if job.eval_env:
            guard.doing = "Making the validation environment"
            require_same_spaces(EnvSource(job, evaluation=True), env)
    facts = _facts_of(job, algo, algorithm, env, policy.network)
    weights_copy = sum(spec.nbytes for spec in facts["weights"].values())
    return ActorFacts(
        **facts,
        settings=list_settings(algorithm),
        script_state=robot.script_state | script_modules.changed,
        raised_sizes=guard.raised,
        device=choose_device(job.device),
        sizing=ActorSizing(envs_per_actor=1),
        agents=1,
        rows=RowCosts(raw_bytes=row_bytes, typical_bytes=row_bytes, rows_per_step=1.05),
        private_bytes=_own_bytes() - before + robot.private_bytes + weights_copy + backlog_bytes,
    )


def _require_real_time(algorithm: Algorithm, replay: ReplaySpec, job: ProbeActor) -> None:
    if isinstance(algorithm, Agent) and algorithm.her != "none":
        raise RefusedError(
            "--set her cannot go with --real-time: the learner would make and step a second robot, "
            "for its compute_reward. Leave one out."
        )
    if replay.is_on_policy:
        raise RefusedError(
            f"--algo {job.algo} cannot go with --real-time: an on-policy algorithm's actors wait "
            "for each rollout. Pass --algo sac or dqn."
        )


def _facts_of(
    job: ProbeActor, algo: str, algorithm: Algorithm, env: EnvSpec, network: torch.nn.Module
) -> dict[str, Any]:
    return {
        "env": env,
        "algo": algo,
        "preset": preset_of(job, algorithm, env),
        "replay": algorithm.replay_spec(env),
        "defaults": algorithm.run_defaults(env),
        "weights": specs_of(weights_of(network)),
        "network": algorithm.describe_network(env, network),
    }


def _play(job: ProbeActor) -> ActorFacts:
    before = _bytes_before(job.serial)
    guard = Guard(job.limits)
    with guard.watching():
        source = EnvSource(job)
        guard.suspect(_raised_flags(job, source))
        with contextlib.closing(source.make(1)) as environments:
            statistics = StatisticsCheck()
            # A stored run must resume as it was, so running statistics give it only a warning.
            if isinstance(environments, HostedEnvironments) and not job.resume:
                statistics = StatisticsCheck(environments.take_statistics_watch())
            if (had_masks := _resumed_with_masks(job)) is not None:
                environments.match_masks_of(replace(environments.spec, has_action_masks=had_masks))
            begun = environments.reset_all([0])
            env = replace(environments.spec, has_action_masks=environments.gives_action_masks)
            algo, algorithm = choose_algorithm(job, env, guard)
            defaults, replay = algorithm.run_defaults(env), algorithm.replay_spec(env)

            guard.doing = "Stepping the environment"
            # A time limit would make the ring's shape, and so a serial run, depend on the clock.
            patience_s = 0 if job.is_brief else math.inf if job.serial else _PLAY_FOR_S
            stream = int(begun.argmax())
            rows, step_s, rewards = measure_rows(environments, stream, env, replay, patience_s)
            seen = {
                "interventions": environments.was_ever_overridden,
                "gains": min(rewards) >= 0,
                "costs": min(rewards) < 0 and max(rewards) <= 0,
            }
            job = replace(job, observed=tuple(filter(seen.get, seen)))
            _, algorithm = choose_algorithm(job, env, guard)
            replay = algorithm.replay_spec(env)
            vector_envs = environments.envs if environments.is_vector else None
            sizing = size_actors(job, defaults, step_s, vector_envs)
            if not job.serial and leaves_learner_idle(env, replay, step_s / environments.count):
                sizing = replace(sizing, leaves_learner_idle=True)
            count = sizing.envs_per_actor
            streams = count * environments.agents
            width = Width(job, count, environments.agents, step_s * count / environments.envs)
            algorithm, defaults, preset = follow_width_and_steps(width, algorithm, env)
            sizer = RingSizer(rows, replay, (job.max_actors + job.remote_actors) * streams)
            default_capacity = None if job.replay_memory else defaults.replay_capacity
            # Too small a ring is refused here, before the network is built.
            sizer.choose(job.replay_capacity or default_capacity, job.replay_memory)
            # A stream holds its frame stack, as stored and as floats, and the writer's copies.
            stream_bytes, env_bytes = rows.raw_bytes * (6 * replay.history + 3), 0

            guard.doing = "The network"
            libc.return_freed_memory()
            with guard.counting_parameters():
                policy = algorithm.make_policy(env, seed=0)
            guard.doing = "Choosing an action"
            choose = _chooser(policy, environments, env, replay.history, streams)
            # A policy need not use its network in a run's first steps, but does in evaluation.
            choose(0, evaluation=True)
            first_action = choose(0, evaluation=False).actions[: environments.count].copy()
            guard.lift_deadline()
            if job.accelerate:
                accelerate_policy(policy)
                for _ in range(EAGER_CALLS):
                    choose(defaults.steps, evaluation=False)
                libc.return_freed_memory()
            environments.step(first_action)
            with_one = _own_bytes()

            # The first environment also pays for imports, so a second shows the cost of each copy.
            if count > environments.envs:
                guard.doing = "Making a second environment"
                libc.return_freed_memory()  # reusing freed memory would hide the cost
                without = _own_bytes()
                with contextlib.closing(source.make(1, first_index=1)) as second:
                    second.reset_all([1])
                    env_bytes = max(_own_bytes() - without, 0)
                    if second.shared_simulator:
                        require_independent(environments, second, second.shared_simulator)
            guard.doing = "Comparing a used environment with a new one"
            statistics.play_used(environments)
            guard.doing = "Trying the game and its opponent"
            opponent = choose_opponent(job, environments, env, algorithm)
        statistics.play_new(partial(source.make, 1))
        guard.doing = "Making the validation environment"
        source.check_evaluation(env)

    facts = _facts_of(job, algo, algorithm, env, policy.network)
    facts |= {"defaults": defaults, "preset": preset}
    weights_copy = sum(spec.nbytes for spec in facts["weights"].values())
    further = stream_bytes * (streams - 1) + env_bytes * (count - 1)
    return ActorFacts(
        **facts,
        settings=list_settings(algorithm) | source.settings,
        script_state=source.script_state(),
        raised_sizes=guard.raised,
        device=choose_device(job.device),
        sizing=sizing,
        agents=environments.agents,
        opponent=opponent,
        rows=rows,
        private_bytes=with_one - before + further + weights_copy,
    )


def _resumed_with_masks(job: ProbeActor) -> bool | None:
    """Whether a resumed run's stored rows have action masks. None if it has stored no rows."""
    if not job.resume or job.run_dir is None:
        return None
    folder = RunFolder(job.run_dir).path
    for _, note in CheckpointFolder(folder).whole_models(on_damaged=lambda *_: None):
        return bool(note.fixed["action masks"])
    with contextlib.suppress(RefusedError, OSError), (folder / RECORDING).open("rb") as file:
        return ReplayReader(file, is_recording=True).env.has_action_masks
    return None


def _raised_flags(job: ProbeActor, source: EnvSource) -> Raised:
    usual = {"--frame-stack": 4, "--envs-per-actor": 8, "--actors": 8, "--remote-actors": 8}
    given = (job.frame_stack, job.envs_per_actor, job.max_actors, job.remote_actors)
    raised = raised_sizes(dict(zip(usual, given, strict=True)), usual, "{} {}")
    usual_atari = list_settings(AtariSettings(), ATARI_PREFIX)
    if job.frame_stack:  # the refusal names --frame-stack, so it need not name this too
        del usual_atari[f"{ATARI_PREFIX}frame_stack"]
    return raised | raised_sizes(source.settings, usual_atari, AS_SETTING)


def _chooser(
    policy: Policy, environments: Environments, env: EnvSpec, history: int, count: int
) -> Callable[..., Decision]:
    """Returns a function that chooses actions for `count` streams. It takes a whole batch, since
    the policy's buffers depend on the batch size."""
    selector = ActionSelector(policy, env, history, range(count))
    copies = np.arange(count) % environments.count
    selector.begin_episodes(np.ones(count, bool), environments.observations[copies])
    masks = environments.action_masks[copies] if env.has_action_masks else None
    return partial(selector.choose, masks)


def probe_learner(job: ProbeLearner) -> LearnerFacts:
    guard = Guard(job.limits)
    guard.doing = f"An update of {job.config.batch_size} samples"
    guard.raised |= job.raised_sizes
    with guard.watching(), contextlib.ExitStack() as stack:
        guard.suspect(job.suspects)
        return _try_updates(job.config, job.env, guard, stack)


def _try_updates(
    config: RunConfig, env: EnvSpec, guard: Guard, stack: contextlib.ExitStack
) -> LearnerFacts:
    before = _bytes_before(config.serial)
    algorithm = find_algorithm(config.algo, config.set, env)
    trainer = make_trainer(algorithm, env, config)
    hindsight = make_hindsight(algorithm, config, stack)
    replay = algorithm.replay_spec(env)
    sample = Sample(env, replay, replay.batch_windows(config.batch_size))
    as_words(sample.windows).fill(0)  # untouched pages would not count
    if env.has_action_masks:
        sample.windows["action_mask"] = True
    for path, leaf in env.observation.leaves():
        if leaf.is_categorical:
            pick(sample.windows["observation"], path)[...] = leaf.bounds()[0]
    sample.steps.fill(replay.lookahead)
    staging = Staging(sample, torch.device(config.device))
    staging.upload()
    streams = streams_of(config.device)
    pinned_bytes = _pinned_bytes(sample, trainer.acting_network, streams) if streams else 0

    def update() -> None:
        trainer.update(hindsight(staging.batch) if hindsight else staging.batch)

    for count in range(_MOST_WARM_UP_UPDATES):
        # A step that only some updates take, such as a delayed policy update, is compiled later.
        if count >= WARM_UP_UPDATES and all(step.is_settled for step in captured_steps(trainer)):
            break
        update()
        guard.lift_deadline()  # a later update is compiled, which takes seconds at any size
    if config.tune_threads:  # each thread count has buffers of its own
        torch.set_num_threads(1)
        update()
    # A state that a checkpoint cannot hold is refused now. Made-up data may well give NaN.
    tree, tensors = split_state(trainer.state_dict(), must_be_finite=False)
    frozen = frozen_parameters(trainer.acting_network)
    state_bytes = len(json.dumps(tree)) + bytes_beside(frozen.values(), tensors.values())
    del tensors
    private_bytes = max(_own_bytes() - before, 0) + pinned_bytes
    return LearnerFacts(private_bytes, rounds_products(trainer), state_bytes, tuple(frozen))


def _pinned_bytes(sample: Sample, network: torch.nn.Module, streams: Streams) -> int:
    """Returns an upper bound on pinned memory. A GPU that reads the ring needs no pinned samples,
    but keeps a compiler loaded, so both are counted."""
    if sample.memory.nbytes >= gpu_decoder.LEAST_BATCH_BYTES:
        with contextlib.suppress(DriverError):
            gpu_decoder.load_kernel(streams.driver())
    weights_bytes = sum(array.nbytes for array in weights_of(network).values())
    # torch rounds each pinned allocation up to a power of two.
    return sum(
        1 << size.bit_length()
        for size in [sample.memory.nbytes] * STAGING_BUFFERS + [weights_bytes]
    )


def _own_bytes() -> int:
    """Returns this process's memory, plus room for the compiler. A run may compile later, after a
    callback's change or when the cache has lost a program."""
    return unshared_tree_bytes(os.getpid()) + spared_bytes()


def _bytes_before(is_serial: bool) -> int:
    """Returns the memory that is not the probe's. A forked probe is new, so all its unshared memory
    counts. A serial run's probe is in a process that already holds some."""
    return _own_bytes() if is_serial or not can_see_sharing() else 0


def _with_data(facts: ActorFacts, job: ProbeActor) -> ActorFacts:
    """Reads the whole of each data set, which gives its size and finds its faults early."""
    for key in ("prefill", "demonstrations", "dataset"):
        if (path := getattr(job, key)) is None:
            continue
        if facts.replay.is_on_policy:
            raise RefusedError(
                f"--{key} cannot go with --algo {facts.algo}, which learns only from its own fresh "
                "steps. Pass --algo dqn or sac."
            )
        if facts.replay.extras:
            raise RefusedError(
                f"--{key} cannot work: the algorithm stores {', '.join(facts.replay.extras)} "
                "beside each action, which a data set does not have."
            )
        guard = Guard(job.limits)
        guard.doing = f"Reading --{key} {path}"
        with guard.watching():
            size = DataSetSize(*ring_for(Path(path), facts.env, facts.replay))
        facts = replace(facts, data_sets=facts.data_sets | {key: size})
    return facts
