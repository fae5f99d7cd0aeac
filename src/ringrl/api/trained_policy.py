"""Loads a run's stored policy for a user's program, for `ringrl eval`, or for export."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ringrl.accel.greedy import GreedyPolicy
from ringrl.actors.playing import ActionSelector
from ringrl.actors.stored_run import StoredRun, in_float32
from ringrl.agents.export import export_policy
from ringrl.agents.parts.factories import example_inputs
from ringrl.core.action_masks import MASK_KEY, MaskReader
from ringrl.core.algorithm import PolicyInputs, ValuingPolicy
from ringrl.core.errors import RefusedError, RingrlWarning
from ringrl.core.gym_spaces import to_gymnasium
from ringrl.core.networks import as_array
from ringrl.core.spaces import Array
from ringrl.core.user_code.moved_code import without_folder
from ringrl.envs.observations import ObservationStore
from ringrl.reporting.sharing import without_checksum

_CALLS_TO_SETTLE = 8
"""A capture takes three calls, and a check that finds a difference is repeated four times."""


class TrainedPolicy:
    """A policy that acts greedily in one environment. `ringrl.load_policy` creates it."""

    def __init__(self, run: StoredRun, accelerate: bool | None = None) -> None:
        self._run, self._env_steps = run, run.stored.env_steps
        self._env = run.as_policy_sees(run.stored.env)
        self._policy, self._history = run.make_policy(run.config.seed)
        if accelerate is None and run.config.real_time:  # A robot cannot wait in mid-episode.
            accelerate = run.config.accelerate
        self._may_compile = run.config.accelerate if accelerate is None else accelerate
        self._greedy = GreedyPolicy(self._policy, self._may_compile)
        self._selector = ActionSelector(self._greedy, self._env, self._history, range(1))
        self._observations = np.zeros(1, self._env.observation.stored)
        self._store = ObservationStore(self._env.observation, self._observations)
        self._masks = None if self._env.is_continuous else MaskReader(self._env, is_end_to_end=True)
        self._acted_on: tuple[Any, bytes] | None = None
        """The last observation that the policy acted on in this episode, and a copy of its bytes.
        """
        coding = self._env.action_coding
        self._actions = coding.for_env(np.arange(coding.options)) if coding.is_one_choice else None
        """Every action in the environment's form. Looking one up is quicker than converting it."""
        self._is_compiled_for_good = bool(accelerate)
        if accelerate:
            self._greedy.compile_now(self._random_inputs())

    @property
    def network(self) -> torch.nn.Module:
        """The module that acts. Since the caller may change it, the policy is not compiled from
        now on, unless it was loaded with `accelerate=True`."""
        if not self._is_compiled_for_good:
            self._greedy.stay_plain()
        return self._policy.network

    @property
    def action_repeat(self) -> int:
        """The number of steps for which to apply each action before asking for the next."""
        return self._env.action_repeat

    def reset(self) -> None:
        """Clears the frame stack and the recurrent state. Call it at the start of each episode."""
        self._acted_on = None

    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        """Returns the action for one observation, in the form that the environment takes.

        A mask inside the observation is used automatically. Pass any other mask as `action_mask`.
        An Atari observation is a preprocessed frame, or a stack whose last frame is used.
        """
        env, masks = self._env, self._read(observation, action_mask)
        if env.has_action_masks and action_mask is None and MASK_KEY not in env.observation.parts:
            warnings.warn(
                "This policy was trained with action masks, and without one it may choose a "
                "forbidden action. Pass info['action_mask'] or env.action_masks() as well.",
                RingrlWarning,
                stacklevel=2,
            )
        self._push(self._selector)
        self._acted_on = (observation, self._observations.tobytes())
        chosen = self._selector.choose(masks, self._env_steps, True).actions
        actions = env.env_actions(chosen) if self._actions is None else self._actions[chosen]
        return env.action.unpack(actions[0])

    def values(self, observation: Any, action_mask: Any = None) -> Array:
        """Returns a value-based agent's Q-value for each action, with -inf for masked actions.

        It does not advance the frame stack, so call it just before or just after calling the policy
        on the same observation. MultiDiscrete and MultiBinary actions are in the order of
        `numpy.ravel_multi_index`. With over 4,096 combinations, each part's values are
        concatenated.
        """
        if not isinstance(self._policy, ValuingPolicy):
            raise RefusedError(
                f"A policy of {self._run.config.algo} has no value for each action. Those of dqn, "
                "qrdqn, rainbow and muzero do, and so does your own if it has a method "
                "values(inputs)."
            )
        masks, selector = self._read(observation, action_mask), self._selector
        latest, held = self._acted_on or (None, None)
        if latest is not observation or held != self._observations.tobytes():
            self._push(selector := selector.copy())
        with torch.no_grad():
            values = self._policy.values(selector.inputs(masks, self._env_steps, True))
        return np.array(as_array(values)[0])

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes a file that runs without ringrl: `.pt2` for `torch.export.load`, or `.onnx`."""
        inputs = example_inputs(self._env, 2, self._history)
        config, path = self._run.config, Path(path).expanduser()
        names = {"algo": config.algo, "env": config.env}
        origin = {key: without_checksum(without_folder(name)) for key, name in names.items()}
        with in_float32():
            export_policy(self._policy, self._env, inputs, self._env_steps, path, origin)

    def _random_inputs(self) -> Iterator[PolicyInputs]:
        """Yields the inputs of a made-up episode, on which a compiled policy is checked."""
        (space := to_gymnasium(self._env.observation)).seed(0)
        allowed = np.ones((1, self._env.action_coding.options), bool)
        for _ in range(_CALLS_TO_SETTLE):
            self._store.put(0, space.sample())
            self._selector.see(self._observations)
            yield self._selector.inputs(
                allowed if self._env.has_action_masks else None, self._env_steps, True
            )

    def _read(self, observation: Any, action_mask: Any) -> Array | None:
        """Validates and stores the observation, and returns the mask in the policy's form."""
        env = self._env
        if env.is_atari and np.shape(observation) == (env.frame_stack, *env.observation.shape):
            observation = observation[-1]
        self._store.put(0, observation)
        self._store.check_values()
        if not env.has_action_masks and action_mask is None:
            return None
        if self._masks is None:
            raise RefusedError("A mask needs discrete actions, but this policy's are a Box.")
        if action_mask is None and self._masks.is_in_observation:
            allowed = self._masks.read_observation(self._observations[0])
        else:
            allowed = self._masks.read(action_mask)
        return np.full((1, env.action_coding.options), allowed)

    def _push(self, selector: ActionSelector) -> None:
        if self._acted_on is None:
            selector.begin_episodes(np.ones(1, bool), self._observations)
        else:
            selector.see(self._observations)
