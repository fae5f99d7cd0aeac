"""The parts of every run, serial or not: its folder, its memory, and a record of how it ended."""

import contextlib
import os
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ringrl.core.config import OWN_LOOP, STOP_CRITERIA, Flags, flag_name
from ringrl.core.errors import RefusedError, RingrlError
from ringrl.core.quantities import format_duration, format_size
from ringrl.core.specs import RunSpec
from ringrl.core.system.files import WriteError, writing
from ringrl.core.system.process_memory import private_bytes
from ringrl.core.system.signals import Interrupted, StopSignals
from ringrl.core.user_code import privacy, variables
from ringrl.core.warning_route import route_warnings
from ringrl.protocol.keys import ACTOR_KEY, provide_keys
from ringrl.protocol.messages import Progress
from ringrl.remote.listening import listen_at, open_port
from ringrl.reporting.console import Console
from ringrl.reporting.display import describe_robot
from ringrl.shm.memory import reserve
from ringrl.shm.weights import WeightsReader, WeightsWriter, weights_memory_bytes
from ringrl.storage.calls_file import CALLS
from ringrl.storage.policy_file import FINAL_POLICY, StoredPolicy, save_policy
from ringrl.storage.run_folder import RunFolder, new_run_dir
from ringrl.supervisor.changed_environment import set_aside_old_results
from ringrl.supervisor.hosts.robot_orders import ExternalRobot
from ringrl.supervisor.monitor import Monitor
from ringrl.supervisor.plan.init_from import initial_weights
from ringrl.supervisor.plan.plan import Caller, make_plan
from ringrl.supervisor.plan.real_time import with_one_robot
from ringrl.supervisor.resume import Past, read_past, resumed_flags, set_aside_what_would_be_lost
from ringrl.supervisor.stored_calls import calls_to_repeat

FIRST_UPDATE = "Learning has begun."


@dataclass(kw_only=True)
class LiveRun:
    spec: RunSpec
    folder: RunFolder
    ring_fd: int
    weights_fd: int
    snapshot_fd: int | None
    results_fd: int | None
    """`Membership` describes `snapshot_fd` and `results_fd`."""
    listening_fd: int | None
    budget_bytes: int
    console: Console
    monitor: Monitor
    signals: StopSignals
    host_pid: int | None
    reached: str | None = None
    _has_answered_signal: bool = False

    def should_stop(self) -> bool:
        if self.signals.received and not self._has_answered_signal:
            self._has_answered_signal = True
            self.console.say(
                "Stopping with a checkpoint; a second Ctrl-C ends the run without one."
            )
        self.reached = self.reached or self.monitor.reached
        return (
            self.reached is not None
            or self.monitor.progress.is_last
            or self.signals.received is not None
        )

    def take_progress(self, progress: Progress) -> None:
        has_saved = progress.checkpoints not in (0, self.monitor.progress.checkpoints)
        if progress.updates and not self.monitor.progress.updates:
            self.console.log(FIRST_UPDATE)
        self.monitor.progress = progress
        self.monitor.actors.take(progress.actors)
        if self.folder.is_deleted():
            raise RingrlError(
                f"The run's folder is gone, so it can save nothing: {self.folder.path}"
            )
        if has_saved and (failure := self.save_policy()):
            self.console.warn(failure, once=True)

    def save_policy(self) -> str | None:
        """Saves the newest published weights as the final policy. Returns the error, if any."""
        # The weights come from the shared slots, so that this works even if the learner is gone.
        policies = []
        for fd in filter(None, (self.results_fd, self.weights_fd)):
            reader = WeightsReader(fd, self.spec.weights)
            if (weights := reader.read_newer()) is not None:
                label = reader.env_steps, reader.updates
                policies.append(StoredPolicy.of_run(self.spec, weights, *label))
        if policies:
            newest = max(policies, key=lambda policy: policy.updates or 0)
            try:
                save_policy(self.folder.path / FINAL_POLICY, newest)
            except WriteError as error:
                return str(error)
        return None


