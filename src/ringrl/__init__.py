"""Reinforcement learning through one fixed shared-memory ring.

The public interface is the `ringrl` command, the names in `__all__`, `ringrl.parts` and
`ringrl.sb3`. Every other submodule is private, and may change in any release.
"""

import importlib
from typing import TYPE_CHECKING

from ringrl.core.version import __version__

if TYPE_CHECKING:
    from ringrl import parts
    from ringrl.accel.function import capture
    from ringrl.agents.agent import Agent
    from ringrl.agents.dqn import DQN
    from ringrl.agents.muzero.agent import MuZero
    from ringrl.agents.policy import AgentPolicy
    from ringrl.agents.ppo import PPO
    from ringrl.agents.presets import PRESETS, Preset
    from ringrl.agents.qrdqn import QRDQN
    from ringrl.agents.rainbow import Rainbow
    from ringrl.agents.sac import SAC
    from ringrl.agents.trainer import AgentTrainer
    from ringrl.api.callbacks import Event
    from ringrl.api.evaluation import evaluate
    from ringrl.api.own_loop import Learner
    from ringrl.api.policies import load_policy
    from ringrl.api.run import Run, open_run
    from ringrl.api.trained_policy import TrainedPolicy
    from ringrl.api.training import train
    from ringrl.buffer.replay_buffer import ReplayBuffer
    from ringrl.core.algorithm import Algorithm, Loss, PolicyInputs, Update
    from ringrl.core.batch import Batch, Transitions
    from ringrl.core.errors import RefusedError, RingrlError, RingrlWarning
    from ringrl.core.run_defaults import RunDefaults
    from ringrl.core.schedules import Schedule
    from ringrl.core.settings import setting
    from ringrl.core.specs import ArraySpec, EnvSpec, ReplaySpec
    from ringrl.core.user_code.environment_index import env_index

__all__ = [
    "DQN",
    "PPO",
    "PRESETS",
    "QRDQN",
    "SAC",
    "Agent",
    "AgentPolicy",
    "AgentTrainer",
    "Algorithm",
    "ArraySpec",
    "Batch",
    "EnvSpec",
    "Event",
    "Learner",
    "Loss",
    "MuZero",
    "PolicyInputs",
    "Preset",
    "Rainbow",
    "RefusedError",
    "ReplayBuffer",
    "ReplaySpec",
    "RingrlError",
    "RingrlWarning",
    "Run",
    "RunDefaults",
    "Schedule",
    "TrainedPolicy",
    "Transitions",
    "Update",
    "__version__",
    "capture",
    "env_index",
    "evaluate",
    "load_policy",
    "open_run",
    "parts",
    "setting",
    "train",
]

# Each name is imported on first use, so `import ringrl` and `ringrl --help` do not wait for torch.
_HOMES = {
    "accel.function": ("capture",),
    "agents.agent": ("Agent",),
    "agents.policy": ("AgentPolicy",),
    "agents.presets": ("PRESETS", "Preset"),
    "agents.trainer": ("AgentTrainer",),
    "agents.dqn": ("DQN",),
    "agents.qrdqn": ("QRDQN",),
    "agents.rainbow": ("Rainbow",),
    "agents.muzero.agent": ("MuZero",),
    "agents.ppo": ("PPO",),
    "agents.sac": ("SAC",),
    "api.callbacks": ("Event",),
    "api.evaluation": ("evaluate",),
    "api.own_loop": ("Learner",),
    "api.policies": ("load_policy",),
    "api.trained_policy": ("TrainedPolicy",),
    "api.run": ("Run", "open_run"),
    "api.training": ("train",),
    "buffer.replay_buffer": ("ReplayBuffer",),
    "core.algorithm": ("Algorithm", "Loss", "PolicyInputs", "Update"),
    "core.batch": ("Batch", "Transitions"),
    "core.user_code.environment_index": ("env_index",),
    "core.errors": ("RefusedError", "RingrlError", "RingrlWarning"),
    "core.run_defaults": ("RunDefaults",),
    "core.schedules": ("Schedule",),
    "core.settings": ("setting",),
    "core.specs": ("ArraySpec", "EnvSpec", "ReplaySpec"),
}

if not TYPE_CHECKING:  # A type checker that saw __getattr__ would accept any name.

    def __getattr__(name: str) -> object:
        if name == "parts":
            return importlib.import_module(f"{__name__}.parts")
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
