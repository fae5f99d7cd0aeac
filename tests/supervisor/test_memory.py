"""The plan, the watch, and real limits. See docs/memory.md."""

import json
import os
import re
import shlex
import sys
import uuid
from pathlib import Path

import pytest

from ringrl.core.system import machine
from ringrl.core.system.machine import Budget
from ringrl.supervisor.processes.footprint import Family, Footprint
from ringrl.supervisor.processes.memory_watch import Culprit, Growing, MemoryWatch, Outsider

from faulty import LEAKING_PROGRAM
from runs import (
    COUNTING,
    CUT_CHECKER,
    FAULTY,
    SUPPORT,
    TESTS,
    needs_command,
    strict_loads,
    wait_for,
)

MIB = 1 << 20
SMALL = f"{CUT_CHECKER} --set update_s=0.02 --actors 1 --envs-per-actor 1 --time 1h"


class Container:
    """A real memory cgroup, below the one that the tests are in."""

    def __init__(self):
        own = next(group for group in machine._cgroups("memory", Path("/proc")))
        self.path = own / f"ringrl-test-{uuid.uuid4().hex[:8]}"
        self.path.mkdir()
        limits = [self.path / name for name in ("memory.limit_in_bytes", "memory.max")]
        self._limit = next((path for path in limits if path.exists()), None)
        if self._limit is None:
            self.path.rmdir()
            raise OSError("no memory controller")
        self.prefix = ["sh", "-c", f'echo $$ > {self.path}/cgroup.procs && exec "$@"', "sh"]

    def limited_to(self, size):
        self._limit.write_text(str(size))
        return self.prefix

    def kills(self):
        files = [self.path / name for name in ("memory.oom_control", "memory.events")]
        return next(machine.read_numbers(path)["oom_kill"] for path in files if path.exists())


@pytest.fixture
def container(ringrl):
    try:
        group = Container()
    except (OSError, StopIteration) as error:
        pytest.skip(f"cannot make a memory cgroup: {error}")
    yield group
    ringrl.close()
    wait_for(lambda: not (group.path / "cgroup.procs").read_text())
    group.path.rmdir()


def leaky(**kwargs):
    return f"--env {FAULTY}:Leaky --env-kwargs '{json.dumps(kwargs)}'"


def with_small_dev_shm(prefix):
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    return [*prefix, "unshare", "--mount", "sh", "-c", mount, "sh"]


def assert_flat(lines):
    assert len(lines) >= 3
    for name in lines[0]["private_bytes"]:
        sizes = [line["private_bytes"][name] for line in lines]
        assert max(sizes) < 1.02 * min(sizes), name


@pytest.mark.slow
def test_a_refusal_gives_the_numbers_and_flags_that_do_fit(ringrl, container):
    prefix = container.limited_to(2 << 30)
    asked = "--env ALE/Pong-v5 --actors 1 --replay-capacity 100M --no-accelerate"
    refusal = ringrl(f"train {asked}", prefix=prefix).exits(2)
    assert re.search(r"needs \d+\.\d GiB .* the container has free (1\.9|2\.0)", refusal.error)
    assert not refusal.run_dir.exists()
    advice = re.search(r"Pass (.*) \(about", refusal.error)[1]
    plan = strict_loads(ringrl(f"plan {asked} {advice} --json", prefix=prefix).exits().out)
    assert plan["fits"]
    assert 1.8 * 2**30 < plan["planned_bytes"] <= plan["available_bytes"] <= 2 << 30
    assert container.kills() == 0


@pytest.mark.parametrize(
    "kwargs", [pytest.param({"mb": 2000}, marks=pytest.mark.slow), {"mb": 2000, "in_child": True}]
)
def test_the_probe_ends_before_the_kernel_acts(ringrl, container, kwargs):
    line = f"plan --env {SUPPORT}/greedy.py:Greedy --env-kwargs '{json.dumps(kwargs)}'"
    refusal = ringrl(line, prefix=container.limited_to(700 * MIB)).exits(2)
    assert re.search("Making the environment needs more .* the container", refusal.error)
    assert container.kills() == 0


def test_too_small_a_ring_is_refused_with_the_least_that_works(ringrl):
    line = f"train {COUNTING} {CUT_CHECKER} --actors 2 --steps 2k --batch-size 8"
    refusal = ringrl(f"{line} --replay-memory 8KiB").exits(2)
    least = re.search(r"--replay-memory \d+KiB", refusal.error)[0]
    assert ringrl(f"{line} {least}").exits().summary["updates"] > 0


def test_the_default_ring_is_cut_to_fit(ringrl):
    line = f"plan --env {FAULTY}:Noise --memory-limit 600MiB --actors 1 --no-accelerate"
    assert "it is cut to" in ringrl(line).exits().out


