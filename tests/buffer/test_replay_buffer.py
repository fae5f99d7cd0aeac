"""`ringrl.ReplayBuffer`, compared with a plain list of what was added."""

import pickle
import re
import warnings
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text, Tuple
from gymnasium.vector.utils import batch_space

from ringrl import RefusedError, ReplayBuffer
from ringrl.core.errors import RingrlWarning
from ringrl.core.spaces import map_parts
from ringrl.core.system import machine

from runs import TESTS

pytestmark = pytest.mark.filterwarnings("error::ringrl.core.errors.RingrlWarning")

# A frame's shape, and how four are joined.
STACKS = {
    "new first axis": ((21, 19), np.stack),
    "channels first": ((3, 12, 12), np.concatenate),
    "channels last": ((21, 19, 1), partial(np.concatenate, axis=-1)),
    "colours last": ((12, 12, 3), partial(np.concatenate, axis=-1)),
    "vectors": ((401,), np.concatenate),
    "uncompressed vectors": ((400,), np.concatenate),
}


def noisy_play(kind, padding, seed, glitches=0.0):
    """Steps whose frames do not compress. A glitch changes an old frame, or resets unannounced."""
    rng, (shape, join) = np.random.default_rng(seed), STACKS[kind]
    while True:
        first = rng.integers(256, size=shape, dtype=np.uint8)
        frames = [first * (padding == "reset")] * 3 + [first]
        while rng.random() >= glitches:
            observation = join(frames)
            frames = [*frames[1:], rng.integers(256, size=shape, dtype=np.uint8)]
            if rng.random() < glitches:
                frames[rng.integers(3)] = ~frames[0]
            terminated, truncated = rng.random(2) < 0.015
            yield observation, rng.integers(-3, 4), join(frames), terminated, truncated
            if terminated or truncated:
                break


def fill(buffer, plays, logs, steps):
    """Each action is a number that tells which step of which environment it was."""
    for _ in range(steps):
        for play, log in zip(plays, logs, strict=True):
            log.append(next(play))
        observations, *rest = map(np.array, zip(*(log[-1] for log in logs), strict=True))
        buffer.add(observations, [[len(log) - 1, env] for env, log in enumerate(logs)], *rest)


def check(buffer, logs, gamma=0.5):
    batch, held = buffer.sample(20 * len(buffer), gamma), min(len(logs[0]), buffer.capacity // 2)
    numbers, firsts = np.unique(batch.actions, axis=0, return_index=True)
    assert numbers.tolist() == [[t, e] for t in range(len(logs[0]))[-held:] for e in (0, 1)]
    for (start, env), i in zip(numbers, firsts, strict=True):
        window = logs[env][start : start + 1]
        for step in logs[env][start + 1 : start + buffer.n_step]:
            if any(window[-1][3:]) or (step[0] != window[-1][2]).any():
                break
            window.append(step)
        assert (batch.observations[i].numpy() == window[0][0]).all()
        assert (batch.next_observations[i].numpy() == window[-1][2]).all()
        assert batch.rewards[i] == sum(step[1] * gamma**n for n, step in enumerate(window))
        assert batch.terminated[i] == window[-1][3]
        assert batch.discounts[i] == gamma ** len(window) * (not window[-1][3])


def buffer_for(kind, capacity, **options):
    shape = next(noisy_play(kind, "zero", 0))[0].shape
    space = Box(0, 255, shape, np.uint8)
    return ReplayBuffer(space, MultiDiscrete([10**6, 2]), capacity, n_envs=2, seed=0, **options)


@pytest.mark.parametrize(("glitches", "n_step"), [(0, 1), (0.1, 3), (0.9, 2)])
@pytest.mark.parametrize("kind", STACKS)
def test_it_holds_exactly_the_last_transitions_whatever_they_are(kind, glitches, n_step):
    buffer, logs = buffer_for(kind, 101, n_step=n_step), [[], []]
    plays = [noisy_play(kind, "zero", 1, glitches), noisy_play(kind, "reset", 2, glitches)]
    for steps in (1, 6, 43, 1, 150):
        fill(buffer, plays, logs, steps)
        check(buffer, logs)
        buffer = pickle.loads(pickle.dumps(buffer, protocol=5))


@pytest.mark.parametrize("kind", STACKS)
def test_each_frame_is_stored_once_and_memory_stops_growing(kind):
    buffer = buffer_for(kind, 2000)
    plays = [noisy_play(kind, "zero", 1), noisy_play(kind, "reset", 2)]
    fill(buffer, plays, [[], []], 3000)
    assert buffer.nbytes / 2000 < 1.6 * np.prod(STACKS[kind][0])  # SB3 stores eight frames


@pytest.mark.parametrize("capacity", [2, 6, 40])
def test_every_kind_of_space_comes_back_bit_for_bit(capacity):
    floats = Box(-np.inf, np.inf, (3,), np.float64)
    space = Dict(a=Tuple([Discrete(5, start=-2), floats]), b=Box(0, 1, (), np.float16))
    batched, actions = batch_space(space, 2), Box(-np.inf, np.inf, (2, 1))
    buffer, log = ReplayBuffer(space, actions, capacity, n_envs=2), []
    for step in range(30):
        log.append((batched.sample(), batched.sample()))
        log[-1][0]["a"][1][:, :2] = np.nan, -0.0
        taken = np.array([[[step], [env]] for env in (0, 1)])
        buffer.add(log[-1][0], taken, [0, 0], log[-1][1], [0, 0], [False, False])
    batch = buffer.sample(50)
    for i, ((step,), (env,)) in enumerate(batch.actions.long().tolist()):
        for found, added in zip(
            (batch.observations, batch.next_observations), log[step], strict=True
        ):
            expected = map_parts(lambda part, env=env: part[env].tobytes(), added)
            assert map_parts(lambda part, i=i: part[i].numpy().tobytes(), found) == expected


@pytest.mark.parametrize("says_valid", [True, False])
def test_steps_in_which_a_vector_environment_resets_are_left_out_or_warned_of(says_valid):
    stack = partial(gymnasium.wrappers.FrameStackObservation, stack_size=3)
    envs = gymnasium.make_vec("CartPole-v1", 2, "sync", wrappers=[stack])
    buffer = ReplayBuffer(envs.single_observation_space, envs.single_action_space, 100, 2, 2)
    observations, ended, resets = envs.reset(seed=0)[0], np.zeros(2, bool), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RingrlWarning)
        for _ in range(80):
            after, rewards, terminated, truncated, _ = envs.step(actions := np.ones(2, int))
            valid = ~ended if says_valid else None
            buffer.add(observations, actions, rewards, after, terminated, truncated, valid=valid)
            resets.append(ended.sum())
            observations, ended = after, terminated | truncated
    assert ["pass valid=" in str(each.message) for each in caught] == [True] * (not says_valid)
    if says_valid:
        assert len(buffer) == 100 - sum(resets[-50:]) < 100
        assert set(buffer.sample(999, gamma=1).rewards.tolist()) == {1, 2}


