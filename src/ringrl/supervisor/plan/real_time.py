"""The flags of a `--real-time` run, which has one robot and must never make or move another."""

from ringrl.core.config import Flags, flag_name
from ringrl.core.errors import RefusedError
from ringrl.core.user_code.loading import with_absolute_path

_CANNOT_WORK = {
    "serial": "its one process would keep the robot waiting for each update",
    "seeds": "each seed would make the robot anew. Train them one by one, with --seed",
    "dataset": "it has no actor. Pass the data as --demonstrations or --prefill",
    "ray_address": "Ray may start an actor anywhere, and again. Pass --listen",
}
_COUNTS = ("actors", "max_actors", "remote_actors", "envs_per_actor")
_ONLY_REAL_TIME = ("restart_actor", "actor_buffer")


def with_one_robot(flags: Flags) -> Flags:
    """Returns the flags with the defaults that follow from `--real-time`, if it is given. Refuses
    any flag that would make a second environment, or keep the first one waiting."""
    if not flags.get("real_time"):
        for key in filter(flags.get, () if flags.get("resume") else _ONLY_REAL_TIME):
            raise RefusedError(f"{flag_name(key)} is only for a run with --real-time.")
        return flags
    for key in filter(flags.get, _CANNOT_WORK):
        raise RefusedError(f"{flag_name(key)} cannot go with --real-time: {_CANNOT_WORK[key]}.")
    if flags.get("action_repeat", 1) > 1:
        raise RefusedError(
            "--action-repeat cannot go with --real-time. Give the environment a longer period."
        )
    is_remote = bool(flags.get("listen"))
    counts = dict(zip(_COUNTS, (0, 0, 1, 1) if is_remote else (1, 1, 0, 1), strict=True))
    for key in (key for key in counts if flags.get(key, counts[key]) != counts[key]):
        where = ", which --listen puts on another machine" if is_remote else ""
        raise RefusedError(
            f"{flag_name(key)} got {flags[key]}, but a --real-time run has one environment in one "
            f"actor{where}. Pass {flag_name(key)} {counts[key]}."
        )
    env, other = (flags.get(key) and with_absolute_path(flags[key]) for key in ("env", "eval_env"))
    wants_evaluation = other or flags.get("eval_every") or flags.get("eval_env_kwargs") is not None
    if wants_evaluation and (not other or _name_of(other) == _name_of(env or "CartPole-v1")):
        raise RefusedError(
            "Evaluation would make a second robot, which --real-time forbids. Name a simulator of "
            "its own in --eval-env, or pass --eval-every 0 and use `ringrl eval` after the run."
        )
    return flags | counts | ({} if other else {"eval_every": 0})


def _name_of(env: str) -> str:
    """One class or id can be written with a file, a module or a Python object before its name."""
    return env.rpartition(":")[2].partition("#")[0]
