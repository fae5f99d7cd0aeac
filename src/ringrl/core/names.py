"""Suggests the name that the user meant when a flag or a setting is unknown.

The name may be misspelt, or come from another library. It may also be an algorithm's setting that
was given as a flag, or the reverse.
"""

import difflib
import re
from collections.abc import Iterable

_OTHER_LIBRARIES = {
    # Flags.
    "algo": "algorithm algo_class run",
    "actors": "n_workers num_workers num_env_runners num_rollout_workers num_actors",
    "batch_size": "train_batch_size train_batch_size_per_learner minibatch_size",
    "checkpoint_every": "save_freq checkpoint_freq checkpoint_frequency",
    "device": "cuda num_gpus num_gpus_per_learner",
    "encoder": "policy policy_kwargs features_extractor_class custom_model",
    "dataset": "input_ offline_data",
    "env": "env_id environment env_name",
    "env_kwargs": "env_config",
    "envs_per_actor": "n_envs num_envs num_envs_per_env_runner num_envs_per_worker",
    "eval_episodes": "n_eval_episodes evaluation_duration",
    "eval_every": "eval_freq evaluation_interval",
    "frame_stack": "n_stack framestack",
    "init_from": "trained_agent",
    "learning_starts": "num_steps_sampled_before_learning_starts warmup_steps",
    "max_episode_steps": "horizon time_limit",
    "quiet": "verbose progress_bar log_level",
    "replay_capacity": "buffer_size capacity replay_buffer_size replay_buffer_config",
    "run_dir": "tensorboard_log log_dir logdir log_folder log_path storage_path save_path",
    "samples_per_insert": "train_freq train_frequency gradient_steps training_intensity "
    "replay_ratio epochs n_epochs num_epochs update_epochs num_sgd_iter",
    "steps": "total_timesteps n_timesteps timesteps timesteps_total total_steps num_steps "
    "max_steps",
    "stop_return": "reward_threshold stop_reward",
    "track": "wandb mlflow logger",
    "wrapper": "env_wrapper wrapper_class",
    # The built-in agents' settings.
    "adam_eps": "adam_epsilon",
    "atoms": "num_atoms n_atoms",
    "clip_range": "clip_coef clip_param clip_eps",
    "double": "double_q",
    "entropy_weight": "entropy_coeff",
    "epsilon": "eps exploration_rate exploration_initial_eps start_e",
    "epsilon_final": "exploration_final_eps final_epsilon end_e",
    "epsilon_steps": "exploration_fraction epsilon_timesteps",
    "gamma": "discount discount_factor",
    "her": "goal_selection_strategy",
    "her_goals": "n_sampled_goal",
    "hidden": "net_arch fcnet_hiddens hiddens hidden_sizes model_config",
    "importance_exponent": "prioritized_replay_beta",
    "lr": "learning_rate actor_lr critic_lr",
    "max_grad_norm": "grad_clip",
    "minibatches": "num_minibatches",
    "n_step": "n_steps",
    "normalize_observations": "norm_obs normalize observation_filter",
    "normalize_rewards": "norm_reward",
    "prioritized": "prioritized_replay",
    "priority_exponent": "prioritized_replay_alpha",
    "quantiles": "n_quantiles num_quantiles",
    "recurrent": "use_lstm",
    "recurrent_size": "lstm_hidden_size lstm_cell_size",
    "sequence_length": "max_seq_len replay_sequence_length",
    "target_every": "target_update_interval target_network_update_freq target_network_frequency",
    "temperature": "ent_coef initial_alpha",
    "entropy_per_action": "target_entropy",
    "value_weight": "vf_coef vf_loss_coeff",
}
"""Maps each ringrl name to its equivalents in Stable-Baselines3, RL Zoo, RLlib and CleanRL."""
_OURS = {theirs: ours for ours, names in _OTHER_LIBRARIES.items() for theirs in names.split()}

_CAUTIONS = {
    "checkpoint_every": "It is a duration.",
    "encoder": "It is an nn.Module. The built-in network follows the spaces, and its widths are "
    "the setting hidden.",
    "entropy_per_action": "It is per action dimension.",
    "epsilon_steps": "It counts steps.",
    "eval_every": "It counts the steps of all environments together.",
    "run_dir": "TensorBoard's events and the checkpoints are written there.",
    "samples_per_insert": "It is the batch size times the updates per environment step, and so "
    "PPO's number of epochs.",
    "target_every": "It counts updates, not steps.",
}

SETTINGS = (
    *("adam_eps", "atoms", "beta", "blocks", "burn_in", "channels", "clip_rewards"),
    *("demonstration_share", "double", "dueling", "entropy_per_action", "epsilon"),
    *("epsilon_final", "epsilon_steps", "gamma", "her", "her_goals", "hidden"),
    *("importance_exponent", "kappa", "layer_norm", "lr", "max_grad_norm", "n_step", "noisy"),
    *("normalize_observations", "normalize_rewards", "preset", "prioritized"),
    *("priority_exponent", "quantiles", "random_steps", "recurrent", "recurrent_size"),
    *("sequence_length", "simulations", "target_every", "tau", "temperature", "unroll", "v_max"),
    *("v_min", "weight_decay", "clip_range", "entropy_weight", "gae_lambda", "minibatches"),
    "value_weight",
)
"""The built-in agents' common settings, listed here because flags are parsed before any agent is
imported.
"""


def nearest_name(name: str, known: Iterable[str]) -> str | None:
    """Returns the known name that differs by a typo, or that contains every word of `name`."""
    plain, by_plain = (
        _normalized(name),
        {_normalized(candidate): candidate for candidate in sorted(known)},
    )
    # One typo is a large fraction of a short name, so short names of equal length get a lower
    # cutoff.
    same_length = [candidate for candidate in by_plain if len(candidate) == len(plain) <= 5]
    words = set(plain.split("_"))
    related = (
        difflib.get_close_matches(plain, by_plain, n=1, cutoff=0.8)
        or difflib.get_close_matches(plain, same_length, n=1, cutoff=0.66)
        or sorted((other for other in by_plain if words <= set(other.split("_"))), key=len)
    )
    return by_plain[related[0]] if related else None


def meant_name(name: str, known: Iterable[str]) -> tuple[str, str] | None:
    """Works like `nearest_name`, but also recognises other libraries' names.

    Returns ringrl's name, and a caution if its meaning differs or else "".
    """
    known = list(known)
    found = nearest_name(name, [*known, *_OURS])
    if found is None or found in known:
        return None if found is None else (found, "")
    return (_OURS[found], _CAUTIONS.get(_OURS[found], "")) if _OURS[found] in known else None


def _normalized(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", name.lower()))
