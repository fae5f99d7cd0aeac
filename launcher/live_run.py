"""What every run has, serial or not: its folder, its memory, and a record of how it ended."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ringrl.errors import RefusedError, RingrlError
from ringrl.launcher.console import Console
from ringrl.launcher.monitor import Monitor
from ringrl.launcher.plan import Plan
from ringrl.launcher.run_folder import RunFolder, new_run_dir
from ringrl.launcher.signals import Interrupted, StopSignals
from ringrl.policy_file import FINAL_POLICY, save_policy
from ringrl.quantities import format_duration, format_size
from ringrl.shm.memory import reserve
from ringrl.shm.weights import WeightsReader, weights_memory_bytes
from ringrl.specs import RunSpec


@dataclass
class LiveRun:
    spec: RunSpec
    folder: RunFolder
    ring_fd: int
    weights_fd: int
    monitor: Monitor
    signals: StopSignals
    reached: str | None = None

    def should_stop(self) -> bool:
        self.reached = self.reached or self.monitor.reached
        return self.reached is not None or self.signals.received is not None


@contextlib.contextmanager
def live_run(plan: Plan, console: Console, signals: StopSignals) -> Iterator[LiveRun]:
    plan.require_fit()
    config = plan.run.config
    with contextlib.ExitStack() as stack:
        ring_fd = _reserve(stack, "ringrl-ring", plan.memory.replay_bytes)
        weights_fd = _reserve(stack, "ringrl-weights", weights_memory_bytes(plan.run.weights))
        folder = RunFolder(config.run_dir or new_run_dir(config.env))
        spec = replace(plan.run, config=replace(config, run_dir=str(folder.path)))
        stack.enter_context(folder.claim(config))
        console.open_logs(folder.path)
        console.say(f"{plan.describe()}\nRun folder: {folder.path}")
        run = LiveRun(spec, folder, ring_fd, weights_fd, Monitor(plan, folder, console), signals)
        try:
            with signals.deferred():
                yield run
        except (Interrupted, KeyboardInterrupt):
            _record_end(run, console, "interrupted")
            raise
        except BaseException as error:
            console.log(str(error))
            _record_end(run, console, "failed", str(error))
            if isinstance(error, RefusedError):
                raise RingrlError(str(error)) from None  # exit code 2 promises nothing was written
            raise
        _record_end(run, console, "finished")


def _reserve(stack: contextlib.ExitStack, name: str, size: int) -> int:
    try:
        fd = reserve(name, size)
    except OSError as error:
        raise RefusedError(
            f"Cannot reserve {format_size(size)} of shared memory: {error.strerror}. "
            "Pass a smaller --replay-memory, and check `ulimit -f`."
        ) from None
    stack.callback(os.close, fd)
    return fd


def _record_end(run: LiveRun, console: Console, status: str, error: str | None = None) -> None:
    # From the shared slots, so that the policy is saved even if the learner is gone.
    reader = WeightsReader(run.weights_fd, run.spec.weights)
    if (weights := reader.read_newer()) is not None:
        save_policy(run.folder.path / FINAL_POLICY, weights, run.spec.env, reader.env_steps)
    run.monitor.tick(last=True)
    summary = run.monitor.summary()
    run.folder.write_summary({"status": status, "reached": run.reached, "error": error} | summary)

    why = f", having reached --{run.reached.replace('_', '-')}" if run.reached else ""
    lines = [
        f"{status.capitalize()} after {summary['env_steps']:,} steps, {summary['updates']:,} "
        f"updates and {format_duration(summary['elapsed_s'])}{why}."
    ]
    if summary["mean_return"] is not None:
        lines.append(f"Mean return of recent training episodes: {summary['mean_return']:.1f}")
    if summary["best_eval_return"] is not None:
        lines.append(
            f"Best greedy evaluation: {summary['best_eval_return']:.1f}, "
            f"at {summary['best_eval_steps']:,} steps"
        )
    console.keep_panel()
    console.say("\n".join([*lines, f"Results are in {run.folder.path}"]))
