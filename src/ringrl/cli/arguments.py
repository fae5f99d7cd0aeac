"""Parses the command line. It imports nothing heavy, so that `--help` is instant."""

import argparse
import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import MISSING, fields
from functools import partial
from typing import Any, NoReturn

from ringrl.bench.parts import PARTS, QUICK_PARTS
from ringrl.core.config import RunConfig, flag_name, parse_address, unknown_option
from ringrl.core.errors import RefusedError, unknown_name
from ringrl.core.names import SETTINGS
from ringrl.core.quantities import parse_count, parse_duration, parse_number
from ringrl.core.version import __version__

_COMMANDS = {
    "train": "train an agent, with a learner and its actors; with no flags, solve CartPole",
    "learner": "start a run without actors, for `ringrl actor` to join",
    "actor": "add actors to a run, and wait for the run if it has not started",
    "plan": "show a run's memory plan without training",
    "status": "show a live or finished run's progress, rates and memory per process",
    "eval": "evaluate a run's policy",
    "report": "write an HTML report of one run, or a comparison of several",
    "export": "export a run's transitions as a data set, or its policy as a standalone model",
    "bench": "measure throughput on this machine",
}
BENCH_RUN_FLAGS = ("env", "env_kwargs", "algo", "set")
_UNITS = (
    "Write counts as 1000000, 1_000_000, 1e6 or 1M, sizes as 512MiB, 2GB or 2g, and durations as "
    "90, 90s, 30m or 2h. Defaults that are not shown depend on the algorithm and the spaces; "
    "`ringrl plan` prints them."
)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        self.flags: list[str] = []
        super().__init__(allow_abbrev=False, **options)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        self.flags += [name[2:].replace("-", "_") for name in names if name.startswith("--")]
        return super().add_argument(*names, **options)

    def add_value(self, flag: str, parse: Callable[[str], object], **options: Any) -> None:
        def checked(value: str) -> object:
            try:
                return parse(value)
            except ValueError as allowed:
                raise RefusedError(f"{flag} got {value!r}, but takes {allowed}.") from None

        self.add_argument(flag, type=checked, **options)

    def error(self, message: str) -> NoReturn:
        raise RefusedError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    root = _Parser(prog="ringrl", description="Reinforcement learning through a shared ring.")
    root.add_argument("--version", action="version", version=f"ringrl {__version__}")
    subparsers = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {
        name: subparsers.add_parser(name, help=summary, description=summary)
        for name, summary in _COMMANDS.items()
    }
    for name in ("train", "learner", "plan"):
        _add_run_flags(commands[name])
    for name in ("plan", "status", "eval", "report", "bench"):
        commands[name].add_argument("--json", action="store_true", help="print one JSON document")

    commands["status"].add_argument("run_dir", metavar="DIR", help="the run's folder")

    report = commands["report"]
    report.add_argument("run_dirs", nargs="+", metavar="DIR", help="runs, or a folder of seeds")
    report.add_argument(
        "--out",
        metavar="FILE",
        help="the file to write (default: report.html in the run's folder, or in the current "
        "folder for several runs; none with --json)",
    )
    report.add_value(
        "--episodes",
        parse_count,
        metavar="N",
        help="score each run's final policy on N episodes now (default: its last evaluation)",
    )
    report.add_value(
        "--score-range",
        _parse_score_range,
        action="append",
        default=[],
        metavar="TASK=LOW:HIGH",
        help="the returns that count as 0 and 1 in a task's normalised score; repeatable",
    )

    actor = commands["actor"]
    actor.add_argument("--run-dir", metavar="DIR", help="the folder of a run on this machine")
    actor.add_value(
        "--connect", parse_address, metavar="HOST:PORT", help="the --listen address of a remote run"
    )
    actor.add_argument("--key", metavar="FILE", help="with --connect, the run's actor.key file")
    actor.add_value(
        "--patience",
        parse_duration,
        default="5m",
        metavar="DURATION",
        help="with --connect, give up after this long without an answer (default: %(default)s)",
    )
    actor.add_value(
        "--actors", parse_count, default=1, metavar="N", help="actor processes (default: 1)"
    )

    play = commands["eval"]
    play.add_value(
        "--episodes",
        parse_count,
        metavar="N",
        help="episodes to play (default: 10; 1 with --video, and 2 against a person)",
    )
    play.add_value(
        "--seed",
        partial(parse_count, least=0),
        metavar="N",
        help="the seed of the episodes (default: the run's)",
    )
    play.add_argument("--env", help="the environment (default: the run's evaluation environment)")
    play.add_argument("--env-kwargs", metavar="JSON", help="override the environment's arguments")
    play.add_argument("--wrapper", action="append", help="replace the run's wrappers; repeatable")
    play.add_argument(
        "--max-episode-steps", metavar="N", help="override the environment's time limit"
    )
    play.add_argument("--eval-max-steps", metavar="N", help="truncate episodes after N steps")
    play.add_argument(
        "--video", metavar="FILE", help="record the episodes to an .mp4 or .webm file"
    )
    play.add_argument(
        "--opponent",
        help="in a two-player game: random, human, a run's folder, or module:function "
        "(default: the run's --eval-opponent)",
    )
    play.add_argument("--render", action="store_true", help="play the episodes in a window")

    export = commands["export"]
    export.add_argument(
        "--out",
        metavar="PATH",
        help="FILE.npz, a Minari folder such as my-data-v0, FILE.pt2 or FILE.onnx (required)",
    )
    export.add_argument(
        "--recording",
        action="store_true",
        help="export every transition that --record kept, instead of the saved replay buffer",
    )
    for command in (report, export):
        command.add_argument(
            "--show-kwarg",
            action="append",
            default=[],
            metavar="NAME",
            help="include this key of the run's --env-kwargs; repeatable",
        )
    for command in (play, export):
        command.add_argument(
            "run_dir", metavar="DIR", help="the run's folder, or a policy's .safetensors file"
        )
        for key in ("algo", "encoder"):
            summary = f"where the run's own {key} is now: path/file.py:Name or module:Name"
            command.add_argument(f"--{key}", metavar="CODE", help=summary)
        command.add_argument(
            "--policy",
            choices=["best", "final"],
            help="the policy to use (default: best if the run was evaluated, else final)",
        )
    _add_bench_flags(commands["bench"])

    if argv and not argv[0].startswith("-") and argv[0] not in commands:
        raise unknown_name("command", argv[0], commands)
    arguments, unknown = root.parse_known_args(_with_negatives_attached(argv))
    command = commands[arguments.command]
    if unknown and unknown[0].startswith("-"):
        settings = SETTINGS if "set" in command.flags else ()
        raise unknown_option("flag", unknown[0].partition("=")[0], command.flags, settings)
    if unknown:
        command.error(f"unexpected {unknown[0]!r}")
    # These checks follow the unknown flags, so that a misspelt flag gets its suggestion.
    if command is actor and (arguments.run_dir is None) == (arguments.connect is None):
        command.error("either --run-dir or --connect is required")
    if command is actor and (arguments.key is None) != (arguments.connect is None):
        command.error("--connect and --key go together")
    if command is export and arguments.out is None:
        command.error("--out is required")
    if arguments.command == "bench" and arguments.env is None:
        for key in BENCH_RUN_FLAGS:
            if getattr(arguments, key) is not None:
                command.error(f"{flag_name(key)} needs --env")
    return arguments


