"""The shapes and settings that all processes of a run agree on before the first step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from ringrl.core.actions import MOST_COMBINATIONS, ActionCoding
from ringrl.core.config import BY_SPACE, RunConfig
from ringrl.core.errors import RefusedError
from ringrl.core.spaces import Array, Space, part_name

if TYPE_CHECKING:
    import gymnasium

_LEAST_BACKLOG_ROWS = 8


@dataclass(frozen=True)
class ArraySpec:
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


@dataclass(frozen=True)
class WeightSpec(ArraySpec):
    is_frozen: bool = field(default=False, compare=False)
    """Whether training is not expected to change it. It is then sent and saved only if it does."""


def specs_of(arrays: Mapping[str, Array]) -> dict[str, WeightSpec]:
    return {name: WeightSpec(array.shape, array.dtype.name) for name, array in arrays.items()}


@dataclass(frozen=True, kw_only=True)
class EnvSpec:
    observation: Space
    """The space of a single frame, before stacking."""
    action: Space
    frame_stack: int = 1
    action_repeat: int = 1
    """The number of the environment's steps for which each action is held."""
    has_action_masks: bool = False
    is_atari: bool = False
    """By Atari convention, agents learn from clipped rewards and an observation is a frame stack.
    """
    solved_return: float | None = None
    takes_turns: bool = False
    """Whether this is a zero-sum game in which two players take turns, and one policy plays both.
    """

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        read: dict[str, Any] = {
            key: Space.from_json(values[key]) for key in ("observation", "action")
        }
        return cls(**values | read)

    @cached_property
    def action_coding(self) -> ActionCoding:
        return ActionCoding(self.action)

    @property
    def is_continuous(self) -> bool:
        return not self.action_coding.choices

    @property
    def action_count(self) -> int:
        """The number of discrete actions. Outside the environment, they are numbered from 0."""
        self.require_one_choice()
        return self.action_coding.options

    def require_one_choice(self) -> None:
        self.require_discrete()
        if not self.action_coding.is_one_choice:
            raise RefusedError(
                f"This algorithm enumerates every action, but {self.action!s:.100} has more than "
                f"{MOST_COMBINATIONS:,} combinations. Pass --algo dqn, qrdqn or sac, which choose "
                "each part independently."
            )

    def require_discrete(self) -> None:
        if self.action_coding.dimensions:
            what = "have a Box, in" if self.action.parts else "are a Box of"
            raise RefusedError(
                f"This algorithm needs discrete actions, but they {what} {self.action}. Pass "
                "--algo sac, or offer a few actions with gymnasium.wrappers.TransformAction(env, "
                "lambda index: choices[index], gymnasium.spaces.Discrete(len(choices)))."
            )

    @property
    def action_size(self) -> int:
        """The number of continuous action dimensions.

        Outside the environment, each is in [-1, 1].
        """
        if not self.is_continuous:
            raise RefusedError(
                f"This algorithm needs a Box of actions, but they are {self.action}. Pass "
                "--algo dqn, qrdqn, rainbow or sac."
            )
        return self.action_coding.dimensions

    @property
    def policy_action(self) -> Space:
        """The space of the actions that a policy returns and the ring stores."""
        return self.action_coding.policy_space

    @property
    def observation_space(self) -> "gymnasium.Space[Any]":
        """The space that a policy sees. It has a leading axis if frames are stacked."""
        from ringrl.core.gym_spaces import to_gymnasium

        return to_gymnasium(self.observation, self.frame_stack)

    @property
    def action_space(self) -> "gymnasium.Space[Any]":
        """The Gymnasium form of `policy_action`."""
        from ringrl.core.gym_spaces import to_gymnasium

        return to_gymnasium(self.policy_action)

    def env_actions(self, chosen: Array) -> Array:
        """Converts N policy actions to the environment's form, [N, *shape]."""
        return self.action_coding.for_env(chosen)

    def policy_actions(self, taken: Array) -> Array:
        """Converts the environment's actions to the policy's form. It inverts `env_actions`."""
        return self.action_coding.for_policy(taken)

    def spaces(self) -> dict[str, Any]:
        """Returns the properties that a policy depends on, as JSON with keys fit for an error."""
        return {
            "observations": str(self.observation),
            "frame stack": self.frame_stack,
            "actions": str(self.action),
            "action masks": self.has_action_masks,
            **({"players taking turns": 2} if self.takes_turns else {}),
        } | {
            f"{part_name(path, 'action')} bounds": f"{list(box.low)} to {list(box.high)}"
            for path, box in self.action_coding.boxes.items()
        }


