"""Implements `ringrl.train`."""

import contextlib
from typing import Unpack, overload

from ringrl.api.arguments import Arguments, TrainFlags
from ringrl.api.callbacks import Callbacks, checked_callbacks
from ringrl.api.hosted_run import HostedRun
from ringrl.api.run import Run
from ringrl.api.seeds import Runs, SeedSet, is_seed_set
from ringrl.core.system.signals import stop_requests
from ringrl.storage.run_folder import RunFolder


@overload
def train(
    *, seeds: None = None, callback: Callbacks = None, **flags: Unpack[TrainFlags]
) -> Run: ...
@overload
def train(*, seeds: int, callback: Callbacks = None, **flags: Unpack[TrainFlags]) -> Runs: ...
def train(
    *, seeds: int | None = None, callback: Callbacks = None, **flags: Unpack[TrainFlags]
) -> Run | Runs:
    """Trains like `ringrl train`, with the same flags, and returns when the run has ended.

    `env`, `encoder` and `algo` may be classes or functions, and `env_kwargs` may hold any object.
    `callback` is a function or a list of functions. Each is called in this process with every
    `Event` of the run, in order, and may return False to stop the run. With `seeds=N`, N runs are
    trained and returned as a list.

    Raises RefusedError if the run cannot start, and RingrlError if it fails. After a
    KeyboardInterrupt or an exception in a callback, the run saves a checkpoint and ends, and then
    the exception is raised again.
    """
    callbacks, arguments = checked_callbacks(callback), Arguments()
    parsed = arguments.flags({**flags, "seeds": seeds})
    with stop_requests():
        if is_seed_set(parsed):
            return SeedSet(parsed, arguments.objects, callbacks).run()
        run = HostedRun(parsed, arguments.objects, own_loop=False, callbacks=callbacks)
        with contextlib.closing(run):
            run.wait()
    return Run(run.dir, RunFolder(run.dir).summary())
