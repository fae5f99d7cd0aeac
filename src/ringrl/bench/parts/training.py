"""Compares whole training runs with other libraries, and with their own bare loops."""

import contextlib
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from ringrl.bench.cases import CASES, Case
from ringrl.bench.peers import peer_training
from ringrl.bench.peers.peer_training import SB3, SBX
from ringrl.bench.product_rate import product_gflop_per_s
from ringrl.bench.results import Bench, Cell
from ringrl.bench.runs import LearnerTurns, as_learner
from ringrl.core.errors import RingrlError
from ringrl.core.system import machine
from ringrl.supervisor.live_run import FIRST_UPDATE

_TITLE = "Training: steps a second, with the same network, batch and replay ratio"
_LEARNER = "The learner on one core: updates a second"
_ARITHMETIC = (
    "Matrix products: GFLOP/s in the bare update, and in the CPU's quickest single product"
)
_SOLVING = "Solving CartPole to a greedy 475: seconds, with another seed in each round"


def measure(bench: Bench) -> None:
    for case in CASES:
        measure_case(bench, case)
    bench.say("Solving CartPole")
    _measure_solving(bench)


def _measure_solving(bench: Bench) -> None:
    has_peer = find_spec("stable_baselines3") is not None
    ours, theirs = (Cell(_SOLVING, name, "learning") for name in ("ringrl train", SB3))
    for seed in range(bench.repeats if has_peer else 1):
        first_s, last_s = _solve_cartpole(seed)
        bench.values[ours._replace(unit="command to first update")].append(first_s)
        bench.values[ours].append(last_s - first_s)
        if has_peer:
            bench.values[theirs].append(peer_training.seconds_to_solve_cartpole(seed))
    if has_peer:
        bench.compare("Solving CartPole, the peer's time over ours", theirs, ours, peer=SB3)


def measure_case(bench: Bench, case: Case) -> None:
    bench.say(f"Measuring training: {case.name}")
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(as_learner(**case.flags()))
        config, peers, cores = run.config, {}, machine.available_cores()
        ours = Cell(_TITLE, f"{case.name}: ringrl, {config.device}, {run.precision}", "steps/s")
        for peer in peer_training.peers_for(case):
            turns = peer_training.PeerTurns(peer, case, config.device)
            stack.callback(turns.close)
            for threads in [1] if peer == SBX else sorted({1, cores}):  # JAX chooses its own
                name = peer if peer == SBX else f"{peer}, threads {threads}"
                cell = Cell(_TITLE, f"{case.name}: {name}", "steps/s")
                peers[cell] = partial(turns.steps_per_s, bench.time_s, threads)
        bench.take_turns({ours: partial(run.steps_per_s_over_bursts, bench.time_s)} | peers)
        for cell in (ours, *peers):
            updates = [rate / run.steps_per_update for rate in bench.values[cell]]
            bench.values[cell._replace(unit="updates/s")] = updates
        bench.beside_best(case.name, ours, list(peers), case.least)
        if config.device == "cpu":
            _measure_arithmetic(bench, case, run, cores)
        if case.algo == "dqn":
            real, bare = (Cell(_LEARNER, case.name, unit) for unit in ("in the run", "bare loop"))
            bench.take_short_turns(
                {real: partial(run.steps_per_s, threads=1), bare: run.bare_steps_per_s},
                scale=1 / run.steps_per_update,
            )
            bench.compare(f"{case.name}: learner over bare loop", real, bare, least=0.95)


def _measure_arithmetic(bench: Bench, case: Case, run: LearnerTurns, cores: int) -> None:
    """Compares the bare update's GFLOP/s with the CPU's peak in a single matrix product."""
    flop, precision = run.update_flop(), run.precision
    for threads in sorted({1, cores}):
        row = f"{case.name}, {precision}, threads {threads}"
        update, peak = (Cell(_ARITHMETIC, row, unit) for unit in ("the update", "one product"))
        bench.take_turns(
            {
                update: partial(run.bare_steps_per_s, bench.time_s / 8, threads),
                peak: partial(product_gflop_per_s, precision, threads, bench.time_s / 16),
            }
        )
        rates = [rate / run.steps_per_update * flop / 1e9 for rate in bench.values[update]]
        percents = [100 * own / most for own, most in zip(rates, bench.values[peak], strict=True)]
        bench.values[update], bench.values[update._replace(unit="% of peak")] = rates, percents


def _solve_cartpole(seed: int) -> tuple[float, float]:
    """Returns the seconds until the log reports the first update, and until the command ends."""
    with tempfile.TemporaryDirectory(prefix="ringrl-bench-") as folder:
        command = [sys.executable, "-P", "-m", "ringrl", "train", f"--seed={seed}"]
        log, began_s = Path(folder, "run.log"), time.monotonic()
        with subprocess.Popen([*command, "--run-dir", folder], stdout=subprocess.DEVNULL) as run:
            try:
                while run.poll() is None and not (log.exists() and FIRST_UPDATE in log.read_text()):
                    time.sleep(0.02)
                first_s = time.monotonic() - began_s
                if run.wait():
                    raise RingrlError("The benchmark's run of CartPole failed.")
            finally:
                run.terminate()
        return first_s, time.monotonic() - began_s
