"""Terms that keep an agent near an offline data set. Each is 0 unless its weight is set."""

from torch import Tensor

from ringrl.agents.losses import only_allowed
from ringrl.agents.parts.backbone import Backbone
from ringrl.agents.parts.behaviour import Behaviour
from ringrl.agents.parts.distributions import Hybrid, SquashedGaussian
from ringrl.agents.parts.q_network import Estimates, QNetwork
from ringrl.core.batch import Transitions
from ringrl.core.spaces import map_parts

_UNSEEN_MARGIN = 0.1
"""The value of an action that the data lacks is kept this far below the stored action's."""


def offline_value_penalty(
    online: QNetwork,
    behaviour: Behaviour | None,
    step: Transitions,
    *,
    conservative: float,
    unseen: float,
) -> Tensor | float:
    """A Q-network's penalty for each transition. It also trains the `behaviour` model."""
    if not (conservative or behaviour):
        return 0.0
    present = online.estimate(step.observations)
    penalty = conservative * _conservative_loss(present, step) if conservative else 0.0
    if behaviour is None:
        return penalty
    seen = behaviour(online.normalizer(step.observations))
    ceiling = present.value_of(step.actions).detach()[:, None] - _UNSEEN_MARGIN
    excess = ((present.q - ceiling).relu() * seen.unseen_options()).mean(1)
    return penalty + seen.loss(step.actions) + unseen * excess  # type: ignore[no-any-return]


def offline_policy_penalty(
    actor: Backbone,
    behaviour: Behaviour | None,
    step: Transitions,
    distribution: SquashedGaussian | Hybrid,
    q: Tensor,
    *,
    cloning: float,
    unseen: float,
) -> Tensor | float:
    """A policy's penalty for each of the first transitions, whose values are `q`. It also trains
    the `behaviour` model. The weights scale with the values, as in TD3+BC (Fujimoto and Gu 2021).
    """
    if not (cloning or behaviour):
        return 0.0
    scale, actions = q.detach().abs().mean(), step.actions[: len(q)]
    penalty = cloning * scale * distribution.cloning_loss(actions) if cloning else 0.0
    if behaviour is None:
        return penalty
    seen = behaviour(actor.normalizer(map_parts(lambda part: part[: len(q)], step.observations)))
    return penalty + unseen * scale * distribution.unseen_loss(seen) + seen.loss(actions)  # type: ignore[no-any-return]


def _conservative_loss(present: Estimates, step: Transitions) -> Tensor:
    """CQL's term: Kumar et al. 2020, equation 4. -> [B]"""
    q, parts, masks = present.q, present.parts, step.action_masks
    is_whole = parts.coding.is_one_choice
    options = only_allowed(q, masks)[:, None] if is_whole else parts.by_choice(q, masks)
    return options.logsumexp(2).mean(1) - present.value_of(step.actions)
