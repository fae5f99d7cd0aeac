"""Compiles a stored policy's greedy choice, once it has been asked often enough to gain by it."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from operator import attrgetter, is_
from typing import Any

import torch

from ringrl.agents.policy import AgentPolicy
from ringrl.core.algorithm import Policy, PolicyInputs, recurrent_state_size
from ringrl.core.networks import loads_by_copying

PLAIN_CALLS = 50
"""The calls before compiling, which takes as long as hundreds of them. It is a count and not a
time, so that the same calls always round in the same way."""
_refilled = attrgetter("observations", "state", "episode_starts")


class GreedyPolicy:
    """Stands in for a policy whose weights no longer change, under one `ActionSelector`.

    Actors compile only the network, since they explore. In evaluation an agent's whole `act` is
    tensor work, so here it becomes one replay. Anything that cannot be replayed stays plain.
    """

    def __init__(self, policy: Policy, may_compile: bool = True) -> None:
        self.network, self.recurrent_state_size = policy.network, recurrent_state_size(policy)
        self._policy, self._calls = policy, 0
        self._may_compile = may_compile and _can_compile(policy)
        self._replays: dict[bool, _Replay] = {}
        """The replays with and without action masks."""
        self._is_settled = False

    def act(self, inputs: PolicyInputs) -> Any:
        self._calls += 1
        if not self._may_compile or self._calls <= PLAIN_CALLS:
            return self._policy.act(inputs)
        # A replay outlives the caller's modes, so they must not be built into it.
        if torch.is_inference_mode_enabled() or torch.is_autocast_enabled("cpu"):
            with torch.inference_mode(False), torch.autocast("cpu", enabled=False), torch.no_grad():
                return self._replayed(inputs)
        return self._replayed(inputs)

    def compile_now(self, examples: Iterable[PolicyInputs]) -> None:
        """Compiles and checks on `examples`. No later call then pauses to do either."""
        self._calls = PLAIN_CALLS
        with torch.no_grad():
            for inputs in examples if isinstance(self._policy, AgentPolicy) else ():
                self.act(inputs)
        self._is_settled = True
        for replay in self._replays.values():
            replay.stop_checking()

    def stay_plain(self) -> None:
        """Call this before the network may change, since a replay would not follow."""
        self._may_compile = False

    def _replayed(self, inputs: PolicyInputs) -> Any:
        if (replay := self._replays.get(has_masks := inputs.action_masks is not None)) is None:
            if self._is_settled:
                return self._policy.act(inputs)
            replay = self._replays[has_masks] = _Replay(self._policy, inputs)
        return replay(inputs)


class _Replay:
    def __init__(self, policy: Policy, inputs: PolicyInputs) -> None:
        # These imports are lazy, so that a program which asks for a few actions never pays them.
        from ringrl.accel.apply import accelerate_policy
        from ringrl.accel.capture import Captured
        from ringrl.accel.torch_internals import what_is_missing

        self._captured: Captured | None = None
        self._act: Callable[[PolicyInputs], Any] = policy.act
        if not isinstance(policy, AgentPolicy):  # A search, say, can compile only its networks.
            accelerate_policy(twin := copy.copy(policy))
            self._act = twin.act
        elif not what_is_missing():
            # A selector refills all its tensors in place, except the masks.
            masks = None if inputs.action_masks is None else inputs.action_masks.numpy().copy()
            own = replace(inputs, action_masks=None if masks is None else torch.from_numpy(masks))
            self._captured = Captured(lambda given: _actions_and_outputs(policy, given))
            self._masks, self._inputs, self._run = masks, own, self._checked

    def __call__(self, inputs: PolicyInputs) -> Any:
        # A replay reads the tensors that it was captured with, so any others are given to `act`.
        if self._captured is None or not all(map(is_, _refilled(inputs), _refilled(self._inputs))):
            return self._act(inputs)
        if self._masks is not None and inputs.action_masks is not None:
            self._masks[...] = inputs.action_masks.numpy()
        return self._run()[0]

    def stop_checking(self) -> None:
        if self._captured is not None and self._captured.replay is not None:
            self._run = self._captured.replay

    def _checked(self) -> Any:
        assert self._captured is not None
        return self._captured(self._inputs)


def _actions_and_outputs(policy: AgentPolicy[Any, Any], inputs: PolicyInputs) -> tuple[Any, Any]:
    """Also returns the network's outputs, so that a check compares more than a choice of action."""
    outputs, infer = [], policy.infer

    def recording(*arguments: Any) -> Any:
        outputs.append(infer(*arguments))
        return outputs[-1]

    vars(policy)["infer"] = recording
    try:
        return policy.act(inputs), tuple(outputs)
    finally:
        del vars(policy)["infer"]


def _can_compile(policy: Any) -> bool:
    is_named = bool(getattr(policy, "captured_inference", ()))
    is_wanted = is_named and str(policy.agent.graph).lower() != "false"
    return is_wanted and loads_by_copying(policy.network)
