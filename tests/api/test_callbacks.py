"""Tests of the events that callbacks receive from real runs."""

import collections
import itertools
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import ringrl
from ringrl.api.callbacks import asks_to_stop

import warm
from counting import length_of
from runs import wait_for
from tunable import UNLUCKY, OneStep, Telling, Tunable


def train(**flags):
    fixed = {"env": Telling, "algo": Tunable, "actors": 1, "envs_per_actor": 2, "run_dir": "run"}
    return ringrl.train(**fixed | flags)


def of_kind(events, kind):
    return [event for event in events if event.kind == kind]


def check_episodes(events, run):
    """Checks that each episode arrives once, with no gaps, and matches the stored log."""
    episodes, numbers = of_kind(events, "episode"), collections.defaultdict(list)
    for values in (event.values for event in episodes):
        numbers[values["identity"]].append(values["episode"])
        assert values["length"] == length_of(values["identity"], values["episode"])
        assert 0 <= values["return"] - sum(range(values["length"] + 1)) <= values["length"]
    assert all(found == list(range(len(found))) for found in numbers.values())
    assert len(episodes) == run.summary["episodes"] > 0
    assert run.history("episodes")["env_steps"] == [event.env_steps for event in episodes]
    steps = [event.env_steps for event in episodes]
    assert steps == sorted(steps)
    assert steps[-1] <= run.summary["env_steps"]


def kill(name):
    processes = ringrl.open_run("run").summary["processes"]
    os.kill(next(each["pid"] for each in processes if each["name"] == name), signal.SIGKILL)


