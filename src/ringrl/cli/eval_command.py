"""Implements `ringrl eval`, which plays a run's stored policy greedily."""

import contextlib
import statistics
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from ringrl.accel.greedy import GreedyPolicy
from ringrl.actors.playing import Player
from ringrl.actors.stored_run import StoredRun
from ringrl.api.evaluation import Evaluation
from ringrl.core.config import parse_flags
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
    episodes = arguments.episodes or (1 if video else 10)
    code = {"algo": arguments.algo, "encoder": arguments.encoder}
    run = StoredRun(arguments.run_dir, arguments.policy, code)
    torch.set_num_threads(1)
    if video and not arguments.render:
        render_without_a_screen()
    console = Console(sys.stderr)
    evaluation = Evaluation(run, parse_flags(written) | {"eval_episodes": episodes})
    with contextlib.ExitStack() as stack:
        window = None
        if arguments.render:
            window = stack.enter_context(contextlib.closing(Window(f"ringrl: {run.path}")))
        environments = stack.enter_context(evaluation.making(rendering=bool(video or window)))
        policy, history = run.make_policy(evaluation.seeds[0])
        player = Player(environments, GreedyPolicy(policy, run.config.accelerate), history)
        record_frame = stack.enter_context(filming(video, environments)) if video else lambda: None
        due_s = time.monotonic() + _FIRST_PROGRESS_S

        def show() -> None:
            nonlocal due_s
            record_frame()
            if window:
                window.show(environments)
            if time.monotonic() >= due_s:
                due_s = time.monotonic() + _PROGRESS_EVERY_S
                returns = [episode.episode_return for episode in evaluation.played]
                mean = f", mean return {statistics.fmean(returns):.1f}" if returns else ""
                line = (
                    f"Played {len(returns)} of {episodes} episodes{mean}; the longest under way is "
                    f"at step {environments.episode_steps.max():,}"
                )
                console.show_progress([line], line)

        result = evaluation.play(player, show, lambda: bool(window and window.is_dismissed))
    return strict_json(result) if arguments.json else _describe(result)


def _describe(result: dict[str, Any]) -> str:
    if not (returns := result["returns"]):
        return "The window was closed before an episode ended."
    episodes = "1 episode" if len(returns) == 1 else f"{len(returns)} episodes"
    lines = [
        f"Mean return {result['mean_return']:.1f} over {episodes} (from {min(returns):g} to "
        f"{max(returns):g}), with the {result['policy']} policy, of step {result['env_steps']:,}."
    ]
    lines += (f"Mean {name}: {mean:.4g}" for name, mean in result["episode_info"].items())
    return "\n".join(lines)
