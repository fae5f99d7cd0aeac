"""Tests of the Python API and the examples, run as users run them."""

import dataclasses
import json
import os
import runpy
import signal
import sys
import threading
from pathlib import Path

import nbformat
import numpy as np
import optuna
import pytest
import torch
from nbclient import NotebookClient

import ringrl as api
from ringrl.api.arguments import TrainFlags
from ringrl.core.config import RunConfig

from counting import Counting, check_batch
from runs import TESTS, wait_for

EXAMPLES = TESTS.parent / "examples"


def run_of(command):
    (command.run_dir,) = (command.run_dir.parent / "runs").iterdir()
    return command


def test_every_public_name_loads_and_every_flag_is_typed():
    assert all(getattr(api, name) for name in api.__all__)
    flags = {flag.name for flag in dataclasses.fields(RunConfig)}
    no_keywords = {"script_state", "agents", "versions", "seeds"}
    assert set(TrainFlags.__annotations__) == flags - no_keywords | {"config"}


def test_the_corridor_is_learnt_with_its_own_network(ringrl):
    run = run_of(ringrl.start([sys.executable, EXAMPLES / "corridor.py"]).exits())
    assert "The action at each position: [1, 1, 1, 1, 1]" in run.out
    assert 0.8 <= run.summary["episode_info"]["is_success"] <= 1
    assert "encoder.own.0.weight" in run.policy
    with pytest.raises(api.RefusedError, match=r"encoder \(Encoder\) .* Pass encoder= again"):
        api.load_policy(run.run_dir)


@pytest.mark.extended
def test_the_corridor_from_the_command_line(ringrl):
    ringrl(
        f"train --env {EXAMPLES}/corridor.py:Corridor --env-kwargs '{{\"length\": 4}}' "
        f"--encoder {EXAMPLES}/corridor.py:Encoder --max-episode-steps 20 --steps 2500"
    ).exits()
    policy = api.load_policy(ringrl.folder / "run")
    assert [policy(position) for position in range(3)] == [1, 1, 1]
    assert policy.network.encoder.own[0].num_embeddings == 4


@pytest.mark.extended
def test_a_script_without_a_main_guard_runs_its_own_loop(ringrl):
    run = run_of(ringrl.start([sys.executable, EXAMPLES / "own_loop.py"]).exits())
    assert (run.summary["status"], run.summary["reached"]) == ("finished", "stop_return")
    assert f"Mean return: {run.summary['mean_return']}" in run.out
    assert run.metrics[-1]["trainer"]["loss"] > 0


def test_a_simulator_in_a_child_process_gets_its_own_index(ringrl):
    ringrl(
        f"train --env {EXAMPLES}/child_simulator.py:Docking --actors 2 --envs-per-actor 2 "
        "--steps 300 --learning-starts 200 --no-accelerate --eval-every 200 --eval-episodes 1"
    ).exits()
    logs = sorted(ringrl.folder.glob("simulator-*.log"))
    assert [log.stem[-1] for log in logs] == list("01234")
    assert len({log.read_text() for log in logs}) == 5
    assert not ringrl.processes()


@pytest.mark.slow
def test_sixteen_slow_actors_take_little_memory_and_are_named_as_the_bottleneck(ringrl):
    run = ringrl(
        f"train --env {EXAMPLES}/csv_sensor.py:Greenhouse --actors 16 --steps 1000 "
        "--learning-starts 100 --batch-size 32 --samples-per-insert 1 --no-accelerate",
        cold=True,
    )
    run.wait_for_updates(5)
    # `ringrl status` might not start until the run has ended.
    status = api.open_run(run.run_dir).summary
    assert "raise --actors" in status["bottleneck"]
    actors = [p["private_bytes"] for p in status["processes"] if p["role"] == "actor"]
    assert (len(actors), max(actors) < 40e6) == (16, True)
    assert "environments each 1," in run.exits().out
    memory = run.summary["memory"]
    assert 0.8 <= memory["peak_bytes"] / memory["planned_bytes"] <= 1


