"""Tests of wrappers, validation environments and shared simulators."""

import contextlib
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Box, Discrete

from ringrl.api.arguments import Arguments
from ringrl.core.errors import RefusedError, RingrlWarning
from ringrl.core.user_code import pickled_arguments
from ringrl.envs.gym import GymEnvironments
from ringrl.envs.shared_simulators import require_independent
from ringrl.envs.sources import EnvSource

from rigs import ONE, Scripted, make_config, make_environments, stepped


@contextlib.contextmanager
def source_of(evaluation=False, **flags):
    arguments = Arguments()
    config = make_config(**arguments.parse(flags))
    with pickled_arguments.providing(arguments.objects):
        yield EnvSource(config, evaluation=evaluation)


def first_reward(source):
    environments = source.make(1)
    environments.reset(ONE, [0])
    environments.step(np.array([0]))
    return environments.rewards[0]


def add_one(env):
    return wrappers.TransformReward(env, lambda reward: reward + 1)


def test_wrappers_apply_innermost_first_and_to_validation_too():
    double = partial(wrappers.TransformReward, func=lambda reward: 2 * reward)
    flags = {"env": Scripted, "env_kwargs": {"reward": 1}, "eval_env_kwargs": {"reward": 10}}
    for evaluation, expected in {False: 4, True: 22}.items():
        with source_of(evaluation, **flags, wrapper=[f"{__file__}:add_one", double]) as source:
            assert first_reward(source) == expected


@pytest.mark.parametrize(
    ("wrapper", "words"),
    [
        ("gymnasium.wrappers:ClipRewards", "ClipReward'"),
        ("no_such_package:Wrap", "--wrapper no_such_package:Wrap needs a module"),
        ("gymnasium.wrappers:TimeLimit", "requires max_episode_steps"),
        ("builtins:repr", "not an environment"),
        ("math:pi", "neither a class nor a function"),
    ],
)
def test_a_wrapper_that_cannot_work_is_refused(wrapper, words):
    with pytest.raises(RefusedError, match=words):
        make_environments("CartPole-v1", wrapper=[wrapper])


def test_validation_keeps_the_arguments_that_are_not_given_anew():
    flags = {"env": Scripted, "env_kwargs": {"reward": np.int64(3), "actions": Discrete(9)}}
    with source_of(True, **flags, eval_env_kwargs={"reward": 5}) as source:
        assert (first_reward(source), source.make(1).spec.action_count) == (5, 9)
    with source_of(**flags, eval_env=lambda: Scripted()) as source:
        training = source.make(1).spec
        with pytest.raises(RefusedError, match=r"validation environment has actions .* 0 to 3"):
            source.check_evaluation(training)


def steeper():
    env = gymnasium.make("MountainCar-v0")
    env.unwrapped.goal_position = -0.6
    return env


CAR = partial(gymnasium.make, "MountainCar-v0")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, -110),
        ({"max_episode_steps": 200}, -110),
        ({"env": lambda: wrappers.RecordEpisodeStatistics(CAR())}, -110),
        ({"max_episode_steps": 50}, None),
        ({"eval_max_steps": 50}, None),
        ({"env_kwargs": {"goal_velocity": 1}}, None),
        ({"eval_env_kwargs": {"goal_velocity": 1}}, None),
        ({"wrapper": add_one}, None),
        ({"env": lambda: add_one(CAR())}, None),
        ({"env": lambda: CAR(max_episode_steps=50)}, None),
        ({"env": lambda: wrappers.TimeLimit(CAR(), 50)}, None),
        ({"env": lambda: CAR().unwrapped}, None),
        ({"env": steeper}, None),
    ],
)
def test_a_solved_return_holds_only_for_the_task_that_it_was_set_for(flags, expected):
    with source_of(**{"env": "MountainCar-v0"} | flags) as source:
        assert source.make(1).spec.solved_return == expected


class Holder(Scripted):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner


