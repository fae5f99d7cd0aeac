"""A line of metrics as text."""

from typing import Any

from ringrl.launcher.plan import Plan
from ringrl.quantities import format_duration, format_size

_BAR_WIDTH = 24


def progress_line(metrics: dict[str, Any]) -> str:
    return "  ".join(
        [
            format_duration(metrics["elapsed_s"]),
            f"steps {metrics['env_steps']:,} ({_rate(metrics['steps_per_s'])})",
            f"updates {metrics['updates']:,} ({_rate(metrics['updates_per_s'])})",
            f"return {_returns(metrics)}",
            f"ring {metrics['replay']['transitions']:,}",
            f"memory {format_size(metrics['memory_bytes'])}",
        ]
    )


def progress_panel(metrics: dict[str, Any], plan: Plan) -> list[str]:
    config = plan.run.config
    steps, elapsed_s = metrics["env_steps"], metrics["elapsed_s"]
    held, memory = metrics["replay"]["transitions"], metrics["memory_bytes"]
    planned = plan.memory.planned_bytes
    limits = [(steps, config.steps), (elapsed_s, config.time)]
    done = max((amount / limit for amount, limit in limits if limit), default=None)
    of_steps = f" of {config.steps:,}" if config.steps else ""
    return [
        "",
        f"steps   {_bar(done)}{steps:,}{of_steps} in {format_duration(elapsed_s)}",
        f"ring    {_bar(held / plan.transitions)}{held:,} of about {plan.transitions:,}",
        f"memory  {_bar(memory / planned)}{format_size(memory)} of {format_size(planned)} planned",
        f"speed   steps {_rate(metrics['steps_per_s'])}, updates {_rate(metrics['updates_per_s'])}",
        f"return  {_returns(metrics)}, after {metrics['episodes']:,} episodes",
    ]


def _bar(share: float | None) -> str:
    if share is None:
        return ""
    return f"[{'#' * round(min(share, 1) * _BAR_WIDTH):-<{_BAR_WIDTH}}] "


def _rate(per_s: float | None) -> str:
    return "-" if per_s is None else f"{per_s:,.0f}/s"


def _returns(metrics: dict[str, Any]) -> str:
    training, greedy = metrics["mean_return"], metrics["eval_return"]
    text = "-" if training is None else f"{training:.1f}"
    return text if greedy is None else f"{text} (greedy {greedy:.1f})"
