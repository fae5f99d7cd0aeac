from collections import Counter

from ringrl.learner.threads import ThreadTuner


def test_the_tuner_settles_on_the_fastest_count_and_follows_a_change():
    tuner = ThreadTuner(most=6)
    for update_s, best in [({6: 3, 3: 2, 1: 5}, 3), ({6: 9, 3: 7, 1: 5}, 1)]:
        used = Counter()
        for _ in range(100_000):
            used[tuner.threads] += 1
            tuner.record(update_s[tuner.threads])
        assert used[best] > 88_000
