"""Tree search through a learnt model. Each simulation calls the model once for the whole batch.

The trees are on the host. So with a model on a GPU, the root and each simulation wait for it once.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ringrl.agents.muzero import tree
from ringrl.agents.muzero.tree import DISCOUNT, PRIOR, REWARD, VALUE, VALUE_SUM, VISITS
from ringrl.parts import Array, Observations, RepeatedNoise, diverged, download, upload


class Inferred(NamedTuple):
    """A model's predictions for B states."""

    latents: Tensor
    rewards: Tensor
    """The rewards of the steps that led to these states."""
    priors: Tensor
    values: Tensor
    signs: Tensor | None = None
    """In a two-player game, -1 where the step that led here passed the turn, 0 where it ended the
    game, and otherwise 1."""


class Searchable(Protocol):
    def look(self, observations: Observations) -> Inferred: ...
    def imagine(self, latents: Tensor, actions: Tensor) -> Inferred: ...


class Found(NamedTuple):
    actions: Array
    policies: Array
    """[B, A]: the target for the model's priors."""
    values: Array


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    simulations: int
    gamma: float
    is_gumbel: bool = False
    considered: int = 16
    dirichlet_alpha: float = 0.3
    dirichlet_share: float = 0.25
    temperature: float = 1.0
    entropy: float = 0.0
    noise_repeat: float = 0.0


@functools.cache
def halving_schedule(considered: int, simulations: int) -> tuple[int, ...]:
    """Sequential halving. For each simulation, it gives the visit count that the root action must
    already have."""
    phases = max(math.ceil(math.log2(considered)), 1)
    schedule: list[int] = []
    visits = 0
    while len(schedule) < simulations:
        for _ in range(max(simulations // (phases * considered), 1)):
            schedule += [visits] * considered
            visits += 1
        considered = max(considered // 2, min(considered, 2))
    return tuple(schedule[:simulations])


class Trees:
    def __init__(
        self, settings: SearchSettings, priors: Array, values: Array, noise: Array
    ) -> None:
        count, actions = priors.shape
        self._settings, self._noise = settings, noise
        self.edges = np.zeros((count, settings.simulations + 1, tree.EDGE_FIELDS, actions))
        self._nodes = np.zeros((count, settings.simulations + 1, tree.NODE_FIELDS))
        self.edges[:, 0, PRIOR], self._nodes[:, 0, VALUE] = priors, values
        self._bounds = self._nodes[:, 0, [VALUE, VALUE]].copy()
        considered = np.count_nonzero(priors, 1).clip(max=settings.considered).tolist()
        schedules = [
            halving_schedule(n, settings.simulations) for n in considered if settings.is_gumbel
        ]
        self._schedules = np.array(schedules, np.int64).reshape(-1, settings.simulations)
        self._discounts = np.full(count, float(settings.gamma))
        self._chosen = np.zeros((2, count), np.int64)
        self.parents, self.actions = map(torch.from_numpy, self._chosen)
        """The parent and the action of each tree's next node."""

    def descend(self, new: int) -> None:
        (parents, actions), arrays = self._chosen, (self.edges, self._nodes, self._bounds)
        entropy = self._settings.entropy
        tree.descend(*arrays, new, entropy, self._noise, self._schedules, parents, actions)

    def back_up(self, new: int, inferred: Inferred) -> None:
        rewards, priors, values, *signs = download([x for x in inferred[1:] if x is not None])
        arrays = self.edges, self._nodes, self._bounds
        discounts = self._discounts * signs[0] if signs else self._discounts
        tree.back_up(*arrays, new, discounts, rewards, priors, values)

    def conclude(self, explores: bool) -> Found:
        settings, roots = self._settings, self.edges[:, 0]
        visits, own = roots[:, VISITS], self._nodes[:, 0, VALUE]
        returns = (visits * roots[:, REWARD] + roots[:, DISCOUNT] * roots[:, VALUE_SUM]).sum(1)
        values = (own + returns) / (1 + settings.simulations)
        if not np.isfinite(values).all():
            raise diverged("The model gave a value or a reward that is not finite")
        policies = visits / settings.simulations
        with np.errstate(divide="ignore"):
            if settings.is_gumbel:
                # Sequential halving visits poor actions too, so their mean is no state's value.
                for i, (edges, policy) in enumerate(zip(roots, policies, strict=True)):
                    values[i] = tree.improved_policy(edges, own[i], settings.entropy, policy)
                is_left = visits == visits.max(1, keepdims=True)
                scores = np.where(is_left, self._noise + np.log(policies.clip(1e-300)), -np.inf)
            elif not (explores and settings.temperature):
                scores = visits + roots[:, PRIOR] / 2  # The prior only breaks ties.
            else:
                scores = np.log(visits) / settings.temperature + self._noise
        return Found(scores.argmax(1), policies.astype(np.float32), values.astype(np.float32))


class Search:
    def __init__(self, settings: SearchSettings, trees: type[Trees] = Trees) -> None:
        self.settings, self._trees = settings, trees
        self._repeated = RepeatedNoise()

    @torch.no_grad()
    def run(
        self,
        model: Searchable,
        observations: Observations,
        masks: Tensor | None,
        rng: np.random.Generator | None,
    ) -> Found:
        """Searches from each observation. Without an `rng`, it does not explore."""
        inferred = model.look(observations)
        roots = [x for x in (inferred.priors, inferred.values, masks) if x is not None]
        priors, values, *allowed = download(roots)
        priors, noise = self._at_the_root(priors, allowed[0] if allowed else True, rng)
        trees = self._trees(self.settings, priors, values, noise)
        count, device = len(priors), inferred.latents.device
        latents = inferred.latents.new_empty(
            (self.settings.simulations + 1) * count, *inferred.latents.shape[1:]
        )
        for new, place in enumerate(latents.split(count)[:-1], start=1):  # type: ignore[no-untyped-call]
            place.copy_(inferred.latents)
            trees.descend(new)
            parents = latents.index_select(0, upload(trees.parents, device))
            inferred = model.imagine(parents, upload(trees.actions, device))
            trees.back_up(new, inferred)
        return trees.conclude(explores=rng is not None)

    def _at_the_root(
        self, priors: Array, allowed: Array | bool, rng: np.random.Generator | None
    ) -> tuple[Array, Array]:
        """The priors over the allowed actions, and the Gumbel noise with which one is drawn."""
        settings = self.settings

        def normalised(weights: Array) -> Array:
            weights = weights.clip(1e-30) * allowed
            return weights / weights.sum(1, keepdims=True)  # type: ignore[no-any-return]

        probabilities = normalised(priors.astype(float))
        if rng is None:
            return probabilities, np.zeros(priors.shape)
        if not settings.is_gumbel:
            dirichlet = normalised(rng.gamma(settings.dirichlet_alpha, size=probabilities.shape))
            probabilities += settings.dirichlet_share * (dirichlet - probabilities)
        # If no action looks better than another, repeated noise holds one for many steps.
        gumbel = rng.gumbel(size=probabilities.shape)
        return probabilities, self._repeated(gumbel, settings.noise_repeat, rng.random)
