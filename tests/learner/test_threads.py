from collections import Counter

import pytest

from ringrl.learner.threads import ThreadTuner


def test_the_tuner_settles_on_the_fastest_count_and_follows_a_change():
    tuner = ThreadTuner(most=6, cores=6)
    for update_s, best in [({6: 3, 3: 2, 1: 5}, 3), ({6: 9, 3: 7, 1: 5}, 1)]:
        used = Counter()
        for _ in range(100_000):
            used[threads := tuner.threads(working_actors=0)] += 1
            tuner.record(update_s[threads])
        assert used[best] > 88_000


@pytest.mark.parametrize(
    ("stalls", "best"), [(range(4), 2), ((0, 1, 2, 20, 47), 2), (range(0, 99, 5), 1)]
)
def test_only_stalls_that_keep_coming_count(stalls, best):
    tuner, update = ThreadTuner(most=2, cores=2), 0
    while tuner.is_trying:
        threads = tuner.threads(working_actors=0)
        tuner.record(9 if threads == 2 and update in stalls else 1 / threads)
        update += 1
    assert tuner.threads(working_actors=0) == best


def test_a_core_is_borrowed_only_while_its_actor_sleeps():
    tuner, used = ThreadTuner(most=4, cores=4), Counter()
    for update in range(1500):
        working = [0, 1, 9][update // 5 % 3]
        threads = tuner.threads(working)
        used[working, threads] += not tuner.is_trying
        tuner.record(1 / threads)
    assert set(+used) == {(0, 4), (1, 3), (9, 1)}


@pytest.mark.parametrize("begins_at", [100, 1000, 2040])
def test_a_busy_neighbour_costs_little(begins_at):
    tuner, spent = ThreadTuner(most=2, cores=2), 0
    for update in range(begins_at + 1000):
        threads = tuner.threads(working_actors=0)
        update_s = 12 if threads == 2 and update >= begins_at else 1 / threads
        spent += update_s * (update >= begins_at)
        tuner.record(update_s)
    assert spent < 1250
