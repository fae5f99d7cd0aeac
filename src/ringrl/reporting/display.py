"""Formatting a run's metrics as a progress line or a live panel."""

from typing import Any

from ringrl.core.config import FREE, RunConfig
from ringrl.core.quantities import format_duration, format_size

_BAR_WIDTH = 24
_MOST_HOST_LINES = 6
_ACTOR_BOUND_IDLE_FRACTION = 0.25
"""The actors are the bottleneck if the learner waits for more than this fraction of its time."""


def progress_line(metrics: dict[str, Any], config: RunConfig) -> str:
    columns = [
        format_duration(metrics["elapsed_s"]),
        f"steps {metrics['env_steps']:,} ({_rate(metrics['steps_per_s'])})",
        f"updates {metrics['updates']:,} ({_rate(metrics['updates_per_s'])})",
        f"return {_episodes(metrics)}",
        *_training(metrics),
        f"ring {metrics['replay']['transitions']:,}",
        f"memory {format_size(metrics['memory_bytes'])}",
    ]
    if hosts := metrics["remote_hosts"].values():
        total = {key: sum(host[key] for host in hosts) for key in next(iter(hosts))}
        where = next(iter(metrics["remote_hosts"])) if len(hosts) == 1 else f"{len(hosts)} hosts"
        columns.append(f"remote {_remote(where, total)}")
    if times := metrics.get("real_time"):
        columns.append(_step_times(times))
    if left := _time_left(metrics, config):
        columns.append(left)
    if limit := bottleneck(metrics, config):
        columns.append(f"bottleneck {limit}")
    return "  ".join(columns)


def progress_panel(
    metrics: dict[str, Any], config: RunConfig, capacity: int, planned: int
) -> list[str]:
    steps, elapsed_s = metrics["env_steps"], metrics["elapsed_s"]
    held, memory = metrics["replay"]["transitions"], metrics["memory_bytes"]
    limits = [(steps, config.steps), (metrics["updates"], config.updates), (elapsed_s, config.time)]
    done = max((amount / limit for amount, limit in limits if limit), default=None)
    of_steps = f" of {config.steps:,}" if config.steps else ""
    times = ", ".join(filter(None, [format_duration(elapsed_s), _time_left(metrics, config)]))
    of_planned = f"{format_size(memory)} of {format_size(planned)} planned"
    rates = f"steps {_rate(metrics['steps_per_s'])}, updates {_rate(metrics['updates_per_s'])}"
    return [
        "",
        f"steps       {_bar(done)}{steps:,}{of_steps}",
        f"ring        {_bar(held / capacity)}{held:,} of about {capacity:,}",
        f"memory      {_bar(memory / planned)}{of_planned}",
        f"time        {times}",
        f"return      {_episodes(metrics)}; {metrics['episodes']:,} episodes",
        f"training    {', '.join(_training(metrics)) or '-'}",
        f"speed       {rates}",
        *_remote_lines(metrics["remote_hosts"]),
        *([f"robot       {_step_times(metrics['real_time'])}"] if config.real_time else []),
        f"bottleneck  {bottleneck(metrics, config) or '-'}",
    ]


def describe_robot(status: dict[str, Any]) -> list[str]:
    """Returns lines on the step times and the overridden steps, for a run that has either."""
    lines = [f"Robot: {_step_times(status['real_time'])}"] if "real_time" in status else []
    if overridden := status.get("overridden_steps"):
        lines.append(f"Overridden: {overridden:,} of {status['env_steps']:,} steps")
    return lines


def _step_times(times: dict[str, Any]) -> str:
    return (
        f"period {times['period_ms']:.1f} ms (worst {times['worst_period_ms']:.1f}), ringrl adds "
        f"{times['added_ms']:.2f} ms (worst {times['worst_added_ms']:.2f}), "
        f"{times['waiting_steps']:,} steps waiting, {times['dropped_steps']:,} dropped"
    )


def _remote_lines(hosts: dict[str, dict[str, int]]) -> list[str]:
    lines = [_remote(*host) for host in hosts.items()]
    if len(lines) > _MOST_HOST_LINES:
        lines[_MOST_HOST_LINES - 1 :] = [f"and {len(lines) - _MOST_HOST_LINES + 1} more hosts"]
    return [f"remote      {line}" for line in lines]


def _remote(where: str, sums: dict[str, int]) -> str:
    size = format_size(sums["private_bytes"])
    return f"{sums['actors']} on {where} ({_rate(sums['steps_per_s'])}, {size})"


def bottleneck(metrics: dict[str, Any], config: RunConfig) -> str | None:
    """Names the side that limits the run's speed, and the flag that would help."""
    idle = metrics["learner_idle"]
    if idle is None or not metrics["updates"] or config.serial or config.dataset:
        return None
    if config.real_time:
        is_behind = idle < _ACTOR_BOUND_IDLE_FRACTION and config.samples_per_insert != FREE
        return "learner: it may make fewer updates than the ratio allows" if is_behind else None
    if config.samples_per_insert == FREE:
        return "neither: both sides run free"
    if idle > _ACTOR_BOUND_IDLE_FRACTION:
        more = "add remote ones" if config.listen else "raise --actors"
        return f"actors (the learner waits {idle:.0%} of the time): {more}"
    is_slow = config.device == "cpu" and (metrics["updates_per_s"] or 0) < 200
    on_a_gpu = ", or use --device cuda" if is_slow else ""
    return f"learner: lower --samples-per-insert (this changes learning){on_a_gpu}"


def _time_left(metrics: dict[str, Any], config: RunConfig) -> str | None:
    times_s = [config.time - metrics["elapsed_s"]] if config.time else []
    if config.updates and metrics["updates_per_s"]:
        times_s.append((config.updates - metrics["updates"]) / metrics["updates_per_s"])
    if config.steps and metrics["steps_per_s"]:
        times_s.append((config.steps - metrics["env_steps"]) / metrics["steps_per_s"])
    if not times_s:
        return None
    at_most = "" if config.stop_return is None else "at most "
    return f"{at_most}{format_duration(max(min(times_s), 0))} left"


def _bar(fraction: float | None) -> str:
    if fraction is None:
        return ""
    return f"[{'#' * round(min(fraction, 1) * _BAR_WIDTH):-<{_BAR_WIDTH}}] "


def _rate(per_s: float | None) -> str:
    return "-" if per_s is None else f"{per_s:,.0f}/s"


def _episodes(metrics: dict[str, Any]) -> str:
    training, greedy = metrics["mean_return"], metrics["eval_return"]
    text = "-" if training is None else _number(training)
    if greedy is not None:
        text += f" (greedy {_number(greedy)})"
    if length := metrics.get("mean_length"):
        text += f", length {length:,.0f}"
    for name, value in list(metrics["episode_info"].items())[:3]:
        text += f", {' '.join(name.split())} {_number(value)}"
    return text


def _training(metrics: dict[str, Any]) -> list[str]:
    """Formats the loss, or up to three named losses, and epsilon."""
    values = metrics["trainer"]
    losses = ["loss"] if "loss" in values else [name for name in values if name.endswith("loss")]
    shown = [name for name in (*losses[:3], "epsilon") if values.get(name) is not None]
    return [f"{' '.join(name.split())} {values[name]:.3g}" for name in shown]


def _number(value: float) -> str:
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"
