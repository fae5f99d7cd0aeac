"""The run's algorithm, with the defaults that suit its task, its width and its length."""

from dataclasses import replace

from ringrl.agents.agent import Agent
from ringrl.agents.presets import LONG_RUN_UPDATES, name_of_preset
from ringrl.agents.registry import find_algorithm, usual_settings
from ringrl.core.algorithm import Algorithm, RunDefaults
from ringrl.core.settings import list_settings
from ringrl.core.specs import EnvSpec, chosen_algo
from ringrl.supervisor.jobs import ProbeActor, UsedPreset
from ringrl.supervisor.plan.games import require_fit_for_turns
from ringrl.supervisor.plan.guard import Guard
from ringrl.supervisor.plan.sizes import raised_sizes
from ringrl.supervisor.plan.width import Width, stretched_settings

AS_SETTING = "--set {}={}"


def _data_of(job: ProbeActor) -> list[str]:
    data = [key for key in ("demonstrations", "dataset", "prefill") if getattr(job, key)]
    return data + ["real_time"] * bool(job.robot) + list(job.observed)


def preset_of(job: ProbeActor, algorithm: Algorithm, env: EnvSpec) -> UsedPreset | None:
    if not isinstance(algorithm, Agent):
        return None
    name = name_of_preset(algorithm.presets, algorithm.kinds_of_task(env, _data_of(job)))
    return UsedPreset(name, usual_settings(algorithm, env, _data_of(job)))


def choose_algorithm(job: ProbeActor, env: EnvSpec, guard: Guard) -> tuple[str, Algorithm]:
    algorithm = find_algorithm(algo := chosen_algo(job.algo, env), job.set, env, _data_of(job))
    require_fit_for_turns(job, algo, algorithm, env)
    usual = usual_settings(algorithm, env, _data_of(job))
    guard.suspect(raised_sizes(list_settings(algorithm), usual, AS_SETTING))
    return algo, algorithm


def follow_width_and_steps(
    width: Width, algorithm: Algorithm, env: EnvSpec
) -> tuple[Algorithm, RunDefaults, UsedPreset | None]:
    """Only an agent's settings follow the run, since another algorithm's are unknown."""
    job, narrow, replay = width.job, algorithm.run_defaults(env), algorithm.replay_spec(env)
    may_stretch = isinstance(algorithm, Agent) and algorithm.preset == "tuned"
    algo, data = chosen_algo(job.algo, env), _data_of(job)
    defaults, factor = width.defaults(narrow, replay, may_stretch)
    if may_stretch:
        steps = (job.steps or 0) if job.has_stop_criterion else defaults.steps
        updates = steps * defaults.samples_per_insert / defaults.batch_size / env.action_repeat
        job = replace(job, set={"long_run": updates >= LONG_RUN_UPDATES} | job.set)
        algorithm = find_algorithm(algo, job.set, env, data)
        narrow = algorithm.run_defaults(env)
        defaults, factor = width.defaults(narrow, replay, may_stretch)
    if (preset := preset_of(job, algorithm, env)) and defaults != narrow:
        longer = stretched_settings(preset.settings, factor)
        algorithm = find_algorithm(algo, longer | job.set, env, data)
        name = f"{preset.name}, with {width.envs:,} environments in an actor"
        preset = UsedPreset(name, preset.settings | longer)
    return algorithm, defaults, preset
