"""The GPU benchmark, which takes under ten minutes.

Timing the learners needs only torch, numpy and numba. Whole runs are skipped if their other
dependencies are missing.
"""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from ringrl.accel.capture import EAGER_CALLS, cuda_graph, on_side_stream
from ringrl.agents.registry import find_algorithm
from ringrl.bench.cases import PONG, PONG_DQN
from ringrl.core.algorithm import Algorithm
from ringrl.core.batch import Batch
from ringrl.core.spaces import Space
from ringrl.core.specs import EnvSpec
from ringrl.core.system import machine
from ringrl.learner.gpu.streams import Streams
from tools.gpu import SOURCE
from tools.gpu.bare_learner import BareLearner

TARGET = 0.95
"""The least ratio of the learner's update rate to that of its CUDA graph on a fixed batch."""

_FRAMES = EnvSpec(observation=Space((84, 84), "uint8"), action=Space.discrete(6), frame_stack=4)
_JOINTS = EnvSpec(
    observation=Space((17,), "float32"), action=Space((6,), "float32", "Box", (-1,), (1,))
)
_NEEDED_FOR_RUNS = (
    "ale_py",
    "cloudpickle",
    "gymnasium",
    "msgpack",
    "safetensors",
    "tomli_w",
    "zmq",
)


@dataclass(frozen=True)
class GpuBench:
    make_streams: Callable[[], Streams]
    is_rehearsal: bool
    """A rehearsal runs briefly on a CPU, only to show that this code works."""

    def measure_learners(self, with_compile: bool) -> bool:
        """Returns whether DQN's learner reaches the target at both batch sizes."""
        torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.benchmark = True
        where = "A rehearsal on the CPU" if self.is_rehearsal else torch.cuda.get_device_name()
        print(f"{where}, torch {torch.__version__}. Updates a second, on synthetic data")
        settings = PONG_DQN.agent_settings() | {"prioritized": True, "publish_every": 32}
        nature = find_algorithm("dqn", settings, _FRAMES)
        name = "DQN, Nature CNN, bf16, prioritized"
        ratios = [
            self._measure(name, nature, _FRAMES, size, torch.bfloat16, with_compile and size < 512)
            for size in ([8] if self.is_rehearsal else [32, 512])
        ]
        if with_compile:
            sac = find_algorithm("sac", {"hidden": (256, 256)}, _JOINTS)
            self._measure("SAC, 256x256", sac, _JOINTS, 256, torch.float32, with_compile)
        return min(ratios) >= TARGET

    def measure_runs(self) -> None:
        """Compares whole runs with other libraries, then runs Pong to show why the GPU idles."""
        if missing := [name for name in _NEEDED_FOR_RUNS if not find_spec(name)]:
            print(f"Whole runs are left out: they need {', '.join(missing)}.")
            return
        if not self.is_rehearsal:
            print(_ringrl("bench", "--parts=training", "--repeats=2"))
        actors = max(machine.available_cores() - 3, 1)
        # The second run shows the actors' peak rate. If it is far above the first run's, flow
        # control idles the GPU. Otherwise the actors do, and the third run cuts their latency.
        for flags in ([], ["--samples-per-insert=free"], ["--envs-per-actor=2"]):
            with tempfile.TemporaryDirectory() as folder:
                _ringrl(
                    *("train", f"--env={PONG}", f"--actors={actors}", *flags),
                    *("--learning-starts=500", f"--time={8 if self.is_rehearsal else 25}"),
                    f"--run-dir={folder}",
                )
                lines = Path(folder, "metrics.jsonl").read_text().splitlines()
            last = json.loads(lines[-2])
            names = "steps_per_s", "updates_per_s", "learner_idle", "learner_serving"
            print(f"Pong, {actors} actors", *flags, {name: last[name] for name in names})

    def _measure(
        self,
        name: str,
        agent: Algorithm,
        env: EnvSpec,
        size: int,
        dtype: torch.dtype,
        compiles: bool,
    ) -> float:
        streams, capacity = self.make_streams(), 2_000 if self.is_rehearsal else 1_000_000
        learner = BareLearner(agent, env, streams, batch_size=size, dtype=dtype, capacity=capacity)
        with contextlib.closing(learner):
            for _ in range(EAGER_CALLS + 1):
                batch, _ = learner.update()
            loops: dict[str, Callable[[], object]] = {
                "from the ring": learner.update,
                "bare graph": partial(learner.trainer.update, batch),
            }
            if compiles:
                plain = agent.make_trainer(env, streams.device, dtype)
                loops["torch.compile with a CUDA graph"] = self._compiled(plain.learn, batch)  # type: ignore[attr-defined]
            rounds = range(1 if self.is_rehearsal else 5)
            turns = [[self._updates_per_s(loop) for loop in loops.values()] for _ in rounds]
        rates = (statistics.median(each) for each in zip(*turns, strict=True))
        ratios = sorted(turn[0] / turn[1] for turn in turns)
        print(
            f"{name}, batch {size}: "
            + ", ".join(f"{loop} {rate:,.0f}" for loop, rate in zip(loops, rates, strict=True))
            + f". The learner has {statistics.median(ratios):.0%} of its bare graph's rate "
            f"({ratios[0]:.0%} to {ratios[-1]:.0%}); the target is {TARGET:.0%}."
        )
        return statistics.median(ratios)

    def _compiled(self, learn: Callable[[Batch], object], batch: Batch) -> Callable[[], object]:
        """Applies torch.compile and a CUDA graph to the eager update, as LeanRL does."""
        backend = "eager" if self.is_rehearsal else "inductor"
        update = partial(torch.compile(learn, backend=backend), batch)
        with contextlib.nullcontext() if self.is_rehearsal else on_side_stream():
            for _ in range(EAGER_CALLS):
                update()
        return update if self.is_rehearsal else cuda_graph(update)

    def _updates_per_s(self, update: Callable[[], object]) -> float:
        """Synchronises after each burst, or the host would run far ahead of the GPU."""
        burst, duration_s = (2, 0.0) if self.is_rehearsal else (256, 0.5)
        updates, began_s = 0, time.perf_counter()
        while not updates or time.perf_counter() - began_s < duration_s:
            for _ in range(burst):
                update()
            updates += burst
            if not self.is_rehearsal:
                torch.cuda.synchronize()
        return updates / (time.perf_counter() - began_s)


def _ringrl(*words: str) -> str:
    """Runs this checkout's `ringrl` command, which need not be installed."""
    command = ["env", f"PYTHONPATH={SOURCE}", sys.executable, "-m", "ringrl", *words]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
