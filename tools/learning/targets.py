"""The table of tasks, and the score that each agent must reach on them."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ringrl.bench.cases import PONG
from tools.learning import data


class Target(NamedTuple):
    group: str
    """The name of the table and plot that show this target."""
    algo: str
    task: str
    steps: int
    """Environment steps, or updates in an offline run."""
    least: float | None
    """The least median score over seeds. It is None for a baseline run."""
    flags: tuple[str, ...]
    seeds: int = 3
    variant: str = ""
    info: str = ""
    """The key in an episode's `info` that holds the score. By default the return is the score."""
    policy: str = "final"
    """The policy to score: "final", or "best" for a run that stops on a good evaluation. If this
    is empty, the last training episodes are scored, as in published Atari results."""
    last_steps: int = 0
    """Training episodes count if they ended within this many final steps. 0 takes the last 20."""
    data: tuple[str, Callable[[Path], Path]] | None = None
    """A data flag such as `dataset`, and the function that makes its file in a given folder."""

    @property
    def name(self) -> str:
        return "/".join(filter(None, [self.group, self.algo, self.task, self.variant]))


def env_flags(name: str, **kwargs: object) -> tuple[str, ...]:
    return f"--env={name}", f"--env-kwargs={json.dumps(kwargs)}"


def _own(name: str, **kwargs: object) -> tuple[str, ...]:
    return env_flags(f"tools.learning.tasks:{name}", **kwargs)


def _by_id(group: str, algo: str, id: str, steps: int, least: float, seeds: int = 3) -> Target:
    return Target(group, algo, id, steps, least, (f"--env={id}",), seeds)


def _with_baseline(target: Target, setting: str) -> Sequence[Target]:
    key, _, value = setting.partition("=")
    with_it = target._replace(flags=(*target.flags, f"--set={setting}"), variant=value)
    return with_it, target._replace(least=None, variant=f"no {key}")


def _pong(algo: str, steps: int, least: float) -> Target:
    flags = f"--env={PONG}", f"--stop-return={least}"
    return Target("atari", algo, PONG, steps, least, flags, 1, policy="")


def _sticky(game: str, least: float) -> Target:
    """A game with sticky actions. It never stops early, because 20 episodes can pass by luck."""
    target = _by_id("atari", "dqn", f"ALE/{game}-v5", 500_000, least, 1)
    return target._replace(policy="", last_steps=50_000)


def _dm_control(group: str, task: str) -> Target:
    return Target(group, "sac", task, 100_000, None, (f"--env=shimmy:dm_control/{task}-v0",))


def _from_pixels(task: str, least: float) -> Target:
    flags = env_flags("tools.learning.pixels:FromPixels", task=task, draw_every=2)
    flags += "--action-repeat=2", "--frame-stack=3"
    return Target("pixels", "sac", task, 100_000, least, flags, 1)


def _door_key(size: str, steps: int, seeds: int) -> Target:
    flags = (
        f"--env=minigrid:MiniGrid-DoorKey-{size}-v0",
        "--wrapper=minigrid.wrappers:ImgObsWrapper",
    )
    return Target("sparse", "dqn", f"DoorKey-{size}", steps, 0.9, flags, seeds)


_VALUE_AGENTS = "dqn", "qrdqn", "rainbow"
_MUJOCO = {"HalfCheetah": 8000, "Hopper": 2800, "Walker2d": 3000, "Ant": 2500, "Humanoid": 2000}
_XQC = {"HalfCheetah": 10_622, "Walker2d": 5_668, "Humanoid": 9_088}
_DRQ_V2 = {"cartpole-swingup": 626, "finger-spin": 325, "cheetah-run": 273}
_MINATAR = {"asterix": 17, "breakout": 15, "space_invaders": 50}
_ATARI = {"Breakout": 32, "Boxing": 52, "Seaquest": 830, "MsPacman": 2500, "Qbert": 2090}
_ATARI |= {"SpaceInvaders": 550}
_SHORT_BREAKOUT = Target(
    "planning", "dqn", "breakout", 200_000, None, env_flags("minatar.gym:BaseEnv", game="breakout")
)
_CONTROL = "quadruped-walk", "walker-run", "cheetah-run"
_FINE_CONTROL = "finger-turn_hard", "cartpole-swingup_sparse", "acrobot-swingup"
_HELD_OUT_CONTROL = "reacher-hard", "ball_in_cup-catch", "pendulum-swingup"
LEAST_MEANS = {"dm_control": 500}
"""The groups whose target is a mean of their tasks' medians."""
_SHORT_HORIZON = "--set=gamma=0.9", "--set=n_step=1"
_DECAY = "--set=lr=linear:1e-3:0"
_REPEAT_FIRST = *env_flags("popgym.envs:RepeatFirstEasy"), *_SHORT_HORIZON
_UNTIL_SOLVED = "--set=recurrent=lstm", "--eval-every=5000", "--stop-return=500"
_BLIND_CARTPOLE = Target(
    "memory",
    "dqn",
    "CartPole, no velocities",
    150_000,
    475,
    _own("without_velocities", id="CartPole-v1"),
)
_BLIND_PENDULUM = _own("without_velocities", id="Pendulum-v1")
_PARKING = *_own("parking"), "--max-episode-steps=100", "--set=gamma=0.98", _DECAY
_SPREAD = *env_flags("mpe2.simple_spread_v4:parallel_env"), *_SHORT_HORIZON, _DECAY
_CAR = _by_id("data", "dqn", "MountainCar-v0", 20_000, -150)

