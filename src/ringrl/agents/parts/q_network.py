"""The value agents' network, which estimates each action's return and owns its regression."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ringrl.agents.losses import dueling, huber_loss, only_allowed
from ringrl.agents.parts.action_parts import ActionParts
from ringrl.agents.parts.backbone import Backbone
from ringrl.agents.parts.boards import make_place_head
from ringrl.agents.parts.encoders import describe
from ringrl.agents.parts.mean_head import MeanHead
from ringrl.agents.parts.settings import AgentSettings
from ringrl.core.algorithm import Loss
from ringrl.core.batch import Observations, Transitions
from ringrl.core.errors import RefusedError
from ringrl.core.specs import EnvSpec


class ReturnDistribution(nn.Module, ABC):
    """The meaning of the `size` outputs that a Q-network has for each action, and their loss."""

    size: int
    are_logits = False
    """Logits have no units, and their loss is a sample's priority in place of its TD error."""

    def mean(self, outputs: Tensor) -> Tensor:
        """[..., size] -> [...]"""
        return outputs.mean(-1)

    @abstractmethod
    def loss(self, taken: Tensor, rewards: Tensor, discounts: Tensor, following: Tensor) -> Tensor:
        """Fits the taken actions' outputs [B, size] to a backup of the next actions'. -> [B]"""


class _HuberValue(ReturnDistribution):
    """One value for each action, with the loss of Mnih et al. 2015."""

    size = 1

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1)

    def loss(self, taken: Tensor, rewards: Tensor, discounts: Tensor, following: Tensor) -> Tensor:
        return huber_loss(taken[:, 0], rewards + discounts * following[:, 0])


@dataclass(frozen=True)
class Estimates:
    """A Q-network's estimates in normalised rewards, as [B, actions, ...] or, after `of`, [B, ...].

    Advantage learning has widened the gaps between these values."""

    q: Tensor
    outputs: Tensor
    """The distribution's quantiles or logits. Without a distribution, this repeats `q`."""
    precisions: Tensor
    """The mean head's second output. Without a mean head, this repeats `q`."""
    parts: ActionParts

    def best(self, masks: Tensor | None) -> Tensor:
        return self.parts.best(self.q, masks)

    def of(self, actions: Tensor) -> "Estimates":
        q, outputs = self.value_of(actions), self.parts.taken(self.outputs, actions)
        precisions = self.parts.taken(self.precisions[..., None], actions).squeeze(1)
        return Estimates(q, outputs, precisions, self.parts)

    def value_of(self, actions: Tensor) -> Tensor:
        return self.parts.taken(self.q[..., None], actions).squeeze(1)

    @torch.no_grad()
    def gaps(self, actions: Tensor, masks: Tensor | None) -> Tensor:
        """How far each action's value is behind the best allowed action's. -> [B]"""
        return self.value_of(self.best(masks)) - self.value_of(actions)


class AdvantageLearning(nn.Module):
    """The amount that Bellemare et al. 2016 subtract from an action's target, given its gap.

    The best action keeps its value and gets a wider lead, so errors less often change the order.
    A gap counts only up to a typical reward, beyond which errors cannot change the order anyway.
    """

    def __init__(self, strength: float) -> None:
        super().__init__()
        self.strength = strength

    def forward(self, gaps: Tensor, typical_reward: Tensor | None = None) -> Tensor | float:
        if not self.strength:
            return 0.0
        counted = gaps.clamp(max=1.0) if typical_reward is None else gaps.minimum(typical_reward)
        return self.strength * counted


