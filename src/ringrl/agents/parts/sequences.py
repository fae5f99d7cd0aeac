"""Learning from sequences, as R2D2 does (Kapturowski et al. 2019), with the usual losses.

Each network is unrolled once over the whole window. Every step of a sequence then becomes a
transition whose observations are those features, so a loss needs no code for recurrence.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from ringrl.agents.parts.backbone import Features, Unrolled
from ringrl.agents.parts.returns import IsOffPolicy, steps_until_cut
from ringrl.core.batch import Batch, Transitions, without_single_history
from ringrl.core.spaces import map_parts
from ringrl.core.specs import CONTINUES, STATE

_WEIGHT_OF_LARGEST = 0.9


def unroll(batch: Batch, online: Features, targets: Iterable[Features]) -> Unrolled:
    """Runs each network over whole windows. Its features are [B, 1 + L, F], from the start on."""
    with torch.no_grad():
        of_targets = {target.core: _features(batch, target) for target in targets}
    return Unrolled({online.core: _features(batch, online)} | of_targets)


def _features(batch: Batch, network: Features) -> Tensor:
    """The burn-in begins with the recurrent state that the actor had, and gives no gradient."""
    core = network.core
    assert core is not None
    count, burn_in = len(batch.steps), batch.burn_in
    stack = batch.history - burn_in
    actions = torch.cat([batch.earlier["action"], batch.actions], 1)[:, stack - 1 :]
    continues = torch.cat([batch.earlier[CONTINUES], batch.extras[CONTINUES]], 1)[:, stack - 1 :]

    def encode(encoder: Features, steps: slice) -> Tensor:
        def stacks(frames: Tensor) -> Tensor:
            each = frames.unfold(1, stack, 1).movedim(-1, 2)[:, steps]
            return without_single_history(each.flatten(0, 1))

        features = encoder.encode(map_parts(stacks, batch.frames))
        return features.reshape(count, -1, features.shape[1])

    def run(steps: slice, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features = encode(network, steps)
        return features, *core.unroll(features, actions[:, steps], continues[:, steps], state)

    state = batch.earlier[STATE][:, stack - 1]
    if burn_in:
        with torch.no_grad():
            # The stride is at least the burn-in, so a burn-in lies wholly inside or outside an
            # episode.
            state = run(slice(burn_in), state)[2] * continues[:, burn_in, None]
    both = torch.cat(run(slice(burn_in, None), state)[:2], 2)
    features: Tensor = core.dense(both.flatten(0, 1)).unflatten(0, (count, -1))
    if network.privileged is None:
        return features
    return torch.cat([features, encode(network.privileged, slice(burn_in, None))], 2)


def sequence_transitions(
    batch: Batch, features: Unrolled, n_step: int, gamma: Tensor, is_off_policy: IsOffPolicy | None
) -> Transitions:
    """Makes a transition of each step of each sequence, ordered by sequence. If an episode ends
    early, its sequence is padded with its own steps, at a weight of 0."""
    (count, lookahead), device = batch.rewards.shape, batch.rewards.device
    places, steps = torch.arange(lookahead - n_step + 1, device=device), batch.steps[:, None]
    now = places - steps * (places / steps).floor().long()  # The compiler has no rule for `%`.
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

    def at_start(each: Tensor) -> Tensor:
        if not each.requires_grad:
            return at(each, now)
        # A slice's gradient is cheaper than a gather's, and the padding needs none.
        sliced = each[:, : len(places)].flatten(0, 1)
        return torch.where(happened[:, None], sliced, at(each.detach(), now))

    return Transitions(
        observations=features.map(at_start),
        actions=at(batch.actions, now),
        rewards=rewards.mv(powers[:-1]),
        discounts=powers.take((later - now).flatten()).masked_fill(terminated, 0),
        next_observations=features.map(lambda each: at(each, later)),
        terminated=terminated,
        weights=(batch.weights[:, None] * (places < steps)).flatten(),
        action_masks=None if masks is None else at(masks, now),
        next_action_masks=None if masks is None else at(masks, later),
        extras={},
    )


def _of_each_step(is_off_policy: IsOffPolicy, batch: Batch, features: Unrolled) -> Tensor:
    """Whether each step's action is off-policy. -> [B, L]"""
    before = features.map(lambda each: each.detach()[:, :-1].flatten(0, 1))
    masks = None if batch.action_masks is None else batch.action_masks[:, :-1].flatten(0, 1)
    is_off = is_off_policy(before, batch.actions.flatten(0, 1), masks)
    return is_off.view(batch.rewards.shape)


def sequence_priorities(errors: Tensor, weights: Tensor, length: int) -> Tensor:
    """Mixes each sequence's largest and mean error, since the mean alone would hide a single
    surprising step. [B * length] each -> [B]"""
    happened = (weights > 0).view(-1, length).float()
    sizes = errors.view(-1, length) * happened
    mean = sizes.sum(1) / happened.sum(1).clamp_min(1)
    return _WEIGHT_OF_LARGEST * sizes.amax(1) + (1 - _WEIGHT_OF_LARGEST) * mean
