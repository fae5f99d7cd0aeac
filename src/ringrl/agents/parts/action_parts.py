"""A policy's actions as tensors: continuous dimensions, and discrete choices among options."""

import torch
from torch import Tensor, nn

from ringrl.agents.losses import of_actions, only_allowed
from ringrl.core.specs import EnvSpec

_NEVER = -1e30
"""The score of a forbidden option. Minus infinity times a probability of 0 would give NaN."""


class ActionParts(nn.Module):
    """An action has D continuous dimensions and P choices. The choices have A options in all, and
    the largest has M. A Discrete space is one choice."""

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
        """The chosen option of each choice. -> [B, P]"""
        if self.coding.is_one_choice:
            return actions[:, None]
        return actions[:, self.coding.dimensions :].long()

    def join(self, numbers: Tensor | None, choices: Tensor) -> Tensor:
        if numbers is None:
            return choices[:, 0] if self.coding.is_one_choice else choices
        return torch.cat([numbers, choices.float()], 1)

    def one_hot(self, choices: Tensor) -> Tensor:
        """[B, P] -> [B, A]"""
        return (choices.index_select(1, self.choice_of) == self.option_of).float()

    def encode(self, actions: Tensor) -> Tensor:
        """Encodes actions as a network's input. -> [B, D + A]"""
        if not self.coding.choices:
            return actions
        one_hot, numbers = self.one_hot(self.choices(actions)), self.coding.dimensions
        return torch.cat([actions[:, :numbers], one_hot], 1) if numbers else one_hot

    def allowed(self, masks: Tensor | None) -> Tensor:
        """Which options are allowed. [B, A] -> [B, P, M], or [1, P, M] without masks."""
        return self.exists[None] if masks is None else self.exists & self._spread(masks)

    def by_choice(self, scores: Tensor, masks: Tensor | None) -> Tensor:
        """Groups scores by choice, with forbidden options far below. [B, A] -> [B, P, M]"""
        return torch.where(self.allowed(masks), self._spread(scores), _NEVER)

    def best(self, scores: Tensor, masks: Tensor | None) -> Tensor:
        """The action that takes each choice's best allowed option, given scores [B, A]."""
        if self.coding.is_one_choice:
            return only_allowed(scores, masks).argmax(1)
        return self.by_choice(scores, masks).argmax(2)

    def best_scores(self, scores: Tensor, masks: Tensor | None) -> Tensor:
        """The best allowed score in each option's choice. [B, A] -> [B, A], or [B, 1]."""
        if self.coding.is_one_choice:
            return only_allowed(scores, masks).amax(1, keepdim=True)
        return self.by_choice(scores, masks).amax(2).index_select(1, self.choice_of)

    def taken(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """The mean output of the options that the actions took. [B, A, N] -> [B, N]"""
        if self.coding.is_one_choice:
            return of_actions(outputs, actions)
        return (outputs * self.one_hot(actions)[..., None]).sum(1) / actions.shape[1]

    def _spread(self, values: Tensor) -> Tensor:
        return values.index_select(1, self.places.flatten()).view(-1, *self.places.shape)
