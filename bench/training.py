"""A whole run beside its bare update loop, which is the most that the run could do."""

import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ringrl.algorithms.registry import find_algorithm
from ringrl.bench.replay import calls_per_s
from ringrl.config import RunConfig
from ringrl.errors import RingrlError
from ringrl.launcher.config_file import read_config
from ringrl.launcher.metrics_file import read_lines
from ringrl.launcher.monitor import METRICS_EVERY_S
from ringrl.launcher.run_folder import CONFIG, METRICS
from ringrl.learner.sampler import Sample
from ringrl.learner.staging import Staging
from ringrl.learner.training import make_trainer
from ringrl.specs import EnvSpec

_WARM_UPDATES = 10


@dataclass(frozen=True)
class Training:
    config: RunConfig
    steps_per_s: float
    updates_per_s: float


def measure_run(flags: str, duration_s: float, warm_updates: int = 100) -> Training:
    """Runs `ringrl train` as a user would, and takes the rates from its metrics."""
    with tempfile.TemporaryDirectory(prefix="ringrl-bench-") as folder:
        command = [sys.executable, "-P", "-m", "ringrl", "train", *flags.split()]
        command += ["--run-dir", folder, "--time", "1h"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:
            try:
                warm: list[dict[str, float]] = []
                while len(warm) < 2 or warm[-1]["elapsed_s"] - warm[0]["elapsed_s"] < duration_s:
                    time.sleep(METRICS_EVERY_S / 4)
                    if run.poll() is not None:
                        raise RingrlError(f"The benchmark's run with {flags} ended too soon.")
                    lines = read_lines(Path(folder, METRICS))
                    warm = [line for line in lines if line["updates"] > warm_updates]
            finally:
                run.terminate()
        change = {
            key: warm[-1][key] - warm[0][key] for key in ("elapsed_s", "env_steps", "updates")
        }
        return Training(
            RunConfig(**read_config(Path(folder, CONFIG))),
            change["env_steps"] / change["elapsed_s"],
            change["updates"] / change["elapsed_s"],
        )


def measure_bare_updates(config: RunConfig, env: EnvSpec, duration_s: float) -> float:
    """The same trainer on one batch that is already on its device. No actor, ring or message."""
    algorithm = find_algorithm(config.algo, config.set, env)
    trainer = make_trainer(algorithm, env, config)
    sample = Sample(env, algorithm.replay_spec(env), config.batch_size)
    observations = sample.windows["observation"]
    observations[...] = np.random.default_rng(0).integers(2, size=observations.shape)
    sample.steps.fill(sample.replay.lookahead)
    staging = Staging(sample, torch.device(config.device))
    staging.upload()

    def update() -> None:
        priorities, _ = trainer.update(staging.batch)
        if priorities is not None:
            priorities.cpu()  # a GPU has finished only once this returns

    for _ in range(_WARM_UPDATES):
        update()
    return calls_per_s(update, duration_s)
