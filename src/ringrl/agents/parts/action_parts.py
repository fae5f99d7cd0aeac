"""A policy's actions as tensors: their numbers, their choices, and each choice's options."""

import torch
from torch import Tensor, nn

from ringrl.core.specs import EnvSpec

_NEVER = -1e30
"""Not minus infinity, which gives NaN when a probability of 0 multiplies it."""


class ActionParts(nn.Module):
    """For D numbers and P choices, which have A options between them and M at most."""

    places: Tensor
    exists: Tensor
    choice_of: Tensor
    option_of: Tensor

    def __init__(self, env: EnvSpec) -> None:
        super().__init__()
        self.coding = coding = env.action_coding
        if not coding.choices:
            return
        sizes, options = torch.tensor(coding.choices), torch.arange(max(coding.choices))
        exists = options < sizes[:, None]
        places = (sizes.cumsum(0) - sizes)[:, None] + options * exists
        choice_of, option_of = exists.nonzero().T
        tables = {"places": places, "exists": exists, "choice_of": choice_of}
        for name, table in (tables | {"option_of": option_of}).items():
            self.register_buffer(
                name, table.clone(memory_format=torch.contiguous_format), persistent=False
            )

    def choices(self, actions: Tensor) -> Tensor:
        """[B, P]"""
        if self.coding.is_one_choice:
            return actions[:, None]
        return actions[:, self.coding.numbers :].long()

    def join(self, numbers: Tensor | None, choices: Tensor) -> Tensor:
        if numbers is None:
            return choices[:, 0] if self.coding.is_one_choice else choices
        return torch.cat([numbers, choices.float()], 1)

    def one_hot(self, choices: Tensor) -> Tensor:
        """[B, P] -> [B, A]"""
        return (choices.index_select(1, self.choice_of) == self.option_of).float()

    def encode(self, actions: Tensor) -> Tensor:
        """As a network's input. -> [B, D + A]"""
        if not self.coding.choices:
            return actions
        one_hot, numbers = self.one_hot(self.choices(actions)), self.coding.numbers
        return torch.cat([actions[:, :numbers], one_hot], 1) if numbers else one_hot

    def allowed(self, masks: Tensor | None) -> Tensor:
        """[B, A] -> [B, P, M], or with no masks [1, P, M]."""
        return self.exists[None] if masks is None else self.exists & self._spread(masks)

    def by_choice(self, scores: Tensor, masks: Tensor | None) -> Tensor:
        """[B, A] -> [B, P, M], with what is masked or does not exist far below the rest."""
        return torch.where(self.allowed(masks), self._spread(scores), _NEVER)

    def _spread(self, values: Tensor) -> Tensor:
        return values.index_select(1, self.places.flatten()).view(-1, *self.places.shape)
