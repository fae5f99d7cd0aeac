"""A stop always saves, its exit code says so, and a run writes only its own files."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from ringrl.core.errors import RefusedError, RingrlWarning
from ringrl.core.system import signals
from ringrl.storage.checkpoint_folder import CheckpointFolder
from ringrl.storage.run_folder import RunFolder

from runs import COUNTING, CUT_CHECKER, FAULTY, files_in, needs_command
from soak import assert_nothing_lost

AT_EASE = f"{CUT_CHECKER} --set update_s=0.01 --actors 1 --envs-per-actor 2 --replay-capacity 100k"
TRAIN = f"train {COUNTING} {AT_EASE} --time 1h"


def assert_saved_and_said_so(run, number):
    assert run.exits(128 + number).summary["status"] == "interrupted"
    assert "--resume continues" in run.out
    assert (run.error, "Traceback" in run.out) == ("", False)
    assert run.policy["updates"] == run.summary["updates"]
    assert_nothing_lost(run)


@pytest.fixture
def clock(monkeypatch):
    """A fake clock, in seconds, for the signal handlers."""
    now = [0.0]
    monkeypatch.setattr(signals, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    return now


def raised_by(requests, clock):
    """Returns what each request, such as "INT@0.5", raised."""
    raised = []
    for request in requests.split():
        name, _, second = request.partition("@")
        clock[0] = float(second)
        try:
            signal.raise_signal(signal.Signals[f"SIG{name}"])
        except BaseException as error:
            raised.append(f"{type(error).__name__}@{second}")
    return " ".join(raised)


@pytest.mark.parametrize(
    ("requests", "raised"),
    [
        ("TERM@0 TERM@0.005 TERM@30 HUP@31 HUP@40", ""),
        ("INT@0 INT@0.2 TERM@5", ""),
        ("TERM@0 INT@5 INT@5.2", ""),
        ("INT@0 INT@0.2 INT@2 INT@2.2", "Interrupted@2"),
        ("QUIT@0", "Interrupted@0"),
    ],
)
def test_only_a_second_ctrl_c_cuts_the_last_checkpoint_short(clock, requests, raised):
    with pytest.raises(signals.Interrupted), signals.StopSignals().deferred():
        seen = raised_by(requests, clock)
    assert seen == raised


@pytest.mark.parametrize(
    ("requests", "raised"),
    [
        ("INT@0 INT@0.2 TERM@1 INT@2", "KeyboardInterrupt@0 KeyboardInterrupt@2"),
        ("TERM@0 TERM@0.005 TERM@30 HUP@31", "Terminated@0"),
    ],
)
def test_a_users_program_gets_each_request_once(clock, requests, raised):
    with signals.stop_requests():
        assert raised_by(requests, clock) == raised
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


@pytest.mark.parametrize("number", signals.STOP_SIGNALS, ids=lambda number: number.name)
def test_a_request_that_comes_twice_and_to_every_process_saves(ringrl, number):
    run = ringrl(TRAIN)
    run.wait_for_updates()
    for pid in sorted(ringrl.processes()):
        os.kill(pid, number)
    time.sleep(0.005)
    run.process.send_signal(number)
    assert_saved_and_said_so(run, number)


def test_ctrl_c_on_the_whole_group_saves_one_checkpoint(ringrl):
    run = ringrl(TRAIN)
    run.wait_for_updates()
    os.killpg(run.pid, signal.SIGINT)
    assert_saved_and_said_so(run, signal.SIGINT)
    assert len(CheckpointFolder(run.run_dir).models()) == 1


PROGRAMS = {
    "train": "ringrl.train(env=Counting, algo=Checker, set={'update_s': 0.01}, **flags)",
    "own loop": """
def act(network, inputs):
    return torch.zeros(len(inputs.observations), dtype=torch.long)

with ringrl.Learner(network=lambda: torch.nn.Linear(1, 1), act=act, **flags) as learner:
    for batch in learner.transitions(0.9):
        time.sleep(0.01)
