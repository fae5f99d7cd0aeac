"""Makes a real-time run's environment, in the one process that will ever hold it."""

import contextlib
import os
import signal
from collections.abc import Iterator
from dataclasses import replace

from ringrl.actors.playing import seed_process
from ringrl.core.errors import RefusedError, RingrlError
from ringrl.core.system import heartbeat
from ringrl.core.system.process_memory import unshared_tree_bytes
from ringrl.core.user_code import pickled_arguments, script_modules, variables
from ringrl.core.user_code.loading import load_object
from ringrl.envs.gym import GymEnvironments
from ringrl.envs.sources import EnvSource
from ringrl.protocol.link import ClosedError, Link
from ringrl.supervisor.jobs import MakeRobot, ProbeActor, RobotFacts, RunRole, ScriptFacts


@contextlib.contextmanager
def making_robot(source: EnvSource, *, may_restart: bool) -> Iterator[GymEnvironments]:
    """Closes the environment on the way out, unless the actor has already done so."""
    once = heartbeat.Stage(0) if may_restart else heartbeat.Stage.NOT_TO_RESTART
    heartbeat.reach(heartbeat.Stage.REAL_TIME | once)
    signal.signal(signal.SIGTERM, _end)
    with contextlib.closing(source.make(1)) as environments:
        if type(environments) is not GymEnvironments:
            raise RefusedError(
                "--real-time needs a single Gymnasium environment with one agent, not a vector, a "
                "game of several players or an Atari id."
            )
        yield environments


@contextlib.contextmanager
def held_robot(address: str) -> Iterator[tuple[RunRole | None, GymEnvironments]]:
    """The worker's side of a HeldRobot. The job is None if no run comes of the plan."""
    link = Link.connect(address)
    os.register_at_fork(after_in_child=link.close)
    order, code_fds = link.receive_with_fds(MakeRobot)
    with contextlib.suppress(OSError):
        os.chdir(order.working_dir)
    variables.receive(order.variables)
    for fd in code_fds:
        pickled_arguments.unpack(fd)
    with contextlib.ExitStack() as stack:
        with variables.watching() as reads:
            source = EnvSource(order.flags)
            seed_process(order.seed % 2**32)
            robot = stack.enter_context(making_robot(source, may_restart=order.may_restart))
        state = source.script_state() | reads.stored_form(script_modules.users_modules())
        env = replace(robot.spec, has_action_masks=robot.has_masks_before_reset())
        link.send(RobotFacts(env, state, unshared_tree_bytes(os.getpid())))
        job = None
        with contextlib.suppress(ClosedError):
            while not link.readable(1.0):
                heartbeat.beat()
            job = link.receive(RunRole)
        link.close()
        yield job, robot


def read_script_state(flags: ProbeActor) -> ScriptFacts:
    """Imports the run's code without making anything, to see what the calling script changed in
    it. A script cannot have changed a module that only the robot's machine has."""
    for reference in (flags.algo, str(flags.set.get("encoder", ""))):
        if ":" in reference:
            load_object(reference)
    with contextlib.suppress(RefusedError, OSError):
        return ScriptFacts(EnvSource(flags).script_state())
    return ScriptFacts({**script_modules.changed})


def _end(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second request must not cut `close` short.
    raise RingrlError("The robot's process was asked to end before its first step.")
