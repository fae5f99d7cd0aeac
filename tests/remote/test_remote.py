"""Tests of remote actors through the real commands, on loopback and across network namespaces."""

import json
import os
import re
import secrets
import signal
import socket
import stat
import sys
import time

import pytest

from ringrl.protocol.keys import Key, new_keys

from counting import check_batch, count_gaps, starts_in
from hosts import Host, join_by_cable, needs_hosts
from runs import COUNTING, CUT_CHECKER, strict_loads, wait_for


def address_of(run):
    return run.wait_until(lambda: re.search(r"--connect (\S+)", run.out))[1]


def status_of(run):
    return strict_loads((run.run_dir / "status.json").read_text())


def check_rows(run):
    batch, summary = run.saved_replay(), run.summary
    check_batch(batch, cuts=True)
    starts = starts_in(batch)
    assert len(set(starts)) == len(starts) == summary["replay"]["transitions"]
    assert count_gaps(starts) == 0
    assert "Traceback" not in run.log  # The learner raises if it samples a wrong row.


def test_remote_actors_train_a_run_and_wrong_keys_change_nothing(ringrl):
    run = ringrl(
        f"train {COUNTING} {CUT_CHECKER} --actors 0 --listen 127.0.0.1:0 --remote-actors 2 "
        "--envs-per-actor 2 --time 1h --set update_s=0.005"
    )
    connect, key = f"actor --connect {address_of(run)} --key", run.run_dir / "actor.key"
    assert {stat.S_IMODE(path.stat().st_mode) for path in run.run_dir.glob("*.key")} == {0o600}
    # One caller knows the gateway's public key, but is not authorised. The other has another run's
    # key.
    other = new_keys()[1]
    for name, wrong in {"unlisted": Key(other.secret, Key.read(key).peer), "other": other}.items():
        (ringrl.folder / name).write_text(str(wrong))
        assert "does not accept this key" in ringrl(f"{connect} {name}").exits(2).error
    older = "import ringrl.remote.connection as c; c.__version__ = '0.0.1'; import ringrl.__main__"
    command = ringrl.start([sys.executable, "-c", older, *connect.split(), key])
    assert "this actor has 0.0.1. Use the same ringrl" in command.exits(2).error
    assert (status_of(run)["env_steps"], status_of(run)["restarts"]) == (0, [])

    (ringrl.folder / "copied").write_bytes(
        b"\xef\xbb\xbf" + key.read_bytes().replace(b"\n", b"\r\n")
    )
    actors = ringrl(f"{connect} copied --actors 2")
    run.wait_until(
        lambda: (
            sum(
                a["steps"] > 300 and a["private_bytes"] > 0 for a in status_of(run)["remote_actors"]
            )
            == 2
        )
    )
    assert f"on {socket.gethostname()}" in ringrl("status run").exits().out
    os.kill(ringrl.pid_of("actor 1"), signal.SIGKILL)
    run.wait_until(lambda: "its relay replaced it" in run.out)
    run.wait_for_updates(status_of(run)["updates"] + 200)
    run.process.terminate()
    run.exits(143)
    assert "The run has ended" in actors.exits().out
    check_rows(run)
    summary = run.summary
    assert summary["updates"] * 32 / (summary["env_steps"] - 100) == pytest.approx(4, rel=0.15)
    assert (summary["actor_restarts"], summary["dropped_messages"]) == (1, 0)
    ringrl("report run").exits()
    assert f"<td>{socket.gethostname()}" in (run.run_dir / "report.html").read_text()
    assert run.metrics[-1]["remote_hosts"][socket.gethostname()]["actors"] == 2


def test_a_remote_actor_sends_sequences_of_agents_that_come_and_go(ringrl):
    sequences = "--set stride=3 --set burn_in=2 --set lookahead=6"
    run = ringrl(
        f"train {COUNTING}Agents {CUT_CHECKER} {sequences} --actors 0 --listen 127.0.0.1:0 "
        "--remote-actors 1 --envs-per-actor 2 --steps 1500"
    )
    ringrl(f"actor --connect {address_of(run)} --key {run.run_dir}/actor.key").exits()
    check_batch(batch := run.exits().saved_replay(stride=3, burn_in=2, lookahead=6), cuts=True)
    assert count_gaps(starts_in(batch), stride=3) == 0
    assert batch.steps.clamp(max=3).sum() == run.summary["env_steps"] >= 1500


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("train --actors 0", "1 or more"),
        ("train --listen 7300", "HOST:PORT"),
        ("train --remote-actors 2", "needs --listen"),
        ("train --ray-address auto", "needs --remote-actors"),
        ("train --listen 127.0.0.1:0 --serial", "--serial"),
        ("actor --connect 127.0.0.1:1", "go together"),
        ("actor --connect 127.0.0.1:1 --key missing", "Cannot read missing"),
        ("actor --connect 127.0.0.1:1 --key /dev/null", "is not a ringrl key"),
    ],
)
def test_invalid_remote_setups_are_refused(ringrl, line, words):
    assert words in ringrl(line).exits(2).error
    assert not (ringrl.folder / "run").exists()