def test_frames_that_stop_compressing_make_the_ring_hold_fewer_and_say_so(ringrl):
    run = ringrl(
        f"train --env {FAULTY}:Noise --env-kwargs '{{\"still_steps\": 600}}' --actors 1 "
        "--envs-per-actor 1 --replay-capacity 5000 --steps 4000 --samples-per-insert 0.01 "
        "--learning-starts 100 --batch-size 4 --set epsilon=1 --no-accelerate "
        "--wrapper gymnasium.wrappers:FlattenObservation --set hidden=1"
    ).exits()
    replay = run.summary["replay"]
    assert "The ring is full at" in run.out
    assert replay["transitions"] * 64 * 64 < replay["bytes_used"] <= replay["bytes_reserved"]


@pytest.mark.parametrize(
    ("culprit", "flags"),
    [
        ("actor 0", leaky(mb_per_s=60)),
        ("actor 0", leaky(mb_per_s=60, python=sys.executable)),
        ("evaluator", leaky(mb_per_s=60, where="evaluator") + " --eval-every 100"),
        ("learner", f"{COUNTING} --algo {FAULTY}:FaultyAgent --set leak_mb_per_s=60"),
    ],
    ids=["actor", "simulator", "evaluator", "learner"],
)
def test_what_leaks_is_named_and_replaced_and_nothing_else(ringrl, culprit, flags):
    run = ringrl(f"train {SMALL} {flags} --memory-limit 600MiB")
    run.wait_until(lambda: run.out.count("Restarting") == 2)
    run.process.terminate()
    summary = run.exits(143).summary
    assert {restart["name"] for restart in summary["restarts"]} == {culprit}
    assert re.search(rf"the {culprit} process .* has grown by .* at [\d.]+ MiB/s", run.log)
    assert summary["memory"]["peak_bytes"] < 600 * MIB
    # A learner is replaced after a checkpoint, so not one update is lost.
    assert run.policy["updates"] == summary["updates"]


def test_a_leak_is_ended_before_the_kernel_acts(ringrl, container):
    run = ringrl(f"train {SMALL} {leaky(mb_per_s=60)}", prefix=container.limited_to(800 * MIB))
    run.wait_until(lambda: run.out.count("Restarting") == 2)
    assert run.out.count("has grown by") >= 2
    assert container.kills() == 0


@pytest.mark.slow
def test_an_outsider_is_named_and_if_the_kernel_kills_it_takes_an_actor(ringrl, container):
    prefix = container.limited_to(800 * MIB)
    run = ringrl(f"train {COUNTING} {SMALL}", prefix=prefix)
    run.wait_for_updates()
    viewer = ringrl.start([*prefix, sys.executable, "-c", LEAKING_PROGRAM.format(40)])
    run.wait_until((run.run_dir / "policy.safetensors").exists)
    assert f"process {viewer.pid} (" in run.out
    assert "Restarting" not in run.out
    run.wait_until(lambda: "Restarting" in run.out)
    assert container.kills() > 0
    assert "Restarting the actor 0 process" in run.out
    assert "Restarting the learner" not in run.out


def test_status_counts_the_ring_once(ringrl):
    run = ringrl(
        f"train --env {SUPPORT}/greedy.py:LargeNoise --replay-memory 400MiB --actors 2 --time 1h "
        "--envs-per-actor 1 --set hidden=8 --batch-size 4 --samples-per-insert 0.1 "
        "--no-accelerate",
        cold=True,
    )
    run.wait_until(lambda: run.metrics and run.metrics[-1]["replay"]["bytes_used"] > 300 * MIB)
    status = ringrl.status()
    roles = sorted(process["role"] for process in status["processes"])
    assert roles == ["actor", "actor", "fork_server", "learner", "supervisor"]
    assert {process["pid"] for process in status["processes"]} == set(ringrl.processes())
    assert all(5 * MIB < process["private_bytes"] < 150 * MIB for process in status["processes"])
    assert "libtorch" not in Path(f"/proc/{run.pid}/maps").read_text()