@pytest.mark.slow
def test_a_notebook_survives_an_interrupt_and_trains_again(nothing_left, tmp_path):
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", 4)
    endless = "ringrl.train(env=lambda: Doors([0]), time='1h', run_dir='endless', accelerate=False)"
    notebook.cells.insert(2, nbformat.v4.new_code_cell(endless))
    client = NotebookClient(notebook, timeout=120, allow_errors=True)

    def interrupt():
        metrics = tmp_path / "endless/metrics.jsonl"
        wait_for(lambda: metrics.exists() and metrics.read_text().count("\n") > 1)
        os.killpg(client.km.provisioner.pgid, signal.SIGINT)  # A notebook's stop button does this.

    threading.Thread(target=interrupt, daemon=True).start()
    client.execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [o.ename for o in outputs if o.output_type == "error"] == ["KeyboardInterrupt"]
    assert json.loads((tmp_path / "endless/summary.json").read_text())["status"] == "interrupted"
    assert list((tmp_path / "endless/checkpoints").glob("replay-*"))
    assert "Finished after 2," in "".join(output.get("text", "") for output in outputs)
    assert outputs[-1].data["text/plain"] == "[2, 0, 1, 1]"


def test_closures_are_asked_for_again_on_resume(nothing_left):
    class Opaque:
        step_s = 0.0

    def make(timing):
        return Counting(timing.step_s)

    torch.ones(500, 500).square().sum()  # The caller's thread pool must not affect the actors.
    code = {"env": make, "env_kwargs": {"timing": Opaque()}}
    run = api.train(
        **code, steps="1.1k", frame_stack=2, set={"hidden": (8,)}, accelerate=False, run_dir="run"
    )
    with pytest.raises(api.RefusedError, match="Pass env_kwargs= again"):
        api.train(env=make, run_dir=run.dir, resume=True)
    again = api.train(**code, run_dir=run.dir, resume=True, steps=1200, serial=True)
    assert again.summary["updates"] > run.summary["updates"] > 0

    policy, seen = api.load_policy(run.dir, **code), []
    policy.network.normalizer.register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0][0, :, 0].tolist())
    )
    for value in (1, 2, 3, None, 4):
        policy.reset() if value is None else policy(np.full(40, value))
    assert seen == [[0, 1], [1, 2], [2, 3], [0, 4]]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"env": Counting()}, "not an instance of Counting"),
        ({"encoder": torch.nn.Linear(1, 1)}, "not an instance of Linear"),
        ({"env_kwargs": {"lock": threading.Lock()}}, "env_kwargs.lock cannot be sent"),
        ({"stpes": 5}, "nearest is 'steps'"),
    ],
)
def test_bad_arguments_raise_before_anything_starts(nothing_left, flags, words):
    with pytest.raises(api.RefusedError, match=words):
        api.train(**flags)


def counting_loop(**flags):
    def act(network, inputs):
        seen = {
            "seen": inputs.observations.sum(2),
            "bias": network.bias.expand(len(inputs.streams)),
        }
        return torch.randint(4, inputs.streams.shape), seen

    return api.Learner(
        env=Counting,
        network=lambda: torch.nn.Linear(1, 1),
        act=act,
        frame_stack=3,
        n_step=4,
        priority_exponent=1,
        learning_starts=100,
        samples_per_insert=8,
        batch_size=32,
        env_kwargs={"step_s": 0.001},
        actors=1,
        run_dir="run",
        **flags,
    )


