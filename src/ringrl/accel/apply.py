"""Accelerates the methods that a trainer or a policy names. Without this, they run as written."""

import warnings
from functools import partial
from typing import Any

import torch

from ringrl.accel.capture import Captured, Inference
from ringrl.accel.compiler.schedule import Target
from ringrl.accel.optimizers import capturable
from ringrl.accel.rewrites import Rewrites
from ringrl.accel.torch_internals import what_is_missing
from ringrl.agents.parts.optimizers import TorchOptimizer
from ringrl.core.algorithm import Policy, Trainer
from ringrl.core.errors import RingrlWarning
from ringrl.core.networks import loads_by_copying


def accelerate(trainer: Any) -> list[Captured]:
    """Captures each of an `AgentTrainer`'s `captured_steps`. Other trainers name none."""
    names = getattr(trainer, "captured_steps", ())
    if not names or not _is_wanted(trainer):
        return []
    if missing := what_is_missing():
        text = (
            f"Training is not accelerated: torch {torch.__version__} cannot be traced ({missing})."
        )
        warnings.warn(text, RingrlWarning, stacklevel=1)
        return []
    for module in trainer.modules():
        if isinstance(module, TorchOptimizer):
            module.step = partial(_step_capturably, module.optimizer)  # type: ignore[method-assign]
    target, warn = Target.host(trainer.agent.bf16_products), partial(_warn, "The update")
    for name in names:
        # A tensor that one step keeps would be stale when another step reads it.
        step = Captured(getattr(trainer, name), trainer.device, warn, target, len(names) == 1)
        setattr(trainer, name, step)
    if trainer.device.type == "cpu":
        _capture_inference(trainer, trainer.acting_network)
    _follow_tuning(trainer, steps := captured_steps(trainer))
    return steps


def captured_steps(trainer: Trainer) -> list[Captured]:
    steps = (getattr(trainer, name) for name in getattr(trainer, "captured_steps", ()))
    return [step for step in steps if isinstance(step, Captured)]


def rounds_products(trainer: Trainer) -> bool:
    """Whether the trainer's compiled update rounds the operands of wide products to bf16."""
    return any(step.rounds_factors for step in captured_steps(trainer))


def accelerate_policy(policy: Policy) -> None:
    """Compiles a policy's `captured_inference`. After that, its weights may only be loaded."""
    if hasattr(policy, "captured_inference") and _is_wanted(policy) and not what_is_missing():
        _capture_inference(policy, policy.network)


def _is_wanted(owner: Any) -> bool:
    return str(owner.agent.graph).lower() != "false"


def _capture_inference(owner: Any, network: torch.nn.Module) -> None:
    # A replay would miss what a custom way of loading weights does, such as replacing a tensor.
    for name in owner.captured_inference if loads_by_copying(network) else ():
        setattr(owner, name, Inference(getattr(owner, name), partial(_warn, "The policy")))


def _step_capturably(optimizer: torch.optim.Optimizer) -> None:
    with capturable([optimizer]), Rewrites():
        optimizer.step()


def _follow_tuning(trainer: Any, steps: list[Captured]) -> None:
    """Captures the steps again whenever `tune` changes a setting that a replay has built in."""
    tune = trainer.tune

    def tune_and_capture(**settings: Any) -> None:
        tune(**settings)
        # Scheduled values are tensors, which a replay reads anew each time.
        is_built_in = settings.keys() - trainer.agent.schedules.keys()
        for step in steps:
            if is_built_in or step.may_read({"agent", *settings}):
                step.reset()

    trainer.tune = tune_and_capture


def _warn(what: str, obstacle: str) -> None:
    warnings.warn(
        f"{what} runs as plain PyTorch, which is slower, because it {obstacle}. docs/speed.md "
        "says what can be accelerated. Pass --set graph=false to run it without this warning.",
        RingrlWarning,
        stacklevel=1,
    )
