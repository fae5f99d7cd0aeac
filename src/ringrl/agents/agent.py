"""The base class of agents: how one gets its settings, and the parts that it may replace."""

from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import torch
from torch import nn

from ringrl.agents.parts.hindsight import require_goals
from ringrl.agents.parts.optimizers import AdamW, Optimizer
from ringrl.agents.parts.recurrent_core import state_size
from ringrl.agents.parts.settings import AgentSettings
from ringrl.agents.presets import PRESETS, Preset, kinds_of_environment, look_up
from ringrl.core.algorithm import RunDefaults
from ringrl.core.errors import RefusedError, unknown_name
from ringrl.core.settings import FROM_PRESET, apply_settings, parse_names, require, require_limits
from ringrl.core.specs import CONTINUES, STATE, ArraySpec, EnvSpec, ReplaySpec

_FEWEST_SEQUENCES = 8
_RUN_FLAGS = {field.name for field in fields(RunDefaults)}


@dataclass(frozen=True, kw_only=True)
class Agent(AgentSettings):
    """An algorithm that is made of ringrl's parts. Subclass it as a frozen dataclass.

    A setting that the user leaves out takes its value from `presets`, once the environment is
    known. A setting that may be text also takes a schedule, such as "linear:3e-4:0".
    """

    presets: ClassVar[tuple[Preset, ...]] = PRESETS["agent"]
    tunable: ClassVar[tuple[str, ...]] = ("lr", "gamma", "importance_exponent", "beta")

    # The parts that a subclass may replace

    def make_network(self, env: EnvSpec, dtype: torch.dtype = torch.float32) -> nn.Module:
        """Builds the network that acts. Its encoder computes in `dtype`."""
        raise RefusedError(f"{type(self).__name__} needs a method make_network(env, dtype).")

    def make_extras(self, env: EnvSpec) -> nn.Module | None:
        """Builds a module that the loss gets as `step.modules`. It is trained by that loss, and
        saved in checkpoints. Actors do not receive it."""
        return None

    def make_optimizer(
        self, parameters: list[nn.Parameter], lr: float
    ) -> Optimizer | torch.optim.Optimizer:
        """A subclass may return any optimizer of `torch.optim`. The trainer checkpoints its state,
        and moves its learning rate along the schedule."""
        return AdamW(parameters, lr, self.adam_eps, self.weight_decay)

    # Settings

    def __post_init__(self) -> None:
        if not isinstance(self.critic_only, tuple):  # SAC(critic_only="state") is a natural call.
            object.__setattr__(self, "critic_only", parse_names(self.critic_only))
        require_limits(self)
        if not self._left_out():
            self.check_settings()

    def check_settings(self) -> None:
        """Refuses settings that cannot work together. It runs once all of them have values."""
        longest = self.sequence_length
        require(self, f"at most sequence_length, {longest}", lambda n: n <= longest, "burn_in")
        choices = ("auto", "true", "false")
        require(self, "auto, true or false", lambda value: str(value).lower() in choices, "graph")
        if self.recurrent != "none":
            require(self, "0 for a recurrent agent", lambda value: not value, "unseen_penalty")
            if self.her != "none":
                raise RefusedError(
                    "--set her cannot go with --set recurrent: a stored recurrent state remembers "
                    "the episode's original goal. Leave one out."
                )
        if not any({self.preset} in row.conditions for row in self.presets):
            reason = f"tuned, since {type(self).__name__} has no other preset"
            require(self, reason, lambda value: value == "tuned", "preset")
        for name, (start, end, *_) in self.schedules.items():
            low, high = min(start, end), max(start, end)
            if low < 0 or (high == 0 if name == "lr" else high > 1):
                allowed = "above 0" if name == "lr" else "from 0 to 1"
                raise RefusedError(
                    f"--set {name} got {getattr(self, name)!r}, but must be {allowed}."
                )

    @classmethod
    def defaults_for(cls, env: EnvSpec) -> Self:
        return cls().with_preset(env)

    def with_preset(self, env: EnvSpec, data: Collection[str] = ()) -> Self:
        """Returns a copy in which each setting that was left out has its preset's value.

        `data` names the kinds of task that only the run knows, such as "dataset" or "gains"."""
        if not (left_out := self._left_out()):
            return self
        values = look_up(self.presets, self.kinds_of_task(env, data), env)
        known = {field.name for field in fields(self)} | _RUN_FLAGS
        for name in values.keys() - known:
            raise unknown_name(f"setting in {type(self).__name__}.presets:", name, known)
        for name in left_out:
            # A subclass that is no dataclass writes its defaults as plain class attributes.
            if (own := getattr(type(self), name)) is not FROM_PRESET:
                values[name] = own
            elif name not in values:
                raise RefusedError(f"The setting {name} needs a default, or a value in a preset.")
        return replace(self, **{name: values[name] for name in left_out})

    def kinds_of_task(self, env: EnvSpec, data: Collection[str] = ()) -> set[str]:
        """The conditions of a `Preset` that hold for this agent in this environment."""
        holds = {
            "own_encoder": bool(self.encoder),
            "recurrent": self.recurrent != "none",
            "hindsight": self.her != "none",
            "long": self.long_run,
            "paper": self.preset == "paper",
        }
        return {*kinds_of_environment(env), *data, *filter(holds.get, holds)}

    def with_settings(self, settings: dict[str, Any]) -> Self:
        """Returns a copy with other settings, which may be text as `--set` gives it."""
        if "beta" in settings and "beta" not in {field.name for field in fields(self)}:
            settings = dict(settings)
            settings["importance_exponent"] = settings.pop("beta")
        return apply_settings(self, settings)

    def _left_out(self) -> list[str]:
        return [field.name for field in fields(self) if vars(self).get(field.name) is FROM_PRESET]

    # What the run needs to know

    def run_defaults(self, env: EnvSpec) -> RunDefaults:
        values = look_up(self.presets, self.kinds_of_task(env), env)
        flags = {name: values[name] for name in values.keys() & _RUN_FLAGS}
        defaults = replace(super().run_defaults(env), **flags)
        if self.recurrent == "none" or self.replay_spec(env).is_on_policy:
            return defaults
        length = self.with_preset(env).sequence_length  # A sample is a whole sequence.
        return replace(
            defaults,
            batch_size=max(2 * defaults.batch_size // length, _FEWEST_SEQUENCES),
            samples_per_insert=defaults.samples_per_insert / length,
        )

    def replay_spec(self, env: EnvSpec) -> ReplaySpec:
        agent = self.with_preset(env)
        agent.policy_env(env)  # This refuses a `critic_only` that cannot work.
        if env.takes_turns:
            require(agent, "0 in a two-player game", lambda value: not value, "curiosity")
        spec = ReplaySpec(
            history=env.frame_stack,
            lookahead=agent.n_step,
            demonstration_share=agent.demonstration_share,
            recency=agent.recency,
            recent_share=agent.recent_share,
            priority_exponent=agent.priority_exponent if agent.prioritized else 0.0,
            importance_exponent=agent.schedules["importance_exponent"].start,
        )
        if agent.her != "none":
            require_goals(env)
            return replace(spec, lookahead=max(agent.n_step, agent.her_horizon))
        if agent.recurrent == "none":
            return spec
        size = state_size(agent.recurrent, agent.recurrent_size, env)
        return replace(
            spec,
            lookahead=agent.sequence_length + agent.n_step - 1,
            stride=max(agent.sequence_length // 2, agent.burn_in, 1),
            burn_in=agent.burn_in,
            extras={STATE: ArraySpec((size,), "float32"), CONTINUES: ArraySpec((), "bool")},
        )
