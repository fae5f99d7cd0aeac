"""PPO beside other libraries' on a vector simulator, and the ring's rate with a very wide one."""

from functools import partial

from ringrl.bench.cases import PPO_WORK, WIDE_PPO_WORK
from ringrl.bench.peers.peer_ppo import REJAX, BaselinesTurns, RejaxTurns, installed_peers
from ringrl.bench.peers.peer_training import SB3
from ringrl.bench.results import Bench, Cell
from ringrl.bench.runs import as_learner
from ringrl.core.system import machine

_TITLE = "PPO on vector CartPoles: steps a second, with the same network, batch and epochs"
_NAME = f"PPO, {PPO_WORK.envs} CartPoles"
_LEARNING_S = 1.0
"""The run first learns for this long, since a new policy's episodes are unusually short."""


def measure(bench: Bench) -> None:
    bench.say("Measuring PPO")
    peers = {}
    for peer in installed_peers():
        turns = RejaxTurns() if peer == REJAX else BaselinesTurns(peer)
        for threads in sorted({1, machine.available_cores()}) if peer == SB3 else [1]:
            name = f"{peer}, threads {threads}" if peer == SB3 else peer  # JAX chooses its own
            cell = Cell(_TITLE, f"{_NAME}: {name}", "steps/s")
            peers[cell] = partial(turns.steps_per_s, bench.time_s, threads)
    ours = Cell(_TITLE, f"{_NAME}: ringrl", "steps/s")
    with as_learner(**PPO_WORK.flags(), device="cpu") as run:
        run.env_steps_per_s(_LEARNING_S)
        bench.take_turns({ours: partial(run.env_steps_per_s, bench.time_s)} | peers)
    bench.beside_best(_NAME, ours, list(peers), least=2)
    if baselines := [cell for cell in peers if REJAX not in cell.name]:
        best = max(baselines, key=bench.median)
        bench.compare(f"{_NAME}, over Stable-Baselines3 and SBX", ours, best, least=5)

    wide = Cell(_TITLE, f"PPO, {WIDE_PPO_WORK.envs:,} CartPoles, one epoch: ringrl", "steps/s")
    with as_learner(**WIDE_PPO_WORK.flags(), device="cpu") as run:
        run.env_steps_per_s(_LEARNING_S)
        bench.take_turns({wide: partial(run.env_steps_per_s, bench.time_s)})
