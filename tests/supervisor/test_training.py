"""Whole runs, through the real command, with nothing going wrong."""

import os
import pty
import re
import shlex
import signal
import sys

import pytest
from safetensors.numpy import load_file

from counting import check_batch, count_gaps, starts_in
from runs import CHECKER, COUNTING, FAULTY, TESTS, strict_loads, wait_for

TINY_DQN = "--set hidden=16 --batch-size 16 --samples-per-insert 2 --learning-starts 200"


def test_with_no_flags_cartpole_is_solved_and_the_policy_plays(ringrl):
    run = ringrl.start([sys.executable, TESTS.parent / "launch.py"], cold=True)
    run.exits(patience_s=300)
    (run.run_dir,) = (ringrl.folder / "runs").iterdir()
    summary = run.summary
    assert (summary["status"], summary["reached"]) == ("finished", "stop_return")
    assert summary["best_eval_return"] >= 475
    assert 0.75 <= summary["memory"]["peak_bytes"] / summary["memory"]["planned_bytes"] <= 1
    assert "\x1b" not in run.out
    played = strict_loads(ringrl(f"eval {run.run_dir} --episodes 7 --json").exits().out)
    assert len(played["returns"]) == 7
    assert played["mean_return"] > 300


@pytest.mark.parametrize("actors", [1, 8])
def test_what_is_sampled_is_what_happened_at_the_configured_ratio(ringrl, actors):
    # The Checker fails the run on any wrong value in any window.
    run = ringrl(
        f"train {COUNTING} {CHECKER} --actors {actors} --envs-per-actor 2 --replay-capacity 1000 "
        "--steps 14k --samples-per-insert 2"
    ).exits()
    summary = run.summary
    assert 14_000 <= summary["env_steps"] <= 14_200
    assert summary["updates"] * 32 / (summary["env_steps"] - 100) == pytest.approx(2, rel=0.02)
    assert summary["learner_restarts"] == summary["actor_restarts"] == 0

    batch = run.saved_replay()
    check_batch(batch, cuts=True)
    starts = starts_in(batch)
    assert len(set(starts)) == len(starts) == summary["replay"]["transitions"]
    assert 800 <= len(starts) <= 1000
    assert count_gaps(starts) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("actors", "width"), [(1, 1), (8, 1)])
def test_the_ratio_holds_at_8_steps_a_second(ringrl, actors, width):
    run = ringrl(
        f"train {COUNTING} {CHECKER} --env-kwargs '{{\"step_s\": 0.125}}' --actors {actors} "
        f"--envs-per-actor {width} --steps 10500"
    ).exits(patience_s=1800)
    for line in [line for line in run.metrics if line["env_steps"] >= 10_100]:
        assert line["updates"] * 32 / (line["env_steps"] - 100) == pytest.approx(4, rel=0.02)
    assert run.summary["env_steps"] >= 10_500


@pytest.mark.parametrize("first", ["learner", "actor"])
def test_a_learner_and_actors_train_together_in_either_order(ringrl, first):
    # The environment draws its identity from np.random, so this also shows that forks differ.
    learner = f"learner --env {FAULTY}:Unseeded {CHECKER} --steps 6k --envs-per-actor 1"
    lines = {"learner": learner, "actor": "actor --actors 2"}
    early = ringrl(lines.pop(first))
    early.wait_until(lambda: "Actors join with" in early.out or "Waiting for a run" in early.out)
    late = ringrl(*lines.values())
    assert late.exits().summary == early.exits().summary
    assert early.summary["updates"] >= 5900 * 4 // 32
    assert len({identity for identity, _, _ in starts_in(early.saved_replay())}) == 2


def test_a_learner_refuses_one_actor_too_many_and_waits_when_all_have_left(ringrl):
    learner = ringrl(f"learner {COUNTING} {CHECKER} --max-actors 1 --time 1h --set update_s=0.01")
    actor = ringrl("actor")
    learner.wait_for_updates()
    assert "--max-actors 2" in ringrl("actor").exits(2).error
    assert "already holds" in ringrl("train").exits(2).error
    assert "Another run is using" in ringrl("train --resume").exits(2).error
    actor.process.terminate()
    actor.exits(143)
    said = len(learner.out)
    learner.wait_until(lambda: "for actors: ringrl actor --run-dir" in learner.out[said:])
    status = ringrl.status()
    assert 0.5 < max(line["learner_idle"] or 0 for line in learner.metrics) <= 1
    ringrl("actor")
    learner.wait_for_updates(status["updates"] + 1)


@pytest.mark.parametrize("flags", ["--actors 2", "--serial"])
def test_a_warning_from_any_process_is_shown_and_logged_once(ringrl, flags):
    run = ringrl(
        f"train --env {FAULTY}:Warns {TINY_DQN} --no-accelerate --steps 200 {flags}"
    ).exits()
    for text in ("Warning: Said by every process.\n", "Warning: Said by every actor.\n"):
        assert ((run.out + run.error).count(text), run.log.count(text)) == (1, 1)


