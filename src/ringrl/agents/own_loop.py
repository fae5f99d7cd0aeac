"""What a run needs to know of a user's own training loop: its network, and how to act with it."""

from __future__ import annotations

import contextlib
import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn

from ringrl.agents.parts.factories import build_module, example_inputs
from ringrl.core.algorithm import Algorithm, PolicyInputs, Update, split_actions
from ringrl.core.batch import Batch
from ringrl.core.errors import RefusedError
from ringrl.core.networks import as_array
from ringrl.core.settings import require
from ringrl.core.specs import ArraySpec, EnvSpec, ReplaySpec
from ringrl.core.user_code.loading import load_object

if TYPE_CHECKING:
    from ringrl.core.algorithm import Actions

_COPIES_IN_TRAINING = 5
"""The network, a target network, gradients, and Adam's two moments."""


@dataclass(frozen=True, kw_only=True)
class OwnLoop(Algorithm):
    network: str = ""
    act: str = ""
    n_step: int = 1
    priority_exponent: float = 0.0
    importance_exponent: float = 0.4
    publish_every: int = 16

    def __post_init__(self) -> None:
        require(self, "above 0", lambda value: value > 0, "n_step", "publish_every")
        exponents = ("priority_exponent", "importance_exponent")
        require(self, "from 0 to 1", lambda value: 0 <= value <= 1, *exponents)

    def replay_spec(self, env: EnvSpec) -> ReplaySpec:
        """Each value that `act` returns with its actions becomes an extra replay column."""
        policy = self.make_policy(env, seed=0)
        policy.network.eval()
        with torch.no_grad():
            result = policy.act(example_inputs(env, 2))
        extras = {name: as_array(values) for name, values in split_actions(result)[1].items()}
        return ReplaySpec(
            history=env.frame_stack,
            lookahead=self.n_step,
            extras={name: ArraySpec(a.shape[1:], a.dtype.name) for name, a in extras.items()},
            priority_exponent=self.priority_exponent,
            importance_exponent=self.importance_exponent,
        )

    def make_policy(self, env: EnvSpec, seed: int) -> OwnPolicy:
        if not self.network or not self.act:
            raise RefusedError("own-loop is the algorithm of ringrl.Learner. Use that from Python.")
        return OwnPolicy(self, env)

    def make_trainer(self, env: EnvSpec, device: torch.device, dtype: torch.dtype) -> StandIn:
        return StandIn(self, env, device)


class OwnPolicy:
    def __init__(self, loop: OwnLoop, env: EnvSpec) -> None:
        self.network = build_module(loop.network, env)
        # The factory may return the module that the user is training, so copy it if possible.
        with contextlib.suppress(RuntimeError, TypeError):
            self.network = copy.deepcopy(self.network)
        self._act = load_object(loop.act)

    def act(self, inputs: PolicyInputs) -> Actions:
        return self._act(self.network, inputs)  # type: ignore[no-any-return]


class StandIn(nn.Module):
    """A trainer for the memory probe only. It takes about as much memory as a real loop will."""

    def __init__(self, loop: OwnLoop, env: EnvSpec, device: torch.device) -> None:
        super().__init__()
        self.acting_network = build_module(loop.network, env).to(device)
        self._copies: list[torch.Tensor] = []

    def update(self, batch: Batch) -> Update:
        batch.transitions(gamma=1)
        weights = self.acting_network.state_dict().values()
        self._copies = self._copies or [w.clone() for w in [*weights] * (_COPIES_IN_TRAINING - 1)]
        return Update(None, {})
