"""The command line's grammar. It imports nothing heavy, so `--help` is instant."""

import argparse
import re
from collections.abc import Callable, Sequence
from dataclasses import MISSING, fields
from functools import partial
from typing import Any, NoReturn

from ringrl.bench.parts import PARTS, QUICK_PARTS
from ringrl.core.config import RunConfig, flag_name, parse_address, unknown_option
from ringrl.core.errors import RefusedError, unknown_name
from ringrl.core.names import SETTINGS
from ringrl.core.quantities import parse_count, parse_duration
from ringrl.core.version import __version__

_COMMANDS = {
    "train": "a whole run: the learner and its actors; with no flags it solves CartPole",
    "learner": "a run with no actors of its own",
    "actor": "join a run with actors, waiting for it if it has not started",
    "plan": "show a run's memory plan, and train nothing",
    "status": "show a live or finished run: progress, rates, and each process with its memory",
    "eval": "play a run's policy",
    "report": "write a page about one run, or one that compares several",
    "export": "write a run's replay as a data set, or its policy as a program",
    "bench": "measure throughput on this machine",
}
BENCH_RUN_FLAGS = ("env", "env_kwargs", "algo", "set")
_UNITS = (
    "Counts take 1000000, 1_000_000, 1e6 and 1M; sizes 512MiB, 2GB and 2g; durations 90, 90s, 30m "
    "and 2h. Defaults that are not shown depend on the algorithm and the spaces: `ringrl plan` "
    "prints them."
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
    root = _Parser(prog="ringrl", description="Off-policy learning through a shared-memory ring.")
    root.add_argument("--version", action="version", version=f"ringrl {__version__}")
    subparsers = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {
        name: subparsers.add_parser(name, help=summary, description=summary)
        for name, summary in _COMMANDS.items()
    }
    for name in ("train", "learner", "plan"):
        _add_run_flags(commands[name])
    for name in ("plan", "status", "eval", "bench"):
        commands[name].add_argument("--json", action="store_true", help="print one JSON document")

    for name in ("status", "eval", "export"):
        commands[name].add_argument("run_dir", metavar="DIR", help="the run's folder")

    report = commands["report"]
    report.add_argument("run_dirs", nargs="+", metavar="DIR", help="runs, or a folder of seeds")
    report.add_argument(
        "--out",
        metavar="FILE",
        help="default: report.html, in the run's folder or, for several, in the current one",
    )

    actor = commands["actor"]
    actor.add_argument("--run-dir", metavar="DIR", help="the folder of a run on this machine")
    actor.add_value("--connect", parse_address, metavar="HOST:PORT", help="or a run's --listen")
    actor.add_argument("--key", metavar="FILE", help="for --connect: that run's actor.key")
    actor.add_value(
        "--patience",
        parse_duration,
        default="5m",
        metavar="DURATION",
        help="for --connect: give up after so long with no answer (default: %(default)s)",
    )
    actor.add_value("--actors", parse_count, default=1, metavar="N", help="how many (default: 1)")

    play = commands["eval"]
    play.add_value("--episodes", parse_count, metavar="N", help="default: 10, or 1 with --video")
    play.add_value("--seed", partial(parse_count, least=0), metavar="N", help="default: the run's")
    play.add_argument("--env", help="play another environment (default: what the run evaluated on)")
    play.add_argument("--env-kwargs", metavar="JSON", help="with other arguments")
    play.add_argument("--wrapper", action="append", help="with other wrappers; repeatable")
    play.add_argument("--max-episode-steps", metavar="N", help="with another time limit")
    play.add_argument("--eval-max-steps", metavar="N", help="cut episodes short here")
    play.add_argument("--video", metavar="FILE", help="film the episodes, to an .mp4 or a .webm")

    export = commands["export"]
    export.add_argument(
        "--out",
        metavar="PATH",
        help="FILE.npz, a Minari folder such as my-data-v0, FILE.pt2 or FILE.onnx (required)",
    )
    export.add_argument(
        "--recording", action="store_true", help="all that --record kept, not the saved replay"
    )
    for command in (report, export):
        command.add_argument(
            "--show-kwarg",
            action="append",
            default=[],
            metavar="NAME",
            help="include this one of the run's --env-kwargs; repeatable",
        )
    for command in (play, export):
        command.add_argument(
            "--policy", choices=["best", "final"], help="default: the best, if any was evaluated"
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
    # Checked after the unknown flags, so that a misspelt one gets its correction.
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


def _add_bench_flags(parser: _Parser) -> None:
    def parse_parts(value: str) -> list[str]:
        parts = PARTS if value == "all" else [part.strip() for part in value.split(",")]
        if not set(parts) <= {*PARTS, "none"}:
            raise ValueError(f"all, none, or some of {','.join(PARTS)}")
        return parts

    for flag, parse, default, metavar, summary in [
        ("--parts", parse_parts, ",".join(QUICK_PARTS), "A,B", "which to run, or all, or none"),
        ("--time", parse_duration, "0.5s", "DURATION", "of a training turn; others are shorter"),
        ("--repeats", parse_count, "3", "N", "rounds of turns"),
    ]:
        summary += " (default: %(default)s)"
        parser.add_value(flag, parse, default=default, metavar=metavar, help=summary)
    parser.add_argument("--chart", metavar="FILE", help="also draw the ratios to the peers, as PNG")
    parser.add_argument("--env", help="also measure this one, and recommend process counts for it")
    for key in BENCH_RUN_FLAGS[1:]:
        action = "append" if key == "set" else "store"
        parser.add_argument(flag_name(key), action=action, help="for --env, as in `ringrl train`")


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
    parser.add_argument("--config", metavar="FILE", help="TOML with the same names; flags win")


def _with_negatives_attached(argv: Sequence[str]) -> list[str]:
    """argparse takes a value such as -1e3 for a flag, unless it is attached with "="."""
    attached: list[str] = []
    for word in argv:
        if attached and re.match(r"-\.?\d", word) and re.fullmatch(r"--[\w-]+", attached[-1]):
            attached[-1] += f"={word}"
        else:
            attached.append(word)
    return attached
