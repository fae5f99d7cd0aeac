"""The training set-ups that ringrl and its peers both run."""

from dataclasses import dataclass, field
from typing import Any

from ringrl.bench.recording import PONG

CARTPOLE = "CartPole-v1"


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    algo: str
    env: str
    batch_size: int
    samples_per_insert: int
    hidden: tuple[int, ...]
    channels: int = 0
    """Of the CNN's first layer."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Those of ringrl's that make its update the peer's."""
    least: float
    """The mark, as a multiple of the peer's rate."""

    def flags(self) -> dict[str, Any]:
        sizes = {"hidden": list(self.hidden), "channels": self.channels or 16}
        return {
            "algo": self.algo,
            "env": self.env,
            "batch_size": self.batch_size,
            "samples_per_insert": self.samples_per_insert,
            "set": self.settings | sizes | {"n_step": 1, "prioritized": False},
        }


_PLAIN = {"double": False, "dueling": False}
_CLIPPED = _PLAIN | {"max_grad_norm": 10}
_ON_PONG: dict[str, Any] = {"env": PONG, "batch_size": 32, "samples_per_insert": 8}
_NATURE: dict[str, Any] = {"channels": 32, "hidden": (512,)}

CASES = [
    Case(name="DQN, Pong", algo="dqn", settings=_CLIPPED, least=2, **_ON_PONG, **_NATURE),
    Case(
        name="DQN, Pong, half width",
        algo="dqn",
        channels=16,
        hidden=(256,),
        settings=_CLIPPED,
        least=2,
        **_ON_PONG,
    ),
    Case(
        name="DQN, CartPole",
        algo="dqn",
        env=CARTPOLE,
        batch_size=64,
        samples_per_insert=32,
        hidden=(256, 256),
        settings=_CLIPPED,
        least=2,
    ),
    Case(
        name="QR-DQN, Pong",
        algo="qrdqn",
        settings=_PLAIN | {"quantiles": 200},
        least=1.5,
        **_ON_PONG,
        **_NATURE,
    ),
    Case(
        name="SAC, Pendulum",
        algo="sac",
        env="Pendulum-v1",
        batch_size=256,
        samples_per_insert=256,
        hidden=(256, 256),
        settings={"layer_norm": False},
        least=1.5,
    ),
]
