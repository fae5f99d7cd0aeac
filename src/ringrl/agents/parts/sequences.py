"""Learning from sequences, as R2D2 does (Kapturowski et al. 2019), with the usual losses.

Each network is unrolled once over the whole window. Every step of a sequence then becomes a
transition whose observations are the features that this left, so a loss need know nothing of it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ringrl.agents.parts.recurrent_core import Memory
from ringrl.agents.parts.returns import IsOffPolicy, steps_until_cut
from ringrl.core.batch import Batch, Observations, Transitions, without_single_history
from ringrl.core.spaces import map_parts
from ringrl.core.specs import CONTINUES, STATE

_SHARE_OF_LARGEST = 0.9


@dataclass(frozen=True)
class Unrolled:
    """In place of observations: what the trained and the target network make of them."""

    online: Tensor
    target: Tensor


Recurrent = tuple[Callable[[Observations], Tensor], Memory | None]
"""A network's encoder, and its memory."""


def unroll(batch: Batch, online: Recurrent, target: Recurrent) -> Unrolled:
    with torch.no_grad():
        of_target = _features(batch, *target)
    return Unrolled(_features(batch, *online), of_target)


def _features(
    batch: Batch, encode: Callable[[Observations], Tensor], memory: Memory | None
) -> Tensor:
    """The features [B, 1 + L, F] of the window from its start on. The burn-in begins with the
    state that the actor had there, and gives no gradient."""
    assert memory is not None
    count, burn_in = len(batch.steps), batch.burn_in
    stack = batch.history - burn_in
    actions = torch.cat([batch.earlier["action"], batch.actions], 1)[:, stack - 1 :]
    continues = torch.cat([batch.earlier[CONTINUES], batch.extras[CONTINUES]], 1)[:, stack - 1 :]

    def run(steps: slice, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        def stacks(frames: Tensor) -> Tensor:
            each = frames.unfold(1, stack, 1).movedim(-1, 2)[:, steps]
            return without_single_history(each.flatten(0, 1))

        features = encode(map_parts(stacks, batch.frames))
        features = features.reshape(count, -1, features.shape[1])
        return features, *memory.unroll(features, actions[:, steps], continues[:, steps], state)

    state = batch.earlier[STATE][:, stack - 1]
    if burn_in:
        with torch.no_grad():
            # The stride is no shorter than the burn-in, so an episode has all of one or none.
            state = run(slice(burn_in), state)[2] * continues[:, burn_in, None]
    features, outputs, _ = run(slice(burn_in, None), state)
    both = torch.cat([features, outputs], 2)
    return memory.dense(both.flatten(0, 1)).unflatten(0, (count, -1))  # type: ignore[no-any-return]


def sequence_transitions(
    batch: Batch, features: Unrolled, n_step: int, gamma: Tensor, is_off_policy: IsOffPolicy | None
) -> Transitions:
    """One for each step of each sequence, in that order. A sequence that its episode's end cuts
    short is filled up with its own steps again, at a weight of 0."""
    (count, lookahead), device = batch.rewards.shape, batch.rewards.device
    places, steps = torch.arange(lookahead - n_step + 1, device=device), batch.steps[:, None]
    now = places % steps
    later = (now + n_step).minimum(steps)
    windows = torch.arange(count, device=device)[:, None]

    def at(values: Tensor, when: Tensor) -> Tensor:
        picks = (windows * values.shape[1] + when).flatten()
        return values.flatten(0, 1).index_select(0, picks)

    if is_off_policy:
        is_off = _of_each_step(is_off_policy, batch, features)[:, 1:].unfold(1, n_step - 1, 1)
        later = now + steps_until_cut(later - now, at(is_off, now).view(*now.shape, -1))
    is_counted = torch.arange(n_step, device=device) < (later - now).view(-1, 1)
    rewards = torch.where(is_counted, at(batch.rewards.unfold(1, n_step, 1), now), 0.0)
    powers = gamma ** torch.arange(n_step + 1.0, device=device)
    terminated = (batch.terminated[:, None] & (later == steps)).flatten()
    masks, happened = batch.action_masks, (places < steps).flatten()
    # A slice's gradient is cheaper than a gather's, and the repeated steps need none.
    sliced = features.online[:, : len(places)].flatten(0, 1)
    online = torch.where(happened[:, None], sliced, at(features.online.detach(), now))
    return Transitions(
        observations=Unrolled(online, at(features.target, now)),
        actions=at(batch.actions, now),
        rewards=rewards.mv(powers[:-1]),
        discounts=powers.take((later - now).flatten()).masked_fill(terminated, 0),
        next_observations=Unrolled(at(features.online, later), at(features.target, later)),
        terminated=terminated,
        weights=(batch.weights[:, None] * (places < steps)).flatten(),
        action_masks=None if masks is None else at(masks, now),
        next_action_masks=None if masks is None else at(masks, later),
        extras={},
    )


def _of_each_step(is_off_policy: IsOffPolicy, batch: Batch, features: Unrolled) -> Tensor:
    """[B, L]"""
    both = (each.detach()[:, :-1].flatten(0, 1) for each in (features.online, features.target))
    masks = None if batch.action_masks is None else batch.action_masks[:, :-1].flatten(0, 1)
    is_off = is_off_policy(Unrolled(*both), batch.actions.flatten(0, 1), masks)
    return is_off.view(batch.rewards.shape)


def sequence_priorities(errors: Tensor, weights: Tensor, length: int) -> Tensor:
    """A mean alone would hide a sequence's one surprising step. [B * length] each -> [B]"""
    happened = (weights > 0).view(-1, length).float()
    sizes = errors.view(-1, length) * happened
    mean = sizes.sum(1) / happened.sum(1).clamp_min(1)
    return _SHARE_OF_LARGEST * sizes.amax(1) + (1 - _SHARE_OF_LARGEST) * mean
