"""Turning flags into a run that is known to fit, or into a refusal that says what would fit."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Protocol

from ringrl.core.config import CORES, STOP_CRITERIA, Flags, RunConfig, flag_name
from ringrl.core.errors import RefusedError
from ringrl.core.quantities import format_duration, format_size
from ringrl.core.specs import RunSpec, backlog_rows
from ringrl.core.system import machine
from ringrl.core.system.process_memory import can_see_sharing, tree_bytes
from ringrl.core.user_code import variables
from ringrl.protocol.wire import Message
from ringrl.remote.listening import require_ray
from ringrl.reporting.trackers import require_trackers, tracker_bytes
from ringrl.shm.weights import weights_memory_bytes
from ringrl.storage.config_file import REFITTED
from ringrl.supervisor.jobs import (
    ActorFacts,
    LearnerFacts,
    Limits,
    MakeRobot,
    Probe,
    ProbeActor,
    ProbeLearner,
    RobotFacts,
)
from ringrl.supervisor.plan import defaults
from ringrl.supervisor.plan.data_plan import DataPlan, choose_data_plan
from ringrl.supervisor.plan.init_from import with_inherited_network
from ringrl.supervisor.plan.memory_plan import (
    ADVISED_FRACTION,
    SETTLING_BYTES,
    MemoryPlan,
    remote_bytes,
    snapshot_bytes,
    with_margin,
)
from ringrl.supervisor.plan.preset_lines import preset_lines
from ringrl.supervisor.plan.real_time import with_one_robot
from ringrl.supervisor.plan.ring_sizing import ring_bytes
from ringrl.supervisor.plan.sizes import Raised, beyond_ring, blame, blaming, raised_sizes

_TIGHT_FRACTION = 0.5


class Caller(Protocol):
    def __call__(self, job: Probe | MakeRobot, result: type[Message], purpose: str) -> Message: ...


@dataclass(frozen=True)
class Plan:
    run: RunSpec
    data: DataPlan
    memory: MemoryPlan
    transitions: int
    """The number of transitions that the ring is expected to hold when it is full."""
    facts: ActorFacts
    warnings: list[str]
    ring_is_cut: bool
    advice: str | None
    """How to make the run fit, or None if it fits."""
    defaulted: list[str]
    """The flags that were worked out from this machine."""
    rounds_products: bool

    def require_fit(self) -> None:
        if self.advice is not None:
            raise RefusedError(f"{self.memory.shortfall()}\n{self.advice}")

    def describe(self, *, in_full: bool = False) -> str:
        """Describes the run. Memory takes one line, unless it is tight or `in_full` is set."""
        config, memory, device = self.run.config, self.memory, self.facts.device
        threads = (
            f"the fastest of up to {config.threads}" if config.tune_threads else config.threads
        )
        remark = f" ({device.remark})" if device.remark else ""
        precision = config.precision + (" with bf16 products" if self.rounds_products else "")
        lines = [
            self.data.headline(config, self.facts),
            f"Network: {self.facts.network}",
            *preset_lines(config, self.facts),
            f"Learner on {device.name}{remark}: {precision}, threads {threads}",
            f"Stops at {_stop_criteria(config)}",
        ]
        if demonstrations := self.facts.data_sets.get("demonstrations"):
            lines.append(
                f"Demonstrations: {self.run.replay.demonstration_share:.0%} of each batch, "
                f"from the {demonstrations.transitions:,} transitions of {config.demonstrations}"
            )
        if config.real_time:
            rows = backlog_rows(config.actor_buffer, self.facts.rows.raw_bytes)
            lines.append(f"Real time: the robot never waits, and buffers up to {rows:,} steps")
        if config.eval_opponent and config.eval_every:
            lines.append(
                f"Self-play: every {config.eval_every:,} steps, {config.eval_episodes} games "
                f"against {config.eval_opponent}, and as many against the best policy so far"
            )
        if config.script_state:
            lines.append(f"From the calling program: {', '.join(config.script_state)}")
        if in_full or memory.planned_bytes > _TIGHT_FRACTION * memory.budget.size:
            lines += ["Memory:", memory.table(self.transitions)]
        else:
            lines.append(f"Memory: {memory.line(self.transitions)}")
        if self.ring_is_cut:
            lines.append(
                f"The default replay buffer does not fit, so it is cut to "
                f"{format_size(memory.replay_bytes)}."
            )
        return "\n".join(lines)


def make_plan(flags: Flags, call: Caller, *, own_actors: bool = True, host_bytes: int = 0) -> Plan:
    """`call` runs a probe, in a process of its own or, for a serial run, in this one. `host_bytes`
    is the memory that the user's program already holds, if its own loop is to be the learner."""
    given, flags = flags, with_one_robot(flags)
    if "seeds" in flags:
        raise RefusedError("--seeds is only for `ringrl train` and ringrl.train. Pass --seed.")
    flags = dict(with_inherited_network(flags))
    cores = flags.pop(CORES, None) or machine.available_cores()
    data = choose_data_plan(flags)
    values = defaults.before_probe(flags, cores, own_actors=own_actors, data=data)
    require_ray(values["ray_address"])
    require_trackers(values["track"])
    names = {flag.name for flag in fields(ProbeActor)} & values.keys()
    limits = Limits(
        memory_limit=values["memory_limit"],
        supervisor_pid=os.getpid(),
        host_bytes=host_bytes,
        is_patient=values["step_timeout"] > RunConfig.step_timeout,
    )
    job = ProbeActor(
        limits=limits,
        is_width_given="envs_per_actor" in flags,
        has_stop_criterion=not STOP_CRITERIA.isdisjoint(flags),
        **{name: values[name] for name in names},
    )
    purpose = f"torch to load, kernels to compile (the first time only) and {job.env} to start"
    if values["real_time"]:
        sent = variables.to_send(values["send_env"])
        order = MakeRobot(job, str(Path.cwd()), sent, values["seed"], values["restart_actor"])
        job = replace(job, robot=call(order, RobotFacts, purpose))
    facts = call(job, ActorFacts, purpose)
    config = defaults.after_probe(flags, values, facts, cores, own_actors=own_actors, data=data)

    raised = facts.raised_sizes | _raised_flag("batch_size", config, facts)
    with blaming(raised):
        ring, transitions = data.choose_ring(config, facts)
    demonstrations = facts.data_sets.get("demonstrations")
    # A large batch is a usual choice, so it is never suspected of being absurd. On a GPU no size
    # is, since starting CUDA would use up the little time and memory that a suspect gets.
    suspects = facts.raised_sizes if config.device == "cpu" else {}
    trial = ProbeLearner(config, facts.env, limits, raised, suspects)
    learner = call(trial, LearnerFacts, "a trial update")
    weights = {
        name: replace(spec, is_frozen=name in learner.frozen_weights)
        for name, spec in facts.weights.items()
    }

    in_use = tree_bytes(os.getpid())
    # There are two weight slots, and a copy for saving the policy. A serial run has two sets.
    slots = 6 if config.serial else 3
    slots += 4 if config.eval_opponent else 0  # An evaluator also loads two opponents.
    memory = MemoryPlan(
        budget=machine.memory_budget(config.memory_limit, in_use + host_bytes),
        replay_bytes=ring_bytes(ring),
        learner_bytes=with_margin(learner.private_bytes + host_bytes),
        actor_bytes=with_margin(facts.private_bytes),
        actors=config.max_actors,
        evaluators=1 if config.eval_every else 0,
        remote_bytes=remote_bytes(config, facts.rows.raw_bytes, weights_memory_bytes(weights)),
        demonstration_bytes=ring_bytes(demonstrations.ring) if demonstrations else 0,
        tracker_bytes=tracker_bytes(config.track),
        snapshot_bytes=snapshot_bytes(config, learner.state_bytes),
        rest_bytes=in_use + SETTLING_BYTES + weights_memory_bytes(weights) * slots // 2,
    )
    room = memory.room_for_replay(ADVISED_FRACTION)
    if ring_is_cut := not memory.fits and data.may_cut_ring(flags, config, facts, room):
        config = replace(config, replay_memory=room)
        with blaming(raised):
            ring, transitions = data.choose_ring(config, facts)
        memory = replace(memory, replay_bytes=ring_bytes(ring))

    config = _fit_learning_starts(config, transitions, given="learning_starts" in flags)
    run = RunSpec(
        config=config,
        env=facts.env,
        replay=facts.replay,
        ring=ring,
        weights=weights,
        working_dir=str(Path.cwd()),
        demonstrations=replace(demonstrations.ring, offset=ring_bytes(ring))
        if demonstrations
        else None,
    )
    raised |= _raised_flag("replay_capacity", config, facts)
    advice = None if memory.fits else data.memory_advice(config, facts, memory) + blame(raised)
    defaulted = [key for key in REFITTED if key not in given]
    warnings = list(_warnings(config, facts))
    rounds = learner.rounds_products
    return Plan(
        run, data, memory, transitions, facts, warnings, ring_is_cut, advice, defaulted, rounds
    )


