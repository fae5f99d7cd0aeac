"""A damaged file, or a write that fails, gives one line that names the file."""

import json
import re
import shlex
import shutil
import sys
import tomllib

import numpy as np
import pytest

from ringrl import RefusedError
from ringrl.storage.damage import DamagedError
from ringrl.storage.policy_file import read_policy, save_policy
from ringrl.storage.replay_file import open_replay
from ringrl.storage.run_folder import RunFolder

from runs import TESTS

STORED = TESTS / "stored/v1/dqn-vectors"
COMMANDS = {
    "status": "status run",
    "report": "report run",
    "eval": "eval run --episodes 1",
    "final": "eval run --episodes 1 --policy final",
    "export": "export run --out out.npz",
    "recording": "export run --out recording.npz --recording",
    "actor": "actor --run-dir run",
    "init": "train --init-from run --set hidden=8 --steps 20 --serial --run-dir new",
    "resume": "train --resume --steps 260 --run-dir run",
}
READERS = {
    "config.toml": ["resume", "status", "report", "eval", "export", "actor"],
    "summary.json": ["status", "report", "actor", "resume"],
    "metrics.jsonl": ["resume", "report"],
    "episodes.csv": ["report", "resume"],
    "evaluations.csv": ["report", "resume"],
    "policy.safetensors": ["final", "init", "resume"],
    "best_policy.safetensors": ["eval", "resume"],
    "recording.ring": ["recording", "resume"],
    "checkpoints/model-000002-*": ["resume", "init"],
    "checkpoints/replay-000002*": ["export", "resume"],
    "checkpoints": ["export", "init", "resume"],
    "run.log": ["resume"],
    ".lock": ["status", "actor", "resume"],
}
# With no capabilities, even root cannot read a file of mode 0.
UNPRIVILEGED = """
import ctypes, runpy
assert not ctypes.CDLL(None).capset((ctypes.c_int * 2)(0x20080522, 0), bytes(24))
runpy.run_module("ringrl", run_name="__main__")
"""


def flipped(data, place, bit=0):
    return data[:place] + bytes([data[place] ^ 1 << bit]) + data[place + 1 :]


DAMAGES = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "flipped": lambda data: data and flipped(data, len(data) * 2 // 3, 7),
    "zeroed": lambda data: bytes(len(data)),
    "types": lambda data: re.sub(rb'(steps"?( =|:)) \d+', rb"\1 []", data),
    "keys": lambda data: data.replace(b"env", b"enw"),
    "swapped": None,
    "unreadable": None,
}


def damage(path, how):
    if how == "unreadable":
        path.chmod(0)
    elif path.is_dir():
        shutil.rmtree(path)
        path.touch()
    elif how == "swapped":
        path.unlink()
        path.mkdir()
    else:
        path.write_bytes(DAMAGES[how](path.read_bytes()))


def unprivileged(ringrl, line, before="", **options):
    argv = [sys.executable, "-c", before + UNPRIVILEGED, *shlex.split(line)]
    command = ringrl.start(argv, **options)
    command.process.wait(120)
    return command


def assert_one_line_naming(command, name):
    assert command.process.returncode in (1, 2), command.out + command.error
    (line,) = (line for line in command.error.splitlines() if not line.startswith("Warning"))
    assert name in line
    assert "/proc/" not in command.out + command.error


@pytest.fixture
def run(ringrl):
    """A run with every kind of file, and two checkpoints."""
    shutil.copytree(STORED, ringrl.folder / "run")
    return ringrl("train --resume --steps 220").exits().run_dir


def sweep(ringrl, run, damages_of, readers_each=None):
    whole = run.rename(ringrl.folder / "whole")
    for index, (pattern, readers) in enumerate(READERS.items()):
        for how in damages_of(index):
            shutil.copytree(whole, run)
            (path,) = run.glob(pattern)
            damage(path, how)
            for reader in readers[:readers_each]:
                command = unprivileged(ringrl, COMMANDS[reader])
                assert "Traceback" not in command.out + command.error, (pattern, how, reader)
                if command.process.returncode:
                    assert_one_line_naming(command, path.name)
            ringrl.start(["chmod", "-R", "u+rwX", run]).exits()
            ringrl.start(["rm", "-rf", "run", "new", "out.npz", "recording.npz"]).exits()


