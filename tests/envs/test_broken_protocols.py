"""An environment that breaks its protocol must give correct transitions or a clear error."""

import contextlib

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode

from ringrl import RingrlError
from ringrl.envs.interfaces import host
from ringrl.envs.random_play import play_randomly

from vectors import NEAR, VECTORS

TIME = Box(0, 99, (1,))


class Clock(gymnasium.Env):
    """Counts to 3, always in the same array."""

    observation_space, action_space = TIME, Discrete(2)

    def __init__(self):
        self.time = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.time[:] = 0
        return self.time, {}

    def step(self, action):
        self.time += 1
        return self.time, 1.0, False, self.time[0] == 3, {}


def times_seen(make, steps=40):
    """Returns each stream's observation after every step in which it acted."""
    with contextlib.closing(host(make, 1, None, 0, 1)) as environments:
        seen = [[] for _ in range(environments.count)]
        for _ in play_randomly(environments, steps):
            for i in np.flatnonzero(environments.acted):
                seen[i].append(int(environments.observations[i, 0]))
        return seen


def assert_counts_to(lengths, seen):
    for length, times in zip(lengths, seen, strict=True):
        assert len(times) > 2 * length
        assert times == [t % length + 1 for t in range(len(times))]


@pytest.mark.parametrize("kind", [*NEAR, "async"])
def test_a_reused_array_does_not_lose_the_final_observation(kind):
    assert_counts_to([3, 3], times_seen(lambda: VECTORS[kind]([Clock] * 2)))


@pytest.mark.parametrize(("kind", "steps"), [("async, same step", 3), ("subprocesses", 15)])
def test_a_final_observation_overwritten_in_a_subprocess_is_an_error(kind, steps):
    with pytest.raises(RingrlError, match=r"final_obs.*overwritten"):
        times_seen(lambda: VECTORS[kind]([Clock] * 2), steps)
    copying = gymnasium.wrappers.TransformObservation
    fresh = [lambda: copying(Clock(), np.copy, TIME)] * 2
    assert_counts_to([3, 3], times_seen(lambda: VECTORS[kind](fresh)))


@pytest.mark.parametrize("kind", ["SAME_STEP", "async, same step"])
def test_an_episode_may_truly_end_where_the_next_begins(kind):
    def dial():
        return gymnasium.wrappers.TransformObservation(Clock(), lambda time: time % 3, TIME)

    assert times_seen(lambda: VECTORS[kind]([dial]), 45) == [[1, 2, 0] * 15]


def test_a_borrowed_vector_is_left_as_it_was():
    vector = NEAR["SAME_STEP"]([Clock])
    host(lambda: vector, 1, None, 0, 1).release()
    assert "step" not in vars(vector.envs[0])


def test_a_single_environment_that_resets_itself_gives_its_final_observation():
    class Eager(Clock):
        def step(self, action):
            observation, *results, is_cut, info = super().step(action)
            if is_cut:
                info = {"final_observation": observation.copy()}
                self.reset()
            return observation, *results, is_cut, info

    assert_counts_to([3], times_seen(Eager))


class Clocks(gymnasium.vector.VectorEnv):
    """Two clocks that count to 3 and to 4. They may declare the wrong autoreset mode."""

    num_envs, single_observation_space, single_action_space = 2, TIME, Discrete(2)

    def __init__(self, declared, real, gives_final=np.copy, info=None):
        self.metadata = {"autoreset_mode": AutoresetMode[declared]}
        self.real, self.gives_final, self.info = real, gives_final, info or {}
        self.time, self.ended = np.zeros((2, 1), np.float32), np.zeros(2, bool)

    def reset(self, *, seed=None, options=None):
        which = options["reset_mask"] if options and self.real == "DISABLED" else slice(None)
        self.time[which] = self.ended[which] = 0
        return self.time, {}

    def step(self, actions):
        idle = self.ended & (self.real == "NEXT_STEP")
        self.time += 1
        self.time[idle] = 0
        self.ended, info = self.time[:, 0] >= [3, 4], dict(self.info)
        if self.real == "SAME_STEP":
            info |= {"final_obs": self.gives_final(self.time)} if self.gives_final else {}
            self.time[self.ended] = 0
        return self.time, 1.0 - idle, np.zeros(2, bool), self.ended, info


