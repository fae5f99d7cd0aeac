"""Tests of `--real-time` through the real commands, on a simulated robot that keeps a diary."""

import contextlib
import json
import os
import re
import signal
import sys
import time

import pytest

from ringrl.core.config import parse_flags
from ringrl.core.errors import RefusedError
from ringrl.protocol.actor_report import ActorReport
from ringrl.supervisor.actor_reports import ActorReports
from ringrl.supervisor.plan.real_time import with_one_robot

from counting import check_batch, count_gaps, starts_in
from hosts import Host, join_by_cable, needs_hosts
from robots import diary, events
from runs import COUNTING, CUT_CHECKER, strict_loads, wait_for

ROBOT = "--real-time --env robots:Robot --algo robots:Steady"
PACED = f"--real-time {COUNTING} {CUT_CHECKER} --env-kwargs '{json.dumps({'step_s': 0.002})}'"
PACED += " --replay-capacity 100k --time 1h"


def status_of(run):
    with contextlib.suppress(FileNotFoundError):
        return strict_loads((run.run_dir / "status.json").read_text())
    return {"env_steps": 0}


def address_of(run):
    return run.wait_until(lambda: re.search(r"--connect (\S+)", run.out))[1]


def wait_for_steps(command, folder, more):
    goal = events(folder).count("step") + more
    command.wait_until(lambda: events(folder).count("step") >= goal)


def check_lives(folder, count):
    """Each robot was made, moved by the policy alone in one process, and closed before the next."""
    assert re.fullmatch(f"(m[rs]*c){{{count}}}", "".join(what[0] for what in events(folder)))
    assert len({pid for _, pid, _ in diary(folder)}) == count
    assert {action for what, _, action in diary(folder) if what == "step"} <= {1.0}


def check_rows(run):
    check_batch(batch := run.saved_replay(), cuts=True)
    starts = starts_in(batch)
    assert len(set(starts)) == len(starts)
    return count_gaps(starts)


def test_a_robot_is_made_once_by_each_command_and_moved_only_by_the_policy(ringrl):
    folder = ringrl.folder
    assert "never waits" in ringrl(f"plan {ROBOT}").exits().out
    assert events(folder) == ["make", "close"]

    slow = "--set update_s=0.05 --samples-per-insert 32"
    run = ringrl(
        f"train {ROBOT} {slow} --steps 200 --eval-env robots:Twin --eval-every 100"
    ).exits()
    check_lives(folder, 2)
    summary = run.summary
    assert events(folder).count("step") == summary["env_steps"] == 200
    assert 0 < summary["updates"] < 100  # The ratio would allow 180.
    assert summary["real_time"]["worst_period_ms"] >= summary["real_time"]["period_ms"] >= 5
    assert summary["best_eval_return"] == 0
    assert "ringrl adds" in run.out

    run = ringrl("train --resume --steps 1M")
    wait_for_steps(run, folder, 30)
    assert "second robot" in ringrl("plan --resume --run-dir run").exits(2).error
    assert "one robot" in ringrl("actor").exits(2).error
    (folder / "break").touch()
    assert re.search("gripper fell off.*not started again", run.exits(1).error, re.DOTALL)
    check_lives(folder, 3)
    assert run.summary["env_steps"] == events(folder).count("step")


def test_the_steps_that_follow_the_last_update_are_stored(ringrl):
    summary = ringrl(f"train {ROBOT} --set update_s=0.05 --updates 3").exits().summary
    assert (summary["reached"], summary["updates"]) == ("updates", 3)
    assert summary["env_steps"] == events(ringrl.folder).count("step")


def test_a_robot_never_waits_for_its_learner_and_the_steps_that_it_drops_are_counted(ringrl):
    run = ringrl(f"train {PACED} --actor-buffer 20KiB --replay-capacity 5k --set update_s=0.01")
    run.wait_for_updates()
    os.kill(learner := ringrl.pid_of("learner"), signal.SIGSTOP)
    time.sleep(1.5)
    os.kill(learner, signal.SIGKILL)
    run.wait_until(lambda: status_of(run)["real_time"]["dropped_steps"])
    past_the_gap = status_of(run)["env_steps"] + 100  # The buffer holds fewer steps than this.
    run.wait_until(lambda: status_of(run)["env_steps"] > past_the_gap)
    run.process.terminate()
    assert "steps were dropped" in run.exits(143).out
    assert check_rows(run) > 0
    assert run.summary["actor_restarts"] == 0
    assert run.summary["real_time"]["worst_period_ms"] < 1500


def test_a_robot_that_has_stopped_does_not_speak_for_its_successor():
    reports = ActorReports({})
    reports.take([ActorReport(actor=2, epoch=2, has_stopped=True)])
    assert reports.has_stopped(2)
    assert not reports.has_stopped(3)
    reports.take([ActorReport(actor=3, epoch=4, has_stopped=True)])  # It lost a session.
    assert reports.has_stopped(4)


def test_the_learners_command_never_makes_the_robot_and_outlasts_it(ringrl):
    folder = ringrl.folder
    run = ringrl(f"learner {ROBOT} --time 1h")
    run.wait_until(lambda: "once its robot is made" in run.out)
    assert not events(folder)
    actor = ringrl("actor")
    wait_for_steps(actor, folder, 30)
    assert "has its robot" in ringrl("actor").exits(2).error
    (folder / "dawdle").touch()
    wait_for(lambda: events(folder)[-1] == "reset")
    actor.process.terminate()  # This must reach the robot inside its reset.
    actor.exits(143)
    check_lives(folder, 1)

    (folder / "dawdle").unlink()
    actor = ringrl("actor")
    wait_for_steps(actor, folder, 30)
    run.process.terminate()
    run.exits(143)
    actor.exits()
    check_lives(folder, 2)
    assert run.summary["env_steps"] == events(folder).count("step")


