"""Generates the data sets that some learning targets need."""

import shutil
import sys
from pathlib import Path

import gymnasium
import numpy as np

from tools.learning.commands import ringrl

MIDDLING_HOPPER = 1_000
_COLUMNS = "observations", "actions", "rewards", "next_observations", "terminated", "truncated"


def scripted_car(folder: Path) -> Path:
    """Records 20 episodes of MountainCar that always push in the direction of travel."""
    env, steps = gymnasium.make("MountainCar-v0"), []
    for seed in range(20):
        observation, ends = env.reset(seed=seed)[0], [False]
        while not any(ends):
            action = 2 if observation[1] >= 0 else 0
            after, reward, terminated, truncated, _ = env.step(action)
            ends = [terminated, truncated]
            steps.append((observation, action, reward, after, *ends))
            observation = after
    columns = dict(zip(_COLUMNS, zip(*steps, strict=True), strict=True))
    np.savez(path := folder / "car.npz", allow_pickle=False, **columns)
    return path


def middling_hopper(folder: Path) -> Path:
    """Records 100,000 exploring steps of a SAC policy whose training was stopped early."""
    if not (path := folder / "hopper.npz").exists():
        shutil.rmtree(runs := folder / "hopper", ignore_errors=True)
        train = "train", "--env=Hopper-v5"
        ringrl(*train, f"--stop-return={MIDDLING_HOPPER}", "--run-dir", runs / "policy")
        frozen = "--set=random_steps=0", "--set=lr=1e-12", "--samples-per-insert=0.01"
        start = f"--init-from={runs / 'policy'}"
        ringrl(*train, *frozen, start, "--steps=100k", "--record", "--run-dir", runs / "play")
        ringrl("export", runs / "play", "--recording", "--out", path)
    with np.load(path) as data:
        mean = data["rewards"].sum() / (data["terminated"] | data["truncated"]).sum()
    print(f"The mean return in {path} is {mean:.1f}", file=sys.stderr)
    return path