def test_serial_runs_repeat_bit_for_bit(ringrl):
    line = f"train --serial --actors 2 --steps 2k --eval-every 1k --eval-episodes 2 {TINY_DQN}"
    runs = [
        ringrl(f"{line} --seed {seed}", run_dir=str(i), cold=i == 0)  # forks share a hash seed
        for i, seed in enumerate([3, 3, 4])
    ]
    one, same, other = (
        {name: array.tobytes() for name, array in load_file(path).items()}
        for path in (run.exits().run_dir / "policy.safetensors" for run in runs)
    )
    assert one == same != other
    assert runs[0].summary["updates"] > 200


@pytest.mark.slow
def test_pong_trains_in_few_bytes_and_a_million_transitions_fit_a_gibibyte(ringrl):
    line = "train --env ALE/Pong-v5 --actors 1 --steps 12040 --learning-starts 11500"
    run = ringrl(line, cold=True).exits()
    replay, memory = run.summary["replay"], run.summary["memory"]
    assert run.summary["updates"] >= 125
    assert replay["bytes_used"] / replay["transitions"] <= 500
    assert 0.75 <= memory["peak_bytes"] / memory["planned_bytes"] <= 1
    plan = strict_loads(ringrl("plan --env ALE/Pong-v5 --replay-capacity 1M --json").exits().out)
    assert plan["fits"]
    assert plan["replay_bytes"] < min(1 << 30, plan["planned_bytes"])


def test_a_deep_folder_few_descriptors_and_a_chatty_environment(ringrl):
    run = ringrl(
        f"train --env {FAULTY}:Chatty {CHECKER} --actors 2 --steps 10k --samples-per-insert 1",
        run_dir="/".join(["déjà vu, " * 4 + "end"] * 6),
        env={"PYTHONIOENCODING": "ascii"},
        first="import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))",
    ).exits()
    assert "step step" not in run.out
    assert "step step" in (run.run_dir / "output.log").read_text()
    assert sum(path.stat().st_size for path in run.run_dir.glob("output.log*")) < 9 << 20
    again = ringrl(f"train --config {shlex.quote(str(run.run_dir))}/config.toml --steps 50")
    assert "No update will happen" in again.exits().out


def test_commands_start_warm_after_an_import_that_sets_the_library_path(ringrl, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", "/nowhere")  # importing OpenCV sets this variable
    program = "import sys; assert 'torch' in sys.modules"
    ringrl.start([sys.executable, "-c", program]).exits()


def test_a_terminal_gets_a_live_panel_and_closing_it_leaves_nothing(ringrl):
    terminal, far_end = pty.openpty()
    run = ringrl(
        f"train {COUNTING} {CHECKER} --time 1h --set update_s=0.01",
        first="import termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0)",
        **dict.fromkeys(["stdin", "stdout", "stderr"], far_end),
    )
    os.close(far_end)
    shown = b""
    while not re.search(rb"\x1b\[\d+F.*updates [1-9]", shown, re.DOTALL):
        shown += os.read(terminal, 4096)
    assert b"planned" in shown
    os.close(terminal)
    assert run.exits(128 + signal.SIGHUP).summary["status"] == "interrupted"
    assert wait_for(lambda: not ringrl.processes())


def test_under_nohup_a_closed_pipe_and_a_hangup_change_nothing(ringrl):
    reader, writer = os.pipe()
    line = f"train {COUNTING} {CHECKER} --time 1h --set update_s=0.01"
    run = ringrl(line, first="signal.signal(signal.SIGHUP, signal.SIG_IGN)", stdout=writer)
    os.close(writer)
    os.close(reader)
    run.wait_for_updates()
    run.process.send_signal(signal.SIGHUP)
    lines = len(run.metrics)
    run.wait_until(lambda: len(run.metrics) > lines + 1)
    assert ringrl.status()["status"] == "running"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--env CartPol-v1", "'CartPole-v1'"),
        ("--env Pendulum-v1 --algo dqn", "sac"),
        ("--algo muzero --set recurrent=lstm", "recurrent"),
        ("--device cuda:99", "--device cpu"),
        ("--replay-capacity 2000 --learning-starts 5000", "--learning-starts 5000 is more"),
        ("--replay-capacity 200 --batch-size 512 --actors 1", "--batch-size 512 is more"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(ringrl, flags, words):
    run = ringrl(f"train {flags}").exits(2)
    assert words in run.error
    assert "Traceback" not in run.error
    assert not run.run_dir.exists()


def test_a_learner_that_finishes_while_its_supervisor_lags_is_not_restarted(ringrl):
    run = ringrl(
        f"train {COUNTING} {CHECKER} --env-kwargs '{{\"step_s\": 0.002}}' --actors 1 "
        "--envs-per-actor 2 --steps 1500"
    )
    learner = ringrl.pid_of("learner")
    run.wait_until(lambda: "Learning has begun" in run.log)
    run.process.send_signal(signal.SIGSTOP)
    try:
        wait_for(lambda: learner not in ringrl.processes())
    finally:
        run.process.send_signal(signal.SIGCONT)
    assert (run.exits().summary["status"], run.summary["learner_restarts"]) == ("finished", 0)
