"""The one place where acceleration meets an agent. Without it, every agent trains the same."""

import warnings
from functools import partial
from typing import Any

import torch

from ringrl.accel.capture import Captured, Inference
from ringrl.accel.compiler.schedule import Target
from ringrl.accel.torch_internals import what_is_missing
from ringrl.agents.agent import Agent
from ringrl.agents.parts.optimizers import TorchOptimizer
from ringrl.agents.trainer import AgentTrainer
from ringrl.core.algorithm import Policy, Trainer
from ringrl.core.errors import RingrlWarning
from ringrl.core.networks import loads_by_copying


def accelerate(trainer: Trainer) -> Captured | None:
    """Captures the update of a built-in agent, or of a subclass of one."""
    if not isinstance(trainer, AgentTrainer) or str(trainer.agent.graph).lower() == "false":
        return None
    if missing := what_is_missing():
        text = (
            f"Training is not accelerated: torch {torch.__version__} cannot be traced ({missing})."
        )
        warnings.warn(text, RingrlWarning, stacklevel=1)
        return None
    device, target = trainer.gamma.device, Target.host(trainer.agent.bf16_products)
    captured = Captured(trainer.learn, device, partial(_warn, "The update"), target)
    trainer.learn = captured  # type: ignore[method-assign, assignment]
    if device.type == "cpu":
        _capture_inference(trainer, trainer.acting_network)
    tune = trainer.tune
    # These optimizers read the learning rate from Python, so they are captured only if it is fixed.
    unfused = [
        (module, group, group["lr"])
        for module in trainer.modules()
        if isinstance(module, TorchOptimizer)
        for group in module.optimizer.param_groups
        if not _fuse(group)
    ]

    def fix_rates() -> None:
        schedule = trainer.agent.schedules["lr"]
        for optimizer, group, rate in unfused:
            if schedule.is_constant:
                optimizer.set_lr(schedule.start)
            group["lr"] = float(rate) if schedule.is_constant else rate

    def tune_and_capture(**settings: Any) -> None:
        lr = trainer.agent.schedules["lr"]
        tune(**settings)
        schedules = trainer.agent.schedules  # their values are tensors, which a replay reads
        if unfused and schedules["lr"] != lr:  # or else a scheduler's rate would be lost
            fix_rates()
            captured.reset()
        elif settings.keys() - schedules.keys() or captured.may_read({"agent", *settings}):
            captured.reset()

    trainer.tune = tune_and_capture  # type: ignore[method-assign]
    fix_rates()
    return captured


def rounds_products(trainer: Trainer) -> bool:
    """Whether its update, by now compiled, rounds the factors of wide products to bf16."""
    captured = getattr(trainer, "learn", None)
    return isinstance(captured, Captured) and captured.rounds_factors


def accelerate_policy(policy: Policy) -> None:
    """Compiles the network of a built-in agent's policy. Its weights may then only be loaded."""
    agent = getattr(policy, "agent", None)
    if isinstance(agent, Agent) and str(agent.graph).lower() != "false" and not what_is_missing():
        _capture_inference(policy, policy.network)


def _capture_inference(owner: Policy | Trainer, network: torch.nn.Module) -> None:
    """A replay would not see what a user's own way of loading does, such as replacing a tensor."""
    for name in getattr(owner, "_inference_methods", ()) if loads_by_copying(network) else ():
        setattr(owner, name, Inference(getattr(owner, name), partial(_warn, "The policy")))


def _warn(what: str, obstacle: str) -> None:
    warnings.warn(
        f"{what} runs as plain PyTorch, which is slower, because it {obstacle}. docs/speed.md "
        "says what can be accelerated. To run it so without this warning, pass --set graph=false.",
        RingrlWarning,
        stacklevel=1,
    )


def _fuse(group: dict[str, Any]) -> bool:
    """By default, torch's Adam reads its step counts from Python. False for other optimizers."""
    if "capturable" in group:
        group["capturable"] = group["params"][0].is_cuda
    if is_adam := "betas" in group and "fused" in group:
        group["fused"], group["foreach"] = True, None
    return is_adam