def test_an_own_loop_gets_sequences_priorities_restarts_and_checkpoints(nothing_left):
    with counting_loop(time="1h") as learner:
        schedule = torch.nn.Linear(1, 1)
        learner.checkpoint(schedule=schedule)
        learner.network.bias.data[:] = schedule.bias.data[:] = 7
        shares, actor = [], None
        for batch in learner.sequences():
            check_batch(batch, cuts=True)
            learner.update_priorities(100.0 * batch.terminated)
            shares.append(batch.terminated.float().mean())
            processes = learner.summary["processes"]
            if actor is None and learner.updates > 100:
                (actor,) = (process["pid"] for process in processes if process["role"] == "actor")
                os.kill(actor, signal.SIGKILL)
            if learner.summary["actor_restarts"] and learner.updates > 300:
                break
        assert (batch.extras["bias"] == 7).any()  # The actors received the weights.
        assert np.mean(shares[-50:]) > 0.4  # Uniform sampling would give a sixth.
    assert (learner.summary["status"], learner.summary["updates"]) == ("finished", len(shares))
    with pytest.raises(api.RingrlError, match="has ended"):
        learner.publish()

    with counting_loop(resume=True):
        pass  # This run's checkpoint must keep the schedule, although the loop never loaded it.
    with pytest.raises(KeyboardInterrupt), counting_loop(resume=True) as learner:  # noqa: PT012
        schedule = torch.nn.Linear(1, 1)
        learner.checkpoint(schedule=schedule)
        assert (learner.network.bias, schedule.bias, learner.updates) == (7, 7, len(shares))
        schedule.bias.data[:] = 8
        learner.checkpoint(schedule=schedule)
        assert schedule.bias == 8  # Only the first call loads the state.
        next(learner.transitions(gamma=1))
        raise KeyboardInterrupt
    assert (learner.summary["status"], learner.updates) == ("interrupted", len(shares) + 1)

    with pytest.raises(ZeroDivisionError), counting_loop(resume=True) as learner:
        _ = 1 / 0
    assert learner.summary["status"] == "failed"
    assert "ringrl-ring" not in Path("/proc/self/maps").read_text()


def test_an_own_loop_is_called_back_between_batches(nothing_left):
    saved = []

    def follow(event):
        assert threading.current_thread() is threading.main_thread()
        if event.kind == "checkpoint":
            saved.append(event.values["updates"])
            event.run.set(n_step=2)

    with pytest.raises(api.RefusedError, match="changes nothing"):  # noqa: PT012, SIM117
        with counting_loop(time="1h", callback=follow) as learner:
            for _ in learner.sequences():
                if learner.updates == 10:
                    learner.checkpoint()
    assert (saved, learner.summary["status"]) == ([10], "interrupted")
    assert len(learner.history()["return"]) == learner.summary["episodes"]
    assert list(learner.dir.glob("checkpoints/model-000002-*"))


@pytest.mark.extended
def test_a_search_prunes_its_hopeless_trials(nothing_left):
    search = runpy.run_path(EXAMPLES / "optuna_search.py")
    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.ThresholdPruner(501))
    for _ in range(2):
        study.enqueue_trial({"lr": 1e-3, "n_step": 5})
    study.optimize(lambda trial: search["objective"](trial, steps=11_000), n_trials=1)
    study.pruner = optuna.pruners.NopPruner()
    study.optimize(lambda trial: search["objective"](trial, steps=1100), n_trials=1)
    pruned, whole = (api.open_run(trial.user_attrs["run_dir"]).summary for trial in study.trials)
    assert [trial.state.name for trial in study.trials] == ["PRUNED", "COMPLETE"]
    assert (pruned["reached"], pruned["env_steps"] < 11_000) == ("callback", True)
    assert study.best_value == whole["best_eval_return"]


def test_a_killed_program_leaves_a_checkpoint_and_no_process(ringrl):
    program = "import ringrl; ringrl.train(time='1h', run_dir='run')"
    run = ringrl.start([sys.executable, "-c", program])
    run.wait_for_updates()
    run.process.kill()
    wait_for(lambda: not ringrl.processes())
    assert run.summary["status"] == "interrupted"
    assert list((run.run_dir / "checkpoints").glob("model-*"))