@needs_command("unshare", "--mount", "true")
@pytest.mark.slow
def test_a_million_of_pong_wrap_in_a_small_container(ringrl, container):
    run = ringrl(
        "train --env ALE/Pong-v5 --actors 2 --replay-capacity 1M --samples-per-insert 0.1 "
        "--steps 1.2M",
        prefix=with_small_dev_shm(container.limited_to(2 << 30)),
    ).exits(patience_s=3600)
    summary = run.summary
    assert summary["replay"]["transitions"] > 990_000
    assert (summary["restarts"], container.kills()) == ([], 0)
    assert 0.8 <= summary["memory"]["peak_bytes"] / summary["memory"]["planned_bytes"] <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "warm_steps"),
    [
        ("--env ALE/Pong-v5 --replay-capacity 10k --samples-per-insert 1 --steps 130k", 30_000),
        ("--batch-size 32 --samples-per-insert 32 --steps 221k", 20_000),
    ],
    ids=["ten wraps of Pong", "200,000 updates of CartPole"],
)
def test_no_process_grows(ringrl, flags, warm_steps):
    run = ringrl(f"train {flags} --checkpoint-every 10", cold=True).exits(patience_s=3600)
    assert_flat([line for line in run.metrics[:-1] if line["env_steps"] >= warm_steps])


@pytest.mark.slow
def test_the_published_qrdqn_wraps_its_ring_in_2_gib_with_flat_memory(ringrl):
    config = shlex.quote(str(TESTS.parent / "examples/qrdqn_atari.toml"))
    run = ringrl(
        f"train --config {config} --memory-limit 2GiB --samples-per-insert 0.05 --steps 1.1M "
        "--checkpoint-every 60",
        cold=True,
    ).exits(patience_s=3600)
    replay, memory = run.summary["replay"], run.summary["memory"]
    assert 990_000 < replay["transitions"] <= 1_000_000
    assert memory["peak_bytes"] <= memory["planned_bytes"] <= 2 << 30
    assert_flat([line for line in run.metrics[:-1] if line["env_steps"] >= 250_000])


@pytest.mark.slow
def test_muzero_trains_from_a_million_colour_frames_in_4_gib_with_flat_memory(ringrl):
    config = shlex.quote(str(TESTS.parent / "examples/muzero_pong_rgb.toml"))
    run = ringrl(
        f"train --config {config} --memory-limit 4GiB --set random_steps=1M --learning-starts 1M "
        "--steps 1000080 --threads 1",
        cold=True,
    ).exits(patience_s=7200)
    replay, memory = run.summary["replay"], run.summary["memory"]
    assert replay["transitions"] > 990_000
    assert replay["bytes_used"] / replay["transitions"] <= 2000
    assert memory["peak_bytes"] <= memory["planned_bytes"] <= 4 << 30
    assert run.summary["updates"] >= 20
    assert_flat([line for line in run.metrics[:-1] if line["updates"] >= 8])


@pytest.mark.slow
def test_a_leak_of_20_mb_a_second_trains_to_the_end_in_2_gib(ringrl):
    run = ringrl(f"train {SMALL} {leaky(mb_per_s=20)} --memory-limit 2GiB --time 200")
    summary = run.exits(patience_s=600).summary
    assert (summary["actor_restarts"] >= 2, summary["learner_restarts"]) == (True, 0)
    assert summary["memory"]["peak_bytes"] < 2 << 30


def watch(sizes_at, outside_at=lambda second: 0, seconds=1000):
    """Returns a watch's conclusions on a machine of 2000 MiB, and the memory left. Sizes are
    MiB."""
    free = 0
    memory_watch = MemoryWatch(2000 * MIB, None, lambda: Budget(int(free * MIB), "it has free"))
    for second in range(seconds):
        sizes = sizes_at(second)
        free = 2000 - sum(sizes) - outside_at(second)
        footprints = [
            Footprint(Family(f"actor {i}", "actor", i, [os.getpid()], True), int(size * MIB), 0)
            for i, size in enumerate(sizes)
        ]
        if verdict := memory_watch.check(second, footprints, int(sum(sizes) * MIB)):
            yield verdict, free


def test_a_slow_leak_is_named_early_and_blamed_in_time():
    verdicts = watch(lambda second: [900, 100 + second / 10], seconds=10_000)
    (first, left), *_ = seen = [next(verdicts), next(verdicts), next(verdicts)]
    assert (type(first), left > 700) == (Growing, True)
    assert "actor 1 process has grown by 256 MiB to 356 MiB, at 360 MiB/h" in first.text
    last, left = seen[-1]
    assert (type(last), last.family.name, 150 < left < 250) == (Culprit, "actor 1", True)


def test_many_small_leaks_add_up():
    verdict, left = next(watch(lambda second: [85 + second / 100] * 19 + [85 + second / 90]))
    assert (verdict.family.name, left > 100) == ("actor 19", True)


def test_an_actor_that_grew_once_is_innocent_of_what_an_outsider_takes():
    verdicts = watch(lambda second: [100 + min(second, 150)], lambda second: 1.7 * second)
    assert [type(verdict) for verdict, _ in verdicts] == [Outsider]


def test_a_run_that_fits_tightly_is_left_alone():
    assert list(watch(lambda second: [990 + second % 5, 990])) == []