@pytest.mark.parametrize("real", [mode.name for mode in AutoresetMode])
@pytest.mark.parametrize("declared", [mode.name for mode in AutoresetMode])
def test_a_vector_that_contradicts_its_autoreset_mode_is_an_error(declared, real):
    if declared == real:
        assert_counts_to([3, 4], times_seen(lambda: Clocks(declared, real)))
        return
    for gives_final in (np.copy, None):
        with pytest.raises(RingrlError, match="autoreset_mode"):
            times_seen(lambda: Clocks(declared, real, gives_final))  # noqa: B023


def test_a_final_observation_that_is_a_view_of_the_new_one_is_named():
    with pytest.raises(RingrlError, match="overwritten"):
        times_seen(lambda: Clocks("SAME_STEP", "SAME_STEP", lambda time: time), steps=3)


def test_gymnasiums_vector_goes_by_its_own_mode_whatever_its_metadata_says():
    vector = NEAR["SAME_STEP"]([Clock])
    vector.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    assert_counts_to([3], times_seen(lambda: vector))


def first_infos(make):
    environments = host(make, 1, None, 0, 1)
    for _ in play_randomly(environments, 3):
        pass
    return environments.infos[0]


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP"])
def test_only_what_has_an_entry_for_each_environment_is_reported(mode):
    info = {"score": [5, 6], "short": np.zeros(1), "long": np.zeros(3), "ragged": [[1], [2, 3]]}
    info |= {"name": "ab", "fps": 60, "nested": {"short": [1], "lives": np.array([2, 3])}}
    assert first_infos(lambda: Clocks(mode, mode, info=info)) == {"score": 5, "nested.lives": 2}


def test_envpools_ids_are_not_reported():
    ids = {"env_id": np.arange(2)}
    pool = Clocks("NEXT_STEP", "NEXT_STEP", info=ids | {"players": ids, "lives": [2, 3]})
    pool.all_env_ids, pool.is_async = ids["env_id"], False
    assert first_infos(lambda: pool) == {"lives": 2}


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP"])
def test_a_vector_wrappers_episode_statistics_are_reported(mode):
    recording = gymnasium.wrappers.vector.RecordEpisodeStatistics
    assert first_infos(lambda: recording(NEAR[mode]([Clock] * 2))) == {
        "episode.r": 3,
        "episode.l": 3,
    }


class Lingering:
    """Its agents end after 3 and 5 steps, and it never takes them out of `agents`."""

    possible_agents = agents = ("a", "b")

    def __init__(self, flags=lambda t: {"a": t >= 3, "b": t >= 5}):
        self.flags = flags
        self.observation_space, self.action_space = lambda name: TIME, lambda name: Discrete(2)

    def reset(self, seed=None, options=None):
        self.t = 0
        return dict.fromkeys(self.agents, np.zeros(1)), {}

    def step(self, actions):
        assert actions.keys() == {"a", "b"}
        self.t += 1
        observations, rewards = (dict.fromkeys(self.agents, value) for value in ([self.t], 1))
        return observations, rewards, self.flags(self.t), {}, {}


def test_ended_agents_that_stay_listed_add_no_steps_or_rewards():
    assert_counts_to([3, 5], times_seen(Lingering))
    environments = host(Lingering, 1, None, 0, 1)
    for _ in play_randomly(environments, 5):
        pass
    assert environments.infos[0] == {"return.a": 3, "return.b": 5}


def test_rllibs_all_flag_ends_every_agent():
    assert_counts_to([4, 4], times_seen(lambda: Lingering(lambda t: {"__all__": t == 4})))


def test_an_agent_that_continues_after_its_end_is_an_error():
    with pytest.raises(RingrlError, match=r"'a' stayed in env\.agents"):
        times_seen(lambda: Lingering(lambda t: {"a": t == 3, "b": t == 5}))
