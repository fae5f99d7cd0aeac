"""The parts of a plan that depend on the run's source of data: live actors, or a fixed data set.

`choose_data_plan` makes that choice, and the rest of the plan asks the object that it returns.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path

from ringrl.core.config import FREE, NO_ENV, STOP_CRITERIA, Flags, RunConfig, flag_name
from ringrl.core.errors import RefusedError
from ringrl.core.specs import RingShape
from ringrl.supervisor.jobs import ActorFacts
from ringrl.supervisor.plan.memory_plan import ADVISED_FRACTION, MemoryPlan
from ringrl.supervisor.plan.ring_sizing import RingSizer
from ringrl.supervisor.plan.sizes import beyond_ring

MOST_DEFAULT_ACTORS = 8
_ROLLOUTS_IN_USE, _ROLLOUTS_IN_DEFAULT_RING = 4, 16
"""The rollout that is learnt from, the one that is collected, and their ragged edges must not be
evicted. A default ring has room to spare, since its open blocks also hold rows that are used up."""
_OFFLINE_UPDATES, _OFFLINE_EVALUATIONS = 100_000, 10
_ONLY_ONLINE = (
    *("steps", "actors", "listen", "remote_actors", "ray_address", "record", "learning_starts"),
    *("prefill", "demonstrations", "replay_capacity", "replay_memory"),
)
_STEPS_BETWEEN_MATCHES, _GAMES_IN_A_MATCH = 25_000, 100
_NEED_AN_ENVIRONMENT = ("eval_every", "eval_env_kwargs", "env_kwargs", "wrapper", "stop_return")


class DataPlan(ABC):
    """In these methods, `flags` are what the user gave, and `values` also have the defaults."""

    has_actors: bool
    budget_flag: str
    """The flag that sets the run's length, which the agent's schedules span."""

    @abstractmethod
    def before_probe(self, flags: Flags, values: Flags, cores: int, own_actors: bool) -> Flags:
        """Returns the values that say who collects data. Refuses flags that cannot work."""

    @abstractmethod
    def after_probe(self, flags: Flags, values: Flags, facts: ActorFacts) -> Flags:
        """Returns defaults for the ring's size, the stop criteria and evaluation. A flag that the
        user gave overrides its default."""

    @abstractmethod
    def choose_ring(self, config: RunConfig, facts: ActorFacts) -> tuple[RingShape, int]:
        """Returns the ring's shape, and the number of transitions that it holds when full."""

    @abstractmethod
    def may_cut_ring(self, flags: Flags, config: RunConfig, facts: ActorFacts, size: int) -> bool:
        """Whether the plan may cut the ring to `size` bytes, to make the run fit."""

    @abstractmethod
    def memory_advice(self, config: RunConfig, facts: ActorFacts, memory: MemoryPlan) -> str:
        """Says how to make a run fit that needs too much memory."""

    @abstractmethod
    def headline(self, config: RunConfig, facts: ActorFacts) -> str:
        """Returns the first line of the plan's description."""

    @abstractmethod
    def run_name(self, config: RunConfig) -> str:
        """Returns the name from which a default run folder's name is made."""

    @abstractmethod
    def describe_counts(self, env_steps: int, updates: int) -> str:
        """Says how far a run has come."""


def choose_data_plan(flags: Flags) -> DataPlan:
    return FixedDataPlan() if flags.get("dataset") else LiveDataPlan()


