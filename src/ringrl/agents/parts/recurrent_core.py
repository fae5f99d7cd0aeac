"""An LSTM or a GRU that follows the encoder, as in R2D2 (Kapturowski et al. 2019).

Its state is one vector: the cell's state, the previous action, and a 1. At an episode's start, that
vector is all zeros.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ringrl.agents.parts.action_parts import ActionParts
from ringrl.agents.parts.dense import dense_layers
from ringrl.core.specs import CONTINUES, STATE, EnvSpec

_WRITE, _KEEP = 0, 1
"""The indices of the input gate and of the forget or update gate in torch's cells."""
_SATURATING_BIAS = 4


def state_size(kind: str, width: int, env: EnvSpec) -> int:
    return _cell_size(kind, width) + env.action_coding.width + 1


def _cell_size(kind: str, width: int) -> int:
    return 2 * width if kind == "lstm" else width


class RecurrentCore(nn.Module):
    """Concatenates the cell's output with its input features, and applies the `hidden` layers."""

    def __init__(
        self, kind: str, width: int, env: EnvSpec, features: int, hidden: Sequence[int]
    ) -> None:
        super().__init__()
        self.actions = ActionParts(env)
        self.cell = (nn.LSTMCell if kind == "lstm" else nn.GRUCell)(
            features + env.action_coding.width + 1, width
        )
        # A quarter of the units start out remembering the episode's first observation. Gradient
        # descent is slow to find that, because few sequences reach back to the episode's start.
        gates = self.cell.weight_ih.data[:, -1].view(-1, width)[:, : width // 4]
        gates[_KEEP] += _SATURATING_BIAS
        if kind == "lstm":
            gates[_WRITE] -= _SATURATING_BIAS
            self.cell.bias_hh.data.view(-1, width)[_KEEP] += 1  # Jozefowicz et al. 2015
        self.dense = dense_layers(features + width, hidden)
        self.features = hidden[-1] if hidden else features + width
        self.state_size = state_size(kind, width, env)
        self._width, self._cell_size = width, _cell_size(kind, width)

    def forward(self, features: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns one step's output and the cell's new state. No state means an episode's start."""
        state = features.new_zeros(features.shape[0], self.state_size) if state is None else state
        inputs = torch.cat([features, state[:, self._cell_size :]], 1)
        before = self._split(state)
        kept = self.cell(inputs, before) if len(before) == 2 else (self.cell(inputs, before[0]),)
        return self.dense(torch.cat([features, kept[0]], 1)), torch.cat(kept, 1)

    def columns(self, cell_state: Tensor, actions: Tensor) -> dict[str, Tensor]:
        """The extra replay columns that a policy returns with its actions."""
        ones = torch.ones_like(cell_state[:, :1])
        state = torch.cat([cell_state, self.actions.encode(actions), ones], 1)
        return {STATE: state, CONTINUES: ones[:, 0].bool()}

    def with_actions(self, state: Tensor, actions: Tensor) -> Tensor:
        """Replaces the previous action in each state."""
        return self.columns(state[:, : self._cell_size], actions)[STATE]

    def unroll(
        self, features: Tensor, actions: Tensor, continues: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Runs the cell over sequences [B, T, ...], given the action that led to each step.
        Returns its outputs [B, T, width] and its last state."""
        before = self.actions.encode(actions.flatten(0, 1)).view(*continues.shape, -1)
        ones = continues[..., None].float()
        # Apart from the few other inputs, the features fill whole SIMD vectors and are sparse.
        sizes = [features.shape[2], before.shape[2] + 1]
        of_features, of_others = self.cell.weight_ih.split(sizes, 1)  # type: ignore[no-untyped-call]
        projected = nn.functional.linear(features, of_features.contiguous(), self.cell.bias_ih)
        projected = projected + nn.functional.linear(torch.cat([before * ones, ones], 2), of_others)
        kept, outputs = self._split(state), []
        for step in projected.unbind(1):
            kept = self._advance(step, kept)
            outputs.append(kept[0])
        return torch.stack(outputs, 1), torch.cat(kept, 1)

    def _split(self, state: Tensor) -> tuple[Tensor, ...]:
        return tuple(state[:, : self._cell_size].split(self._width, 1))  # type: ignore[no-untyped-call]

    def _advance(self, projected: Tensor, kept: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """One step of the cell, written out so that one product can project all steps' inputs."""
        recurrent = nn.functional.linear(kept[0], self.cell.weight_hh, self.cell.bias_hh)
        if len(kept) == 2:
            write, keep, new, read = (projected + recurrent).chunk(4, 1)
            cell = keep.sigmoid() * kept[1] + write.sigmoid() * _tanh(new)
            return read.sigmoid() * _tanh(cell), cell
        ours, theirs = projected.chunk(3, 1), recurrent.chunk(3, 1)
        reset, keep = (ours[0] + theirs[0]).sigmoid(), (ours[1] + theirs[1]).sigmoid()
        return ((1 - keep) * _tanh(ours[2] + reset * theirs[2]) + keep * kept[0],)


def _tanh(values: Tensor) -> Tensor:
    """This form is several times faster in a compiled update, which vectorises the sigmoid."""
    return 2 * (2 * values).sigmoid() - 1
