"""Real processes that really die. See docs/faults.md."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from ringrl.core.system.process_tree import descendants, stat_fields
from ringrl.protocol.membership import join
from ringrl.protocol.messages import ACTOR
from ringrl.storage.checkpoint_folder import CheckpointFolder
from ringrl.storage.model_file import read_state
from ringrl.storage.run_folder import RunFolder
from ringrl.supervisor.processes.worker_pool import SETTLED_AFTER_S
from ringrl.supervisor.roles import make_actor

from runs import COUNTING, CUT_CHECKER, FAULTY, needs_command, wait_for
from soak import assert_nothing_lost, soak

ONE_ACTOR = "--actors 1 --envs-per-actor 2 --replay-capacity 100k"


def faulty(**kwargs):
    return f"--env {FAULTY}:Faulty --env-kwargs '{json.dumps(kwargs)}' {CUT_CHECKER} {ONE_ACTOR}"


@pytest.mark.parametrize(
    ("fault", "reason", "in_log"),
    [
        ("raise", "ValueError: the simulator lost its socket", "Traceback"),
        ("segfault", "SIGSEGV", "in string_at"),
        ("hang", "--step-timeout 5s", "faulty.py"),
        ("exit", "exited with code 0", "actor 0"),
        ("nan", "the reward nan", "environment"),
    ],
)
def test_a_failed_actor_is_replaced_and_its_rows_stay(ringrl, fault, reason, in_log):
    run = ringrl(f"train {faulty(fault=fault, at=300, once=True)} --steps 2k --step-timeout 5")
    summary = run.exits().summary
    assert (summary["actor_restarts"], summary["learner_restarts"]) == (1, 0)
    assert reason in summary["restarts"][0]["reason"]
    assert reason in ringrl("status run").exits().out
    assert in_log in run.log
    assert len({identity for identity, _, _ in assert_nothing_lost(run)}) == 4  # fresh seeds


def test_an_environment_that_always_fails_after_a_while_still_trains(ringrl):
    run = ringrl(f"train {faulty(fault='raise', at=21)} --steps 180").exits()
    assert run.summary["actor_restarts"] == 4  # each actor keeps all of its 40 steps
    assert "in 0.8 s" in run.out
    assert_nothing_lost(run)


def test_a_failure_that_repeats_with_no_new_rows_ends_the_run(ringrl):
    run = ringrl(f"train --env {FAULTY}:BrokenInActors {CUT_CHECKER} {ONE_ACTOR}").exits(1)
    assert run.error.rstrip().endswith("ValueError: the simulator lost its socket")
    assert (run.summary["status"], run.summary["actor_restarts"]) == ("failed", 2)


def test_a_failing_constructor_shows_its_traceback_once(ringrl):
    run = ringrl(f"train {faulty(fault='constructor')}").exits(1)
    assert (run.out + run.error).count("ValueError: no licence server") == 1
    assert "faulty.py" in run.error


@pytest.mark.extended
def test_a_slow_environment_and_a_throttled_actor_are_no_hang(ringrl):
    # One step of all eight environments takes longer than the timeout, and so does an update.
    run = ringrl(
        f"train {COUNTING} --env-kwargs '{{\"step_s\": 0.25}}' {CUT_CHECKER} --actors 1 "
        "--envs-per-actor 8 --step-timeout 1 --steps 24 --learning-starts 20 --batch-size 16 "
        "--set update_s=2 --set lookahead=1"
    ).exits()
    assert run.summary["restarts"] == []
    assert run.summary["updates"] > 0


def test_a_killed_actor_takes_its_simulators_with_it_and_no_others(ringrl):
    run = ringrl(
        f"train --env {FAULTY}:WithSimulators {CUT_CHECKER} --actors 2 --envs-per-actor 1 --time 1h"
    )

    def simulators():
        return {pid for pid, name in ringrl.processes().items() if name == "sleep"}

    run.wait_for_updates()
    before = run.wait_until(lambda: len(simulators()) == 4 and simulators())
    os.kill(ringrl.pid_of("actor 0"), signal.SIGKILL)
    run.wait_until(lambda: len(simulators() - before) == 2)
    assert len(simulators() & before) == 2


@pytest.mark.parametrize("checkpoint_every", ["1", "1h"])
def test_a_killed_learner_comes_back_to_the_same_ring_and_actors(ringrl, checkpoint_every):
    run = ringrl(
        f"train {COUNTING} {CUT_CHECKER} {ONE_ACTOR} --time 1h --set update_s=0.005 "
        f"--checkpoint-every {checkpoint_every}"
    )
    run.wait_for_updates(200)
    actor = ringrl.pid_of("actor 0")
    os.kill(ringrl.pid_of("learner"), signal.SIGKILL)
    run.wait_until(lambda: "Restarting the learner" in run.out)
    run.wait_for_updates(run.metrics[-1]["updates"] + 300)
    assert ringrl.pid_of("actor 0") == actor
    run.process.terminate()
    summary = run.exits(143).summary
    assert (summary["actor_restarts"], summary["learner_restarts"]) == (0, 1)
    assert len({identity for identity, _, _ in assert_nothing_lost(run)}) == 2
    assert summary["updates"] == run.policy["updates"]  # the trainer counts these by itself


def test_a_process_that_had_settled_is_replaced_at_once_and_its_successor_is_not(ringrl):
    run = ringrl(f"train {COUNTING} {CUT_CHECKER} {ONE_ACTOR} --time 1h --set update_s=0.05")
    run.wait_for_updates()
    time.sleep(SETTLED_AFTER_S)
    os.kill(first := ringrl.pid_of("learner"), signal.SIGKILL)
    run.wait_until(lambda: "Restarting the learner process now." in run.out)
    os.kill(ringrl.pid_of("learner", other_than=first), signal.SIGKILL)
    run.wait_until(lambda: "Restarting the learner process in 0.1 s." in run.out)


def test_a_waiting_actor_is_told_of_a_new_learner(ringrl):
    run = ringrl(f"learner {COUNTING} {CUT_CHECKER} --envs-per-actor 2 --time 1h")
    run.wait_until((run.run_dir / ".address").exists)
    membership = join(RunFolder(run.run_dir).address(), ACTOR)
    with closing(membership), closing(make_actor(membership)) as actor:
        wait_for(lambda: actor.take_turn() and actor.steps)
        actor._sink._has_timers = False  # with timers, the actor would commit again anyway
        os.kill(learner := ringrl.pid_of("learner"), signal.SIGSTOP)
        while actor.step():
            pass
        os.kill(learner, signal.SIGKILL)
        epoch = actor._sink._grant.learner_epoch
        wait_for(lambda: actor.take_turn() and actor._sink._grant.learner_epoch > epoch)


def test_a_killed_evaluator_is_replaced_and_evaluations_go_on(ringrl):
    run = ringrl(f"train {COUNTING} {CUT_CHECKER} --time 1h --eval-every 200")
    run.wait_until(lambda: run.metrics and run.metrics[-1]["eval_steps"])
    os.kill(ringrl.pid_of("evaluator"), signal.SIGKILL)
    run.wait_until(lambda: "Evaluation at" in run.log.partition("Restarting the evaluator")[2])


@pytest.mark.parametrize("victim", ["supervisor", "forks"])
def test_a_killed_supervisor_leaves_nothing_and_the_run_resumes(ringrl, victim):
    run = ringrl(
        f"train --env {FAULTY}:WithSimulators {CUT_CHECKER} {ONE_ACTOR} --checkpoint-every 0.2"
    )
    run.wait_until((run.run_dir / "policy.safetensors").exists)
    address = (run.run_dir / ".address").read_text()
    os.kill(run.pid if victim == "supervisor" else ringrl.pid_of(victim), signal.SIGKILL)
    run.exits(-signal.SIGKILL if victim == "supervisor" else 1)
    wait_for(lambda: not ringrl.processes())  # the shared memory is freed with its last holder
    assert address not in Path("/proc/net/unix").read_text()
    assert (ringrl.status()["status"], ringrl.status()["processes"]) == ("failed", [])
    assert "Resumed at step" in ringrl("train --resume --steps 1").exits().out


@pytest.mark.parametrize(
    ("poisoned", "words"),
    [
        ("loss", "The loss of update"),
        ("priorities", "priorities from"),
        ("moment", "trainer.moment"),
    ],
)
def test_a_value_that_is_not_finite_is_named_and_never_saved(ringrl, poisoned, words):
    run = ringrl(
        f"train {COUNTING} --algo {FAULTY}:FaultyAgent --set poisoned={poisoned} --time 1h "
        "--set poisoned_from=1 --set priority_exponent=0.5 --checkpoint-every 0.05"
    ).exits(1)
    assert words in run.error
    assert run.summary["learner_restarts"] == 2
    for model in CheckpointFolder(run.run_dir).whole_models(pytest.fail):
        assert read_state(*model)["trainer"]["acting_network.updates"] == 0


@needs_command("unshare", "--pid", "--fork", "--mount-proc", "true")
def test_as_a_containers_first_process_it_reaps_and_obeys_sigterm(ringrl):
    prefix = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    run = ringrl(f"train {COUNTING} {CUT_CHECKER} --time 1h --set update_s=0.01", prefix=prefix)
    run.wait_for_updates()
    first, *others = descendants(run.pid)
    subprocess.run(["nsenter", f"-t{first}", "--pid", "sh", "-c", "sleep 1 &"], check=True)
    (orphan,) = set(descendants(first)) - set(others)
    wait_for(lambda: not stat_fields(orphan))
    os.kill(first, signal.SIGTERM)
    assert run.exits(143).summary["status"] == "interrupted"


INTRUDER = """
import os, pathlib, socket, sys, zmq
from ringrl.protocol.membership import join

