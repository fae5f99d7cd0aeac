"""Every default of the built-in agents, as one table of data.

An agent's settings are the values of its rows that apply to the task, with later rows overriding
earlier ones, and with the user's own values on top. Nothing else decides a setting, except that
`supervisor/plan/width.py` stretches those that count steps when an actor is wide.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType
from typing import Any

from ringrl.core.errors import unknown_name
from ringrl.core.specs import EnvSpec

LONG_RUN_UPDATES = 300_000
_KINDS = {
    "vectors": "The observation has no image and no grid",
    "grids": "The observation has a small image, such as a board, and no large one",
    "images": "The observation has an image",
    "categories": "The observation is only Discrete or MultiDiscrete",
    "measurements": "The observation has a Box in units of its own",
    "atari": "The environment is an Atari game",
    "games": "Two players take turns",
    "actions_in_parts": "Each part of an action is chosen separately",
    "body": "There are at least 10 observation and 3 continuous action dimensions",
    "many_joints": "There are at least 12 continuous action dimensions",
    "own_encoder": "The run has --encoder",
    "recurrent": "The agent has a recurrent core",
    "hindsight": "The agent uses hindsight replay",
    "dataset": "The run has --dataset",
    "demonstrations": "The run has --demonstrations",
    "prefill": "The run has --prefill",
    "real_time": "The run has --real-time",
    "interventions": "The environment overrode an action while the run was planned",
    "gains": "No reward was negative while the run was planned",
    "costs": "Some reward was negative while the run was planned, and none was positive",
    "long": f"The run's steps are enough for {LONG_RUN_UPDATES:,} updates",
    "paper": "The user asked for preset=paper",
}


class Preset:
    """One row of the table: values for settings and for the fields of `RunDefaults`.

    The row applies to a task that meets all of its conditions. A condition is a kind of task, or
    several that are joined by "|" for "or". A value may be a function of the `EnvSpec`.
    """

    def __init__(self, *conditions: str, **values: Any) -> None:
        self.conditions, self.values = [set(each.split("|")) for each in conditions], values
        for kind in set().union(*self.conditions) - _KINDS.keys():
            raise unknown_name("kind of task", kind, _KINDS)

    def applies_to(self, kinds: Collection[str]) -> bool:
        return all(condition.intersection(kinds) for condition in self.conditions)

    def __repr__(self) -> str:
        conditions = (repr("|".join(sorted(each))) for each in self.conditions)
        values = (f"{name}={value!r}" for name, value in self.values.items())
        return f"Preset({', '.join([*conditions, *values])})"


def kinds_of_environment(env: EnvSpec) -> set[str]:
    space, coding = env.observation, env.action_coding
    leaves = [leaf for _, leaf in space.leaves()]
    holds = {
        "images" if space.has_image else "grids" if space.has_grid else "vectors": True,
        "categories": space.is_tabular,
        "measurements": space.has_measurement,
        "atari": env.is_atari,
        "games": env.takes_turns,
        "actions_in_parts": bool(coding.choices) and not coding.is_one_choice,
        "body": sum(math.prod(leaf.shape) for leaf in leaves) >= 10 and coding.dimensions >= 3,
        "many_joints": coding.dimensions >= 12,
    }
    return {kind for kind in holds if holds[kind]}


def name_of_preset(rows: Iterable[Preset], kinds: Collection[str]) -> str:
    """Lists the kinds of task that decided any of the values."""
    applying = (row for row in rows if row.applies_to(kinds))
    decisive = {kind for row in applying for condition in row.conditions for kind in condition}
    return ", ".join(kind for kind in _KINDS if kind in decisive and kind in kinds) or "any task"


def look_up(rows: Iterable[Preset], kinds: Collection[str], env: EnvSpec) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for row in rows:
        if row.applies_to(kinds):
            values |= row.values
    return {name: value(env) if callable(value) else value for name, value in values.items()}


# fmt: off
_EVERY_AGENT = (
    Preset(
        lr=1e-3, adam_eps=1e-8, weight_decay=0.0, max_grad_norm=0.0, tau=1.0, target_every=100,
        gamma=0.99, n_step=1, cut_returns=True, regret_tolerance=0.1, mean_head=True,
        normalize_observations=False, clip_observations=False, damp_runaways=True,
        normalize_rewards=True, clip_rewards=False, curiosity=0.0,
        prioritized=False, priority_exponent=0.6, importance_exponent=1.0,
        recency=1, recent_share=1.0, demonstration_share=0.5, unseen_penalty=0.0,
        # Layer norm stops a few terminal penalties from lowering the values of nearby states.
        hidden=(128, 128), layer_norm=True,
        channels=16, small_cnn=True, subtract_background=False, global_pool=False, shift=0,
        board_layers=0,
        recurrent_size=64, sequence_length=16, burn_in=8, her_goals=4, her_horizon=50,
        bf16_products=False, publish_every=16,
    ),
    Preset("measurements", normalize_observations=True),
    Preset("atari", normalize_rewards=False, clip_rewards=True),
)

# These rows follow each agent's own, because they override what was tuned on plain tasks.
_EVERY_TASK = (
    # Each part explores separately, so few of a return's later actions would be the best ones.
    Preset("actions_in_parts", n_step=1),
    # Standardising each cell by itself would make one pattern look different in each place.
    Preset(
        "games", "grids", board_layers=3, channels=32, hidden=(64,), normalize_observations=False,
    ),
    # A user's encoder, which may be pretrained, expects the observations as they are.
    Preset("own_encoder", normalize_observations=False, shift=0, bf16_products=False),
    # Each step of a sequence would be shifted separately, which looks like motion.
    Preset("recurrent", shift=0, unseen_penalty=0.0),
    # A return's later actions aimed at another goal, and relabelled goals are never far away.
    Preset("hindsight", n_step=1, gamma=0.95),
    # Random hyperplanes tell images apart poorly. In the other cases something else explores, or
    # the bonus would be paid to one player at the other's expense.
    Preset(
        "images|recurrent|games|hindsight|dataset|demonstrations|real_time|interventions|paper",
        curiosity=0.0,
    ),
)

# Epsilon-greedy exploration for tables. One category says nothing about another, so each state
# needs its own visits.
_TABULAR_EXPLORATION = Preset(
    "categories", epsilon_final=0.1, epsilon_steps=20_000, longest_hold=64,
)

# Self-play must keep exploring, or it forgets how to answer the moves that it no longer makes.
_VALUE_GAMES = (
    Preset("games", gamma=0.97, epsilon_final=0.2, epsilon_steps=10_000, longest_hold=1),
    Preset(
        "games", "grids", lr="linear:2e-3:5e-4:500k,cooldown", target_every=50, n_step=1,
        double=False, prioritized=True,
    ),
)

_DQN = (
    Preset(
        double=True, dueling=True, noisy=False, advantage_learning=0.7, conservative=0.0,
        epsilon="auto", epsilon_final=0.02, epsilon_steps=10_000, longest_hold=1, n_step=3,
        optimizer="adam", curiosity=0.01, compress_rewards=False,
        atoms=0, v_min=-300.0, v_max=300.0, compress_values=True,
    ),
    Preset("vectors", lr="linear:1e-3:2e-4:100k,cooldown", target_every=25),
    # A recurrent core is followed by a dense layer of its own, so one before it is enough.
    Preset("vectors", "recurrent", hidden=(128,)),
    _TABULAR_EXPLORATION,
    Preset(
        "grids", lr="linear:1e-3:2e-4:1M,cooldown", target_every=50,
        hidden=(128,), global_pool=True,
        # Where a view hides part of the world, a greedy policy can go round in circles. Longer
        # returns and more random actions show it the way out.
        n_step=5, epsilon_final=0.1, epsilon_steps=100_000,
        batch_size=64, samples_per_insert=8, replay_capacity=200_000,
    ),
    Preset(
        "images", lr="linear:5e-4:1e-4:500k,cooldown", n_step=5, double=False, prioritized=True,
        epsilon_final=0.01, epsilon_steps=20_000, publish_every=32,
        hidden=(256,), global_pool=True, subtract_background=True,
    ),
    Preset(
        "images", "atari", lr="linear:5e-4:1e-4:150k", shift=4,
        # A convolutional network learns far sooner from a distribution than from a squared error,
        # whose noise would drown it.
        atoms=51, v_min=-10.0, v_max=100.0, mean_head=False,
        # Clipping would hide which prizes are worth most, and their full sizes are learnt slowly.
        compress_rewards=True, normalize_rewards=True, clip_rewards=False,
        # Both add a bias, in exchange for learning sooner.
        importance_exponent="linear:0.4:1:10M", cut_returns=False,
        # Decay keeps the weights small, so that late updates can still change the policy.
        weight_decay=0.1,
    ),
    Preset(
        "images", "atari", "long", lr="linear:5e-4:1e-4:500k,cooldown", replay_capacity=1_000_000,
    ),
    # A file's actions come from another policy.
    Preset("dataset|demonstrations|prefill", cut_returns=True),
    *_VALUE_GAMES,
    Preset("dataset", advantage_learning=0.0, unseen_penalty=1.0),
)

_QRDQN = (*_DQN, Preset(atoms=0, quantiles=32, kappa=1.0))

_RAINBOW = (
    *_DQN,
    Preset(
        double=True, noisy=True, prioritized=True, priority_exponent=0.5,
        epsilon_final=0.0, epsilon_steps=0, atoms=51,
    ),
    _TABULAR_EXPLORATION,  # Noisy layers alone would leave many states of a table unvisited.
    # Noise opens a gap between two equal actions. Advantage learning subtracts that gap in every
    # step, and a table's long horizon adds it up to values that are too low.
    Preset("categories", advantage_learning=0.0),
    *_VALUE_GAMES,
)

_SAC = (
    Preset(
        lr="linear:1e-3:3e-4:100k,cooldown", tau=0.03, target_every=1, bf16_products=True,
        # Sampling favours recent transitions. Half of each batch stays uniform, because few recent
        # transitions show the start of a long episode.
        recency=4, recent_share=0.5,
        atoms=64, unit_weights=True, batch_norm=False, policy_batch_norm=False, features=64,
        temperature=0.2, learn_temperature=True, entropy_per_action=-0.5, choice_entropy=0.2,
        policy_share=0.5, noise_repeat=0.5, damp_spikes=True, cloning=0.0, curiosity=0.01,
        pessimistic=True,
        # With too few random steps, a body may learn to move on its back and never recover.
        random_steps=lambda env: 1_000 * min(max(env.action_coding.dimensions, 1), 5),
        learning_starts=1_000,
    ),
    Preset("vectors|grids", samples_per_insert=128, replay_capacity=1_000_000, few_envs=True),
    # The lesser critic is lowest where data is scarce, which keeps a policy from trying a swing or
    # a turn that it has rarely made. Longer returns help where one step changes little. With
    # costs, an untried action already looks too good.
    Preset("vectors|images", "gains", pessimistic=False, n_step=3, regret_tolerance=1.0),
    # A body can fall, and needs that caution. Batch norm learns a gait much sooner than layer norm,
    # but its noise costs the precision that small control tasks need.
    Preset(
        "vectors|grids", "body", batch_norm=True, layer_norm=False,
        pessimistic=True, n_step=1, regret_tolerance=0.1,
    ),
    # One step says little about each of many joints, and narrow networks often fail to balance
    # them. Such a body is also still learning to stand when a short run's cooldown would begin.
    # It finds its balance sooner with more entropy, and with uncut returns.
    Preset(
        "vectors|grids", "many_joints", hidden=(256, 256), n_step=3, regret_tolerance=1.0,
        lr="linear:1e-3:3e-4:100k", cut_returns=False, entropy_per_action=0.0,
    ),
    Preset("vectors|grids", "body", "long", hidden=(256, 256), lr="linear:1e-3:3e-4:100k,cooldown"),
    # A task with only costs asks for precision near a goal, however many joints there are.
    Preset(
        "vectors|grids", "costs", batch_norm=False, layer_norm=True, entropy_per_action=-0.5,
        n_step=1, regret_tolerance=0.1, cut_returns=True, lr="linear:1e-3:3e-4:100k,cooldown",
    ),
    Preset(
        "images", hidden=(256, 256), unit_weights=False, recency=1, random_steps=1_000,
        bf16_products=False, shift=4, subtract_background=True,
        batch_size=64, samples_per_insert=64, steps=1_000_000,
    ),
    # Cutting returns would double the passes through the encoder, and running is learnt later.
    Preset("images", "gains", cut_returns=False),
    # The settings above were tuned for plain control. Other tasks get plain critics. Their data may
    # be far from the policy, so their returns have one step, and longer ones are cut.
    Preset(
        "recurrent|hindsight|dataset|demonstrations|real_time|interventions",
        atoms=0, unit_weights=False, batch_norm=False, layer_norm=True, tau=0.01, recency=1,
        random_steps=1_000, bf16_products=False, pessimistic=True,
        n_step=1, regret_tolerance=0.1, cut_returns=True, entropy_per_action=-0.5,
    ),
    Preset("vectors|grids", "recurrent", samples_per_insert=64, few_envs=False),
    # Repeated noise and damped spikes make reaching a goal less precise.
    Preset("hindsight", noise_repeat=0.0, damp_spikes=False, few_envs=False),
    # Demonstrations come last in a batch, so the policy must learn from all of it.
    Preset("demonstrations", policy_share=1.0),
    # A file's rows are all equally old, and come from another policy.
    Preset("prefill", recency=1, cut_returns=True),
    # A robot is moved only by its policy, and a person does the exploring. Success usually pays
    # once and ends the episode, so a larger entropy bonus would teach the policy to put it off.
    Preset("real_time|interventions", random_steps=0, temperature=0.01, policy_share=1.0),
    Preset("dataset", unseen_penalty=1.0),
)

_PPO = (
    Preset(
        lr="linear:1e-3:2e-4:1M,cooldown", gamma=0.995,
        # Clipping the gradient would discount the batches that hold a rare, large reward.
        max_grad_norm=0.0,
        # Nothing is learnt about the state in which a time limit ends an episode. Without layer
        # norm, its value can be far above all others, and then raises its own target for ever.
        hidden=(64, 64), layer_norm=True, features=256,
        clip_range=0.2, gae_lambda=0.95, value_weight=0.5, bound_weight=1.0, initial_std=0.6,
        entropy_weight=0.01,
        # Values are learnt in their own units, so the rewards' scale does not matter.
        normalize_returns=True, normalize_rewards=False, mean_head=False, cut_returns=False,
        # A stored recurrent state is as fresh as the rollout, so it needs no burn-in.
        burn_in=0,
        # Clipping follows the sign of a rollout's gradient more than its size, which discounts
        # rare, large rewards. That shifts a continuous action, and a longer rollout shifts it less.
        minibatches=lambda env: 32 if env.is_continuous else 8,
        batch_size=256, samples_per_insert=8, learning_starts=0,
        steps=2_000_000, eval_every=20_000, publish_every=64,
    ),
    Preset(
        "body", hidden=(128, 128), gamma=0.99, entropy_weight=0.002, minibatches=8,
        steps=5_000_000, eval_every=200_000,
    ),
    # One category says nothing about another, so each state needs its own visits.
    Preset("categories", entropy_weight=0.1, gamma=0.99),
    Preset(
        "grids|images", gamma=0.99, samples_per_insert=4, steps=10_000_000, eval_every=200_000,
    ),
    Preset(
        "grids", lr="linear:1.5e-3:3e-4:2M,cooldown", gae_lambda=0.8,
        global_pool=True, bf16_products=True,
    ),
    Preset("images", lr="linear:5e-4:1e-4:5M,cooldown"),
)

_MUZERO = (
    Preset(
        n_step=2, unroll=2, value_weight=10.0, fresh_values=True, greedy_values=True,
        reanalyse=0.0, consistency_weight=0.0, projection=64, shift=4,
        # Clipping the gradient would discount the batches that hold a rare, large reward.
        max_grad_norm=0.0,
        hidden=(64, 64), channels=64, latent_map=True, blocks=1, support=30,
        action_layers=False, advantage_learning=0.0,
        search="gumbel", simulations=8, considered=16, entropy=0.05, temperature=0.25,
        dirichlet_alpha=0.3, dirichlet_share=0.25, epsilon=0.0, noise_repeat=0.0, random_steps=0,
    ),
    Preset(
        "vectors", lr="linear:1e-3:2e-4:100k,cooldown", target_every=25, epsilon="linear:1:0.02:5k",
    ),
    Preset(
        "categories", epsilon="linear:1:0.1:20k", noise_repeat=0.9,
        # A table's values are exact one step ahead. A deeper search averages in poor actions, and
        # cannot see which of a step's random outcomes occurred.
        simulations=lambda env: min(env.action_count, 16), n_step=1, unroll=1,
        # The values alone then choose, and must resolve small gaps that differ from state to state.
        # Each action's own layer is computed for every action, so many actions would be slow.
        action_layers=lambda env: env.action_count <= 8, advantage_learning=0.7,
        value_weight=1000.0, entropy=0.005, hidden=(128,),
    ),
    Preset(
        "grids|images", prioritized=True, temperature=1.0,
        latent_map=False, channels=16, hidden=(128,), global_pool=True,
    ),
    Preset(
        "grids", lr="linear:1e-3:2e-4:200k,cooldown", target_every=250, reanalyse=0.25,
        epsilon="linear:1:0:40k", noise_repeat=0.9,
        batch_size=64, samples_per_insert=32, replay_capacity=200_000,
    ),
    Preset(
        "images", lr="5e-4,cooldown", consistency_weight=2.0, projection=128, learning_starts=2_000,
    ),
    # Imagining every move of a game costs too much, so targets come from the stored searches. A
    # small replay keeps those fresh.
    Preset(
        "games", lr="linear:2e-3:5e-4:500k,cooldown", gamma=0.97, prioritized=True, support=2,
        simulations=16, noise_repeat=0.0, fresh_values=False, reanalyse=0.0, n_step=6,
        unroll=2, value_weight=10.0, entropy=0.05, action_layers=False, advantage_learning=0.0,
        replay_capacity=30_000,
    ),
    Preset("games", "vectors", hidden=(128, 128), epsilon="linear:1:0.3:10k"),
    Preset("games", "grids", latent_map=True, epsilon="linear:1:0.1:5k", samples_per_insert=8),
)

# The papers' set-ups have none of ringrl's additions.
_NO_ADDITIONS = Preset(
    "paper", gamma=0.99, n_step=1, cut_returns=False, mean_head=False, layer_norm=False,
    normalize_observations=False, normalize_rewards=False, prioritized=False, recency=1,
    subtract_background=False, global_pool=False, shift=0, unseen_penalty=0.0, bf16_products=False,
    weight_decay=0.0, replay_capacity=1_000_000,
)

# Mnih et al. 2015, with the values of DeepMind's dqn_zoo. Epsilon falls for 1,000,000 steps after
# learning starts, and the target network is copied every 10,000 steps.
_DQN_PAPER = Preset(
    "paper", double=False, dueling=False, advantage_learning=0.0, channels=32, hidden=(512,),
    atoms=0, compress_rewards=False, clip_rewards=lambda env: env.is_atari,
    optimizer="rmsprop", lr=2.5e-4, target_every=2_500,
    epsilon_final=0.1, epsilon_steps=1_050_000, longest_hold=1,
    batch_size=32, samples_per_insert=8, learning_starts=50_000,
)

# Dabney et al. 2018, also with the values of dqn_zoo.
_QRDQN_PAPER = Preset(
    "paper", quantiles=201, optimizer="adam", lr=5e-5, adam_eps=0.01 / 32, max_grad_norm=10.0,
    epsilon_final=0.01,
)

# Haarnoja et al. 2018, with the first temperature of Stable-Baselines3.
_SAC_PAPER = Preset(
    "paper", hidden=(256, 256), atoms=0, unit_weights=False, batch_norm=False, lr=3e-4, tau=0.005,
    temperature=1.0, entropy_per_action=-1.0, policy_share=1.0, noise_repeat=0.0, pessimistic=True,
    batch_size=256, samples_per_insert=256,
)

PRESETS: Mapping[str, tuple[Preset, ...]] = MappingProxyType({
    "agent": (*_EVERY_AGENT, *_EVERY_TASK),
    "dqn": (*_EVERY_AGENT, *_DQN, *_EVERY_TASK, _NO_ADDITIONS, _DQN_PAPER),
    "qrdqn": (*_EVERY_AGENT, *_QRDQN, *_EVERY_TASK, _NO_ADDITIONS, _DQN_PAPER, _QRDQN_PAPER),
    "rainbow": (*_EVERY_AGENT, *_RAINBOW, *_EVERY_TASK),
    "sac": (*_EVERY_AGENT, *_SAC, *_EVERY_TASK, _NO_ADDITIONS, _SAC_PAPER),
    "ppo": (*_EVERY_AGENT, *_PPO, *_EVERY_TASK),
    "muzero": (*_EVERY_AGENT, *_MUZERO, *_EVERY_TASK),
})
# fmt: on
