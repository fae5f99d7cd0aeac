"""A user's module as an agent's encoder."""

import copy
import warnings
from typing import Self

import torch
from torch import Tensor, nn

from ringrl.agents.networks.cnn import input_scale
from ringrl.agents.networks.factories import build_module, example_observations
from ringrl.agents.networks.hidden_state import fixed_seed, hidden_differences
from ringrl.agents.networks.shifts import shifted_images
from ringrl.core.batch import Observations, map_leaves
from ringrl.core.errors import RefusedError, RingrlWarning
from ringrl.core.spaces import PartPath, Space, map_parts
from ringrl.core.specs import EnvSpec


class OwnEncoder(nn.Module):
    """The module gets categories as int64, bytes as floats from 0 to 1, and all else as floats, in
    the space's own shapes. A part that its maker put in eval mode stays in it."""

    def __init__(self, env: EnvSpec, reference: str, shift: int = 0) -> None:
        super().__init__()
        # A copy, since a factory may hand the same pretrained part to every network.
        self.own = copy.deepcopy(build_module(reference, env))
        self._in_eval_mode = [name for name, part in self.own.named_modules() if not part.training]
        self._space, self._shift = env.observation, shift
        dtypes = {part.dtype for part in self.own.parameters() if part.is_floating_point()}
        self._dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32

        example = example_observations(env, 2)
        with torch.no_grad():
            features = self.own.eval()(self._prepare(example))  # lazy layers get their shapes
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
        return features.float()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for name in self._in_eval_mode:
            self.own.get_submodule(name).training = False
        return self

    def _prepare(self, observations: Observations) -> Observations:
        def prepare(_: PartPath, leaf: Space, part: Tensor) -> Tensor:
            return part.long() if leaf.is_categorical else part.to(self._dtype) * input_scale(leaf)

        return map_leaves(prepare, self._space, observations)

    @torch.no_grad()
    def _warn_of_state_left_behind(self, example: Observations) -> None:
        """Trains a copy for one pass, and sees whether its weights alone make another act alike."""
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


def _varied(part: Tensor) -> Tensor:
    return torch.rand_like(part) if part.is_floating_point() else part
