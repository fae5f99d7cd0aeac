"""A user's module as an agent's encoder."""

import copy
import warnings
from typing import Any, Self

import torch
from torch import Tensor, nn

from ringrl.agents.parts.cnn import input_scale
from ringrl.agents.parts.factories import build_module, example_observations
from ringrl.agents.parts.hidden_state import fixed_seed, hidden_differences
from ringrl.agents.parts.shifts import shifted_images
from ringrl.agents.parts.untrained import exempt
from ringrl.core.batch import Observations, map_leaves
from ringrl.core.errors import RefusedError, RingrlWarning
from ringrl.core.spaces import PartPath, Space, map_parts
from ringrl.core.specs import EnvSpec


class OwnEncoder(nn.Module):
    """The module gets categories as int64, bytes as floats from 0 to 1, and all else as floats, in
    the space's own shapes. A submodule that the factory put in eval mode stays in eval mode."""

    def __init__(self, env: EnvSpec, reference: str, shift: int = 0) -> None:
        super().__init__()
        # The module is copied, since a factory may give the same pretrained part to every network.
        self.own = _copied(build_module(reference, env))
        parts = self.own.named_modules()  # A frozen TorchScript module has no mode.
        self._in_eval_mode = [name for name, part in parts if not getattr(part, "training", True)]
        self._space, self._shift = env.observation, shift
        dtypes = {part.dtype for part in self.own.parameters() if part.is_floating_point()}
        self._dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32

        example = example_observations(env, 2)
        with torch.no_grad():
            features = self.own.eval()(self._prepare(example))  # Lazy layers get their shapes here.
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
            came = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise RefusedError(
                f"For a batch of 2, the encoder must give a tensor [2, features], but gave {came}."
            )
        self.features = features.shape[1]
        self.train()
        self._warn_of_state_left_behind(example)
        self._warn_of_coarse_weights()

    def forward(self, observations: Observations) -> Tensor:
        if self._shift and self.training:
            observations = shifted_images(observations, self._space, self._shift)
        features: Tensor = self.own(self._prepare(observations))
        # An encoder may hold unregistered modules on purpose, as a fixed random projection.
        return exempt(features.float())

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for name, part in self.own.named_modules():
            if name in self._in_eval_mode:
                part.training = False
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Target networks are deep copies of this module."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _make_parameters_leaves(self)

    def _prepare(self, observations: Observations) -> Observations:
        def prepare(_: PartPath, leaf: Space, part: Tensor) -> Tensor:
            return part.long() if leaf.is_categorical else part.to(self._dtype) * input_scale(leaf)

        return map_leaves(prepare, self._space, observations)

    @torch.no_grad()
    def _warn_of_state_left_behind(self, example: Observations) -> None:
        """Runs a copy in training mode, and checks that its state_dict reproduces its outputs."""
        learner = copy.deepcopy(self)
        with fixed_seed():
            inputs = map_parts(_varied, self._prepare(example))
            learner.own(inputs)
        if not (names := hidden_differences(self.own, learner.own)):
            return
        actor = copy.deepcopy(self)
        actor.load_state_dict(learner.state_dict())
        with fixed_seed():
            of_learner = learner.own.eval()(inputs)
        with fixed_seed():
            of_actor = actor.own.eval()(inputs)
        if not torch.allclose(of_learner, of_actor, equal_nan=True):
            warnings.warn(
                f"The encoder changes {', '.join(names)} as it runs, but that is not in its "
                "state_dict, so actors and stored policies will not have the learner's. Make it a "
                "persistent buffer, with register_buffer.",
                RingrlWarning,
                stacklevel=1,
            )

    def _warn_of_coarse_weights(self) -> None:
        for name, parameter in self.own.named_parameters():
            if parameter.requires_grad and parameter.dtype in (torch.float16, torch.bfloat16):
                warnings.warn(
                    f"The encoder's {name} is trained in {parameter.dtype}, where small steps are "
                    "rounded away or diverge. Freeze it, or make it float32 and pass --precision "
                    "bf16.",
                    RingrlWarning,
                    stacklevel=1,
                )
                return


def _copied(module: nn.Module) -> nn.Module:
    """A deep copy that also takes non-leaf tensors, such as `weight_norm` keeps. torch's cannot."""
    computed = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    _make_parameters_leaves(own := copy.deepcopy(module, computed))
    return own


def _make_parameters_leaves(module: nn.Module) -> None:
    """A copy of a TorchScript module has clones of the parameters, which pass their gradients on
    to the originals and keep none."""
    for parameter in module.parameters():
        if not parameter.is_leaf:
            parameter.detach_().requires_grad_()


def _varied(part: Tensor) -> Tensor:
    return torch.rand_like(part) if part.is_floating_point() else part
