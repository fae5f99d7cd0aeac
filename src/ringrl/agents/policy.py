"""The base class of an agent's policy. It runs the network, and a subclass chooses the actions."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar, cast

import torch
from torch import Tensor

from ringrl.agents.agent import Agent
from ringrl.agents.parts.backbone import Backbone
from ringrl.core.algorithm import PolicyInputs
from ringrl.core.batch import Observations
from ringrl.core.spaces import Array
from ringrl.core.specs import EnvSpec

if TYPE_CHECKING:
    from ringrl.core.algorithm import Actions

Settings = TypeVar("Settings", bound=Agent)
Network = TypeVar("Network", bound=Backbone)


class AgentPolicy(ABC, Generic[Settings, Network]):
    captured_inference: ClassVar[tuple[str, ...]] = ("infer",)
    """The methods to compile. They take and return only tensors, and compute no gradients."""

    def __init__(self, agent: Settings, env: EnvSpec) -> None:
        self.agent = agent.with_preset(env)
        self.network = cast(Network, self.agent.make_network(env).requires_grad_(False))
        self.recurrent_state_size = self.network.memory.state_size if self.network.memory else 0

    @abstractmethod
    def choose(self, outputs: Tensor, inputs: PolicyInputs) -> Tensor:
        """Turns the network's outputs into actions. An export traces this method, so in evaluation
        it must use only torch operations."""

    def act(self, inputs: PolicyInputs) -> "Actions":
        outputs, state = self.infer(inputs.observations, inputs.state, inputs.evaluation)
        actions, core = self.choose(outputs, inputs), self.network.memory
        return (actions, core.columns(state, actions)) if core else actions

    def infer(
        self, observations: Observations, state: Tensor | None, evaluation: bool
    ) -> tuple[Tensor, Any]:
        """Returns the network's outputs, and the recurrent core's new state."""
        features, state = self.network.features.step(observations, state)
        return self.network.from_features(features), state

    def state_after(self, state: Array, actions: Array) -> Tensor:
        core = self.network.memory
        assert core is not None
        return core.with_actions(torch.from_numpy(state), torch.from_numpy(actions))

    def tune(self, **settings: Any) -> None:
        self.agent = self.agent.with_settings(settings)