def _raised_flag(key: str, config: RunConfig, facts: ActorFacts) -> Raised:
    flag = flag_name(key)
    return raised_sizes({flag: getattr(config, key)}, {flag: getattr(facts.defaults, key)}, "{} {}")


def _warnings(config: RunConfig, facts: ActorFacts) -> Iterator[str]:
    if facts.device.warning:
        yield facts.device.warning
    if not can_see_sharing():
        yield (
            "This kernel does not report which memory processes share, as under gVisor. The plan "
            "is an estimate, and figures during the run count torch once for each process."
        )
    repeat = config.action_repeat
    if config.steps and config.steps <= config.learning_starts * repeat and not config.prefill:
        yield (
            f"No update will happen: --steps {config.steps} ends before --learning-starts "
            f"{config.learning_starts} is passed."
            + (f" That counts transitions, of up to {repeat} steps each." if repeat > 1 else "")
        )


def _fit_learning_starts(config: RunConfig, transitions: int, given: bool) -> RunConfig:
    if config.learning_starts <= transitions:
        return config
    if given:
        raise beyond_ring("learning_starts", config.learning_starts, transitions)
    return replace(config, learning_starts=transitions)


def _stop_criteria(config: RunConfig) -> str:
    criteria = []
    if config.stop_return is not None:
        measure = "greedy evaluation" if config.eval_every else "training episodes"
        criteria.append(f"a mean return of {config.stop_return:g} in {measure}")
    if config.steps is not None:
        criteria.append(f"{config.steps:,} steps")
    if config.updates is not None:
        criteria.append(f"{config.updates:,} updates")
    if config.time is not None:
        criteria.append(f"a time of {format_duration(config.time)}")
    return ", or ".join(criteria)
