"""The critics' view of the observation parts that `critic_only` hides from the policy.

This is the asymmetric actor-critic of Pinto et al. 2018. The acting network is built without those
parts, so no action can depend on them. Their normalizer and encoder belong to the trainer.
"""

from dataclasses import replace
from typing import Any

import torch

from ringrl.agents.parts.backbone import Backbone
from ringrl.agents.parts.settings import AgentSettings
from ringrl.core.specs import EnvSpec


def make_privileged(
    agent: AgentSettings, env: EnvSpec, dtype: torch.dtype = torch.float32, **backbone: Any
) -> Backbone | None:
    """Builds a backbone with no head for the hidden parts, if there are any. Keywords go to
    `Backbone`."""
    if not agent.critic_only:
        return None
    space = env.observation
    hidden = replace(space, parts={key: space.parts[key] for key in agent.critic_only})
    # A user's encoder is the policy's. It turns normalisation off only for its own inputs.
    normalizes = agent.normalize_observations or bool(agent.encoder)
    plain = replace(
        agent,
        critic_only=(),
        encoder="",
        recurrent="none",
        normalize_observations=normalizes and hidden.has_measurement,
    )
    privileged = Backbone(plain, replace(env, observation=hidden), dtype, **backbone)
    privileged.normalizer.reward_scale = None  # The acting network scales the rewards.
    return privileged
