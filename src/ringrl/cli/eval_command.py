"""Implements `ringrl eval`, which plays a run's stored policy greedily."""

import contextlib
import statistics
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from ringrl.actors.stored_run import StoredRun
from ringrl.api.evaluation import Evaluation
from ringrl.cli.human import Human
from ringrl.core.config import HUMAN, parse_flags
from ringrl.core.events import RESULTS, describe_results
from ringrl.reporting.console import Console
from ringrl.reporting.pictures import render_without_a_screen
from ringrl.reporting.video import filming
from ringrl.reporting.window import Window
from ringrl.storage.status_file import strict_json

_FLAGS = ("env", "env_kwargs", "wrapper", "max_episode_steps", "eval_max_steps", "seed")
_FIRST_PROGRESS_S, _PROGRESS_EVERY_S = 3.0, 0.5


def run_eval(arguments: Namespace, video: Path | None) -> str:
    """Runs the evaluation, and returns the text to print."""
    written = {key: value for key in _FLAGS if (value := getattr(arguments, key)) is not None}
    if arguments.opponent is not None:
        written["eval_opponent"] = arguments.opponent
    is_human = arguments.opponent == HUMAN
    episodes = arguments.episodes or (2 if is_human else 1 if video else 10)
    code = {"algo": arguments.algo, "encoder": arguments.encoder}
    run = StoredRun(arguments.run_dir, arguments.policy, code)
    torch.set_num_threads(1)
    if video and not arguments.render:
        render_without_a_screen()
    console = Console(sys.stderr)
    evaluation = Evaluation(run, parse_flags(written) | {"eval_episodes": episodes})
    policy, history = run.make_policy(evaluation.seeds[0])
    with contextlib.ExitStack() as stack:
        window = None
        if arguments.render:
            window = stack.enter_context(contextlib.closing(Window(f"ringrl: {run.path}")))
        environments = stack.enter_context(evaluation.making(rendering=bool(video or window)))
        greedy = evaluation.greedy(policy, run.config.accelerate)
        human = Human(environments) if is_human else None
        player = evaluation.player(environments, greedy, history, human)
        record_frame = stack.enter_context(filming(video, environments)) if video else lambda: None
        due_s = time.monotonic() + _FIRST_PROGRESS_S

        def show() -> None:
            nonlocal due_s
            record_frame()
            if window:
                window.show(environments, is_paced=not run.config.real_time)
            if time.monotonic() >= due_s and not human:
                due_s = time.monotonic() + _PROGRESS_EVERY_S
                returns = [episode.episode_return for episode in evaluation.played]
                mean = f", mean return {statistics.fmean(returns):.1f}" if returns else ""
                line = (
                    f"Played {len(returns)} of {episodes} episodes{mean}; the longest under way is "
                    f"at step {environments.episode_steps.max():,}"
                )
                console.show_progress([line], line)

        def has_left() -> bool:
            return bool((window and window.is_dismissed) or (human and human.has_left))

        result = evaluation.play(player, show, has_left, human.announce if human else None)
    return strict_json(result) if arguments.json else _describe(result)


def _describe(result: dict[str, Any]) -> str:
    if not (returns := result["returns"]):
        return "Play was stopped before an episode ended."
    episodes = "1 episode" if len(returns) == 1 else f"{len(returns)} episodes"
    lines = [
        f"Mean return {result['mean_return']:.1f} over {episodes} (from {min(returns):g} to "
        f"{max(returns):g}), with the {result['policy']} policy, of step {result['env_steps']:,}."
    ]
    means = result["episode_info"]
    if "opponent" in result:
        lines.append(f"Against {result['opponent']}, it {describe_results(means, len(returns))}.")
        means = {name: mean for name, mean in means.items() if name not in RESULTS}
    lines += (f"Mean {name}: {mean:.4g}" for name, mean in means.items())
    return "\n".join(lines)