address = pathlib.Path("run/.address").read_text()
endpoint = join(address, "actor").endpoint


def reaches_learner():
    dealer = zmq.Context().socket(zmq.DEALER)
    dealer.setsockopt(zmq.IMMEDIATE, 1)
    dealer.connect(endpoint)
    return dealer.poll(30_000 if os.geteuid() == 0 else 1000, zmq.POLLOUT) != 0


assert reaches_learner()
os.setuid(65534)
assert not reaches_learner()
with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as raw:
    raw.connect(address.replace("@", "\\0"))
    assert raw.recv(100) == b""
join(address, "actor")
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="needs two users")
def test_another_user_can_neither_join_nor_reach_the_learner(ringrl):
    run = ringrl(f"learner {COUNTING} {CUT_CHECKER} --time 1h")
    run.wait_until((run.run_dir / ".address").exists)
    assert (
        "belongs to another user" in ringrl.start([sys.executable, "-c", INTRUDER]).exits(1).error
    )


def test_an_external_actor_is_replaced_by_its_own_command(ringrl):
    learner = ringrl(f"learner {COUNTING} {CUT_CHECKER} --time 1h --step-timeout 1")
    joined = ringrl("actor")
    learner.wait_for_updates()
    stopped = ringrl.pid_of("actor 0")
    os.kill(stopped, signal.SIGSTOP)
    successor = ringrl.pid_of("actor 0", other_than=stopped)
    assert "was stopped" in joined.out
    wait_for(lambda: successor in [process["pid"] for process in ringrl.status()["processes"]])


def test_a_short_soak(ringrl):
    soak(ringrl, faults=16, update_s=0.004)


@pytest.mark.slow
def test_a_long_soak(ringrl):
    soak(ringrl, faults=200)
