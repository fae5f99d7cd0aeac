"""A policy playing in several environments: what acting and evaluation have in common."""

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ringrl.actors.repeats import HeldActions
from ringrl.core.algorithm import (
    Policy,
    PolicyInputs,
    RemembersActions,
    recurrent_state_size,
    split_actions,
)
from ringrl.core.batch import Observations, without_single_history
from ringrl.core.config import RunConfig
from ringrl.core.errors import RingrlError
from ringrl.core.networks import as_array
from ringrl.core.spaces import Array, Space
from ringrl.core.specs import STATE, EnvSpec
from ringrl.core.system import heartbeat
from ringrl.envs.batched import Environments

_SEEDS = 2**31  # ALE takes no larger one


def environment_seeds(config: RunConfig, epoch: int) -> list[int]:
    """Returns an actor's seeds, which no other environment in the run has. The run's seed is hashed
    to pick the first, so that runs with neighbouring seeds have none in common."""
    count = config.envs_per_actor
    first = int(np.random.SeedSequence(config.seed).generate_state(1)[0]) + epoch * count
    return [(first + i) % _SEEDS for i in range(count)]


def policy_seeds(config: RunConfig, epoch: int) -> tuple[int, int]:
    """Returns a seed for the policy's own generator, and one for the process's global generators.
    With an environment's seed, exploration would draw the same numbers as that environment."""
    own, process = np.random.SeedSequence([config.seed, epoch, 1]).generate_state(2) % _SEEDS
    return int(own), int(process)


def seed_process(seed: int) -> None:
    """Seeds the global generators, which some environments use, and which are equal after a
    fork."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


class Decision(NamedTuple):
    actions: Array
    extras: dict[str, Array]
    overridden: Sequence[int] = ()
    """The streams whose action is the one that really ran, in place of the policy's."""


class ActionSelector:
    """Asks the policy for actions. Keeps each environment's frame stack exactly as sampling will
    rebuild it, and each environment's state if the policy is recurrent."""

    def __init__(self, policy: Policy, env: EnvSpec, history: int, streams: range) -> None:
        space, self._env = env.observation, env
        self._action_shape = (len(streams), *env.policy_action.shape)
        self._action_kinds = "f" if env.action_coding.dimensions else "iu"
        self.policy, self.is_real_time = policy, False
        policy.network.eval()
        self._stacks = np.zeros((len(streams), history), space.stored)
        self._starts = np.ones(len(streams), bool)
        # The policy sees a copy, so it cannot corrupt a frame stack by changing its input.
        self._shown = self._stacks.copy() if history > 1 else self._stacks
        self._tensors = _as_tensors(self._shown, space)
        self._start_tensor, self._streams = torch.from_numpy(self._starts), torch.tensor(streams)
        size = recurrent_state_size(policy)
        self._state, self._next_state = np.zeros((2, len(streams), size), np.float32)
        self._state_tensor = torch.from_numpy(self._state) if size else None

    def copy(self) -> "ActionSelector":
        streams = range(self._streams[0], self._streams[-1] + 1)
        twin = ActionSelector(self.policy, self._env, self._stacks.shape[1], streams)
        twin._stacks[...], twin._starts[...] = self._stacks, self._starts
        twin._state[...], twin._next_state[...] = self._state, self._next_state
        return twin

    def begin_episodes(self, which: Array, observations: Array) -> None:
        self._stacks[which] = 0
        self._stacks[which, -1] = observations[which]
        self._starts |= which
        if self._state.size:
            self._state[which] = 0

    def see(self, observations: Array) -> None:
        if self._shown is not self._stacks:
            self._stacks[:, :-1] = self._stacks[:, 1:]
        self._stacks[:, -1] = observations
        self._starts[:] = False
        if self._state.size:
            self._state[...] = self._next_state

    def see_some(self, which: Array, observations: Array, state: Array | None) -> None:
        """Advances only the streams in `which`. `state` came with the actions that they took."""
        self._stacks[which, :-1] = self._stacks[which, 1:]
        self._stacks[which, -1] = observations[which]
        self._starts[:] = False
        if state is not None:
            self._state[which] = state[which]

    def inputs(self, masks: Array | None, env_steps: int, evaluation: bool) -> PolicyInputs:
        if self._shown is not self._stacks:
            self._shown[...] = self._stacks
        return PolicyInputs(
            observations=self._tensors,
            action_masks=None if masks is None else torch.from_numpy(masks),
            episode_starts=self._start_tensor,
            streams=self._streams,
            env_steps=env_steps,
            evaluation=evaluation,
            state=self._state_tensor,
            real_time=self.is_real_time,
        )

    def choose(self, masks: Array | None, env_steps: int, evaluation: bool) -> Decision:
        with torch.no_grad():
            result = self.policy.act(self.inputs(masks, env_steps, evaluation))
        chosen, extras = split_actions(result)
        if self._state.size:
            self._next_state[...] = as_array(extras[STATE])
        # The results are copied, since they may be views of inputs that the next step overwrites.
        actions = self._checked(as_array(chosen).copy())
        return Decision(actions, {name: as_array(values).copy() for name, values in extras.items()})

    def override(self, decision: Decision, overrides: Mapping[int, Array]) -> Decision:
        """Returns the decision with the actions that really ran. A recurrent policy remembers
        those too, as it does in training."""
        actions, extras, which = decision.actions.copy(), decision.extras, list(overrides)
        for stream, action in overrides.items():
            actions[stream] = action
        if self._state.size and isinstance(self.policy, RemembersActions):
            self._next_state[...] = as_array(self.policy.state_after(extras[STATE], actions))
            extras = extras | {STATE: self._next_state.copy()}
        return Decision(actions, extras, which)

    def _checked(self, actions: Array) -> Array:
        count, *size = self._action_shape
        if actions.shape != self._action_shape or actions.dtype.kind not in self._action_kinds:
            numbers, choices = (
                self._env.action_coding.dimensions,
                len(self._env.action_coding.choices),
            )
            wanted = [f"{numbers} floats from -1 to 1"] * bool(numbers)
            wanted += [f"{choices} whole numbers" if size else "one whole number"] * bool(choices)
            raise RingrlError(
                f"act() must give {' and '.join(wanted)} for each of its {count} observations, but "
                f"gave {actions.dtype} {list(actions.shape)}."
            )
        if not size:
            return actions
        if np.count_nonzero(np.isnan(actions)):
            raise RingrlError("act() gave an action with NaN in it.")
        coding = self._env.action_coding
        if coding.dimensions:  # clipped here, so that the stored action is the one that was taken
            actions = actions.astype(np.float32, copy=False)
            actions[:, : coding.dimensions].clip(-1, 1, out=actions[:, : coding.dimensions])
        if coding.choices:
            chosen = actions[:, coding.dimensions :]
            if ((chosen < 0) | (chosen >= coding.choices) | (chosen % 1 != 0)).any():
                raise RingrlError(f"act() gave choices outside the sizes {coding.choices}.")
        return actions