""",
}


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, -2), (signal.SIGTERM, 143)])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_that_gets_one_request_twice_exits_after_saving(ringrl, program, number, code):
    start = (
        "import time, ringrl, torch; from counting import Checker, Counting\n"
        "flags = dict(run_dir='run', time='1h', actors=1)\n"
    )
    run = ringrl.start([sys.executable, "-c", start + PROGRAMS[program]])
    run.wait_for_updates()
    for _ in range(3):
        run.process.send_signal(number)
        time.sleep(0.01)
    assert run.exits(code).summary["status"] == "interrupted"
    assert len(CheckpointFolder(run.run_dir).replays()) == 1


@needs_command("make", "--version")
def test_a_kill_through_make_and_timeout_saves(ringrl):
    recipe = f"exec timeout --foreground 1h {sys.executable} -m ringrl {TRAIN} --run-dir run"
    (ringrl.folder / "Makefile").write_text(f"run:\n\t@{recipe}\n")
    run = ringrl.start(["make"])
    run.wait_for_updates()
    os.killpg(run.pid, signal.SIGTERM)
    assert run.exits(-signal.SIGTERM).summary["status"] == "interrupted"
    assert_nothing_lost(run)


def test_a_second_ctrl_c_neither_waits_for_a_checkpoint_nor_claims_one(ringrl):
    run = ringrl(TRAIN)
    run.wait_for_updates()
    os.kill(ringrl.pid_of("learner"), signal.SIGSTOP)
    os.killpg(run.pid, signal.SIGINT)
    run.wait_until(lambda: "a second Ctrl-C" in run.out)
    time.sleep(1.1)  # a sooner signal would pass for a copy of the first
    os.killpg(run.pid, signal.SIGINT)
    assert run.exits(1).error == "The run was stopped without a last checkpoint.\n"
    assert "It saved no checkpoint" in run.out
    assert "--resume" not in run.out + ringrl("status run").exits().out


def test_a_stop_claims_a_checkpoint_only_once_the_run_has_begun(ringrl):
    early = ringrl(f"train --env {FAULTY}:SlowToMake")
    early.wait_until((ringrl.folder / "making").exists)
    early.process.terminate()
    assert "saved nothing" in early.exits(1).error
    assert not early.run_dir.exists()

    run = ringrl(f"train --env {FAULTY}:StopsItsRun {AT_EASE}")
    assert run.exits(143).summary["status"] == "interrupted"
    assert "Resumed at step" in ringrl(f"train --resume {COUNTING} --steps 10").exits().out


def test_a_moved_folder_takes_every_write_with_it(ringrl):
    run = ringrl(f"{TRAIN} --eval-every 50 --eval-episodes 1 --record --listen 127.0.0.1:0")
    run.wait_for_updates()
    old, run.run_dir = run.run_dir, run.run_dir.rename(ringrl.folder / "moved")
    ringrl(f"train {COUNTING} {AT_EASE} --steps 50").exits()
    others = files_in(old)
    (run.run_dir / "best_policy.safetensors").unlink(missing_ok=True)
    for name in ("learner", "evaluator", "gateway"):
        os.kill(ringrl.pid_of(name), signal.SIGKILL)
    run.wait_until((run.run_dir / "best_policy.safetensors").exists)
    assert "Another run is using" in ringrl("train --resume", run_dir="moved").exits(2).error
    run.process.terminate()
    assert len(run.exits(143).summary["restarts"]) == 3
    assert_nothing_lost(run)
    assert files_in(old) == others
    assert f"Results are in {run.run_dir};" in run.log
    assert "/proc/" not in run.out + (run.run_dir / "config.toml").read_text()


def test_a_run_whose_folder_is_deleted_ends_and_says_so(ringrl):
    run = ringrl(TRAIN)
    run.wait_for_updates()
    run.process.send_signal(signal.SIGSTOP)
    shutil.rmtree(run.run_dir)
    run.run_dir.mkdir()
    run.process.send_signal(signal.SIGCONT)
    assert f"can save nothing: {run.run_dir} (deleted)" in run.exits(1).error
    assert not list(run.run_dir.iterdir())


def test_a_restart_needs_nothing_in_the_temporary_folder(ringrl):
    (temporary := ringrl.folder / "temporary").mkdir()
    run = ringrl(TRAIN, env={"TMPDIR": str(temporary)})
    run.wait_for_updates()
    assert not list(temporary.iterdir())
    temporary.rmdir()
    for name in ("learner", "actor 0"):
        os.kill(ringrl.pid_of(name), signal.SIGKILL)
    run.wait_for_updates(run.metrics[-1]["updates"] + 100)
    run.process.terminate()
    assert len(run.exits(143).summary["restarts"]) == 2
    assert_nothing_lost(run)


def test_an_emptied_folder_is_still_locked(tmp_path):
    with RunFolder(tmp_path).lock():
        (tmp_path / ".lock").unlink()
        with pytest.raises(RefusedError, match="Another run"), RunFolder(tmp_path).lock():
            pass


def test_without_file_locks_a_run_goes_on_with_a_warning(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    (tmp_path / "status.json").touch()
    with pytest.warns(RingrlWarning, match="cannot be locked"), RunFolder(tmp_path).lock():
        assert RunFolder(tmp_path).is_live()
    os.utime(tmp_path / "status.json", (0, 0))
    assert not RunFolder(tmp_path).is_live()


INTERRUPTED_ANYWHERE = """
import itertools, sys
from ringrl.reporting.console import Console
from ringrl.supervisor.processes.workers import Workers

def interrupt_after(lines):
    def trace(frame, event, _):
        if event == "line" and next(lines, None) is None:
            raise KeyboardInterrupt
        return trace
    sys.settrace(trace)

with Workers(Console(sys.stdout)) as workers:
    for count in itertools.count():
        interrupt_after(iter(range(count)))
        try:
            workers.poll(0)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
print(count)
"""


def test_the_supervisor_ends_after_an_interrupt_at_any_line_of_its_polling():
    command = [sys.executable, "-c", INTERRUPTED_ANYWHERE]
    assert int(subprocess.run(command, capture_output=True, timeout=30, check=True).stdout) > 10
