"""Every kind of vector environment, each made from a list of factories."""

from functools import partial

from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

NEAR = {mode.name: partial(SyncVectorEnv, autoreset_mode=mode) for mode in AutoresetMode}
NEAR["Stable-Baselines3"] = DummyVecEnv
DISTANT = {
    "async": partial(AsyncVectorEnv, context="fork"),
    "async, same step": partial(AsyncVectorEnv, context="fork", autoreset_mode="SameStep"),
    "subprocesses": partial(SubprocVecEnv, start_method="fork"),
}
"""These vector environments run their members in other processes."""
VECTORS = NEAR | DISTANT
