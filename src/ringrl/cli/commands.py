"""Runs each command. A command that needs torch in this process imports it only when it runs."""

import contextlib
import io
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

from ringrl.api.seeds import SeedSet, is_seed_set
from ringrl.cli.actor_command import run_actors
from ringrl.cli.arguments import BENCH_RUN_FLAGS
from ringrl.cli.report_command import run_report
from ringrl.core.config import Flags, RunConfig, merge_flags, parse_flags
from ringrl.core.errors import RefusedError
from ringrl.core.system import libc
from ringrl.core.system.machine import THREAD_SETTINGS
from ringrl.core.system.signals import StopSignals
from ringrl.protocol.keys import Key
from ringrl.reporting.console import Console, printable
from ringrl.reporting.status import format_status, read_status
from ringrl.storage.config_file import read_config
from ringrl.storage.run_folder import RunFolder
from ringrl.storage.status_file import strict_json
from ringrl.supervisor.hosts.relay import connect
from ringrl.supervisor.live_run import live_run
from ringrl.supervisor.plan.plan import make_plan
from ringrl.supervisor.processes.workers import Workers
from ringrl.supervisor.resume import is_serial, read_past, resumed_flags
from ringrl.supervisor.supervisor import Supervisor


def run(arguments: Namespace, signals: StopSignals) -> None:
    os.environ.update(THREAD_SETTINGS | dict(os.environ))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # An unencodable name must not end a run.
    match arguments.command:
        case "train" | "learner":
            _train(_run_flags(arguments), signals, own_actors=arguments.command == "train")
        case "actor" if arguments.connect:
            key, console = Key.read(Path(arguments.key)), Console(sys.stdout)
            connect(arguments.connect, key, arguments.actors, arguments.patience, console)
        case "actor":
            run_actors(RunFolder(arguments.run_dir), arguments.actors, Console(sys.stdout))
        case "plan":
            _plan(_run_flags(arguments), arguments.json)
        case "status":
            status = read_status(RunFolder(arguments.run_dir))
            print(strict_json(status) if arguments.json else printable(format_status(status)))
        case "eval":
            _eval(arguments)
        case "report":
            print(run_report(arguments))
        case "export":
            _export(arguments)
        case "bench":
            _bench(arguments)


def _run_flags(arguments: Namespace) -> Flags:
    names = {flag.name for flag in fields(RunConfig)}
    flags = parse_flags({key: value for key, value in vars(arguments).items() if key in names})
    stored = read_config(Path(arguments.config)) if arguments.config is not None else {}
    return merge_flags(stored, flags)


def _train(flags: Flags, signals: StopSignals, *, own_actors: bool) -> None:
    console = Console(sys.stdout, quiet=flags.get("quiet", False))
    if own_actors and is_seed_set(flags):
        seeds = SeedSet(flags, {})
        try:
            seeds.run()
        finally:
            # A seed that stopped without a checkpoint has already raised an error.
            signals.has_checkpoint = seeds.has_begun
    elif not is_serial(flags):
        with (
            Workers(console) as workers,
            live_run(flags, workers.call, console, signals, own_actors=own_actors) as run,
        ):
            Supervisor(run, workers, console, run.spec.config.actors if own_actors else 0).run()
    elif own_actors:
        from ringrl.supervisor.serial import run_serially

        run_serially(flags, console, signals)
    else:
        raise RefusedError("No actor can join a --serial run. Use `ringrl train --serial`.")


def _plan(flags: Flags, as_json: bool) -> None:
    flags.pop("seeds", None)  # The plan describes a single seed.
    if flags.get("resume"):
        folder = RunFolder.to_resume(flags)
        flags = resumed_flags(folder, flags, read_past(folder))
        if flags.get("real_time"):
            folder.require_robot_free()
    if flags.get("serial"):
        from ringrl.supervisor.serial import call_here

        with _output_to_stderr():
            plan = make_plan(flags, call_here)
    else:
        with Workers(Console(sys.stderr)) as workers:
            plan = make_plan(flags, workers.call)
    if as_json:
        print(strict_json(plan.memory.as_json() | {"replay_transitions": plan.transitions}))
    else:
        print(printable(plan.describe(in_full=True)))
    for warning in plan.warnings:
        Console(sys.stderr).warn(warning)
    plan.require_fit()


def _output_path(text: str) -> Path:
    path = Path(text).expanduser().absolute()
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise RefusedError(f"Cannot write {path}: {path.parent} is not a writable folder.")
    return path


def _export(arguments: Namespace) -> None:
    from ringrl.cli.export_command import export

    source, out = (Path(p).expanduser().absolute() for p in (arguments.run_dir, arguments.out))
    export(
        source,
        out,
        arguments.policy,
        arguments.recording,
        Console(sys.stdout),
        arguments.show_kwarg,
        {"algo": arguments.algo, "encoder": arguments.encoder},
    )


def _eval(arguments: Namespace) -> None:
    video = _output_path(arguments.video) if arguments.video else None
    with _output_to_stderr():
        from ringrl.cli.eval_command import run_eval

        text = run_eval(arguments, video)
    print(printable(text))


def _bench(arguments: Namespace) -> None:
    given = {key: getattr(arguments, key) for key in BENCH_RUN_FLAGS}
    own_flags = parse_flags({key: value for key, value in given.items() if value is not None})
    chart = _output_path(arguments.chart) if arguments.chart else None
    with _output_to_stderr():
        from ringrl.bench import figures
        from ringrl.bench.report import describe_machine, format_report, run_benchmark

        if chart:
            figures.require_matplotlib()
        console = Console(sys.stderr)
        report = run_benchmark(
            arguments.parts, own_flags, arguments.time, arguments.repeats, console
        )
    print(strict_json(report, indent=2) if arguments.json else printable(format_report(report)))
    if chart:
        figures.draw_ratios(describe_machine(report), report["ratios"], chart)


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Redirects stdout to stderr, so that an environment's prints, even from C, stay out of the
    command's output."""
    stdout = sys.stdout.fileno()
    saved = os.dup(stdout)
    os.dup2(sys.stderr.fileno(), stdout)
    try:
        yield
    finally:
        sys.stdout.flush()
        libc.flush_streams()
        os.dup2(saved, stdout)
        os.close(saved)
