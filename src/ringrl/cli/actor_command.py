"""Implements `ringrl actor --run-dir`, which adds local actors to another command's run."""

import contextlib
import functools

from ringrl.core.errors import RefusedError, RingrlError
from ringrl.protocol.link import ClosedError, Link
from ringrl.protocol.messages import ACTOR
from ringrl.protocol.remote_messages import RunEnded
from ringrl.reporting.console import Console
from ringrl.storage.run_folder import RunFolder
from ringrl.supervisor.hosts.robot_orders import claim_robot
from ringrl.supervisor.jobs import MakeRobot, RunRole
from ringrl.supervisor.processes.worker_pool import WorkerPool
from ringrl.supervisor.processes.workers import CLOSE_PATIENCE_S, Workers

_POLL_S = 0.1


def run_actors(folder: RunFolder, actors: int, console: Console) -> None:
    if folder.path.exists() and not folder.path.is_dir():
        raise RefusedError(f"{folder.path} is a file. Pass the run's folder as --run-dir.")
    with contextlib.ExitStack() as stack, Workers(console) as workers:

        @functools.cache
        def claim() -> None:
            stack.enter_context(contextlib.closing(claim_robot(str(folder.path), actors)))

        if not folder.has_started():
            console.say(f"Waiting for a run to start in {folder.path}")
        while not folder.has_started() or (folder.is_live() and folder.address() is None):
            if folder.has_started() and folder.is_live() and folder.config().serial:
                raise RefusedError("That run is --serial, so no other process can join it.")
            if (address := folder.address(for_robot=True)) is not None:
                claim()
                _make_robot_if_awaited(address, workers, console)
            workers.poll(_POLL_S)
        with folder.hold():
            if folder.is_live() and (address := folder.address()) is not None:
                if folder.config().real_time:
                    claim()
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


def _make_robot_if_awaited(address: str, workers: Workers, console: Console) -> None:
    """Makes the robot that a real-time run needs for its plan, and returns once it has begun."""
    try:
        link = Link.connect(address)
    except (ConnectionRefusedError, PermissionError):
        return
    with contextlib.closing(link), contextlib.suppress(ClosedError):
        order, code_fds = link.receive_with_fds(MakeRobot)
        console.say("Making the robot")
        robot = workers.hold_robot(order, code_fds)
        workers.wait_until(lambda: bool(robot.facts() or link.readable()), "the robot to start")
        if facts := robot.facts():
            link.send(facts)
        workers.wait_until(link.readable, "the run to be planned")
        if (error := link.receive(RunEnded).error) is not None:
            raise RingrlError(f"The run did not begin: {error}")
        return
    raise RingrlError("The run's command is gone, and did not say why.")


def _follow(folder: RunFolder, workers: Workers, pool: WorkerPool) -> None:
    while folder.is_live():
        for worker in workers.ended:
            if worker.exit_code == 0 and worker.outcome:  # The actor exited because the run ended.
                pool.dismiss(worker.name)
        pool.step()
        workers.poll(_POLL_S)
    workers.wait_until(lambda: not workers.running, "the environments to close", CLOSE_PATIENCE_S)
