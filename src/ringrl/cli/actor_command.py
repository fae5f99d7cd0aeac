"""Implements `ringrl actor --run-dir`, which adds local actors to another command's run."""

import time

from ringrl.core.errors import RefusedError, RingrlError
from ringrl.protocol.messages import ACTOR
from ringrl.reporting.console import Console
from ringrl.storage.run_folder import RunFolder
from ringrl.supervisor.jobs import RunRole
from ringrl.supervisor.processes.worker_pool import WorkerPool
from ringrl.supervisor.processes.workers import CLOSE_PATIENCE_S, Workers

_POLL_S = 0.1


def run_actors(folder: RunFolder, actors: int, console: Console) -> None:
    if folder.path.exists() and not folder.path.is_dir():
        raise RefusedError(f"{folder.path} is a file. Pass the run's folder as --run-dir.")
    with Workers(console) as workers:
        if not folder.has_started():
            console.say(f"Waiting for a run to start in {folder.path}")
            while not folder.has_started():
                workers.poll(_POLL_S)
        with folder.hold():
            if (address := _wait_for_address(folder)) is not None:
                console.say(f"Joining the run in {folder.path} with --actors {actors}")
                workers.step_timeout_s = folder.config().step_timeout
                pool = WorkerPool(workers, console)
                for index in range(actors):
                    pool.add(f"{ACTOR} {index}", RunRole(address, ACTOR))
                _follow(folder, workers, pool)
            summary = folder.summary()

    if not summary:
        raise RingrlError(f"The run in {folder.path} is gone, and did not say how it ended.")
    if summary["status"] == "failed":
        raise RingrlError(f"The run in {folder.path} failed: {summary['error']}")
    console.say(f"The run has ended ({summary['status']}) after {summary['env_steps']:,} steps.")


def _wait_for_address(folder: RunFolder) -> str | None:
    """Returns the run's address, which it publishes after planning, or None if the run is over."""
    while folder.is_live():
        if (address := folder.address()) is not None:
            return address
        if folder.config().serial:
            raise RefusedError("That run is --serial, so no other process can join it.")
        time.sleep(_POLL_S)
    return None


def _follow(folder: RunFolder, workers: Workers, pool: WorkerPool) -> None:
    while folder.is_live():
        for worker in workers.ended:
            if worker.exit_code == 0 and worker.outcome:  # The actor exited because the run ended.
                pool.dismiss(worker.name)
        pool.step()
        workers.poll(_POLL_S)
    workers.wait_until(lambda: not workers.running, "the environments to close", CLOSE_PATIENCE_S)
