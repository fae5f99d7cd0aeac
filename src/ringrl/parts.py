"""The public parts from which agents are built. docs/writing-agents.md describes them."""

from ringrl.agents.losses import (
    compressed_support,
    divergence,
    only_allowed,
    project,
    quantile_huber_loss,
    squash,
    temperature_loss,
    unsquash,
)
from ringrl.agents.parts import boards
from ringrl.agents.parts.backbone import Backbone
from ringrl.agents.parts.behaviour import make_behaviour
from ringrl.agents.parts.categorical import CategoricalReturns
from ringrl.agents.parts.cnn import input_scale
from ringrl.agents.parts.critics import Critics, Returns
from ringrl.agents.parts.dense import dense_layers, scale_rows_to_one, set_noise, value_layer
from ringrl.agents.parts.encoders import describe, make_board_tower, make_encoder, precision
from ringrl.agents.parts.exploration import GaussianNoise, RandomActions, RepeatedNoise
from ringrl.agents.parts.mean_head import MeanHead
from ringrl.agents.parts.normalizer import Normalizer
from ringrl.agents.parts.offline import offline_policy_penalty, offline_value_penalty
from ringrl.agents.parts.on_policy import (
    RunningMoments,
    StateValues,
    step_weights,
    vtrace_advantages,
    weighted,
    window_features,
)
from ringrl.agents.parts.optimizers import CenteredRMSprop, Optimizer
from ringrl.agents.parts.plain_actor import PlainActor
from ringrl.agents.parts.q_network import (
    AdvantageLearning,
    Estimates,
    QNetwork,
    QValues,
    ReturnDistribution,
)
from ringrl.agents.parts.returns import masks_at, observations_at, steps_until_cut
from ringrl.agents.parts.shifts import shifted_images
from ringrl.agents.parts.stochastic_actor import StochasticActor
from ringrl.core.batch import Observations, map_leaves
from ringrl.core.errors import diverged
from ringrl.core.spaces import Array, ImageLayout, PartPath, Space
from ringrl.core.transfers import download, upload

__all__ = [
    "AdvantageLearning",
    "Array",
    "Backbone",
    "CategoricalReturns",
    "CenteredRMSprop",
    "Critics",
    "Estimates",
    "GaussianNoise",
    "ImageLayout",
    "MeanHead",
    "Normalizer",
    "Observations",
    "Optimizer",
    "PartPath",
    "PlainActor",
    "QNetwork",
    "QValues",
    "RandomActions",
    "RepeatedNoise",
    "ReturnDistribution",
    "Returns",
    "RunningMoments",
    "Space",
    "StateValues",
    "StochasticActor",
    "boards",
    "compressed_support",
    "dense_layers",
    "describe",
    "diverged",
    "divergence",
    "download",
    "input_scale",
    "make_behaviour",
    "make_board_tower",
    "make_encoder",
    "map_leaves",
    "masks_at",
    "observations_at",
    "offline_policy_penalty",
    "offline_value_penalty",
    "only_allowed",
    "precision",
    "project",
    "quantile_huber_loss",
    "scale_rows_to_one",
    "set_noise",
    "shifted_images",
    "squash",
    "step_weights",
    "steps_until_cut",
    "temperature_loss",
    "unsquash",
    "upload",
    "value_layer",
    "vtrace_advantages",
    "weighted",
    "window_features",
]