TARGETS = [
    *(_by_id("classic", algo, "CartPole-v1", 100_000, 475, 5) for algo in _VALUE_AGENTS),
    *(_by_id("classic", algo, "Acrobot-v1", 100_000, -100, 5) for algo in _VALUE_AGENTS),
    *(_by_id("classic", algo, "LunarLander-v3", 300_000, 200, 5) for algo in _VALUE_AGENTS),
    _by_id("classic", "sac", "Pendulum-v1", 20_000, -200, 5),
    _by_id("classic", "sac", "LunarLanderContinuous-v3", 150_000, 200, 5),
    *(_by_id("mujoco", "sac", f"{task}-v5", 100_000, least) for task, least in _MUJOCO.items()),
    *(
        Target(
            "grids", "dqn", game, 1_000_000, least, env_flags("minatar.gym:BaseEnv", game=game), 1
        )
        for game, least in _MINATAR.items()
    ),
    *(_dm_control("dm_control", task) for task in (*_CONTROL, *_FINE_CONTROL)),
    *(_dm_control("held_out_control", task) for task in _HELD_OUT_CONTROL),
    *(_from_pixels(task, least) for task, least in _DRQ_V2.items()),
    *(_by_id("longer", "sac", f"{task}-v5", 300_000, least) for task, least in _XQC.items()),
    _sticky("Seaquest", 3_222)._replace(group="longer", steps=2_000_000),
    _door_key("5x5", 100_000, 1),
    _door_key("8x8", 500_000, 3),
    Target("sparse", "dqn", "DeepSea", 200_000, 0.98, env_flags("tools.learning.sparse:DeepSea")),
    _SHORT_BREAKOUT,
    _SHORT_BREAKOUT._replace(algo="muzero", least=15),  # above DQN's median
    _pong("dqn", 500_000, 18),
    _pong("qrdqn", 1_000_000, 10),
    *(_sticky(game, least) for game, least in _ATARI.items()),
    *_with_baseline(_BLIND_CARTPOLE, "recurrent=lstm"),
    _BLIND_CARTPOLE._replace(
        flags=(*_BLIND_CARTPOLE.flags, *_UNTIL_SOLVED), variant="lstm until solved", policy="best"
    ),
    *_with_baseline(
        Target("memory", "sac", "Pendulum, no velocity", 20_000, -250, _BLIND_PENDULUM),
        "recurrent=lstm",
    ),
    *_with_baseline(
        Target("memory", "dqn", "RepeatFirstEasy", 20_000, 0.9, _REPEAT_FIRST), "recurrent=lstm"
    ),
    Target("agents", "dqn", "simple_spread", 150_000, -60, _SPREAD),
    *_with_baseline(
        Target("goals", "dqn", "15 bits", 20_000, 0.9, _own("BitFlipping"), info="is_success"),
        "her=future",
    ),
    Target(
        "goals", "sac", "parking", 50_000, 0.9, (*_PARKING, "--set=her=future"), info="is_success"
    ),
    _CAR._replace(variant="20 demonstrations", data=("demonstrations", data.scripted_car)),
    _CAR._replace(variant="no demonstrations", least=None),
    _by_id("data", "sac", "Hopper-v5", 30_000, data.MIDDLING_HOPPER)._replace(
        variant="offline", data=("dataset", data.middling_hopper)
    ),
    Target("actions", "dqn", "ten dials", 50_000, 9.9, _own("Dials")),
    Target("actions", "sac", "a dial and a number", 8_000, 9.5, _own("Dials", is_hybrid=True)),
]
