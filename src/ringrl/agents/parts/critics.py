"""SAC's twin critics."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from ringrl.agents.losses import critic_loss
from ringrl.agents.parts.action_parts import ActionParts
from ringrl.agents.parts.mean_head import MeanHead

Pairs = tuple[Tensor, Tensor]
"""Features [B, F] and a policy's actions."""


class Critics(nn.Module):
    """Each gives one value, or with a `support` the logits of the returns in it, and last the
    outputs of any mean head.

    Atoms learn faster than a mean head, but resolve only returns near the rewards' scale. So where
    critics have both, the mean head takes over as the rewards' tail gets heavy.
    """

    support: Tensor | None

    def __init__(
        self,
        twins: Iterable[nn.Module],
        support: Tensor | None,
        batch_norm: bool,
        parts: ActionParts,
        resolution: Callable[[], Tensor | None] | None = None,
    ) -> None:
        """They have a mean head if they are given the rewards' `resolution`."""
        super().__init__()
        self.parts = parts
        self.twins = nn.ModuleList(twins)
        self.register_buffer("support", support)
        self._has_batch_norm = batch_norm
        self.mean_head = MeanHead() if resolution else None
        self.resolution = resolution or (lambda: None)

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        """[B, 2]"""
        return torch.stack([self.value(each) for each in self.outputs((features, actions))], 1)

    def outputs(self, pairs: Pairs, beside: Pairs | None = None) -> list[Tensor]:
        """[B, N] from each twin.

        Batch norm takes its statistics from `pairs` and `beside` together. Stored actions and the
        policy's differ, so statistics of one kind alone would shift the other's values (Bhatt et
        al. 2024). With nothing `beside`, it uses its running statistics.
        """
        inputs = self._joined(*pairs)
        if self._has_batch_norm:
            self.train(beside is not None)
        if not (self._has_batch_norm and beside):
            return [twin(inputs) for twin in self.twins]
        both = torch.cat([inputs, self._joined(*beside)])
        return [_first_rows(twin, both, len(inputs)) for twin in self.twins]

    def value(self, outputs: Tensor) -> Tensor:
        """[B, N] -> [B]"""
        if self.support is None:
            return self._mean(outputs)
        of_atoms = self.logits(outputs).softmax(1) @ self.support
        if self.mean_head is None:
            return of_atoms
        return of_atoms + self.mean_share() * (self._mean(outputs) - of_atoms)

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs if self.mean_head is None else outputs[:, : -MeanHead.OUTPUTS]

    def mean_share(self) -> Tensor | float:
        """The mean head's weight in a value and in the loss, beside the atoms'."""
        if self.support is None:
            return 1.0
        resolution = self.resolution()
        return 0.0 if resolution is None else (2 - 2 * resolution).clamp_max(1)

    def mean_loss(self, outputs: list[Tensor], targets: Tensor) -> Tensor:
        """Summed over the twins. -> [B]"""
        q = torch.stack([self._mean(each) for each in outputs], 1)
        if self.mean_head is None:
            return critic_loss(q, targets)
        precisions = torch.stack([each[:, -1] for each in outputs], 1)
        return self.mean_head.loss(q - targets[:, None], precisions, self.resolution()).sum(1)

    def _mean(self, outputs: Tensor) -> Tensor:
        if self.mean_head is None:
            return outputs.squeeze(1)
        return self.mean_head.values(outputs[:, -MeanHead.OUTPUTS], self.resolution())

    def _joined(self, features: Tensor, actions: Tensor) -> Tensor:
        return torch.cat([features, self.parts.encode(actions)], 1)


def _first_rows(layers: nn.Module, inputs: Tensor, count: int) -> Tensor:
    """`layers(inputs)[:count]`, sparing the other rows a last dense layer."""
    if type(layers) is not nn.Sequential or type(layers[-1]) is not nn.Linear:
        return layers(inputs)[:count]  # type: ignore[no-any-return]
    *body, last = layers
    for layer in body:
        inputs = layer(inputs)
    return last(inputs[:count])  # type: ignore[no-any-return]
