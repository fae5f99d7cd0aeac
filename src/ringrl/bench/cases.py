"""The training set-ups that ringrl and the other libraries (its peers) all run."""

from dataclasses import dataclass, field
from typing import Any

CARTPOLE, PONG = "CartPole-v1", "PongNoFrameskip-v4"
_LIKE_THE_PEERS = {
    "n_step": 1,
    "curiosity": 0,
    "prioritized": False,
    "recency": 1,
    "mean_head": False,
    "normalize_observations": False,
    "normalize_rewards": False,
}


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    algo: str
    env: str
    batch_size: int
    samples_per_insert: int
    hidden: tuple[int, ...]
    channels: int = 0
    """The width of the CNN's first layer, or 0 for an MLP."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings that make ringrl's update the same as the peer's."""
    least: float
    """The target, as a multiple of the fastest peer's rate."""

    def agent_settings(self) -> dict[str, Any]:
        sizes = {"hidden": list(self.hidden), "channels": self.channels or 16}
        return self.settings | sizes | _LIKE_THE_PEERS

    def flags(self) -> dict[str, Any]:
        return {
            "algo": self.algo,
            "env": self.env,
            "envs_per_actor": 8,
            "batch_size": self.batch_size,
            "samples_per_insert": self.samples_per_insert,
            "set": self.agent_settings(),
        }


_PLAIN: dict[str, Any] = {"double": False, "dueling": False, "advantage_learning": 0}
_PLAIN |= {"layer_norm": False, "global_pool": False, "subtract_background": False, "shift": 0}
_PLAIN |= {"atoms": 0, "compress_rewards": False, "clip_rewards": True, "weight_decay": 0}
_DQN: dict[str, Any] = {"algo": "dqn", "settings": _PLAIN | {"max_grad_norm": 10}}
_SAC: dict[str, Any] = {
    "algo": "sac",
    "env": "Pendulum-v1",
    "settings": {"layer_norm": False, "unit_weights": False, "policy_share": 1, "lr": 3e-4}
    | {"pessimistic": True},
}
_ATARI: dict[str, Any] = {"batch_size": 32, "samples_per_insert": 8}
_NATURE: dict[str, Any] = _ATARI | {"channels": 32, "hidden": (512,)}
PONG_DQN = Case(name="DQN, Pong", env=PONG, least=3, **_DQN, **_NATURE)
CASES = [
    Case(
        name="SAC, 256x256",
        hidden=(256, 256),
        batch_size=256,
        samples_per_insert=256,
        least=1.25,
        **_SAC,
    ),
    Case(
        name="SAC, 64x64", hidden=(64, 64), batch_size=100, samples_per_insert=100, least=2, **_SAC
    ),
    Case(
        name="DQN, CartPole",
        env=CARTPOLE,
        hidden=(256, 256),
        batch_size=64,
        samples_per_insert=32,
        least=1.5,
        **_DQN,
    ),
    Case(name="DQN, BattleZone", env="BattleZoneNoFrameskip-v4", least=2.5, **_DQN, **_NATURE),
    PONG_DQN,
]
VARIANTS = [
    Case(
        name="DQN, Pong, half width",
        env=PONG,
        channels=16,
        hidden=(256,),
        least=2,
        **_DQN,
        **_ATARI,
    ),
    Case(
        name="QR-DQN, Pong",
        algo="qrdqn",
        env=PONG,
        settings=_PLAIN | {"quantiles": 200},
        least=1.5,
        **_NATURE,
    ),
]


@dataclass(frozen=True)
class PPOWork:
    """PPO on a NumPy vector of CartPoles, with separate ReLU networks for policy and values."""

    envs: int = 64
    rollout_steps: int = 2048
    minibatches: int = 4
    epochs: int = 4
    hidden: tuple[int, ...] = (64, 64)

    @property
    def batch_size(self) -> int:
        return self.rollout_steps // self.minibatches

    def flags(self) -> dict[str, Any]:
        settings = {"hidden": list(self.hidden), "minibatches": self.minibatches}
        settings |= {"layer_norm": False, "normalize_observations": False, "bf16_products": False}
        return {
            "algo": "ppo",
            "env": "gymnasium:make_vec",
            "env_kwargs": {"id": CARTPOLE, "num_envs": self.envs},
            "batch_size": self.batch_size,
            "samples_per_insert": self.epochs,
            "set": settings,
        }


PPO_WORK = PPOWork()
WIDE_PPO_WORK = PPOWork(envs=1024, rollout_steps=32_768, minibatches=16, epochs=1)