class Player:
    def __init__(
        self,
        environments: Environments,
        policy: Policy,
        history: int,
        first_stream: int = 0,
        *,
        is_real_time: bool = False,
    ) -> None:
        self.environments = environments
        self.policy = policy
        streams = range(first_stream, first_stream + environments.count)
        self._selector = ActionSelector(policy, environments.spec, history, streams)
        self._selector.is_real_time = is_real_time
        self._held = HeldActions(environments) if environments.spec.action_repeat > 1 else None

    @property
    def steps_taken(self) -> int:
        """The number of streams that took part in the last step."""
        if self._held:
            return self._held.steps_taken
        return int(np.count_nonzero(self.environments.acted))

    def reset(self, which: Array, seeds: list[int] | None = None) -> Array:
        """Resets the environments in `which`. Returns a mask of the streams that began an
        episode."""
        begun = self.environments.reset(which, seeds)
        if np.count_nonzero(begun):
            self._selector.begin_episodes(begun, self.environments.observations)
        if self._held:
            self._held.due |= begun
        return begun

    def reset_all(self, seeds: list[int] | None) -> Array:
        return self.reset(np.ones(self.environments.envs, bool), seeds)

    def outcome(self, index: int) -> tuple[float, Mapping[str, float]]:
        """The return of an environment's episode, and the numbers of its last `info`."""
        return self.environments.episode_returns.item(index), self.environments.infos[index]

    def step(self, env_steps: int, *, evaluation: bool) -> tuple[Decision, Array]:
        """Returns the policy's decision, and a mask of the environments that now need a reset."""
        environments = self.environments
        masks = environments.action_masks if environments.gives_action_masks else None
        if held := self._held:
            if held.due.any():
                held.hold(*self._selector.choose(masks, env_steps, evaluation)[:2])
            heartbeat.beat()
            decision, ended = Decision(held.actions, held.extras), held.step()
            if held.overrides:
                decision = self._selector.override(decision, held.overrides)
            state = decision.extras.get(STATE)
            self._selector.see_some(environments.acted, environments.observations, state)
        else:
            decision = self._selector.choose(masks, env_steps, evaluation)
            heartbeat.beat()
            ended = environments.step(decision.actions)
            if environments.overrides:
                decision = self._selector.override(decision, environments.overrides)
            self._selector.see(environments.observations)
        heartbeat.reach(heartbeat.Stage.WARM)
        return decision, ended


def _as_tensors(stacks: Array, space: Space) -> Observations:
    """Returns tensors that are views of `stacks`, and so need to be made only once."""
    if not space.parts:
        return without_single_history(torch.from_numpy(stacks))
    parts = {name: _as_tensors(stacks[name], part) for name, part in space.parts.items()}
    return space.nest(parts)