def test_without_ray_the_error_says_what_to_install(ringrl):
    program = "import sys; sys.modules['ray'] = None; import ringrl.__main__"
    flags = ["train", "--ray-address", "127.0.0.1:1", "--remote-actors", "1"]
    assert "'.[ray]'" in ringrl.start([sys.executable, "-c", program, *flags]).exits(2).error


def test_an_actor_outlives_the_gateway_and_the_supervisor_and_takes_the_resumed_settings(ringrl):
    flags = f"{COUNTING} {CUT_CHECKER} --set update_s=0.005 --envs-per-actor 1 --time 1h"
    run = ringrl(f"learner {flags} --listen 127.0.0.1:0")
    address = address_of(run)
    actor = ringrl(f"actor --connect {address} --key run/actor.key")
    run.wait_for_updates()
    os.kill(ringrl.pid_of("gateway"), signal.SIGKILL)
    run.wait_until(lambda: status_of(run)["actor_restarts"] == 1)
    run.process.kill()
    wait_for(lambda: "ringrl gateway" not in ringrl.processes().values())

    resumed = ringrl("learner --resume --steps 300 --set update_s=0.001 --envs-per-actor 2").exits()
    assert address_of(resumed) == address
    assert resumed.summary["env_steps"] >= 300
    # An actor with the old width of one environment would cause drops.
    assert resumed.summary["dropped_messages"] == 0
    assert "The run has ended" in actor.exits().out


def test_a_port_in_use_is_refused_and_a_silent_one_is_given_up(ringrl):
    (ringrl.folder / "key").write_text(str(new_keys()[1]))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        actor = ringrl(f"actor --connect {address} --key key --patience 1")
        assert "already in use" in ringrl(f"train --listen {address}").exits(2).error
        assert f"No answer from {address}" in actor.exits(1).error
    assert not (ringrl.folder / "run").exists()


SLOT = """
import sys
from ringrl.supervisor.hosts.shared_relay import Orders, hold_slot
hold_slot(Orders(sys.argv[1], open("run/actor.key").read(), {}))
"""
FROM_PYTHON = """
import counting, ringrl
ringrl.train(env=lambda: counting.Counting(0.01), algo=counting.Checker, set={"cuts": True},
    actors=0, listen="127.0.0.1:0", envs_per_actor=1, time="1h", run_dir="run")
"""


def test_slots_on_one_machine_share_a_relay_and_get_code_from_python(ringrl):
    run = ringrl.start([sys.executable, "-c", FROM_PYTHON])
    slots = [ringrl.start([sys.executable, "-c", SLOT, address_of(run)]) for _ in range(3)]
    run.wait_until(lambda: sum(a["steps"] > 0 for a in status_of(run)["remote_actors"]) == 3)
    # One fork server is the run's, and one the relay's.
    assert list(ringrl.processes().values()).count("ringrl forks") == 2
    slots.pop().process.kill()
    wait_for(
        lambda: sum(name.startswith("ringrl actor") for name in ringrl.processes().values()) == 2
    )
    run.process.send_signal(signal.SIGINT)
    for slot in slots:
        slot.exits()


def two_hosts(ringrl, hidden=()):
    near, far = Host(ringrl, "near", 1), Host(ringrl, "far", 2, hidden)
    join_by_cable(near, far)
    return near, far


@needs_hosts
@pytest.mark.slow
def test_a_slow_link_a_cut_link_and_restarts_harm_no_row(ringrl):
    near, far = two_hosts(ringrl)
    run = near(
        f"learner {COUNTING} {CUT_CHECKER} --env-kwargs '{{\"step_s\": 0.001}}' --time 1h "
        f"--listen {near.address}:7300 --envs-per-actor 2 --replay-capacity 200k"
    )
    actors = far(f"actor --connect {address_of(run)} --key run/actor.key --actors 2")

    def goes_on():
        steps = status_of(run)["env_steps"]
        run.wait_until(lambda: status_of(run)["env_steps"] > steps + 300)

    def sizes():
        status = status_of(run)
        gateway = [each for each in status["processes"] if each["role"] == "gateway"]
        return [each["private_bytes"] for each in gateway + status["remote_actors"]]

    run.wait_until(lambda: len(sizes()) == 3 and all(sizes()) and status_of(run)["updates"] > 50)
    most = max(sizes()) + (8 << 20)
    for host in (near, far):
        host.run("tc qdisc add dev cable root tbf rate 200kbit burst 4k latency 200ms")
    goes_on()
    assert max(sizes()) < most
    for host in (near, far):
        host.run("tc qdisc del dev cable root")

    # Packets pile up, but only to a bound.
    os.kill(learner := ringrl.pid_of("learner"), signal.SIGSTOP)
    time.sleep(1)
    os.kill(learner, signal.SIGKILL)
    run.wait_until(lambda: status_of(run)["learner_restarts"])
    goes_on()

    near.run("ip link set cable down")
    run.wait_until(lambda: run.out.count("it sent nothing for") == 2)
    near.run("ip link set cable up")
    goes_on()
    # Until the second actor is back and measured, the first is charged for more of their shared
    # pages.
    run.wait_until(lambda: len(each := sizes()) == 3 and all(0 < size < most for size in each))

    os.kill(gateway := ringrl.pid_of("gateway"), signal.SIGKILL)
    ringrl.pid_of("gateway", other_than=gateway)
    run.wait_until(lambda: len(status_of(run)["restarts"]) >= 4)
    goes_on()
    near.run(
        f"kill {next(p['pid'] for p in status_of(run)['processes'] if p['role'] == 'supervisor')}"
    )
    run.exits(143)
    actors.exits()
    check_rows(run)
    assert run.summary["replay"]["transitions"] == run.summary["env_steps"]