def _parse_score_range(value: str) -> tuple[str, tuple[float, float]]:
    task, _, ends = value.rpartition("=")
    with contextlib.suppress(ValueError):
        low, high = map(parse_number, ends.split(":"))
        if task and low < high:
            return task, (low, high)
    raise ValueError("TASK=LOW:HIGH with LOW under HIGH, such as Pendulum-v1=-1200:-150")


def _add_bench_flags(parser: _Parser) -> None:
    def parse_parts(value: str) -> list[str]:
        parts = PARTS if value == "all" else [part.strip() for part in value.split(",")]
        if not set(parts) <= {*PARTS, "none"}:
            raise ValueError(f"all, none, or some of {','.join(PARTS)}")
        return parts

    for flag, parse, default, metavar, summary in [
        ("--parts", parse_parts, ",".join(QUICK_PARTS), "A,B", "the parts to run, or all, or none"),
        (
            "--time",
            parse_duration,
            "0.5s",
            "DURATION",
            "time per training measurement; the rest scale with it",
        ),
        ("--repeats", parse_count, "3", "N", "repeats of each measurement"),
    ]:
        summary += " (default: %(default)s)"
        parser.add_value(flag, parse, default=default, metavar=metavar, help=summary)
    parser.add_argument(
        "--chart", metavar="FILE", help="also draw the speed relative to other libraries, as a PNG"
    )
    parser.add_argument("--env", help="also measure this environment, and recommend process counts")
    for key in BENCH_RUN_FLAGS[1:]:
        action = "append" if key == "set" else "store"
        parser.add_argument(flag_name(key), action=action, help="with --env, as in `ringrl train`")


def _add_run_flags(parser: _Parser) -> None:
    parser.epilog = _UNITS
    for flag in fields(RunConfig):
        if not flag.metadata["help"]:
            continue
        options = {"default": argparse.SUPPRESS, "help": flag.metadata["help"]}
        if flag.type is bool:
            options["action"] = argparse.BooleanOptionalAction
        else:
            is_repeatable = flag.name == "set" or flag.type == list[str]
            options["action"] = "append" if is_repeatable else "store"
            options["metavar"] = flag.metadata["metavar"]
            if flag.default not in (MISSING, None):
                options["help"] += f" (default: {flag.default})"
        parser.add_argument(flag_name(flag.name), **options)
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="read flags from a TOML file; the command line overrides it",
    )


def _with_negatives_attached(argv: Sequence[str]) -> list[str]:
    """Attaches negative values with "=", or argparse would read a value like -1e3 as a flag."""
    attached: list[str] = []
    for word in argv:
        if attached and re.match(r"-\.?\d", word) and re.fullmatch(r"--[\w-]+", attached[-1]):
            attached[-1] += f"={word}"
        else:
            attached.append(word)
    return attached
