"""Trains RLtools' SAC on Pendulum. Its MKL clashes with torch's, so it runs as a script of its own.

The script reads a duration in CPU seconds from each line of its input, and answers with its rate.
"""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

RLTOOLS = "RLtools"
_RATE = "steps a CPU second:"
_MOST_STEPS, _WARM_UP_STEPS = 10**9, 300


@contextlib.contextmanager
def rltools_turns(width: int, batch_size: int) -> Iterator[Callable[[float], float]]:
    """Yields a function that trains for some CPU seconds, and returns the steps per CPU second."""
    command = [sys.executable, "-P", "-u", __file__, str(width), str(batch_size)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes, env=os.environ | {"MKL_NUM_THREADS": "1"}) as peer:

        def steps_per_cpu_s(time_s: float) -> float:
            assert peer.stdin
            assert peer.stdout
            print(time_s, file=peer.stdin, flush=True)
            for line in peer.stdout:
                if line.startswith(_RATE):
                    return float(line.removeprefix(_RATE))
            raise ChildProcessError("RLtools failed. It needs a C++ compiler.")

        try:
            steps_per_cpu_s(0)  # This waits for the compiler, which takes a minute the first time.
            yield steps_per_cpu_s
        finally:
            peer.kill()


def _serve(width: int, batch_size: int) -> None:
    import gymnasium

    def make() -> Any:
        env = gymnasium.make("Pendulum-v1")
        # RLtools needs these bounds. A wrapper that rescales actions would slow it down.
        env.action_space = gymnasium.spaces.Box(-1, 1, (1,))
        return env

    sizes = {"ACTOR_HIDDEN_DIM": width, "CRITIC_HIDDEN_DIM": width}
    sizes |= {"ACTOR_BATCH_SIZE": batch_size, "CRITIC_BATCH_SIZE": batch_size}
    sizes |= {"STEP_LIMIT": _MOST_STEPS, "REPLAY_BUFFER_CAP": 100_000}
    sac = import_module("rltools").SAC(
        make, enable_evaluation=False, interface_name=f"ringrl_{width}_{batch_size}", **sizes
    )
    state = sac.State(0)
    for _ in range(_WARM_UP_STEPS):
        state.step()
    for line in sys.stdin:
        steps, began_s = 0, time.process_time()
        while (elapsed_s := time.process_time() - began_s) < float(line) or not steps:
            for _ in range(10):
                state.step()
            steps += 10
        print(f"\n{_RATE}{steps / elapsed_s}")


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
