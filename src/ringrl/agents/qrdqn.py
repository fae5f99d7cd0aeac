"""QR-DQN (Dabney et al. 2018): DQN that learns the quantiles of each action's return."""

from dataclasses import dataclass

from torch import Tensor

from ringrl import DQN, PRESETS, EnvSpec, RefusedError, parts, setting


@dataclass(frozen=True, kw_only=True)
class QRDQN(DQN):
    presets = PRESETS["qrdqn"]

    quantiles: int = setting(above=0)
    kappa: float = setting(at_least=0)
    """The error at which the Huber loss turns linear. 0 gives plain quantile regression."""

    def check_settings(self) -> None:
        if self.atoms:
            raise RefusedError("QR-DQN has no atoms. Use --set quantiles, or --algo dqn.")
        super().check_settings()

    def make_distribution(self, env: EnvSpec) -> "Quantiles":
        return Quantiles(self.quantiles, self.kappa)


class Quantiles(parts.ReturnDistribution):
    def __init__(self, size: int, kappa: float) -> None:
        super().__init__()
        self.size, self._kappa = size, kappa

    def loss(self, taken: Tensor, rewards: Tensor, discounts: Tensor, following: Tensor) -> Tensor:
        samples = rewards[:, None] + discounts[:, None] * following
        return parts.quantile_huber_loss(taken, samples, self._kappa)
