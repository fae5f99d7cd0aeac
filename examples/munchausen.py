"""Munchausen DQN (Vieillard et al. 2020): DQN with another loss, and nothing else changed.

ringrl train --algo examples/munchausen.py:Munchausen --set alpha=0.9
"""

from dataclasses import dataclass

import torch

import ringrl


@dataclass(frozen=True, kw_only=True)
class Munchausen(ringrl.DQN):
    alpha: float = 0.9
    temperature: float = 0.03
    # The paper's bonus belongs to one step, is in raw rewards, and widens action gaps by itself.
    n_step: int = 1
    normalize_rewards: bool = False
    advantage_learning: float = 0.0

    def loss(self, online, target, step):
        def logits(observations, masks):
            q = target(observations)
            return (q if masks is None else q.masked_fill(~masks, -1e9)) / self.temperature

        taken = step.actions[:, None]
        with torch.no_grad():
            log_policy = logits(step.observations, step.action_masks).log_softmax(1)
            bonus = (self.temperature * log_policy.gather(1, taken)[:, 0]).clamp(-1, 0)
            after = logits(step.next_observations, step.next_action_masks).logsumexp(1)
            targets = step.rewards + self.alpha * bonus + step.discounts * self.temperature * after
        q = online(step.observations).gather(1, taken)[:, 0]
        return torch.nn.functional.huber_loss(q, targets, reduction="none")
