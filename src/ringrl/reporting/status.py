"""`ringrl status`: the state of a live or finished run, as its supervisor last wrote it."""

import time
from typing import Any

from ringrl.core.errors import RefusedError
from ringrl.core.quantities import format_duration, format_size
from ringrl.reporting.display import describe_robot
from ringrl.storage.run_folder import STATUS, RunFolder

_FIRST_STATUS_PATIENCE_S = 5.0


def read_status(folder: RunFolder) -> dict[str, Any]:
    folder.require_started()
    deadline_s = time.monotonic() + _FIRST_STATUS_PATIENCE_S
    while True:
        # Checked first, since a run writes its last status before unlocking.
        is_live = folder.is_live()
        status = folder.last_status()
        if status or not is_live or time.monotonic() >= deadline_s:
            break
        time.sleep(0.05)
    if not status:
        raise RefusedError(f"{folder.path} has no readable {STATUS}.")
    if status["status"] == "running" and not is_live:
        error = f"Its supervisor was killed. {folder.resume_advice()}"
        status |= {"status": "failed", "error": error}
    return status if status["status"] == "running" else status | {"processes": []}


def format_status(status: dict[str, Any]) -> str:
    replay, memory = status["replay"], status["memory"]
    lines = [
        f"{status['status'].capitalize()}, at {format_duration(status['elapsed_s'])}",
        f"  steps     {status['env_steps']:,}{_rate(status.get('steps_per_s'))}",
        f"  updates   {status['updates']:,}{_rate(status.get('updates_per_s'))}",
        f"  return    {_number(status['mean_return'])} after {status['episodes']:,} episodes; "
        f"best greedy {_number(status['best_eval_return'])}",
        f"  replay    {replay['transitions']:,} transitions in {format_size(replay['bytes_used'])}"
        f" of {format_size(replay['bytes_reserved'])}",
        f"  memory    {format_size(memory['peak_bytes'])} at most, of "
        f"{format_size(memory['planned_bytes'])} planned",
    ]
    lines += describe_robot(status)
    if status["status"] == "running" and status["bottleneck"]:
        lines.append(f"  limit     {status['bottleneck']}")
    if status["processes"]:
        lines.append("Private memory, with each process's children and without the ring:")
    for process in status["processes"]:
        size = format_size(process["private_bytes"])
        lines.append(f"  {process['name']:<14}{size:>10}   pid {process['pid']}")
    if remote := status.get("remote_actors"):
        lines.append(
            "Remote actors:" if status["status"] == "running" else "Remote actors, at its end:"
        )
    for actor in remote or ():
        size, rate = format_size(actor["private_bytes"]), f"{actor['steps_per_s']:,.0f} steps/s"
        lines.append(
            f"  actor {actor['seat']:<8}{size:>10}   {rate}, pid {actor['pid']} on {actor['host']}"
        )
    if status["restarts"]:
        counts = (
            f"{status['actor_restarts']} of actors, {status['learner_restarts']} of the learner"
        )
        lines.append(f"Latest restarts (in all, {counts}):")
    for restart in status["restarts"]:
        when = format_duration(restart["elapsed_s"])
        lines.append(f"  {when}  {restart['name']} {restart['reason']}")
    return "\n".join(lines + ([status["error"]] if status["error"] else []))


def _rate(per_s: float | None) -> str:
    return f" ({per_s:,.0f}/s)" if per_s else ""


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"
