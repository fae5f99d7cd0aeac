"""A bonus for rarely seen observations, for as long as a run has found next to no reward.

Random actions rarely reach a distant reward, and until one is found, no value points anywhere. So
the agent first learns to seek what it has seen least. The bonus fades as finds add up, and then
ends for good, so the values and the policy that remain are those of the task's own rewards.

A find is a step that pays more than nothing, or more than the cost that most steps have. Where most
steps have a cost, ending the episode is a find too. A task that pays often is never searched.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ringrl.agents.parts.encoders import Mlp
from ringrl.agents.parts.normalizer import Normalizer
from ringrl.agents.parts.returns import newest_at
from ringrl.core.batch import Batch, Observations

_ENOUGH_FINDS, _ENOUGH_SHARE = 300, 0.05
"""The search ends when the run has this many finds, or when this share of its steps are finds."""
_MOST_UPDATES = 500_000
"""A task may have nothing to find. The search then ends with the cooldown, or else here."""
_REVIEW_EVERY = 64
"""The updates between looks at the finds. Each look waits for the device."""
_FORGETTING = 1e-3
"""The fraction of the running sums that each update forgets."""
_BITS = (6, 10, 14, 18)
"""The hyperplanes of each partition. Coarse cells suit many dimensions, and fine ones suit few."""
_BUCKETS = 1 << 15


class VisitCounts(nn.Module):
    """Counts observations in the cells that random hyperplanes cut their space into (Tang et al.
    2017, "#Exploration"). All cells share one table of fixed size."""

    planes: Tensor
    offsets: Tensor
    keys: Tensor
    counts: Tensor

    def __init__(self, normalizer: Normalizer) -> None:
        super().__init__()
        env, generator = normalizer.env, torch.Generator().manual_seed(0)
        self.flatten = Mlp(env.observation, 1, {}, (), False, False)
        planes = torch.randn(self.flatten.features, sum(_BITS), generator=generator)
        offsets = torch.randn(sum(_BITS), generator=generator)
        # A cell's bucket comes from the sum of the keys of the planes that it lies above.
        each = (torch.randint(_BUCKETS, (bits, 1), generator=generator) for bits in _BITS)
        keys = torch.block_diag(*each).float()  # type: ignore[no-untyped-call]
        for name, fixed in {"planes": planes, "offsets": offsets, "keys": keys}.items():
            self.register_buffer(name, fixed, persistent=False)
        self.register_buffer("counts", torch.zeros(_BUCKETS))

    def forward(self, normalized: Observations) -> Tensor:
        """Counts B observations, and returns the novelty of each, from 0 to 1. -> [B]"""
        sides = (self.flatten(normalized) @ self.planes > self.offsets).float()
        buckets = (sides @ self.keys).long().flatten() % _BUCKETS
        self.counts.scatter_add_(0, buckets, torch.ones_like(buckets, dtype=torch.float32))
        return self.counts.take(buckets).rsqrt().view(len(sides), -1).mean(1)


class Curiosity(nn.Module):
    usual_reward: Tensor
    """The reward that a find must exceed. It is at most 0 once a batch has been seen."""
    finds: Tensor
    novelty: Tensor
    samples: Tensor
    """Sums over the recent samples, in which older ones count for less and less."""
    strength: Tensor
    """It falls from 1 to 0 as the search goes on."""

    def __init__(self, normalizer: Normalizer, weight: float) -> None:
        super().__init__()
        self._weight, self.visits = weight, VisitCounts(normalizer)
        self.register_buffer("usual_reward", torch.ones(()))
        self.register_buffer("strength", torch.ones(()))
        for name in ("finds", "novelty", "samples"):
            self.register_buffer(name, torch.zeros(()))
        self._search = _Search()

    def marked(self, batch: Batch, env_steps: int, updates: int, cooldown: float) -> Batch:
        """Returns the batch, or while the search lasts, a copy with `is_searching` set.

        A captured update follows the object that it is given, so it is captured once for each."""
        search = self._search
        if search.is_over or not env_steps:
            return batch
        is_first = search.batch is None  # A restored trainer must go on as the saved one would.
        if not updates % _REVIEW_EVERY or (is_first and self.usual_reward > 0):
            self._review(batch, env_steps, min(cooldown, 2 - 2 * updates / _MOST_UPDATES))
        elif is_first:
            search.is_over = not self.strength
        if search.batch is not batch:
            search.batch, search.marked = batch, replace(batch, is_searching=True)
        return batch if search.is_over else search.marked

    @torch.no_grad()
    def with_bonus(self, raw: Batch, batch: Batch, normalizer: Normalizer) -> Batch:
        """Adds the bonus to `batch`, which is `raw` with its rewards normalised."""
        count, lookahead = batch.rewards.shape
        places = torch.arange(lookahead, device=batch.steps.device)
        reached = newest_at(batch, (places + 1).minimum(batch.steps[:, None]))
        novelty = self.visits(normalizer(reached)).view(count, lookahead)
        self._remember(self._finds_in(raw), novelty[:, 0].sum(), count)
        # The bonus has a mean of zero. Otherwise it would teach the agent never to end an episode.
        excess = novelty * (self.samples / self.novelty) - 1
        bonus = excess * normalizer.at_resolution(self.strength * self._weight)
        # If costs are all that was paid so far, normalisation makes even tiny ones large enough
        # to forbid the search. So they start in the environment's units, if those are smaller.
        damping = normalizer.in_reward_units(torch.ones_like(self.strength)).clamp_max(1)
        damping = (damping.log() * self.strength).exp()
        rewards = torch.where(batch.rewards < 0, batch.rewards * damping, batch.rewards) + bonus
        return replace(batch, rewards=torch.where(places < batch.steps[:, None], rewards, 0.0))

    def _review(self, batch: Batch, env_steps: int, patience: float) -> None:
        if self.usual_reward > 0:
            self.usual_reward.copy_(batch.rewards[:, 0].quantile(0.75).clamp_max(0))
            share = float(self._finds_in(batch)) / len(batch.steps)
        else:
            share = float(self.finds / self.samples.clamp_min(1))
        found = max(share / _ENOUGH_SHARE, share * env_steps / _ENOUGH_FINDS)
        strength = max(patience, 0) * max(1 - found, 0) if self.strength else 0
        self.strength.fill_(strength)
        self._search.is_over = not strength

    def _finds_in(self, batch: Batch) -> Tensor:
        has_ended = batch.terminated & (batch.steps == 1)
        is_find = (batch.rewards[:, 0] > self.usual_reward) | (has_ended & (self.usual_reward < 0))
        return is_find.float().sum()

    def _remember(self, finds: Tensor, novelty: Tensor, samples: int) -> None:
        for total, new in (self.finds, finds), (self.novelty, novelty), (self.samples, samples):
            total.mul_(1 - _FORGETTING).add_(new)


class _Search:
    """Python state, which is kept apart because setting a module's attribute is slow."""

    is_over = False
    batch: Batch | None = None
    marked: Batch
