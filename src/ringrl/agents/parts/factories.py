"""Building a user's network from its factory, and example inputs to test it on."""

import warnings
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ringrl.agents.parts.hidden_state import fixed_seed, hidden_differences
from ringrl.core.algorithm import PolicyInputs
from ringrl.core.batch import Observations, without_single_history
from ringrl.core.errors import RefusedError, RingrlWarning
from ringrl.core.spaces import Space
from ringrl.core.specs import EnvSpec
from ringrl.core.user_code.loading import load_object, parameters_of


def build_module(reference: str, env: EnvSpec) -> nn.Module:
    """Builds the user's module, with weights from this process's seed.

    Random state outside its state_dict, such as a projection, comes from a fixed seed instead, so
    that it is the same in every process."""
    make = _maker(reference, env)
    module = make()
    with fixed_seed():
        alike = make()
    if not hidden_differences(module, alike):
        return module
    with fixed_seed():
        names = hidden_differences(alike, make())
    if names:
        warnings.warn(
            f"Each {type(module).__name__} that is made has a different {', '.join(names)}, which "
            "is not in its state_dict, so the learner, the actors and a loaded policy will differ. "
            "Make it a persistent buffer, with register_buffer, or seed its generator.",
            RingrlWarning,
            stacklevel=1,
        )
    weights = {name: x for name, x in module.state_dict().items() if not is_lazy(x)}
    alike.load_state_dict(weights, strict=False)
    return alike


def _maker(reference: str, env: EnvSpec) -> Callable[[], nn.Module]:
    """Binds the factory to as many of (observation_space, action_space) as it requires."""
    factory = load_object(reference)
    if isinstance(factory, nn.Module) or not callable(factory):
        raise RefusedError(f"{reference} must be a class or a function that makes an nn.Module.")
    required = [
        parameter.name
        for parameter in parameters_of(factory).values()
        if parameter.default is parameter.empty
        and parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    if len(required) > 2:
        raise RefusedError(
            f"{reference} requires {', '.join(required)}, but is given only (observation_space, "
            "action_space). Give the others defaults, or use functools.partial."
        )

    def make() -> nn.Module:
        module = factory(*[env.observation_space, env.action_space][: len(required)])
        if not isinstance(module, nn.Module):
            raise RefusedError(f"{reference} made a {type(module).__name__}, not an nn.Module.")
        return module.cpu()  # A factory may end in .cuda(), but actors run on the CPU.

    return make


def example_observations(env: EnvSpec, count: int, history: int | None = None) -> Observations:
    def example(space: Space) -> Observations:
        if space.parts:
            parts = {name: example(part) for name, part in space.parts.items()}
            return space.nest(parts)
        shape = (count, history or env.frame_stack, *space.shape)
        stacks = torch.zeros(shape, dtype=getattr(torch, space.dtype))
        if space.is_categorical:
            stacks[...] = torch.from_numpy(space.bounds()[0])
        return without_single_history(stacks)

    return example(env.observation)


def example_inputs(env: EnvSpec, count: int, history: int | None = None) -> PolicyInputs:
    masks = torch.ones(count, env.action_coding.options, dtype=torch.bool)
    return PolicyInputs(
        observations=example_observations(env, count, history),
        action_masks=masks if env.has_action_masks else None,
        episode_starts=torch.ones(count, dtype=torch.bool),
        streams=torch.arange(count),
        env_steps=0,
        evaluation=False,
    )
