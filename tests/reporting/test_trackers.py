"""Weights & Biases offline and MLflow on a local store, with their real clients."""

import io
import json
import os
import shutil
import signal
import socket
import struct
import sys

import pytest

from ringrl import RefusedError
from ringrl.core.events import RunEvent
from ringrl.core.system.process_tree import descendants
from ringrl.reporting import trackers
from ringrl.reporting.console import Console
from ringrl.reporting.sinks import Sinks
from ringrl.reporting.tracker_clients import MlflowClient, without_credentials
from ringrl.storage.run_folder import RunFolder

from rigs import make_config
from runs import CHECKER, COUNTING, TESTS, files_in, wait_for

INFO = {"../a?": 1, "../a!": 2, "b/c": 3, "b_c": 4, "é" * 200 + "x": 5, "é" * 200 + "y": 6}


@pytest.fixture(autouse=True)
def nothing_is_sent(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    for name, value in {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": tmp_path / "home" for kind in ("CONFIG", "CACHE", "DATA")},
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": tmp_path / "mlruns",
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)
    # No deadline may decide a test.
    monkeypatch.setattr(trackers, "_STALL_S", 120)
    monkeypatch.setattr(trackers, "_LONGEST_END_S", 120)


@pytest.fixture
def folder(tmp_path):
    return RunFolder(shutil.copytree(TESTS / "stored/v1/dqn-vectors", tmp_path / "pole/seed-0"))


def start(folder, *names):
    out = io.StringIO()
    return Sinks(make_config(track=list(names)), folder, Console(out), 0), out


def publish(sinks, step):
    metrics = {"mean_return": 3, "trainer": {"loss": 0.5}, "episode_info": INFO}
    sinks.publish(RunEvent("metrics", step, 1, metrics))
    sinks.publish(RunEvent("evaluation", step - 50, 1, {"return": step / 2, "length": 9}))


def wandb_records(path):
    """An offline run's file: a header, and then records that may come in pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, pending = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        size, kind = struct.unpack_from("<HB", data, place + 4)
        pending, place = pending + data[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def mlflow_run(monkeypatch):
    """Returns the only MLflow run, and its greedy curve."""
    import mlflow

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("ringrl").experiment_id])
    history = client.get_metric_history(run.info.run_id, "return/greedy")
    return run, [(point.step, point.value) for point in history]


def test_both_get_the_config_live_metrics_and_the_summary(folder, tmp_path, monkeypatch):
    before, config = descendants(os.getpid()), folder.path / "config.toml"
    kwargs = """env_kwargs = '{"key": "made-up", "size": 8}'\nshow_kwarg = ["size"]"""
    config.write_text(config.read_text().replace('env_kwargs = "{}"', kwargs))
    (folder.path / "mlflow.json").write_text("{")
    monkeypatch.setenv("WANDB_RUN_ID", "given")
    sinks, out = start(folder, "wandb", "mlflow")
    publish(sinks, 200)
    wait_for(lambda: list(tmp_path.glob("mlruns/*/*/metrics/return/greedy")))  # while it runs
    sinks.close(folder.summary() | {"error": "The key made-up has expired."})
    assert out.getvalue().count("Warning") == out.getvalue().count("damaged-mlflow.json") == 1
    assert (folder.path / "damaged-mlflow.json").read_text() == "{"
    assert descendants(os.getpid()) == before
    sent = files_in(tmp_path / "mlruns") | files_in(folder.path / "wandb")
    assert not [path for path, data in sent.items() if b"made-up" in data]

    records = list(wandb_records(*folder.path.glob("wandb/offline-run-*/*.wandb")))
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.project, run.run_group, run.display_name) == ("ringrl", "pole", "pole/seed-0")
    assert run.run_id == "given-seed-0"
    assert as_dict(run.config.update).items() >= {"lr": 0.001, "env": "CartPole-v1"}.items()
    rows = [as_dict(record.history.item) for record in records if record.HasField("history")]
    assert [(row["env_steps"], row.get("return/greedy")) for row in rows] == [
        (200, None),
        (150, 100),
    ]
    summary = as_dict(item for record in records for item in record.summary.update)
    assert summary["best_eval_return"] == 68

    run, curve = mlflow_run(monkeypatch)
    assert curve == [(150, 100)]
    assert run.data.metrics.items() >= {"trainer/loss": 0.5, "summary/best_eval_return": 68}.items()
    assert (run.data.params["lr"], run.info.status) == ("0.001", "FINISHED")
    assert [run.data.params[f"env_kwargs.{name}"] for name in ("key", "size")] == ["hidden", "8"]
    infos = [value for name, value in run.data.metrics.items() if name.startswith("episode/")]
    assert sorted(infos) == [*INFO.values()]


def test_mlflow_takes_the_run_that_it_is_given_and_makes_seeds_its_children(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = mlflow.MlflowClient()
    given = client.create_run(client.create_experiment("theirs")).info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", given)
    ids = [
        MlflowClient(mlflow, tmp_path / name, {"versions": {"ringrl": "1"}}, None).run_id
        for name in ("seed-0", "seed-1", "first", "second")
    ]
    parents = [client.get_run(each).data.tags.get("mlflow.parentRunId") for each in ids]
    assert (len(set(ids)), ids[2], parents) == (4, given, [given, given, None, given])


def test_a_seed_that_loses_the_race_for_the_experiment_is_tracked_in_it(tmp_path, monkeypatch):
    import mlflow

    create = mlflow.MlflowClient.create_experiment

    def after_another_seed(client, name):
        create(client, name)
        return create(client, name)

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setattr(mlflow.MlflowClient, "create_experiment", after_another_seed)
    run_id = MlflowClient(mlflow, tmp_path / "seed-1", {}, None).run_id
    assert mlflow_run(monkeypatch)[0].info.run_id == run_id


def test_a_trackers_address_is_shown_without_its_password():
    said = without_credentials("at 'postgresql://me:p@ss/word@db/x?password=y' now")
    assert said == "at 'postgresql://db/x' now"


@pytest.mark.slow
def test_a_resume_continues_the_same_tracker_runs(folder, monkeypatch):
    config = folder.path / "config.toml"
    for step in (200, 400):
        sinks, out = start(folder, "wandb", "mlflow")
        publish(sinks, step)
        sinks.close(folder.summary() | {"status": "interrupted"})
        assert "Warning" not in out.getvalue()
        config.write_text(config.read_text().replace("\nsteps = 160", "\nsteps = 400"))
    first, second = folder.path.glob("wandb/offline-run-*/*.wandb")
    assert first.name == second.name  # the run's id
    run, curve = mlflow_run(monkeypatch)
    assert curve == [(150, 100), (350, 200)]
    assert (run.data.params["steps"], run.data.tags["resumed.steps"]) == ("160", "400")
    assert run.info.status == "KILLED"


def test_a_server_that_never_answers_holds_up_neither_the_run_nor_its_end(folder, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setattr(trackers, "_MOST_UNSENT_BYTES", 10_000)
        monkeypatch.setattr(trackers, "_STALL_S", 0.1)
        sinks, out = start(folder, "mlflow")
        pid = sinks.trackers[0].pid
        server.settimeout(120)
        with server.accept()[0]:
            for step in range(100, 1100):  # more than its pipe holds
                publish(sinks, step)
            sinks.close(folder.summary())
    assert out.getvalue().count("Warning") == 2
    assert "mlflow has fallen far behind" in out.getvalue()
    assert "mlflow did not finish in time" in out.getvalue()
    assert pid not in descendants(os.getpid())


def test_one_that_fails_or_dies_is_named_once(folder, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "a/b")
    sinks, out = start(folder, "wandb", "mlflow")
    os.kill(sinks.trackers[0].pid, signal.SIGKILL)
    wait_for(lambda: publish(sinks, 100) or not any(tracker.pid for tracker in sinks.trackers))
    sinks.close(folder.summary())
    died, failed = sorted(out.getvalue().splitlines())
    assert "--track mlflow ended unexpectedly" in died
    assert "--track wandb failed: Invalid project name" in failed


@pytest.mark.extended
def test_a_killed_supervisor_leaves_no_tracker_behind(ringrl):
    slowly = """--env-kwargs '{"step_s": 0.01}' --envs-per-actor 1"""
    run = ringrl(f"train {COUNTING} {CHECKER} {slowly} --serial --time 1h --track wandb")
    run.wait_until(lambda: "Weights & Biases: " in run.out)
    assert "wandb-core" in ringrl.processes().values()
    run.process.kill()
    wait_for(lambda: not ringrl.processes())


def test_an_unknown_or_missing_tracker_is_refused(tmp_path, monkeypatch):
    trackers.require_trackers(["wandb", "mlflow"])
    with pytest.raises(RefusedError, match="takes wandb or mlflow"):
        trackers.require_trackers(["neptune"])
    (tmp_path / "wandb").mkdir()  # as wandb leaves behind
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    with pytest.raises(RefusedError, match=r"pip install '\.\[wandb\]'"):
        trackers.require_trackers(["wandb"])
