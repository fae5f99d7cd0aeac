"""From flags to a run that is known to fit, or to a refusal that says what would."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Protocol

from ringrl.core.config import CORES, FREE, Flags, RunConfig, flag_name
from ringrl.core.errors import RefusedError
from ringrl.core.quantities import format_duration, format_size
from ringrl.core.specs import RunSpec
from ringrl.core.system import machine
from ringrl.core.system.process_memory import can_see_sharing, tree_bytes
from ringrl.protocol.wire import Message
from ringrl.remote.listening import require_ray
from ringrl.reporting.trackers import require_trackers, tracker_bytes
from ringrl.shm.weights import weights_memory_bytes
from ringrl.storage.config_file import REFITTED
from ringrl.supervisor.jobs import ActorFacts, LearnerFacts, Limits, Probe, ProbeActor, ProbeLearner
from ringrl.supervisor.plan import defaults
from ringrl.supervisor.plan.init_from import with_inherited_network
from ringrl.supervisor.plan.memory_plan import (
    SETTLING_BYTES,
    MemoryPlan,
    remote_bytes,
    snapshot_bytes,
    with_margin,
)
from ringrl.supervisor.plan.ring_sizing import RingSizer, ring_bytes
from ringrl.supervisor.plan.sizes import Raised, TooLargeError, blame, blaming, raised_sizes

_ADVISED_SHARE = 0.95
"""Of the budget. Measurements move a little, and advice should still fit on the next try."""
_TIGHT_SHARE = 0.5


class Caller(Protocol):
    def __call__(self, job: Probe, result: type[Message], purpose: str) -> Message: ...


@dataclass(frozen=True)
class Plan:
    run: RunSpec
    memory: MemoryPlan
    transitions: int
    """What the ring is expected to hold when full."""
    facts: ActorFacts
    warnings: list[str]
    ring_is_cut: bool
    advice: str | None
    """How to make it fit, if it does not."""
    defaulted: list[str]
    """The flags that were worked out from this machine."""
    rounds_products: bool

    def require_fit(self) -> None:
        if self.advice is not None:
            raise RefusedError(f"{self.memory.shortfall()}\n{self.advice}")

    def describe(self, *, in_full: bool = False) -> str:
        """Memory takes one line, unless it is tight or `in_full`."""
        config, memory, device = self.run.config, self.memory, self.facts.device
        ratio = "free" if config.samples_per_insert == FREE else f"{config.samples_per_insert:g}"
        threads = (
            f"the fastest of up to {config.threads}" if config.tune_threads else config.threads
        )
        remote = f" and up to {config.remote_actors} remote" if config.remote_actors else ""
        agents = f" of {config.agents} agents" if config.agents > 1 else ""
        remark = f" ({device.remark})" if device.remark else ""
        precision = config.precision + (" with bf16 products" if self.rounds_products else "")
        lines = [
            f"{config.algo} on {config.env}: actors {config.actors}{remote}, environments each "
            f"{config.envs_per_actor}{agents}, batch {config.batch_size}, "
            f"samples per insert {ratio}",
            f"Network: {self.facts.network}",
            f"Learner on {device.name}{remark}: {precision}, threads {threads}",
            f"Stops at {_stop_criteria(config)}",
        ]
        data = f"{self.facts.data_transitions:,} transitions of"
        if config.dataset:
            lines[0] = (
                f"{config.algo} offline, on the {data} {config.dataset}: batch "
                f"{config.batch_size}. Each update counts as a step"
            )
        if config.demonstrations:
            share = self.run.replay.demonstration_share
            lines.append(
                f"Demonstrations: {share:.0%} of each batch, "
                f"from the {data} {config.demonstrations}"
            )
        if config.script_state:
            lines.append(f"From the calling program: {', '.join(config.script_state)}")
        if in_full or memory.planned_bytes > _TIGHT_SHARE * memory.budget.size:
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
    """`call` runs a probe: in a process of its own, or in this one for a serial run. `host_bytes`
    is what a program holds already that is to be the learner."""
    if "seeds" in flags:
        raise RefusedError("--seeds is only for `ringrl train` and ringrl.train. Pass --seed.")
    flags = dict(with_inherited_network(flags))
    cores = flags.pop(CORES, None) or machine.available_cores()
    values = defaults.before_probe(flags, cores, own_actors=own_actors)
    require_ray(values["ray_address"])
    require_trackers(values["track"])
    names = {flag.name for flag in fields(ProbeActor)} & values.keys()
    may_narrow = "envs_per_actor" not in flags and not values["serial"]
    limits = Limits(
        memory_limit=values["memory_limit"],
        supervisor_pid=os.getpid(),
        host_bytes=host_bytes,
        is_patient=values["step_timeout"] > RunConfig.step_timeout,
    )
    job = ProbeActor(
        limits=limits,
        may_narrow=may_narrow,
        is_width_given="envs_per_actor" in flags,
        **{name: values[name] for name in names},
    )
    purpose = f"torch to load, kernels to compile (the first time only) and {job.env} to start"
    facts = call(job, ActorFacts, purpose)
    config = defaults.after_probe(flags, values, facts, cores, own_actors=own_actors)

    sizer = RingSizer(facts.rows, facts.replay, config.streams)
    data_ring = facts.data_ring
    raised = facts.raised_sizes | _raised_flag("batch_size", config, facts)
    if config.dataset and data_ring:
        ring, data_ring = data_ring, None
    else:
        ring = sizer.choose(config.replay_capacity, config.replay_memory)
        with blaming(raised):
            if config.batch_size > (transitions := sizer.expected_transitions(ring)):
                raise _beyond_ring("batch_size", config.batch_size, transitions)
    # A large batch is a usual choice, and on a GPU it is starting CUDA that takes time and memory.
    suspects = facts.raised_sizes if config.device == "cpu" else {}
    trial = ProbeLearner(config, facts.env, limits, raised, suspects)
    learner = call(trial, LearnerFacts, "a trial update")

    in_use = tree_bytes(os.getpid())
    # The actors' two, and the copy from which the policy is saved. A serial run has two sets.
    slots = 6 if config.serial else 3
    memory = MemoryPlan(
        budget=machine.memory_budget(config.memory_limit, in_use + host_bytes),
        replay_bytes=ring_bytes(ring),
        learner_bytes=with_margin(learner.private_bytes + host_bytes),
        actor_bytes=with_margin(facts.private_bytes),
        actors=config.max_actors,
        evaluators=1 if config.eval_every else 0,
        remote_bytes=remote_bytes(
            config, facts.rows.raw_bytes, weights_memory_bytes(facts.weights)
        ),
        demonstration_bytes=ring_bytes(data_ring) if data_ring else 0,
        tracker_bytes=tracker_bytes(config.track),
        snapshot_bytes=snapshot_bytes(config, learner.state_bytes),
        rest_bytes=in_use + SETTLING_BYTES + weights_memory_bytes(facts.weights) * slots // 2,
    )
    room = memory.room_for_replay(_ADVISED_SHARE)
    ring_is_ours = not flags.keys() & {"replay_capacity", "replay_memory", "dataset"}
    if ring_is_cut := not memory.fits and ring_is_ours and room >= sizer.least_bytes:
        config = replace(config, replay_memory=room)
        ring = sizer.choose(config.replay_capacity, room)
        memory = replace(memory, replay_bytes=ring_bytes(ring))

    transitions = facts.data_transitions if config.dataset else sizer.expected_transitions(ring)
    config = _fit_learning_starts(config, transitions, given="learning_starts" in flags)
    run = RunSpec(
        config=config,
        env=facts.env,
        replay=facts.replay,
        ring=ring,
        weights=facts.weights,
        working_dir=str(Path.cwd()),
        demonstrations=data_ring and replace(data_ring, offset=ring_bytes(ring)),
    )
    raised |= _raised_flag("replay_capacity", config, facts)
    advice = None if memory.fits else _advise(config, memory, sizer) + blame(raised)
    defaulted = [key for key in REFITTED if key not in flags]
    warnings = list(_warnings(config, facts))
    rounds = learner.rounds_products
    return Plan(run, memory, transitions, facts, warnings, ring_is_cut, advice, defaulted, rounds)


def _raised_flag(key: str, config: RunConfig, facts: ActorFacts) -> Raised:
    flag = flag_name(key)
    return raised_sizes({flag: getattr(config, key)}, {flag: getattr(facts.defaults, key)}, "{} {}")


def _warnings(config: RunConfig, facts: ActorFacts) -> Iterator[str]:
    if facts.device.warning:
        yield facts.device.warning
    if not can_see_sharing():
        yield (
            "This kernel (gVisor's, say) does not tell which memory processes share. The plan is "
            "an estimate, and figures during the run count torch once for each process."
        )
    if config.steps is not None and config.steps <= config.learning_starts and not config.prefill:
        yield (
            f"No update will happen: --steps {config.steps} ends before --learning-starts "
            f"{config.learning_starts} is passed."
        )


def _beyond_ring(key: str, value: int, transitions: int) -> TooLargeError:
    return TooLargeError(
        f"{flag_name(key)} {value} is more than the {transitions} transitions that the replay "
        "buffer holds. Lower it, or raise --replay-capacity or --replay-memory."
    )


def _fit_learning_starts(config: RunConfig, transitions: int, given: bool) -> RunConfig:
    if config.learning_starts <= transitions:
        return config
    if given:
        raise _beyond_ring("learning_starts", config.learning_starts, transitions)
    return replace(config, learning_starts=transitions)


def _advise(config: RunConfig, memory: MemoryPlan, sizer: RingSizer) -> str:
    if config.dataset:
        return "Allow the run more memory, or give it a smaller data set or --batch-size."
    most_actors = min(memory.actors, memory.budget.size // memory.actor_bytes)
    for actors in range(most_actors, -1 if config.remote_actors else 0, -1):
        fewer = replace(sizer, streams=replace(config, max_actors=actors).streams)
        room = replace(memory, actors=actors).room_for_replay(_ADVISED_SHARE) >> 20 << 20
        if room < fewer.least_bytes or fewer.expected_transitions(
            fewer.for_bytes(room, None)
        ) < max(config.batch_size, config.learning_starts):
            continue
        room = min(room, (memory.replay_bytes + (1 << 20)) >> 20 << 20)
        holds = fewer.expected_transitions(fewer.for_bytes(room, config.replay_capacity))
        flags = f"--replay-memory {room >> 20}MiB"
        if actors < memory.actors:
            flags += (
                f" --actors {actors} --max-actors {actors} --envs-per-actor {config.envs_per_actor}"
            )
        return f"Pass {flags} (about {holds:,} transitions), or allow the run more memory."
    return (
        "It does not fit even with one actor and a small replay buffer. Allow the run more "
        "memory, or lower --batch-size or --envs-per-actor."
    )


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
