"""All that is to be measured on a GPU, in under ten minutes. `make test-gpu` runs it.

The first part needs only torch, numpy and numba. The rest is left out where it cannot be imported.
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
from ringrl.agents.agent import Agent
from ringrl.agents.dqn import DQN
from ringrl.agents.sac import SAC
from ringrl.core.batch import Batch
from ringrl.core.spaces import Space
from ringrl.core.specs import EnvSpec
from ringrl.core.system import machine
from ringrl.learner.gpu.streams import Streams
from tools.gpu import SOURCE
from tools.gpu.bare_learner import BareLearner

TARGET = 0.95
"""The learner's rate over that of its bare graph."""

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
    """On a CPU and as briefly as possible, only to show that this code runs."""

    def measure_learners(self, with_compile: bool) -> bool:
        """True if DQN's learner reaches the target at both batch sizes."""
        torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.benchmark = True
        where = "A rehearsal on the CPU" if self.is_rehearsal else torch.cuda.get_device_name()
        print(f"{where}, torch {torch.__version__}. Updates a second, on made-up data")
        nature = DQN(channels=32, hidden=(512,), double=False, prioritized=True, publish_every=32)
        name, sac = "DQN, Nature CNN, bf16, prioritized", SAC(hidden=(256, 256))
        shares = [
            self._measure(name, nature, _FRAMES, size, torch.bfloat16, with_compile and size < 512)
            for size in ([8] if self.is_rehearsal else [32, 512])
        ]
        if with_compile:
            self._measure("SAC, 256x256", sac, _JOINTS, 256, torch.float32, with_compile)
        return min(shares) >= TARGET

    def measure_runs(self) -> None:
        """Whole runs beside Stable-Baselines3, then Pong three ways, to tell why a GPU waits."""
        if missing := [name for name in _NEEDED_FOR_RUNS if not find_spec(name)]:
            print(f"Whole runs are left out: they need {', '.join(missing)}.")
            return
        if not self.is_rehearsal:
            print(_ringrl("bench", "--parts=training", "--repeats=2"))
        actors = max(machine.available_cores() - 3, 1)
        # Free actors show their own top rate. If that is far above the first run's, it is flow
        # control that idles the GPU, and otherwise the actors; narrower ones answer sooner.
        for flags in ([], ["--samples-per-insert=free"], ["--envs-per-actor=2"]):
            with tempfile.TemporaryDirectory() as folder:
                _ringrl(
                    *("train", "--env=PongNoFrameskip-v4", f"--actors={actors}", *flags),
                    *("--learning-starts=500", f"--time={8 if self.is_rehearsal else 25}"),
                    f"--run-dir={folder}",
                )
                lines = Path(folder, "metrics.jsonl").read_text().splitlines()
            last = json.loads(lines[-2])
            names = "steps_per_s", "updates_per_s", "learner_idle", "learner_serving"
            print(f"Pong, {actors} actors", *flags, {name: last[name] for name in names})

    def _measure(
        self, name: str, agent: Agent, env: EnvSpec, size: int, dtype: torch.dtype, compiles: bool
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
        shares = sorted(turn[0] / turn[1] for turn in turns)
        print(
            f"{name}, batch {size}: "
            + ", ".join(f"{loop} {rate:,.0f}" for loop, rate in zip(loops, rates, strict=True))
            + f". The learner has {statistics.median(shares):.0%} of its bare graph's rate "
            f"({shares[0]:.0%} to {shares[-1]:.0%}); the target is {TARGET:.0%}."
        )
        return statistics.median(shares)

    def _compiled(self, learn: Callable[[Batch], object], batch: Batch) -> Callable[[], object]:
        """LeanRL's recipe, on the same plain update."""
        backend = "eager" if self.is_rehearsal else "inductor"
        update = partial(torch.compile(learn, backend=backend), batch)
        with contextlib.nullcontext() if self.is_rehearsal else on_side_stream():
            for _ in range(EAGER_CALLS):
                update()
        return update if self.is_rehearsal else cuda_graph(update)

    def _updates_per_s(self, update: Callable[[], object]) -> float:
        """In bursts, since the host would otherwise run far ahead of a bare graph."""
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
    """From this copy of ringrl, which need not be installed."""
    command = ["env", f"PYTHONPATH={SOURCE}", sys.executable, "-m", "ringrl", *words]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