@contextlib.contextmanager
def live_run(
    flags: Flags,
    call: Caller,
    console: Console,
    signals: StopSignals,
    *,
    own_actors: bool = True,
    host_pid: int | None = None,
    has_callbacks: bool = False,
    code_fds: Sequence[int] = (),
) -> Iterator[LiveRun]:
    """Plans a run and sets it up. Nothing is written, and no memory is reserved, until the run has
    passed every check. `host_pid` is the user's program, if its own loop is the learner.

    Only a run that must wait for its robot's actor makes its folder and keys before the checks."""
    route_warnings(partial(console.warn, once=True))
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as planning:
        past, folder, port = Past(), None, None
        if flags.get("resume"):
            folder = RunFolder.to_resume(flags)
            stack.enter_context(folder.lock())
            past = read_past(folder)
            flags = resumed_flags(folder, flags, past)
            may_call = has_callbacks or host_pid is not None
            past = replace(past, adjustments=calls_to_repeat(folder, flags["env"], may_call))
            signals.has_checkpoint = past.checkpoint is not None
        elif "run_dir" in flags:
            RunFolder(flags["run_dir"]).require_unused()
        if flags.get("algo") == OWN_LOOP and host_pid is None:
            raise RefusedError("That run's learner is a Python loop. Start it with ringrl.Learner.")
        host_bytes = private_bytes([host_pid] if host_pid else [])
        if flags.get("real_time") and (flags.get("listen") or not own_actors):
            with_one_robot(flags)  # This refuses flags before anything is written.
            folder = folder or _new_folder(stack, flags.get("run_dir"), flags.get("env", "run"))
            if address := flags.get("listen"):
                resumed = flags["run_dir"] if flags.get("resume") else None
                port = stack.enter_context(listen_at(address, resumed))
                with writing(folder.path / ACTOR_KEY):
                    provide_keys(folder.path)
            call = planning.enter_context(ExternalRobot(call, console, folder, port, code_fds))
        plan = make_plan(flags, call, own_actors=own_actors, host_bytes=host_bytes)
        plan.require_fit()
        past.require_same_model(plan.run)
        weights = initial_weights(plan.run)

        config = plan.run.config
        if config.listen and port is None:
            port = stack.enter_context(open_port(plan.run))
        ring_fd = _reserve(stack, "ringrl-ring", plan.memory.rings_bytes)
        weights_bytes = weights_memory_bytes(plan.run.weights)
        weights_fd = _reserve(stack, "ringrl-weights", weights_bytes)
        snapshot_fd = results_fd = None
        if config.serial:
            results_fd = _reserve(stack, "ringrl-results", weights_bytes)
        else:
            size = plan.memory.snapshot_bytes
            snapshot_fd = _reserve(stack, "ringrl-snapshots", size, may_grow=True)
        if weights is not None:
            WeightsWriter(weights_fd, plan.run.weights).publish(weights, env_steps=0)
        del weights
        folder = folder or _new_folder(stack, config.run_dir, plan.data.run_name(config))
        # From here on, a stop waits until there is a checkpoint to resume from.
        stack.enter_context(signals.deferred())
        signals.has_checkpoint = False
        past, changed = set_aside_old_results(folder, past, config)
        try:
            kept = set_aside_what_would_be_lost(folder, past) if config.resume else []
        except WriteError as error:
            raise RefusedError(str(error)) from None
        folder.begin(config, defaulted=plan.defaulted)
        if port:
            with writing(folder.path / ACTOR_KEY):
                provide_keys(folder.path)
        planning.close()
        console.open_logs(folder.path)
        console.say(f"{plan.describe()}\nRun folder: {folder.path}")
        for text in filter(None, [*plan.warnings, changed, *kept]):
            console.warn(text)
        if config.resume and past.checkpoint is None:
            console.warn("The run saved no checkpoint, so it starts from the beginning.")
        if calls := past.adjustments.calls:
            methods = ", ".join(dict.fromkeys(repr(call.method) for call in calls))
            console.say(f"The environments get the earlier calls of {methods}, from {CALLS}.")
        run = LiveRun(
            spec=replace(
                plan.run,
                config=replace(config, run_dir=os.fspath(folder.path)),
                variables=variables.to_send(config.send_env),
            ),
            folder=folder,
            ring_fd=ring_fd,
            weights_fd=weights_fd,
            snapshot_fd=snapshot_fd,
            results_fd=results_fd,
            listening_fd=port.fileno() if port else None,
            budget_bytes=plan.memory.budget.size,
            console=console,
            monitor=Monitor(plan, folder, console, past),
            signals=signals,
            host_pid=host_pid,
        )
        with _recording_outcome(run, past):
            yield run