class QNetwork(Backbone):
    """Calling it gives each action's expected return [B, actions], in the environment's units.

    If actions have too many combinations, it has a value for each option of each choice, and an
    action's value is the mean over its choices.
    """

    def __init__(
        self,
        agent: AgentSettings,
        env: EnvSpec,
        dtype: torch.dtype = torch.float32,
        distribution: ReturnDistribution | None = None,
        *,
        dueling: bool = False,
        noisy: bool = False,
        advantage_learning: float = 0.0,
    ) -> None:
        env.require_discrete()
        super().__init__(agent, env, dtype, hidden=agent.hidden, noisy=noisy)
        self.parts = ActionParts(env)
        self.advantage_learning = AdvantageLearning(advantage_learning)
        self.mean_head = MeanHead() if agent.mean_head else None
        self.distribution = distribution or (None if agent.mean_head else _HuberValue())
        self._is_dueling, self._has_masks = dueling, env.has_action_masks
        self._has_been_watched = False
        self._size = self.distribution.size if self.distribution else 0
        self._shape = env.action_coding.options + dueling, self._size + 2 * agent.mean_head
        self.place_head = (
            None if self.memory else make_place_head(self.encoder, env, self._shape[1])
        )
        width = self.place_head.whole if self.place_head else self.width
        self.head = agent.make_head(width, self._shape[0] * self._shape[1])

    # What a policy and its user see

    def from_features(self, features: Tensor) -> Tensor:
        """If actions are masked, the gaps stay widened here, and `allowed_returns` narrows them."""
        q = self.normalizer.in_reward_units(self._estimate(features).q)
        return q if self._has_masks else self.narrowed(q, None, self.normalizer.in_reward_units)

    def allowed_returns(self, q: Tensor, masks: Tensor | None) -> Tensor:
        """Turns the network's result into expected returns, with -inf for forbidden actions."""
        if self._has_masks:
            q = self.narrowed(q, masks, self.normalizer.in_reward_units)
        return only_allowed(q, masks)

    def outputs(self, observations: Observations) -> Tensor:
        """Each action's quantiles or logits. -> [B, actions, N]"""
        outputs = self.estimate(observations).outputs
        are_logits = self.distribution and self.distribution.are_logits
        return outputs if are_logits else self.normalizer.in_reward_units(outputs)

    @property
    def support(self) -> Tensor:
        """The atoms of a categorical distribution."""
        return self.normalizer.in_reward_units(self.get_buffer("distribution.support"))

    @property
    def description(self) -> str:
        return describe(self.encoder, *filter(None, [self.memory]))

    # What a loss uses

    def estimate(self, observations: Observations) -> Estimates:
        return self._estimate(self.features(observations))

    def regress(
        self, taken: Estimates, step: Transitions, following: Estimates, widening: Tensor | float
    ) -> Loss:
        """Fits the taken actions' estimates to `rewards - widening + discounts * following`."""
        lowered = step.rewards - widening
        targets = lowered + step.discounts * following.q
        errors, terms = taken.q - targets, []
        if self.mean_head:
            resolution = self.normalizer.resolution()
            terms += [self.mean_head.loss(taken.q, targets, taken.precisions, resolution)]
        if distribution := self.distribution:
            # Only the values that the policy acts on need wider gaps.
            rewards = step.rewards if self.mean_head else lowered
            terms += [distribution.loss(taken.outputs, rewards, step.discounts, following.outputs)]
            errors = terms[0] if distribution.are_logits and not self.mean_head else errors
        return Loss(sum(terms[1:], terms[0]), errors, {"mean_target": targets})

    def narrowed(
        self, q: Tensor, masks: Tensor | None, in_units: Callable[[Tensor], Tensor] = lambda x: x
    ) -> Tensor:
        """Adds back what advantage learning subtracted, which keeps the actions' order."""
        if not self.advantage_learning.strength:
            return q
        fixed, choices = q.detach(), len(self.parts.coding.choices)
        gaps = self.parts.best_scores(fixed, masks) - fixed
        returns: Tensor = q + self.advantage_learning(gaps, in_units(torch.full_like(q, choices)))
        return returns

    def _estimate(self, features: Tensor) -> Estimates:
        whole = features[:, : self.place_head.whole] if self.place_head else features
        outputs: Tensor = self.head(whole).unflatten(1, self._shape)
        outputs = dueling(outputs) if self._is_dueling else outputs
        if self.place_head:
            outputs = outputs + self.place_head(features)
        if self.mean_head is None:
            assert self.distribution is not None
            return Estimates(q := self.distribution.mean(outputs), outputs, q, self.parts)
        q = self.mean_head(outputs[..., -2], self.normalizer.resolution())
        of_distribution = outputs[..., : self._size] if self._size else q[..., None]
        return Estimates(q, of_distribution, outputs[..., -1], self.parts)

    @contextlib.contextmanager
    def requiring_trained_values(self) -> Iterator[None]:
        """Watches the first update, and refuses it if it trains only the distribution while the
        policy also reads the mean head or undoes advantage learning."""
        if self._has_been_watched:
            yield
            return
        self._has_been_watched = True
        untrained = {"mean_head=false"} if self.mean_head else set()
        untrained |= {"advantage_learning=0"} if self.advantage_learning.strength else set()

        def on_values(_: nn.Module, __: Any, q: Tensor) -> None:
            if q.requires_grad:
                q.register_hook(lambda _: untrained.discard("mean_head=false"))  # type: ignore[no-untyped-call]

        with contextlib.ExitStack() as hooks:
            if self.mean_head:
                hooks.enter_context(self.mean_head.register_forward_hook(on_values))
            hooks.enter_context(
                self.advantage_learning.register_forward_hook(
                    lambda *_: untrained.discard("advantage_learning=0")
                )
            )
            yield
        if untrained:
            raise RefusedError(
                "The loss does not train online(observations), which are the values that the "
                "policy acts on. Add a term for them, or act on the distribution's plain mean with "
                + " ".join(f"--set {each}" for each in sorted(untrained))
                + "."
            )


class QValues:
    """A Q-network as a loss gets it. It works in normalised rewards, and knows the batch's masks.

    Calling it gives expected returns, so a loss that fits them to plain targets also trains the
    network's advantage learning and mean head. Any other attribute is the network's.
    """

    def __init__(self, network: QNetwork, step: Transitions) -> None:
        self._network, self._step = network, step

    def __call__(self, observations: Observations) -> Tensor:
        step, q = self._step, self._network.estimate(observations).q
        if step.action_masks is None or observations is step.observations:
            return self._network.narrowed(q, step.action_masks)
        if observations is step.next_observations:
            return self._network.narrowed(q, step.next_action_masks)
        # Without their masks, only the best allowed action's value is an expected return.
        return q

    def outputs(self, observations: Observations) -> Tensor:
        return self._network.estimate(observations).outputs

    @property
    def support(self) -> Tensor:
        return self._network.get_buffer("distribution.support")

    def estimate(self, observations: Observations) -> Estimates:
        return self._network.estimate(observations)

    def regress(
        self, taken: Estimates, step: Transitions, following: Estimates, widening: Tensor | float
    ) -> Loss:
        return self._network.regress(taken, step, following, widening)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)