def test_each_file_damaged_in_one_way_under_one_command(ringrl, run):
    sweep(ringrl, run, lambda index: [list(DAMAGES)[index % len(DAMAGES)]], readers_each=1)


@pytest.mark.slow
def test_each_file_damaged_in_every_way_under_each_command(ringrl, run):
    sweep(ringrl, run, lambda _: DAMAGES)


def test_no_changed_bit_of_a_policy_goes_unnoticed(tmp_path):
    path, stored = tmp_path / "policy.safetensors", read_policy(STORED / "policy.safetensors")
    save_policy(path, stored)
    data = path.read_bytes()
    refusals = []
    for place in range(len(data)):
        path.write_bytes(flipped(data, place, place % 8))
        try:
            np.testing.assert_equal(read_policy(path)[:4], stored[:4])  # it hit the padding, say
        except RefusedError as error:
            refusals.append(str(error))
    assert sum(str(path) in refusal for refusal in refusals) == len(refusals) > len(data) - 20


def test_a_config_that_breaks_off_anywhere_is_refused(run):
    whole = (run / "config.toml").read_text()
    for length in range(len(whole) - 1):
        (run / "config.toml").write_text(whole[:length])
        with pytest.raises(RefusedError, match=r"config\.toml"):
            RunFolder(run).config()
    (run / "config.toml").write_bytes(f"{whole}# mine\n".replace("\n", "\r\n").encode("utf-8-sig"))
    assert RunFolder(run).config().steps == tomllib.loads(whole)["steps"]


def test_a_summary_needs_every_key_with_its_type(tmp_path):
    whole = json.loads((STORED / "summary.json").read_text())
    for key in whole.keys() - {"remote_actors"}:  # which the earliest summaries lack
        lacking = {name: value for name, value in whole.items() if name != key}
        for summary in (lacking, whole | {key: [[]]}, whole | {key: float("inf")}):
            (tmp_path / "summary.json").write_text(json.dumps(summary))
            with pytest.raises(DamagedError, match=r"summary\.json is damaged"):
                RunFolder(tmp_path).last_status()


def test_damage_inside_a_recording_is_not_taken_for_its_end(ringrl, run):
    path = run / "recording.ring"
    with open_replay(path, is_recording=True) as reader:
        first, *_, last = reader.chunks
    data = path.read_bytes()
    path.write_bytes(data[:-5])
    with pytest.warns(match="not a whole chunk"), open_replay(path, is_recording=True) as reader:
        assert reader.end == last.offset
    ringrl("train --resume --steps 240").exits()
    (tail,) = run.glob("damaged-*")
    assert tail.read_bytes() == data[last.offset : -5]
    tail.unlink()

    path.write_bytes(damaged := flipped(data, first.offset + 2))  # in its length
    assert "is damaged" in ringrl(COMMANDS["recording"]).exits(2).error
    assert "recording begins again" in ringrl("train --resume --steps 260").exits().out
    assert [aside.read_bytes() for aside in run.glob("damaged-*")] == [damaged]


def test_a_resume_passes_over_another_runs_replay_and_a_damaged_summary(ringrl, run):
    other = TESTS / "stored/v1/sac-vectors/checkpoints/replay-000001.ring"
    shutil.copy(other, run / "checkpoints/replay-000002.ring")
    (run / "summary.json").write_text("[]")
    out = ringrl("train --resume --steps 260").exits().out
    assert "those of another run" in out
    assert "summary.json is damaged" in out


def test_a_write_that_fails_is_one_line_and_leaves_no_half_file(ringrl, run):
    tiny_files = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (600, 600))"
    for line, name in {
        "report run": "report.html",
        "export run --out out.npz": "out.npz",
        "export run --out out.pt2": "out.pt2",
    }.items():
        assert_one_line_naming(unprivileged(ringrl, line, tiny_files), name)
        assert not list(ringrl.folder.rglob(f"*{name}*"))

    with open("/dev/full", "w") as full:  # noqa: PTH123
        assert_one_line_naming(unprivileged(ringrl, "status run", stdout=full), "standard output")
    closed = ringrl("status run", prefix=["sh", "-c", 'exec "$@" >&-', "sh"]).exits(1)
    assert_one_line_naming(closed, "standard output")

    run.chmod(0o555)
    assert_one_line_naming(unprivileged(ringrl, "report run"), "report.html")
    assert_one_line_naming(unprivileged(ringrl, COMMANDS["resume"]), "config.toml")
    run.chmod(0o755)