class LiveDataPlan(DataPlan):
    has_actors, budget_flag = True, "steps"

    def before_probe(self, flags: Flags, values: Flags, cores: int, own_actors: bool) -> Flags:
        values = dict(values)
        if values["ray_address"]:
            values["listen"] = values["listen"] or "0.0.0.0:0"
            values.setdefault("actors", 0)
        elif values["listen"] and "remote_actors" not in flags:
            values["remote_actors"] = MOST_DEFAULT_ACTORS
        most = values.get("max_actors", MOST_DEFAULT_ACTORS)
        values.setdefault("actors", 1 if values["serial"] else min(max(cores - 1, 1), most))
        expects_external_actors = not own_actors and "actors" not in flags
        values.setdefault(
            "max_actors", MOST_DEFAULT_ACTORS if expects_external_actors else values["actors"]
        )
        _check_actor_counts(values, own_actors)
        return values

    def after_probe(self, flags: Flags, values: Flags, facts: ActorFacts) -> Flags:
        chosen: Flags = {}
        if not _sizes_ring(flags):
            least = _ROLLOUTS_IN_DEFAULT_RING * _rollout_steps(values, facts)
            chosen["replay_capacity"] = max(facts.defaults.replay_capacity, least)
        if not flags.keys() & STOP_CRITERIA:
            chosen |= {"steps": facts.defaults.steps, "stop_return": facts.env.solved_return}
        every = max(facts.defaults.eval_every, _STEPS_BETWEEN_MATCHES if facts.opponent else 0)
        if facts.env.takes_turns:
            chosen["eval_episodes"] = _GAMES_IN_A_MATCH
        if chosen.get("stop_return") is not None:
            chosen["eval_every"] = facts.defaults.eval_every
        elif has_validation(values) or facts.opponent:  # Self-play's own returns say nothing.
            # A short run evaluates more often, so that it is evaluated at all.
            steps = chosen.get("steps", values["steps"]) or 2**62
            chosen["eval_every"] = min(every, max(steps // 2, 1))
        return chosen

    def choose_ring(self, config: RunConfig, facts: ActorFacts) -> tuple[RingShape, int]:
        sizer = _sizer(config, facts)
        ring = sizer.choose(config.replay_capacity, config.replay_memory)
        if config.batch_size > (transitions := sizer.expected_transitions(ring)):
            raise beyond_ring("batch_size", config.batch_size, transitions)
        if facts.replay.is_on_policy:
            _check_rollouts(config, facts, transitions - config.streams * ring.rows_per_block)
        return ring, transitions

    def may_cut_ring(self, flags: Flags, config: RunConfig, facts: ActorFacts, size: int) -> bool:
        return not _sizes_ring(flags) and size >= _sizer(config, facts).least_bytes

    def memory_advice(self, config: RunConfig, facts: ActorFacts, memory: MemoryPlan) -> str:
        most_actors = min(memory.actors, memory.budget.size // memory.actor_bytes)
        for actors in range(most_actors, -1 if config.remote_actors else 0, -1):
            sizer = _sizer(replace(config, max_actors=actors), facts)
            room = replace(memory, actors=actors).room_for_replay(ADVISED_FRACTION) >> 20 << 20
            if room < sizer.least_bytes or sizer.expected_transitions(
                sizer.for_bytes(room, None)
            ) < max(config.batch_size, config.learning_starts):
                continue
            room = min(room, (memory.replay_bytes + (1 << 20)) >> 20 << 20)
            holds = sizer.expected_transitions(sizer.for_bytes(room, config.replay_capacity))
            flags = f"--replay-memory {room >> 20}MiB"
            if actors < memory.actors:
                flags += f" --actors {actors} --max-actors {actors}"
                flags += f" --envs-per-actor {config.envs_per_actor}"
            return f"Pass {flags} (about {holds:,} transitions), or allow the run more memory."
        return (
            "The run does not fit even with one actor and a small replay buffer. Allow it more "
            "memory, or lower --batch-size or --envs-per-actor."
        )

    def headline(self, config: RunConfig, facts: ActorFacts) -> str:
        ratio = "free" if config.samples_per_insert == FREE else f"{config.samples_per_insert:g}"
        remote = f" and up to {config.remote_actors} remote" if config.remote_actors else ""
        agents = f" of {config.agents} agents" if config.agents > 1 else ""
        return (
            f"{config.algo} on {config.env}: actors {config.actors}{remote}, environments each "
            f"{config.envs_per_actor}{agents}, batch {config.batch_size}, "
            f"samples per insert {ratio}"
        )

    def run_name(self, config: RunConfig) -> str:
        return config.env

    def describe_counts(self, env_steps: int, updates: int) -> str:
        return f"{env_steps:,} steps, {updates:,} updates"


class FixedDataPlan(DataPlan):
    has_actors, budget_flag = False, "updates"

    def before_probe(self, flags: Flags, values: Flags, cores: int, own_actors: bool) -> Flags:
        for key in filter(flags.get, _ONLY_ONLINE):
            way_out = "Pass --updates instead." if key == "steps" else "Leave one of them out."
            raise RefusedError(
                f"{flag_name(key)} cannot go with --dataset, which has no actors and no other "
                f"replay. {way_out}"
            )
        env = flags.get("env") or values["eval_env"] or NO_ENV
        for key in filter(flags.get, _NEED_AN_ENVIRONMENT if env == NO_ENV else ()):
            raise RefusedError(f"{flag_name(key)} needs an environment to play. Pass --env too.")
        return {"env": env, "actors": 0, "max_actors": 0, "learning_starts": 0}

    def after_probe(self, flags: Flags, values: Flags, facts: ActorFacts) -> Flags:
        chosen: Flags = {} if flags.keys() & STOP_CRITERIA else {"updates": _OFFLINE_UPDATES}
        if values["env"] != NO_ENV:
            updates = values["updates"] or _OFFLINE_UPDATES
            chosen["eval_every"] = max(updates // _OFFLINE_EVALUATIONS, 1)
        return chosen

    def choose_ring(self, config: RunConfig, facts: ActorFacts) -> tuple[RingShape, int]:
        data = facts.data_sets["dataset"]
        return data.ring, data.transitions

    def may_cut_ring(self, flags: Flags, config: RunConfig, facts: ActorFacts, size: int) -> bool:
        return False

    def memory_advice(self, config: RunConfig, facts: ActorFacts, memory: MemoryPlan) -> str:
        return "Allow the run more memory, or give it a smaller data set or --batch-size."

    def headline(self, config: RunConfig, facts: ActorFacts) -> str:
        return (
            f"{config.algo} offline, on the {facts.data_sets['dataset'].transitions:,} transitions "
            f"of {config.dataset}: batch {config.batch_size}. Each update counts as a step"
        )

    def run_name(self, config: RunConfig) -> str:
        return Path(config.dataset or "").stem

    def describe_counts(self, env_steps: int, updates: int) -> str:
        return f"{updates:,} updates"


def has_validation(values: Flags) -> bool:
    """Whether evaluation plays another environment than training does."""
    return values["eval_env"] is not None or values["eval_env_kwargs"] is not None


def _sizes_ring(flags: Flags) -> bool:
    return bool(flags.keys() & {"replay_capacity", "replay_memory"})


def _sizer(config: RunConfig, facts: ActorFacts) -> RingSizer:
    return RingSizer(facts.rows, facts.replay, config.streams)


def _rollout_steps(values: Flags, facts: ActorFacts) -> int:
    """The steps of a run's longest rollout, or 0 for an off-policy algorithm."""
    if not facts.replay.is_on_policy:
        return 0
    streams = (values["max_actors"] + values["remote_actors"]) * values["envs_per_actor"]
    steps = facts.replay.rollout_steps(values["batch_size"], streams * values["agents"])
    return max(steps, int(values["learning_starts"]))


def _check_rollouts(config: RunConfig, facts: ActorFacts, closed_transitions: int) -> None:
    if config.samples_per_insert == FREE:
        raise RefusedError(
            f"--samples-per-insert is the number of epochs of --algo {config.algo}, and cannot be "
            "'free'. Pass a number. Below 1, it skips some of the steps."
        )
    if closed_transitions < _ROLLOUTS_IN_USE * (steps := _rollout_steps(vars(config), facts)):
        raise RefusedError(
            f"The replay buffer is too small for rollouts of {steps:,} steps, which would be "
            f"evicted while in use. Pass --replay-capacity {_ROLLOUTS_IN_DEFAULT_RING * steps} "
            "and no --replay-memory, or lower --batch-size."
        )


def _check_actor_counts(values: Flags, own_actors: bool) -> None:
    actors, most, remote = values["actors"], values["max_actors"], values["remote_actors"]
    if values["serial"] and values["listen"]:
        raise RefusedError(
            "No actor can join a --serial run. Leave out --listen and --ray-address."
        )
    if values["ray_address"] and not remote:
        raise RefusedError("--ray-address needs --remote-actors, to say how many Ray should start.")
    if remote and not values["listen"]:
        raise RefusedError(
            "--remote-actors needs --listen or --ray-address, so that the actors can connect."
        )
    if not remote and not (actors if own_actors else most):
        flag = "--actors" if own_actors else "--max-actors"
        raise RefusedError(f"{flag} got 0, but takes 1 or more in a run with no remote actors.")
    if actors > most:
        raise RefusedError(
            f"--actors {actors} is more than --max-actors {most}. Raise --max-actors, or leave it "
            "out."
        )