def test_a_remote_robot_outlasts_its_gateway(ringrl):
    folder = ringrl.folder
    run = ringrl(f"train {ROBOT} --listen 127.0.0.1:0 --time 1h")
    actor = ringrl(f"actor --connect {address_of(run)} --key run/actor.key")
    wait_for_steps(actor, folder, 50)
    os.kill(gateway := ringrl.pid_of("gateway"), signal.SIGSTOP)
    wait_for_steps(actor, folder, 200)
    os.kill(gateway, signal.SIGKILL)
    taken = events(folder).count("step")
    run.wait_until(lambda: status_of(run)["env_steps"] > taken)
    run.process.terminate()
    summary = run.exits(143).summary
    actor.exits()
    check_lives(folder, 1)
    dropped = summary["real_time"]["dropped_steps"]
    assert summary["env_steps"] + dropped == events(folder).count("step")
    assert 0 < dropped < 200


@pytest.mark.slow
@needs_hosts
@pytest.mark.parametrize("cut_s", [3, 14])
def test_a_cut_link_loses_and_repeats_no_step(ringrl, cut_s):
    center, robot = Host(ringrl, "center", 1), Host(ringrl, "robot", 2)
    join_by_cable(center, robot)
    run = center(f"train {PACED} --listen 10.77.0.1:7300")
    address_of(run)
    actor = robot("actor --connect 10.77.0.1:7300 --key run/actor.key")
    run.wait_for_updates()
    center.run("ip link set cable down")
    time.sleep(cut_s)
    center.run("ip link set cable up")
    steps = status_of(run)["env_steps"]
    run.wait_until(lambda: status_of(run)["env_steps"] > steps + 200 * cut_s)
    os.kill(int(ringrl.pid_of("learner")), signal.SIGKILL)
    run.wait_until(lambda: status_of(run)["learner_restarts"])
    ringrl.start([*center.prefix, "kill", str(status_of(run)["processes"][0]["pid"])]).exits()
    actor.exits()
    wait_for(lambda: (run.run_dir / "summary.json").exists())
    assert check_rows(run) == run.summary["real_time"]["dropped_steps"] == 0
    assert run.summary["real_time"]["worst_period_ms"] < 1000 * cut_s
    assert run.summary["actor_restarts"] == 0


@pytest.mark.slow
def test_a_robot_is_closed_if_its_supervisor_is_killed_and_restarted_only_on_request(ringrl):
    folder = ringrl.folder
    run = ringrl(f"train {ROBOT} --restart-actor --time 1h")
    wait_for_steps(run, folder, 30)
    os.kill(ringrl.pid_of("actor 0"), signal.SIGTERM)
    run.wait_until(lambda: events(folder).count("make") == 2)
    wait_for_steps(run, folder, 30)
    run.process.kill()
    wait_for(lambda: not ringrl.processes())
    check_lives(folder, 2)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "learner", "learner --listen 127.0.0.1:0"])
def test_a_refused_plan_closes_the_robot_unmoved(ringrl, command):
    run = ringrl(f"{command} --real-time --env robots:Robot --set lr=-1")
    if command != "train":
        where = f"--connect {address_of(run)} --key run/actor.key" if "listen" in command else ""
        assert "--set lr" in ringrl(f"actor {where}").exits(1).error
    assert "--set lr" in run.exits(2).error
    assert events(ringrl.folder) == ["make", "close"]


@pytest.mark.slow
@pytest.mark.parametrize("listen", [None, "127.0.0.1:0"])
def test_a_script_gives_the_robot_its_settings_and_its_callback_holds_up_nothing(ringrl, listen):
    script = f"""
import time, pathlib, ringrl, robots
robots.Robot.LIMIT = 8
def dawdle(event):
    while robots.events(pathlib.Path()).count("step") < 600:
        time.sleep(0.1)
ringrl.train(env=robots.Robot, algo=robots.Steady, real_time=True, steps=600, run_dir="run",
             callback=dawdle, listen={listen!r}, env_kwargs={{"length": 1}})
"""
    run = ringrl.start([sys.executable, "-c", script])
    if listen:
        ringrl(f"actor --connect {address_of(run)} --key run/actor.key").exits()
    assert run.exits().summary["env_steps"] == run.summary["episodes"] == 600
    assert {action for what, _, action in diary(ringrl.folder) if what == "step"} == {2.0}
    assert events(ringrl.folder).count("make") == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"serial": True}, "--serial"),
        ({"seeds": 2}, "--seeds"),
        ({"actors": 2}, "--actors 1"),
        ({"envs_per_actor": 4}, "--envs-per-actor 1"),
        ({"listen": "localhost:0", "actors": 1}, "--actors 0"),
        ({"listen": "localhost:0", "remote_actors": 2}, "--remote-actors 1"),
        ({"ray_address": "auto"}, "--ray-address"),
        ({"dataset": "data.npz"}, "--dataset"),
        ({"action_repeat": 2}, "--action-repeat"),
        ({"eval_every": 100}, "second robot"),
        ({"eval_env_kwargs": {}}, "second robot"),
        ({"eval_env": "robots.py:Robot"}, "second robot"),
        ({"real_time": False, "restart_actor": True}, "only for a run with --real-time"),
    ],
)
def test_flags_that_would_make_a_second_robot_or_keep_it_waiting_are_refused(flags, words):
    with pytest.raises(RefusedError, match=words):
        with_one_robot(parse_flags({"real_time": True, "env": "robots:Robot"} | flags))


def test_seeds_are_refused_before_any_robot_is_made(ringrl):
    assert "--seeds" in ringrl(f"train {ROBOT} --seeds 2").exits(2).error
    assert not events(ringrl.folder)
