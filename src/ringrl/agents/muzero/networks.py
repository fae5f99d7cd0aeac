"""MuZero's model: representation, dynamics and prediction.

A latent state is a vector, or for an image a small map. There is no batch norm, so the model is
the same function in an actor as in the learner. Residual branches begin at zero instead.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ringrl import EnvSpec
from ringrl.agents.muzero.scalars import expected
from ringrl.agents.muzero.search import Inferred
from ringrl.agents.muzero.settings import MuZeroSettings
from ringrl.agents.muzero.turns import predicted_signs
from ringrl.parts import (
    AdvantageLearning,
    ImageLayout,
    MeanHead,
    Normalizer,
    Observations,
    dense_layers,
    describe,
    input_scale,
    make_encoder,
)

_LARGEST_MAP = 6
_READ_CHANNELS = 16


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
    nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
    return layer


def at_zero(layer: nn.Linear | nn.Conv2d) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class Residual(nn.Module):
    def __init__(self, width: int, layer: Callable[[int, int], nn.Linear | nn.Conv2d]) -> None:
        super().__init__()
        first, last = layer(width, width), layer(width, width)
        self.branch = nn.Sequential(first, nn.ReLU(inplace=True), at_zero(last))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.relu(inputs + self.branch(inputs))


class ResidualEncoder(nn.Module):
    """Halves the image until each side has at most 6 pixels."""

    def __init__(self, env: EnvSpec, layout: ImageLayout, channels: int, blocks: int) -> None:
        super().__init__()
        self._layout, self._scale = layout, input_scale(env.observation)
        self.layers = nn.Sequential()
        inputs, height, width = env.frame_stack * layout.channels, layout.height, layout.width
        while max(height, width) > _LARGEST_MAP:
            outputs = channels if self.layers else -(-channels // 2)
            self.layers += nn.Sequential(_convolution(inputs, outputs, 2), nn.ReLU(inplace=True))
            self.layers.extend(Residual(outputs, _convolution) for _ in range(blocks))
            inputs, height, width = outputs, -(-height // 2), -(-width // 2)
        self.area = height * width

    def forward(self, stacks: Tensor) -> Tensor:
        layout = self._layout
        planes = stacks.movedim(-1, -3) if layout.channels_last else stacks
        planes = planes.reshape(len(stacks), -1, layout.height, layout.width)
        maps: Tensor = self.layers(
            planes.contiguous(memory_format=torch.channels_last) * self._scale
        )
        return maps


class Model(nn.Module):
    support: Tensor
    encoder: nn.Module
    norm: nn.Module
    actions: nn.Module
    reading: nn.Module
    _is_map = False
    """Whether a latent state is an image's map, with its channels first."""

    def __init__(self, muzero: MuZeroSettings, env: EnvSpec) -> None:
        super().__init__()
        self.normalizer = Normalizer(muzero, env)
        self._sizes = [env.action_count, *[2 * muzero.support + 1] * 2]
        self.advantage_learning = AdvantageLearning(muzero.widening)
        self.mean_head = MeanHead() if muzero.mean_head else None
        self._sizes += [MeanHead.OUTPUTS] * 2 if muzero.mean_head else []
        self._takes_turns = env.takes_turns
        self._sizes += [2] * env.takes_turns
        self.register_buffer("support", torch.arange(-muzero.support, muzero.support + 1.0), False)
        self.action_layers: nn.Module | None = None
        self._add_layers(muzero, self.normalizer.env)
        self.head = muzero.make_head(muzero.hidden[-1], sum(self._sizes))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _add_layers(self, muzero: MuZeroSettings, env: EnvSpec) -> None:
        layout = env.observation.image_layout if muzero.latent_map and not muzero.encoder else None
        self._is_map = is_map = layout is not None
        reading: list[nn.Module] = []
        if layout:
            width = muzero.channels
            self.encoder = images = ResidualEncoder(env, layout, width, muzero.blocks)
            self.latent_size, read = width * images.area, _READ_CHANNELS * images.area
            reading = [nn.Conv2d(width, _READ_CHANNELS, 1), nn.ReLU(inplace=True), nn.Flatten()]
            self.description = f"residual CNN of {width} channels, and a learnt model"
        else:
            self.latent_size = read = width = muzero.hidden[-1]
            encoder, features = make_encoder(self.normalizer, muzero, muzero.hidden)
            self.encoder = nn.Sequential(encoder, nn.Linear(features, width))
            self.description = f"{describe(encoder)}, and a learnt model"
        layer = _convolution if is_map else nn.Linear
        self.norm = nn.GroupNorm(1, width) if is_map else nn.LayerNorm(width)
        self.actions = nn.Embedding(env.action_count, width)
        self.mixing = layer(width, width)
        if muzero.action_layers and not is_map:
            self.action_layers = nn.Linear(width, env.action_count * width)
        self.dynamics = nn.Sequential(*(Residual(width, layer) for _ in range(muzero.blocks)))
        self.reading = nn.Sequential(*reading, *dense_layers(read, muzero.hidden[-1:]))

    def represent(
        self, stacks: Observations, augment: Callable[[Observations], Observations] = lambda x: x
    ) -> Tensor:
        latents: Tensor = self.norm(self.encoder(augment(self.normalizer(stacks))).float())
        return latents

    def advance(self, latents: Tensor, actions: Tensor) -> Tensor:
        pushes = self.actions(actions)
        mixed = self.mixing(latents) + (pushes[:, :, None, None] if self._is_map else pushes)
        new = self.dynamics(mixed.relu_())
        if self.action_layers:
            each = self.action_layers(latents).view(len(latents), -1, latents.shape[1])
            is_taken = actions[:, None] == torch.arange(each.shape[1], device=actions.device)
            new = new + (each * is_taken[..., None]).sum(1)
        # A move swaps the two players' features, so in a game the old state is not added.
        return self.norm(new if self._takes_turns else latents + new)  # type: ignore[no-any-return]

    def predict(self, latents: Tensor) -> tuple[Tensor, ...]:
        """The logits of the policy, the value, and the reward of the step that led here. With a
        mean head, its outputs for the value and for the reward follow. In a game, the last
        has two logits: that the same player moves again after that step, and that it ended the
        game."""
        return self.head(self.reading(latents)).split(self._sizes, 1)  # type: ignore[no-any-return]

    def scalars(self, predicted: Sequence[Tensor]) -> Tensor:
        """Reads the values and the rewards from the result of `predict`. -> [2, ...]"""
        if self.mean_head is None:
            return expected(torch.stack([*predicted[1:3]]), self.support)
        outputs = torch.stack([each[..., 0] for each in predicted[3:5]])
        return self.mean_head(outputs, self.normalizer.resolution())  # type: ignore[no-any-return]

    def action_values(self, latents: Tensor, actions: Tensor, gamma: float | Tensor) -> Tensor:
        """The reward of one imagined step, plus the value after it. [N, ...], [N, K] -> [N, K]"""
        step = self.imagine(latents.repeat_interleave(actions.shape[1], 0), actions.flatten())
        later = step.values if step.signs is None else step.signs * step.values
        return (step.rewards + gamma * later).view(actions.shape)

    def look(self, observations: Observations) -> Inferred:
        return self._infer(self.represent(observations))

    def imagine(self, latents: Tensor, actions: Tensor) -> Inferred:
        return self._infer(self.advance(latents, actions))

    def _infer(self, latents: Tensor) -> Inferred:
        predicted = self.predict(latents)
        values, rewards = self.scalars(predicted)
        signs = predicted_signs(predicted[-1]) if self._takes_turns else None
        return Inferred(latents, rewards, predicted[0].softmax(1), values, signs)
