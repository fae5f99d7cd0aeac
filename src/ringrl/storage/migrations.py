"""What runs did before a setting existed.

A run that did not store a setting takes it from here and never from its default, which is free to
change. Every new setting needs an entry.
"""

from collections.abc import Mapping
from typing import Any

_ANY_AGENT = {
    "weight_decay": 0.0,
    "normalize_observations": False,
    "normalize_rewards": False,
    "small_cnn": False,
    "subtract_background": False,
    "global_pool": False,
    "shift": 0,
    "recurrent": "none",
    "recurrent_size": 64,
    "sequence_length": 16,
    "burn_in": 8,
    "her": "none",
    "her_goals": 4,
    "her_horizon": 50,
    "demonstration_share": 0.5,
    "recency": 1,
    "recent_share": 1.0,
    "bf16_products": False,
    "cut_returns": False,
    "regret_tolerance": 0.1,
    "clip_observations": True,
    "unseen_penalty": 0.0,
    "mean_head": False,
}
_VALUE_AGENT = _ANY_AGENT | {"epsilon": "auto", "tau": 1.0, "conservative": 0.0}
_VALUE_AGENT |= {"advantage_learning": 0.0, "longest_hold": 1}
ADDED_SETTINGS: dict[str, dict[str, Any]] = {
    "dqn": _VALUE_AGENT | {"graph": "auto", "noisy": False},
    "qrdqn": _VALUE_AGENT,
    "rainbow": _VALUE_AGENT,
    "muzero": _ANY_AGENT
    | {"tau": 1.0, "latent_map": True, "greedy_values": False}
    | {"epsilon": 0.0, "entropy": 0.0, "noise_repeat": 0.0},
    "sac": _ANY_AGENT
    | {"target_every": 1, "batch_norm": False, "unit_weights": False}
    | {"atoms": 0, "policy_share": 1.0, "choice_entropy": 0.2, "cloning": 0.0}
    | {"damp_spikes": False, "noise_repeat": 0.0, "policy_batch_norm": True},
}
_ATARI = {"atari.eval_epsilon": 0.0, "atari.terminal_on_life_loss": False}

# A subclass's run names only the user's class. Its settings show which agent that extends.
_SIGNATURES = {
    "dqn": {"dueling", "epsilon_final", "importance_exponent", "publish_every", "layer_norm"},
    "muzero": {"simulations", "dirichlet_share", "consistency_weight", "importance_exponent"},
    "sac": {"learn_temperature", "entropy_per_action", "importance_exponent", "publish_every"},
}


def with_added_settings(algo: str, stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's stored settings, with those that did not exist when it was made."""
    extended = (name for name, keys in _SIGNATURES.items() if keys <= stored.keys())
    added = ADDED_SETTINGS.get(algo) or ADDED_SETTINGS.get(next(extended, ""), {})
    return added | (_ATARI if "atari.size" in stored else {}) | dict(stored)
