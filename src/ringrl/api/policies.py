"""Implements `ringrl.load_policy`."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from ringrl.actors.stored_run import StoredRun
from ringrl.api.arguments import AnyPath, Factory
from ringrl.api.trained_policy import TrainedPolicy
from ringrl.core.algorithm import Algorithm
from ringrl.core.user_code import pickled_arguments, script_modules


def load_policy(
    run_dir: AnyPath,
    *,
    policy: Literal["best", "final"] | None = None,
    encoder: Factory | None = None,
    algo: Factory | Algorithm | None = None,
    network: Factory | None = None,
    act: Callable[..., Any] | None = None,
    accelerate: bool | None = None,
    env: Factory | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
) -> TrainedPolicy:
    """Loads a run's best policy, or its final policy if the run was never evaluated.

    `run_dir` is the run's folder, or a policy's `.safetensors` file. Neither stores code. If the
    training script defined `encoder`, `algo`, `network` or `act`, pass it again. A folder imports
    such code if it was stored by name, but a file never does. The spaces are stored, so `env` and
    `env_kwargs` are accepted but not needed.

    The policy is compiled once it has been called 50 times, which makes that one call slow. With
    `accelerate=True` it is compiled now, and no call pauses. That is the default for a real-time
    run. With False it is never compiled.
    """
    if isinstance(algo, Algorithm):  # The instance's settings are already stored with the run.
        own_encoder = getattr(algo, "encoder", None)
        algo, encoder = type(algo), encoder or (own_encoder if callable(own_encoder) else None)
    given = {"encoder": encoder, "algo": algo, "network": network, "act": act}
    objects = {key: code for key, code in given.items() if code is not None}
    names = {
        k: v if isinstance(v, str) else pickled_arguments.reference_to(k, v)
        for k, v in objects.items()
    }
    run = StoredRun(run_dir, policy, names)
    with pickled_arguments.providing(objects):
        try:
            return TrainedPolicy(run, accelerate)
        finally:  # Warn after a failure too, since a difference may explain it.
            script_modules.warn_of_differences(run.config.script_state, only_imported=True)
