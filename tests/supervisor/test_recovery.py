"""A learner's death costs seconds, and what is saved says truly how far it was trained."""

import os
import signal
import sys

import ringrl as library
from ringrl.storage.checkpoint_folder import CheckpointFolder
from ringrl.storage.model_file import read_state
from ringrl.storage.policy_file import read_policy

from runs import COUNTING, SUPPORT, wait_for

TRAIN = f"train {COUNTING} --algo {SUPPORT}/fragile.py:Fragile --actors 1 --envs-per-actor 2"


def newest_model(run):
    path, note = next(CheckpointFolder(run.run_dir).whole_models(lambda *_: None))
    return read_state(path, note), note


def assert_labels_are_true(run):
    """The agent counts its own updates, in its weights and in a part that only it has."""
    state, note = newest_model(run)
    assert note.updates == state["trainer"]["acting_network.updates"] == run.summary["updates"]
    for path in run.run_dir.glob("*policy.safetensors"):
        policy = read_policy(path)
        assert policy.updates == policy.weights["updates"]
    final = read_policy(run.run_dir / "policy.safetensors")
    assert (final.env_steps, final.updates) == (note.trained_steps, note.updates)
    return state["trainer"], note


def test_a_successor_has_the_whole_state_before_any_checkpoint(ringrl):
    run = ringrl(f"{TRAIN} --set fault=kill --time 1h --eval-every 200")
    run.wait_until((ringrl.folder / "loaded").exists)
    run.wait_until((run.run_dir / "best_policy.safetensors").exists)
    run.process.terminate()
    trainer, note = assert_labels_are_true(run.exits(143))
    assert (run.summary["learner_restarts"], trainer["critic_updates"]) == (1, note.updates)
    assert (ringrl.folder / "loaded").read_text() == (ringrl.folder / "kept").read_text()


def test_a_kill_as_the_run_stops_saves_the_snapshot_under_its_own_step(ringrl):
    run = ringrl(f"{TRAIN} --time 1h")
    run.wait_until((ringrl.folder / "kept").exists)
    os.kill(learner := ringrl.pid_of("learner"), signal.SIGSTOP)
    run.process.terminate()
    run.wait_until(lambda: "Stopping with a checkpoint" in run.out)
    os.kill(learner, signal.SIGKILL)
    trainer, note = assert_labels_are_true(run.exits(143))
    assert trainer["critic_updates"] == note.updates > 0
    # Actors run at most 200 steps ahead, and learning starts at step 100.
    assert 8 * note.updates <= note.trained_steps <= min(8 * note.updates + 320, note.env_steps)


def test_kills_do_not_put_a_checkpoint_off(ringrl):
    """Each learner dies at its fifth update, long before its own time between checkpoints."""
    run = ringrl(f"{TRAIN} --set fault=brief --time 1h --checkpoint-every 2")
    run.wait_until(lambda: CheckpointFolder(run.run_dir).models() or run.out.count("Restart") > 7)
    assert CheckpointFolder(run.run_dir).models()
    assert "Restarting the learner" in run.out


def test_a_state_that_fails_every_successor_is_given_up(ringrl):
    run = ringrl(f"{TRAIN} --set fault=rot --time 1h")
    run.wait_until(lambda: "goes back to the last checkpoint" in run.out)
    run.wait_for_updates(int((ringrl.folder / "kept").read_text()) + 20)
    run.process.terminate()
    trainer, _ = assert_labels_are_true(run.exits(143))
    assert (run.summary["learner_restarts"], trainer["is_rotten"]) == (3, False)


def test_a_failure_at_the_same_update_ends_the_run_in_spite_of_snapshots(ringrl):
    run = ringrl(f"{TRAIN} --set fault=raise --time 1h").exits(1)
    assert "the same update again" in run.error
    assert run.summary["learner_restarts"] == 3


def test_a_failure_that_is_not_the_states_fault_leaves_the_snapshot_as_a_checkpoint(ringrl):
    run = ringrl(f"{TRAIN} --set fault=outage --time 1h").exits(1)
    assert "a file is missing" in run.error
    state, note = newest_model(run)
    kept = int((ringrl.folder / "kept").read_text())
    assert note.updates == state["trainer"]["critic_updates"] == kept
    assert len(CheckpointFolder(run.run_dir).replays()) == 1


OWN_LOOP = """
import os, time, ringrl, torch
from counting import Counting

def act(network, inputs):
    return torch.zeros(len(inputs.observations), dtype=torch.long)

class Watch:
    kept = 0

    def state_dict(self):
        self.kept = learner.updates
        return {}

flags = dict(env=Counting, run_dir="run", time="1h", actors=1, learning_starts=50)
with ringrl.Learner(network=lambda: torch.nn.Linear(1, 1), act=act, **flags) as learner:
    optimizer = torch.optim.Adam(learner.network.parameters())
    learner.checkpoint(optimizer=optimizer, watch=(watch := Watch()))
    for batch in learner.transitions(0.9):
        learner.network(torch.ones(1)).backward()
        optimizer.step()
        time.sleep(0.01)
        if watch.kept and learner.summary["updates"]:
            os.kill(os.getpid(), 9)
"""


def test_a_killed_loop_of_ones_own_leaves_its_snapshot_as_a_checkpoint(ringrl):
    run = ringrl.start([sys.executable, "-c", OWN_LOOP]).exits(-signal.SIGKILL)
    wait_for(lambda: not ringrl.processes())
    state, note = newest_model(run)
    assert 0 < note.updates == state["optimizer"]["state"][0]["step"] == run.summary["updates"]
    assert len(CheckpointFolder(run.run_dir).replays()) == 1
    assert library.open_run(run.run_dir).summary["status"] == "failed"