@contextlib.contextmanager
def _recording_outcome(run: LiveRun, past: Past) -> Iterator[None]:
    signals = run.signals
    try:
        try:
            yield
        except (Interrupted, KeyboardInterrupt):  # a second Ctrl-C
            signals.received = signals.received or signal.SIGINT
        finally:
            policy_failure = run.save_policy()
        last = run.monitor.progress
        signals.has_checkpoint = last.is_last and not last.checkpoint_failure
        if signals.received and not last.is_last:
            raise RingrlError("The run was stopped without a last checkpoint.")
        if failure := last.checkpoint_failure or policy_failure:
            raise RingrlError(failure)
    except BaseException as error:
        run.console.log(str(error))
        _record_end(run, "failed", privacy.hide(str(error)))
        if isinstance(error, RefusedError):
            raise RingrlError(str(error)) from None  # exit code 2 promises nothing was written
        raise
    _record_end(run, "interrupted" if signals.received else "finished")
    took_no_step = past.checkpoint and past.checkpoint.env_steps == run.monitor.env_steps
    if run.reached in STOP_CRITERIA and took_no_step:
        flag = flag_name(run.reached)
        run.console.warn(
            f"No step was taken: {flag} counts from the run's beginning. Raise it to go on."
        )


def _new_folder(stack: contextlib.ExitStack, run_dir: str | None, name: str) -> RunFolder:
    folder = RunFolder(run_dir or new_run_dir(name))
    stack.enter_context(folder.lock())
    folder.require_unused()
    return folder


def _reserve(stack: contextlib.ExitStack, name: str, size: int, *, may_grow: bool = False) -> int:
    try:
        fd = reserve(name, size, may_grow=may_grow)
    except OSError as error:
        raise RefusedError(
            f"Cannot reserve {format_size(size)} of shared memory: {error.strerror}. "
            "Pass a smaller --replay-memory, and check `ulimit -f`."
        ) from None
    stack.callback(os.close, fd)
    return fd


def _record_end(run: LiveRun, status: str, error: str | None = None) -> None:
    summary = run.monitor.finish(status, run.reached, error)
    why = f", having reached {flag_name(run.reached)}" if run.reached else ""
    why = ", stopped by a callback" if run.reached == "callback" else why
    counts = run.monitor.plan.data.describe_counts(summary["env_steps"], summary["updates"])
    duration = format_duration(summary["elapsed_s"])
    lines = [f"{status.capitalize()} after {counts} and {duration}{why}."]
    if summary["mean_return"] is not None:
        lines.append(f"Mean return of recent training episodes: {summary['mean_return']:.1f}")
    if summary["best_eval_return"] is not None:
        lines.append(
            f"Best greedy evaluation: {summary['best_eval_return']:.1f}, "
            f"at {summary['best_eval_steps']:,} steps"
        )
    lines += run.monitor.evaluations.describe_last_match()
    lines += (f"Mean {name}: {value:.4g}" for name, value in summary["episode_info"].items())
    lines += describe_robot(summary)
    if not run.folder.is_deleted():
        go_on = "; --resume continues from there" if status == "interrupted" else ""
        lines.append(f"Results are in {run.folder.path}{go_on}")
        if status == "failed" and not run.signals.has_checkpoint:
            lines.append(run.folder.resume_advice())
    run.console.keep_panel()
    run.console.say("\n".join(lines))
    for text in run.monitor.caveats():
        run.console.warn(text)