GOOD = {"observations": [1, 2], "actions": 0, "rewards": 1.0, "next_observations": [3, 4]}
GOOD |= {"terminated": False, "truncated": False}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"next_observations": [1, 2, 3]}, r"next_observations has the shape \(3,\).*\(1, 2\)"),
        ({"observations": [0.5, 1]}, "float64 that uint8 cannot hold"),
        ({"observations": [256, 1]}, "uint8 cannot hold"),
        ({"actions": 0.5}, "actions has values"),
        ({"rewards": None}, "rewards has values"),
        ({"truncated": [{}]}, "truncated has values"),
    ],
)
def test_a_wrong_step_is_refused_and_changes_nothing(change, words):
    buffer = ReplayBuffer(Box(0, 255, (2,), np.uint8), Discrete(2), 1)
    with pytest.raises(RefusedError, match="empty"):
        buffer.sample(1)
    buffer.add(**GOOD)
    with pytest.raises(RefusedError, match=words):
        buffer.add(**GOOD | {"observations": [9, 9], "rewards": 9} | change)
    batch = buffer.sample(1)
    assert (batch.observations.tolist(), batch.rewards.tolist()) == ([[1, 2]], [1])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"capacity": 0}, "capacity must be a whole number"),
        ({"n_step": 1.5}, "n_step must be a whole number"),
        ({"capacity": 5, "n_envs": 2, "n_step": 3}, "at least n_envs"),
        ({"observation_space": Text(3)}, "is Text"),
        ({"action_space": Dict(a=Discrete(2))}, "action space is Dict"),
    ],
)
def test_what_cannot_work_is_refused(change, words):
    with pytest.raises(RefusedError, match=words):
        ReplayBuffer(**{"observation_space": Discrete(2), "action_space": Discrete(2)} | change)


def test_frames_that_will_not_fit_are_warned_of_early(monkeypatch):
    budget = machine.free_memory()._replace(size=20 << 20)
    monkeypatch.setattr(machine, "free_memory", lambda: budget)
    plays = [noisy_play("vectors", "zero", seed) for seed in (1, 2)]
    with pytest.warns(RingrlWarning, match="Lower its capacity"):
        fill(buffer_for("vectors", 100_000), plays, [[], []], 2500)


def test_the_manuals_loop_runs():
    page = (TESTS.parent / "docs/replay-buffer.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    assert names["batch"].next_observations.shape == (32, 4)


def test_a_pickle_of_format_version_1_opens_and_goes_on():
    buffer = pickle.loads((TESTS / "stored/buffer-v1.pickle").read_bytes())
    plays, logs = [noisy_play("vectors", "zero", seed) for seed in (1, 2)], [[], []]
    fill(buffer_for("vectors", 8), plays, logs, 9)
    for steps in (0, 40):
        fill(buffer, plays, logs, steps)
        check(buffer, logs)