@pytest.mark.parametrize("wrap", [lambda env: env, add_one, Holder])
def test_one_object_is_never_stepped_as_two_environments(wrap):
    env = Scripted()
    first = GymEnvironments(lambda: wrap(env), 1, None)
    with pytest.raises(RefusedError, match="same Scripted instance"):
        GymEnvironments(lambda: wrap(env), 1, None)
    first.close()
    GymEnvironments(lambda: wrap(env), 1, None).close()
    with pytest.raises(RefusedError, match="same Scripted instance"):
        GymEnvironments(lambda: wrap(env), 2, None)


def test_a_shared_simulator_is_warned_of():
    simulator = type("Simulator", (), {"reset": print, "step": print})()
    with pytest.warns(RingrlWarning, match="share one Simulator"):
        GymEnvironments(lambda: Holder(simulator), 2, None)


class Simulator:
    def __init__(self):
        self.times = {}

    def reset(self, slot):
        self.times[slot] = 0

    def step(self, slot):
        self.times[slot] += 1
        return self.times[slot] + np.random.random()


class Client(Holder):
    def __init__(self, simulator, slot):
        super().__init__(simulator)
        self.slot = slot

    def reset(self, **options):
        self.inner.reset(self.slot)
        return [0, 0], {}

    def step(self, action):
        return [self.inner.step(self.slot), 0], 0.0, False, False, {}


@pytest.mark.filterwarnings("ignore:An actor's environments share")
def test_a_shared_simulator_is_refused_only_if_it_mixes_their_steps():
    simulator = Simulator()
    first, apart, mixed = (
        GymEnvironments(partial(Client, simulator, slot), 1, None) for slot in (0, 1, 0)
    )
    require_independent(first, apart, apart.shared_simulator)
    with pytest.raises(RefusedError, match="share one Simulator instance, and a step of one"):
        require_independent(first, mixed, mixed.shared_simulator)


def test_call_reaches_every_environment_through_its_wrappers():
    made = []

    class Levels(Scripted):
        def set_level(self, level, *, method):
            made.append((self, level, method))

    environments = GymEnvironments(lambda: add_one(Levels()), 3, None)
    environments.call("set_level", 2, method="up")
    assert (len({env for env, *_ in made}), {tuple(rest) for _, *rest in made}) == (3, {(2, "up")})
    with pytest.raises(RefusedError, match=r"'set_levl'.*'set_level'"):
        environments.call("set_levl")


def test_environments_must_agree_on_their_spaces_and_keep_them():
    sizes = iter([2, 3])
    with pytest.raises(RefusedError, match="Environment 1 differs from the first"):
        GymEnvironments(lambda: Scripted(actions=Discrete(next(sizes))), 2, None)

    class Growing(Scripted):
        def reset(self, **options):
            self.action_space = Box(0, 5, (1,))
            return super().reset(**options)

    with pytest.raises(RefusedError, match="changed its spaces in reset"):
        stepped(Growing(actions=Box(0, 1, (1,))))


def test_minigrid_names_the_wrapper_that_it_needs_and_runs_with_it():
    with pytest.raises(RefusedError, match=r"Drop 'mission'.* (\S+:ImgObsWrapper)"):
        make_environments("minigrid:MiniGrid-Empty-5x5-v0")
    flags = {"env": "minigrid:MiniGrid-Empty-5x5-v0", "wrapper": "minigrid.wrappers:ImgObsWrapper"}
    with source_of(**flags) as source:
        assert (first_reward(source), source.make(1).observations.shape) == (0, (1, 7, 7, 3))


def test_the_advice_for_a_box_of_actions_works():
    with pytest.raises(RefusedError) as refusal:
        _ = make_environments("Pendulum-v1").spec.action_count
    names = {"gymnasium": gymnasium, "choices": np.float32([[-2], [2]])}
    advice = str(refusal.value).partition("with ")[2].rstrip(".")
    environments = stepped(eval(advice, names | {"env": gymnasium.make("Pendulum-v1")}), 1)
    assert environments.first.unwrapped.last_u == 2
