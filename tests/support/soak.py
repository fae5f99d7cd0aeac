"""Killing and stopping a run's processes at random. `make soak` does it 200 times."""

import contextlib
import os
import random
import signal
import time

from counting import check_batch, count_gaps, starts_in
from runs import COUNTING, CUT_CHECKER, wait_for

VICTIMS = ["actor 0", "actor 1", "actor 2", "learner"]
CAPACITY = 30_000


def soak(ringrl, faults, update_s=0.0):
    """The learner checks every window that it samples, so a wrong one shows as its own failure."""
    rng = random.Random(faults)
    run = ringrl(
        f"train {COUNTING} {CUT_CHECKER} --actors 3 --envs-per-actor 2 --time 1h --step-timeout 2 "
        f"--replay-capacity {CAPACITY} --checkpoint-every 1 --set priority_exponent=0.5 "
        f"--set update_s={update_s}"
    )
    run.wait_for_updates()
    done = 0
    while done < faults:
        assert run.process.poll() is None, run.error
        pid = ringrl.pid_of(rng.choice(VICTIMS))
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)
            match rng.choice(["kill", "kill", "pause", "pause", "leave stopped"]):
                case "kill":
                    os.kill(pid, signal.SIGKILL)
                case "pause":
                    time.sleep(rng.random())
                    os.kill(pid, signal.SIGCONT)
            done += 1
        time.sleep(rng.random())
    run.wait_for_updates(run.metrics[-1]["updates"] + 25 * faults)
    run.process.terminate()
    run.exits(143)
    assert "Traceback" not in run.log
    assert min(run.summary["actor_restarts"], run.summary["learner_restarts"]) > 0
    check_rows(run)

    steps = run.summary["env_steps"] + 1000
    assert ringrl(f"train --resume --steps {steps}").exits().summary["status"] == "finished"
    wait_for(lambda: not ringrl.processes())


def assert_nothing_lost(run):
    batch = run.saved_replay()
    check_batch(batch, cuts=True)
    starts = starts_in(batch)
    assert len(set(starts)) == len(starts) == run.summary["env_steps"]
    assert count_gaps(starts) == 0
    return starts


def check_rows(run):
    batch = run.saved_replay()
    check_batch(batch, cuts=True)
    starts, summary = starts_in(batch), run.summary
    assert len(set(starts)) == len(starts) == summary["replay"]["transitions"]
    assert count_gaps(starts) == 0
    if summary["env_steps"] <= CAPACITY:
        assert len(starts) == summary["env_steps"]
    else:
        assert len(starts) > 0.95 * CAPACITY
    counts = [line["env_steps"] for line in run.metrics]
    assert counts == sorted(counts)