@pytest.mark.slow
@needs_hosts
def test_a_pong_step_takes_under_600_bytes_and_weights_cross_once(ringrl):
    near, far = two_hosts(ringrl)
    run = near(
        f"learner --env ALE/Pong-v5 --listen {near.address}:0 --steps 30k --learning-starts 30k"
    )
    far(f"actor --connect {address_of(run)} --key run/actor.key --actors 3").exits(patience_s=600)
    received, sent = far.cable_bytes()
    weights = sum(array.nbytes for array in run.exits().policy.values())
    each = (sent + received - weights) / run.summary["env_steps"]
    print(f"{each:.0f} bytes a step; {received / weights:.2f} times the weights came in")
    # Three actors fetch them only at the start and the end.
    assert weights < received < 2.5 * weights
    assert each <= 600


# `ray start` looks up a route to a public address to learn its own, even when it is given one. Its
# agents do too, unless they have this variable. `ray start` itself must not have it, or it would
# refuse a second node.
RAY_COMMAND = """
import os, ray._private.services, ray.scripts.scripts
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
ray._private.services.get_node_ip_address = lambda *_: "{}"
ray.scripts.scripts.main()
"""


def start_ray(host, token, *flags):
    """Starts Ray with the settings that, by its source, keep it from contacting other hosts."""
    host.run("sh -c 'echo {} > /mnt/ray_bootstrap_config.yaml'")
    host.prefix += ["HOME=/mnt", "RAY_TMPDIR=/mnt", "RAY_USAGE_STATS_ENABLED=0"]
    host.prefix += ["RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:1", "PYTHONPATH="]
    host.prefix += ["RAY_AUTH_MODE=token", f"RAY_AUTH_TOKEN={token}"]
    usual = [f"--node-ip-address={host.address}", "--num-cpus=2", "--object-store-memory=80000000"]
    ray = [sys.executable, "-c", RAY_COMMAND.format(host.address), "start", "--disable-usage-stats"]
    host.ringrl.start([*host.prefix, *ray, *usual, *flags]).exits()


OWN_CARTPOLE = """
import gymnasium, helper

def make():
    return gymnasium.make(helper.NAME)
"""


@pytest.mark.slow
@needs_hosts
def test_ray_ships_the_code_places_actors_and_outlives_a_node(ringrl):
    pytest.importorskip("ray")
    (code := ringrl.folder / "code").mkdir()
    (code / "own.py").write_text(OWN_CARTPOLE)
    (code / "helper.py").write_text("NAME = 'CartPole-v1'")
    near, far = two_hosts(ringrl, hidden=[code])
    token = secrets.token_hex()
    quick = json.dumps(
        {
            "health_check_initial_delay_ms": 0,
            "health_check_timeout_ms": 2000,
            "health_check_period_ms": 1000,
        }
    )
    start_ray(
        near,
        token,
        "--head",
        "--port=6379",
        "--include-dashboard=false",
        f"--system-config={quick}",
    )
    start_ray(far, token, f"--address={near.address}:6379")
    flags = f"--env code/own.py:make --ray-address {near.address}:6379 --remote-actors 2"
    assert "No Ray cluster" in near(f"train {flags.replace(':6379', ':1')}").exits(2).error
    run = near(f"train {flags} --time 1h --eval-every 5k --learning-starts 2k")

    def hosts():
        return sorted(a["host"] for a in status_of(run)["remote_actors"] if a["steps"])

    run.wait_until(lambda: (run.run_dir / "status.json").exists() and hosts() == ["far", "near"])
    assert "actor" not in [process["role"] for process in status_of(run)["processes"]]
    tries = far.tries_to_leave()
    far.power_off()
    run.wait_until(lambda: hosts() == ["near", "near"])
    run.wait_until(lambda: (status_of(run)["best_eval_return"] or 0) >= 475, patience_s=900)
    (pid,) = (each["pid"] for each in status_of(run)["processes"] if each["role"] == "supervisor")
    near.run(f"sh -c 'kill -INT {pid}'")  # That pid is valid only on its host.
    summary = run.exits(128 + signal.SIGINT).summary
    assert (summary["status"], summary["actor_restarts"]) == ("interrupted", 1)
    assert summary["memory"]["peak_bytes"] <= summary["memory"]["planned_bytes"]
    assert (tries, near.tries_to_leave()) == (0, 0)
    # This shows that the counter works. The address is reserved for documentation.
    near.run(f"{sys.executable} -c \"import socket; socket.socket().connect_ex(('192.0.2.1', 1))\"")
    assert near.tries_to_leave() > 0