@pytest.mark.parametrize("serial", [False, True])
def test_every_event_comes_once_and_at_its_step(nothing_left, serial):
    events, again = [], []
    flags = {"steps": 1500, "eval_every": 500, "eval_episodes": 2, "envs_per_actor": 1}
    run = train(
        **flags, samples_per_insert=1, serial=serial, callback=[events.append, again.append]
    )
    assert events == again
    check_episodes(events, run)
    episodes, evaluations = of_kind(events, "episode"), of_kind(events, "evaluation")
    ends = list(itertools.accumulate(event.values["length"] for event in episodes))
    assert [event.env_steps for event in episodes] == ends
    assert [event.env_steps for event in evaluations] == run.history("evaluations")["env_steps"]
    assert (evaluations[0].env_steps >= 500, evaluations[-1].env_steps) == (True, 1500)
    assert not serial or [event.env_steps // 500 for event in evaluations] == [1, 2, 3]
    assert {"return", "length", "level"} <= evaluations[0].values.keys()
    (saved,) = of_kind(events, "checkpoint")
    assert (saved.env_steps, saved.values) == (1500, {"updates": run.summary["updates"]})
    metrics = of_kind(events, "metrics")
    assert [event.env_steps for event in metrics] == run.history("metrics")["env_steps"]
    assert (metrics[-1] is events[-1], run.summary["reached"]) == (True, "steps")
    assert ringrl.open_run("run") == run
    assert "<svg" in run._repr_html_()
    with pytest.raises(ringrl.RingrlError, match="has ended"):
        saved.run.call("add_levels", 1)


def test_changes_and_episodes_survive_kills_and_changes_survive_a_resume(nothing_left):
    events = []

    def script(run):
        for wrong, words in {"dail": "'dial'", "history": "fixed .* changes dial"}.items():
            with pytest.raises(ringrl.RefusedError, match=words):
                run.set(**{wrong: 1})
        with pytest.raises(ringrl.RefusedError, match="whole number"):
            run.set(dial="high")
        run.set(dial=np.int64(7))
        run.call("add_levels", 1)
        run.call("add_levels", 2, times=2)
        for victim in ("learner", "actor 0"):
            while (yield).values.get("trainer") != {"dial": 7}:
                pass
            kill(victim)
            while (yield).kind != "restart":
                pass
            for _ in range(30):
                while (yield).kind != "episode":
                    pass
        while (yield).values.get("trainer") != {"dial": 7}:
            pass

    def follow(event):
        nonlocal steps
        events.append(event)
        if steps is None:
            next(steps := script(event.run))
        try:
            steps.send(event)
        except StopIteration:
            return False

    steps = None
    run = train(time="2m", set={"update_s": 0.01}, callback=follow)
    assert (run.summary["status"], run.summary["reached"]) == ("finished", "callback")
    check_episodes(events, run)
    restarts = of_kind(events, "restart")
    assert [event.values["role"] for event in restarts] == ["learner", "actor"]
    episodes = [event.values for event in of_kind(events, "episode")]
    successors = list(dict.fromkeys(values["identity"] for values in episodes))[2:]
    assert {(v["level"], v["tuned"]) for v in episodes if v["identity"] in successors} == {(5, 7)}

    steps = run.summary["env_steps"] + 200
    run = train(resume=True, steps=steps)
    assert run.history("metrics")["trainer.dial"][-1] == run.summary["episode_info"]["tuned"] == 7
    assert run.history()["level"][-1] == 5


def test_a_serial_run_obeys_its_callback_at_the_same_steps_each_time(nothing_left):
    def follow(event):
        if event.kind != "episode":
            return None
        event.run.call("add_levels", 1)
        event.run.set(dial=event.env_steps)
        return event.values["level"] < 30

    flags = {"serial": True, "envs_per_actor": 1, "time": "2m", "callback": follow}
    one, other = (train(**flags, run_dir=name).history() | {"elapsed_s": 0} for name in "ab")
    assert one == other
    levels = [int(level) for level in one["level"]]
    assert levels[-1] >= 30
    assert one["tuned"] == [one["env_steps"][level - 1] if level else 0 for level in levels]


def test_a_run_waits_for_a_slow_callback_and_saves_when_it_raises(nothing_left):
    def follow(event):
        if event.kind == "episode":
            seen = []

            def has_stood_still():
                seen.append(ringrl.open_run("run").summary)
                last = list({each["elapsed_s"]: each["env_steps"] for each in seen}.values())[-3:]
                return len(last) == 3 and last[0] == last[2] > 0

            wait_for(has_stood_still)
            raise ZeroDivisionError("my own")

    with pytest.raises(ZeroDivisionError, match="my own"):
        train(time="1h", callback=follow)
    run = ringrl.open_run("run")
    assert run.summary["status"] == "interrupted"
    assert list(run.dir.glob("checkpoints/replay-*"))


def test_calling_a_missing_method_fails_the_run_and_names_it(nothing_left):
    with pytest.raises(ringrl.RingrlError, match=r"add_level'.*add_levels"):
        train(time="2m", callback=lambda event: event.run.call("add_level", 1))
    assert train(resume=True, steps=1).summary["status"] == "finished"


def test_short_episodes_with_long_infos_overflow_no_message(nothing_left, capsys):
    seen = collections.Counter()
    run = ringrl.train(
        env=OneStep,
        actors=1,
        envs_per_actor=128,
        samples_per_insert="free",
        steps=8192,
        accelerate=False,
        learning_starts=20_000,
        callback=lambda event: seen.update({event.kind: len(event.values)}),
    )
    assert (run.summary["episodes"], seen["episode"]) == (8192, 8192 * 18)
    assert "No update was made in these 8,192 steps" in capsys.readouterr().out


def test_remote_actors_send_events_take_changes_and_learn_of_a_failure(nothing_left, capsys):
    events, actors = [], []

    def follow(event):
        events.append(event)
        if not actors:
            event.run.call("add_levels", 1)
            address = re.search(r"--connect (\S+)", (event.run.dir / "run.log").read_text())[1]
            line = f"-m ringrl actor --connect {address} --key run/actor.key"
            actors.append(warm.start([sys.executable, *line.split()], stderr=subprocess.PIPE))
        elif event.kind == "episode" and event.values["episode"] == 3:
            event.run.call("add_levels", 10)
            event.run.set(dial=3)
        elif event.kind == "episode" and event.values["tuned"] == 3:
            event.run.set(dial=UNLUCKY)

    flags = {"actors": 0, "listen": "127.0.0.1:0", "envs_per_actor": 1, "time": "2m"}
    try:
        with pytest.raises(ringrl.RingrlError, match="Unlucky"):
            train(**flags, set={"update_s": 0.01}, callback=follow)
        assert actors[0].wait(60) == 1
        assert re.search(rb"failed: .*Unlucky", actors[0].stderr.read())
    finally:
        actors[0].kill()
        actors[0].wait()
    check_episodes(events, ringrl.open_run("run"))
    levels = [event.values["level"] for event in of_kind(events, "episode")]
    assert (levels[0], levels[-1], set(levels)) == (1, 11, {1, 11})


async def never_awaited(event):
    pass


@pytest.mark.parametrize("callback", ["watch", lambda: None, [print, 3], never_awaited])
def test_an_invalid_callback_is_refused(nothing_left, callback):
    with pytest.raises(ringrl.RefusedError, match="function of one argument"):
        ringrl.train(callback=callback)
    assert not os.listdir()  # noqa: PTH208


def test_only_false_stops_the_run():
    results = [False, np.False_, None, 0, "", True, np.zeros(2)]
    assert list(map(asks_to_stop, results)) == [True, True, False, False, False, False, False]
