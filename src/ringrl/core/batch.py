"""What the ring gives to a trainer: windows of consecutive steps, or transitions made of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ringrl.core.spaces import PartPath, Space, map_parts, pick

Observations = Any
"""A tensor, or for a Dict or Tuple space, tensors that are nested as the space is."""


def map_leaves(
    change: Callable[[PartPath, Space, Tensor], Tensor],
    space: Space,
    observations: Observations,
    path: PartPath = (),
) -> Observations:
    """Applies `change` to each tensor, together with its path in `space` and its own space."""
    if not space.parts:
        return change(path, space, pick(observations, path))
    parts = space.parts.items()
    return space.nest({k: map_leaves(change, part, observations, (*path, k)) for k, part in parts})


def without_single_history(stacks: Tensor) -> Tensor:
    """Drops the frame stack's axis if it has length 1. [B, 1, ...] -> [B, ...]"""
    return stacks[:, 0] if stacks.shape[1] == 1 else stacks


@dataclass(frozen=True, kw_only=True)
class Transitions:
    """B transitions of up to n steps. The target is `rewards + discounts * value(next)`.

    The next sample overwrites them: clone what you keep.
    """

    observations: Observations
    """[B, *shape], or [B, frame stack, *shape], in the space's own dtype."""
    actions: Tensor
    """Indices [B] for discrete actions, or [B, D] from -1 to 1 for a Box."""
    rewards: Tensor
    """[B]: the discounted sum over the steps. In a game, it is that of the player who starts."""
    discounts: Tensor
    """[B]: gamma to the power of the steps, and 0 after termination. In a two-player game it is
    negative if the next observation is the other player's."""
    next_observations: Observations
    """The observations after the last step. A truncated episode gives its true final one."""
    terminated: Tensor
    """[B]"""
    weights: Tensor
    """[B]. Importance weights, scaled so that the largest is 1."""
    action_masks: Tensor | None
    next_action_masks: Tensor | None
    """[B, actions], true where allowed. None if the environment gives no masks."""
    extras: dict[str, Tensor]
    """[B, *shape] each: what the policy recorded beside the action."""
    modules: Any = None
    """The module that the agent's `make_extras` gave, for its loss to call."""


@dataclass(frozen=True, kw_only=True)
class Batch:
    """B windows. Each has H observations that end at its start, and up to L steps after it.

    Whatever lies outside the start's episode is zero. The tensors are views of one buffer that
    the next sample overwrites: clone what you keep.
    """

    history: int
    """H"""
    frames: Observations
    """[B, H + L, *shape]. The start is at index H - 1."""
    actions: Tensor
    """[B, L], or [B, L, D] for a Box. `actions[:, 0]` was taken at the start."""
    rewards: Tensor
    """[B, L], unclipped. In a two-player game, each is the reward of the player who moved."""
    action_masks: Tensor | None
    """[B, 1 + L, actions], from the start on. None if the environment gives no masks."""
    extras: dict[str, Tensor]
    """[B, L, *shape] each: what the policy recorded beside each action."""
    steps: Tensor
    """[B]. How many of the L steps happened: fewer where the episode ended or was cut."""
    terminated: Tensor
    """[B]. Whether the last of those steps reached a terminal state."""
    weights: Tensor
    """[B]. Importance weights, scaled so that the largest is 1."""
    burn_in: int = 0
    """How many of the H observations come before the start's own frame stack."""
    earlier: dict[str, Tensor] = field(default_factory=dict)
    """The "action" that led to each of the H observations, and its extra columns, as
    [B, H, *shape] each. Only a recurrent agent gets these."""
    seats: Tensor | None = None
    """[B, 1 + L], from the start on: true where the second player of a turn-based game is to move.
    None for any other environment."""
    is_searching: bool = False
    """Whether a built-in trainer adds the bonus of `curiosity` to the rewards."""

    def signs(self) -> Tensor | None:
        """[B, 1 + L]: 1 where the start's player is to move, and -1 where the other one is. These
        turn a mover's reward or value into that of the start's player. None outside a game."""
        if self.seats is None:
            return None
        seats = self.seats.float()
        return 1 - 2 * (seats - seats[:, :1]).abs()

    def transitions(self, gamma: float | Tensor, clip_rewards: bool = False) -> Transitions:
        """Turns each window into one transition, from its start to its last step."""
        count, lookahead = self.rewards.shape
        device, history, burn_in = self.rewards.device, self.history, self.burn_in
        rewards = self.rewards.clamp(-1, 1) if clip_rewards else self.rewards
        exponents = torch.arange(lookahead + 1.0, device=device)
        windows = torch.arange(count, device=device)
        stack = torch.arange(burn_in, history, device=device)
        stacked = windows[:, None] * (history + lookahead) + stack
        powers = gamma**exponents
        picks = (stacked + self.steps[:, None]).flatten()

        def after(frames: Tensor) -> Tensor:
            stacks = frames.reshape(count * (history + lookahead), -1).index_select(0, picks)
            return without_single_history(stacks.view(count, len(stack), *frames.shape[2:]))

        discounts = powers.take(self.steps).masked_fill_(self.terminated, 0)
        if (signs := self.signs()) is not None:
            rewards, discounts = rewards * signs[:, :-1], discounts * signs[windows, self.steps]
        masks = self.action_masks
        return Transitions(
            observations=map_parts(
                lambda frames: without_single_history(frames[:, burn_in:history]), self.frames
            ),
            actions=self.actions[:, 0],
            rewards=rewards.mv(powers[:-1]),
            discounts=discounts,
            next_observations=map_parts(after, self.frames),
            terminated=self.terminated,
            weights=self.weights,
            action_masks=None if masks is None else masks[:, 0],
            next_action_masks=None if masks is None else masks[windows, self.steps],
            extras={name: values[:, 0] for name, values in self.extras.items()},
        )
