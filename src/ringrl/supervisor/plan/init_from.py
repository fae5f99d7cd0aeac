"""`--init-from`: another run's weights, and the network settings that they need."""

from pathlib import Path

from ringrl.core.config import BY_SPACE, Flags
from ringrl.core.errors import RefusedError
from ringrl.core.spaces import Array
from ringrl.core.specs import RunSpec, chosen_algo, first_difference, specs_of, without_masks
from ringrl.core.user_code.moved_code import is_same_code
from ringrl.storage.policy_file import FINAL_POLICY, read_policy

NETWORK_SETTINGS = (
    *("hidden", "channels", "features", "small_cnn", "layer_norm", "batch_norm", "unit_weights"),
    *("dueling", "quantiles", "atoms", "blocks", "support", "recurrent", "recurrent_size"),
    *("normalize_observations", "normalize_rewards", "damp_spikes", "damp_runaways"),
    *("subtract_background", "global_pool", "latent_map", "mean_head", "clip_observations"),
    *("policy_batch_norm", "critic_only", "board_layers", "action_layers", "noisy"),
    *("v_min", "v_max", "compress_values", "compress_rewards", "clip_rewards"),
)


def with_inherited_network(flags: Flags) -> Flags:
    """Adds the policy's network settings to the flags, so that its weights fit whatever today's
    defaults are. A setting that the user gives takes precedence."""
    if flags.get("init_from") is None:
        return flags
    algo = flags.get("algo", BY_SPACE)
    policy = read_policy(_policy_path(flags["init_from"]), assumed_algo=algo)
    algo = chosen_algo(algo, policy.env)
    is_same_algo = policy.algo == algo or is_same_code(policy.algo or "", algo)
    if policy.settings is None or not is_same_algo:
        return flags
    network = {name: value for name, value in policy.settings.items() if name in NETWORK_SETTINGS}
    return flags | {"set": network | flags.get("set", {})}


def initial_weights(run: RunSpec) -> dict[str, Array] | None:
    """Returns the weights that the run starts from, and refuses them if they do not fit it."""
    if run.config.init_from is None:
        return None
    path = _policy_path(run.config.init_from)
    policy = read_policy(path, assumed_algo=run.config.algo)
    then, now = (without_masks(env.spaces()) for env in (policy.env, run.env))
    if difference := first_difference(then, now):
        raise RefusedError(f"{path} was trained with {difference}.")
    if difference := first_difference(specs_of(policy.weights), run.weights):
        raise RefusedError(
            f"{path} was trained with weights {difference}. Give the --set flags of that run."
        )
    return policy.weights


def _policy_path(init_from: str) -> Path:
    source = Path(init_from).expanduser()
    path = source if source.is_file() else source / FINAL_POLICY
    if not path.is_file():
        raise RefusedError(f"--init-from needs a run's folder or a policy, but there is no {path}.")
    return path