def without_masks(properties: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the action masks from `EnvSpec.spaces` or `RunSpec.fixed`. Masks do not change a
    network's weights, so `--init-from` ignores them."""
    return {name: value for name, value in properties.items() if name != "action masks"}


def first_difference(then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Describes the first differing entry, in words that follow "It was trained with"."""
    for name in {**then, **now}:
        if then.get(name) != now.get(name):
            return f"{name} {then.get(name, 'absent')}, but this run has {now.get(name, 'none')}"
    return None


ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
"""The keys of a goal-conditioned observation."""

SEAT = "seat to move"
"""The column of a turn-based game that says whose observation a row holds. It is true for the
second seat."""

STATE, CONTINUES = "recurrent state", "continues an episode"
"""The names of a recurrent policy's extra columns.

STATE changes only in rows where a burn-in begins, so it compresses to nothing in the others.
CONTINUES is false only in the first row of an episode.
"""


@dataclass(frozen=True, kw_only=True)
class ReplaySpec:
    """What an algorithm needs from the ring."""

    history: int = 1
    """The number of observations in a window up to and including its start."""
    lookahead: int = 1
    """The number of steps in a window after its start."""
    extras: dict[str, ArraySpec] = field(default_factory=dict)
    """Columns that the policy fills beside each action."""
    priority_exponent: float = 0.0
    """The alpha of Schaul et al. 2016. 0 means uniform sampling."""
    importance_exponent: float = 0.0
    """The beta of Schaul et al. 2016."""
    stride: int = 1
    """A window may start only at every `stride`-th step of an episode."""
    burn_in: int = 0
    """The number of observations before `history` that only warm up a recurrent core in training.
    """
    demonstration_share: float = 0.5
    """The fraction of each batch that is drawn from the demonstrations, if the run has any."""
    recency: int = 1
    """Biases sampling towards recent transitions: a sample is the newest of `recency` draws."""
    recent_share: float = 1.0
    """The fraction of each batch that `recency` applies to. The other samples are single draws."""
    minibatches: int = 0
    """If above 0, the algorithm is on-policy, and a rollout has at least this many batches. Each
    fresh window is then drawn once an epoch. `--batch-size` counts steps, of which a window has
    `stride`, and `--samples-per-insert` is the number of epochs."""

    @property
    def is_on_policy(self) -> bool:
        return self.minibatches > 0

    def batch_windows(self, batch_size: int) -> int:
        return math.ceil(batch_size / self.stride) if self.is_on_policy else batch_size

    def rollout_steps(self, batch_size: int, streams_per_actor: int) -> int:
        """A rollout is long enough for each of an actor's streams to complete a window."""
        return (
            max(self.minibatches * self.batch_windows(batch_size), streams_per_actor) * self.stride
        )

    @property
    def past(self) -> int:
        return self.burn_in + self.history

    @property
    def window(self) -> int:
        return self.past + self.lookahead


@dataclass(frozen=True, kw_only=True)
class RingShape:
    blocks: int
    block_bytes: int
    rows_per_block: int
    capacity: int | None = None
    """The most transitions to keep. None keeps all that fit."""
    offset: int = 0
    """The byte offset at which the ring begins in its shared memory."""


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """All that a process needs to take part in a run."""

    config: RunConfig
    env: EnvSpec
    replay: ReplaySpec
    ring: RingShape
    weights: dict[str, WeightSpec]
    working_dir: str
    """The folder in which the run was started. Imports and relative paths resolve against it."""
    demonstrations: RingShape | None = None
    """The demonstrations' own ring, which follows the replay ring in memory and never evicts."""
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    """The environment variables that `--send-env` names. They are never stored."""

    def fixed(self) -> dict[str, Any]:
        """Returns what a checkpoint depends on, as JSON with keys fit for an error."""
        arrays: dict[str, ArraySpec] = {
            f"weights {name}": spec for name, spec in self.weights.items()
        }
        arrays |= {f"column {name}": spec for name, spec in self.replay.extras.items()}
        fixed = self.env.spaces() | {name: str(spec) for name, spec in arrays.items()}
        if self.env.action_repeat > 1:  # Checkpoints of earlier releases have no such entry.
            fixed["--action-repeat"] = self.env.action_repeat
        # These two settings decide which rows hold a recurrent state.
        if STATE in self.replay.extras:
            fixed |= {"burn_in": self.replay.burn_in, "a sequence every": self.replay.stride}
        return fixed


class Lease(NamedTuple):
    block: int
    generation: int


class BlockRows(NamedTuple):
    """A writer's progress in one leased block."""

    block: int
    generation: int
    rows: int
    closed: bool
    stream: int = 0
    serial: int = 0
    """How many blocks the writer opened before this one."""


def backlog_rows(actor_buffer: int | None, row_bytes: int) -> int:
    """The number of rows that a robot's `--actor-buffer` holds."""
    if actor_buffer is None:
        return max(min((256 << 20) // row_bytes, 1 << 16), _LEAST_BACKLOG_ROWS)
    if actor_buffer < (least := _LEAST_BACKLOG_ROWS * row_bytes):
        raise RefusedError(
            f"--actor-buffer must hold {_LEAST_BACKLOG_ROWS} steps. Pass {least} bytes or more."
        )
    return actor_buffer // row_bytes


def chosen_algo(name: str, env: EnvSpec) -> str:
    return name if name != BY_SPACE else "sac" if env.action_coding.dimensions else "dqn"
