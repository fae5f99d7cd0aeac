"""Makes the tiny runs in `stored/`, with whichever ringrl is on the path.

To add a release's runs, check the release out and run:

    PYTHONPATH=RELEASE/src python tests/support/stored_runs.py tests/stored/NAME [RUN ...]

Beside each run it stores what that release made of it, which later releases must reproduce:

    export.npz             the exported replay
    greedy_actions.json    the final policy's action for each exported observation
    values.json            its Q-values for the same observations, if it has any
    resumed.json           its outputs after the release itself resumed it briefly

The script uses only the command line and the public API, so that it works with every release.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import ringrl

SUPPORT = Path(__file__).parent
DATA = "data.npz"
"""The data set that the offline runs and the runs with demonstrations read."""


def _env(name, **kwargs):
    return f"--env stored_envs:{name} --env-kwargs '{json.dumps(kwargs)}'"


VECTORS = _env("Shapes", observations="float64")
TORQUES = _env("Shapes", observations="float64", actions="Box")
SEQUENCES = "--set recurrent_size=4 --set sequence_length=4 --set burn_in=2 --set n_step=2"
# A target network is copied during the run, so it is neither the initial nor the online network.
TINY = "--set hidden=8 --set target_every=5"
TINY_SAC = "--set hidden=8 --set random_steps=8"
RUNS = {
    "dqn-vectors": f"{VECTORS} {TINY}",
    "sac-vectors": f"{TORQUES} --algo sac {TINY_SAC} --set atoms=5",
    "dqn-images": f"{_env('Shapes', observations='HW')} {TINY} --set channels=2",
    "rainbow-vectors": f"{VECTORS} {TINY} --algo rainbow --set atoms=5",
    "dqn-lstm": f"{VECTORS} {TINY} {SEQUENCES} --set recurrent=lstm",
    "sac-gru": f"{TORQUES} --algo sac {TINY_SAC} {SEQUENCES} --set recurrent=gru",
    "dqn-hindsight": f"{_env('Goals')} {TINY} --set her=future --set her_horizon=7",
    "sac-hindsight": f"{_env('Goals', actions='Box')} --algo sac {TINY_SAC} --set her=final",
    "dqn-offline": f"{VECTORS} {TINY} --dataset {DATA}",
    "sac-offline": f"{TORQUES} --algo sac {TINY_SAC} --dataset {DATA}",
    "dqn-demonstrations": f"{VECTORS} {TINY} --demonstrations {DATA}",
    "dqn-many-agents": f"{_env('Team')} {TINY}",
    "sac-own-loss": f"{TORQUES} {TINY_SAC} --algo stored_agents:HuberSAC",
    "own-algorithm": f"{VECTORS} --algo stored_agents:LinearQ",
}
EVERY_RUN = (
    "--serial --seed 0 --threads 1 --precision fp32 --no-accelerate --batch-size 8 "
    "--eval-every 40 --eval-episodes 1"
)
ONLINE = (
    "--steps 48 --record --actors 1 --envs-per-actor 2 --learning-starts 24 "
    "--samples-per-insert 4 --replay-capacity 1000"
)
OFFLINE = "--updates 48"
KEPT = ("config.toml", "summary.json", "*.jsonl", "*.csv", "*.safetensors", "*.ring")


def copy_run(stored, folder):
    """Copies a stored run to `folder`/run, and puts its data set where its config looks for it."""
    if (stored / DATA).exists():
        shutil.copy(stored / DATA, folder)
    return shutil.copytree(stored, folder / "run")


def resume_flags(stored):
    """Flags for a few more updates. An online run takes only one step in each environment, so its
    batches come from the stored replay, whichever random actions a release draws."""
    summary = json.loads((stored / "summary.json").read_text())
    if (stored / "export.npz").exists():
        return f"--resume --steps {summary['env_steps'] + 2} --samples-per-insert 32"
    return f"--resume --updates {summary['updates'] + 8}"


def stored_rows(stored):
    """A stored run's transitions. An offline run saves no replay, so its data set stands in."""
    export = stored / "export.npz"
    return dict(np.load(export if export.exists() else stored / DATA))


def policy_outputs(run_dir, rows):
    """The final policy's actions on the exported rows, and its Q-values, or None if it has none."""
    policy = ringrl.load_policy(run_dir, policy="final")
    masks = rows.get("action_masks", [None] * len(rows["rewards"]))
    actions, values = [], []
    for observation, mask in zip(rows["observations"], masks, strict=True):
        actions.append(np.asarray(policy(observation, mask)).tolist())
        if values is not None:
            try:
                values.append(policy.values(observation, mask).tolist())
            except ringrl.RefusedError:
                values = None
    return actions, values


def store_run(name, target):
    flags, is_offline = RUNS[name], "--dataset" in RUNS[name]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        run = folder / "run"
        if DATA in flags:
            _write_data(folder / DATA, "Box" if TORQUES in flags else "Discrete")
        length = OFFLINE if is_offline else ONLINE
        _ringrl(f"train {flags} {EVERY_RUN} {length} --run-dir run", folder)
        for path in (path for pattern in KEPT for path in run.rglob(pattern)):
            copy = target / path.relative_to(run)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
        # A run stores its data set's absolute path. The stored copy looks in the working directory.
        config = target / "config.toml"
        config.write_text(config.read_text().replace(f"{folder}/", ""))
        if DATA in flags:
            shutil.copy(folder / DATA, target)
        if not is_offline:
            _ringrl(f"export run --out {shlex.quote(str(target / 'export.npz'))}", folder)
    store_outputs(target)


def store_outputs(stored):
    """Writes what the stored run's policy gives, before and after a resume."""
    rows = stored_rows(stored)
    actions, values = policy_outputs(stored, rows)
    _write_json(stored / "greedy_actions.json", actions)
    if values is not None:
        _write_json(stored / "values.json", values)
    with tempfile.TemporaryDirectory() as scratch:
        run = copy_run(stored, Path(scratch))
        _ringrl(f"train {resume_flags(stored)} --run-dir run", scratch)
        actions, values = policy_outputs(run, rows)
    _write_json(stored / "resumed.json", values or actions)


def _write_data(path, actions):
    from stored_envs import Shapes

    env, steps = Shapes("float64", actions), []
    env.action_space.seed(0)
    for seed in range(4):
        (observation, _), ends = env.reset(seed=seed), [False]
        while not any(ends):
            action = env.action_space.sample()
            after, reward, *ends, _ = env.step(action)
            steps.append((observation, action, reward, after, *ends))
            observation = after
    names = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated")
    np.savez_compressed(path, **dict(zip(names, zip(*steps, strict=True), strict=True)))


def _write_json(path, value):
    path.write_text(json.dumps(np.round(value, 7).tolist()) + "\n")


def _ringrl(line, folder):
    path = os.pathsep.join([str(SUPPORT.resolve()), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "ringrl", *shlex.split(line)]
    subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": path}, check=True)


if __name__ == "__main__":
    release, *names = sys.argv[1:]
    for name in names or RUNS:
        store_run(name, Path(release, name).resolve())
