"""Flow control against simulated actors, in any order of turns. Real ones are in test_training."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringrl.core.config import FREE
from ringrl.learner.flow import FlowControl

from rigs import make_config


@given(
    actors=st.integers(1, 8),
    width=st.sampled_from([1, 2, 8]),
    ratio=st.sampled_from([0.5, 1, 8, 32]),
    learner_share=st.floats(0.05, 0.95),
    seed=st.integers(0, 99),
)
def test_the_ratio_holds_whichever_side_is_faster(actors, width, ratio, learner_share, seed):
    rng = np.random.default_rng(seed)
    flow = FlowControl(make_config(envs_per_actor=width, samples_per_insert=ratio), 0)
    steps, limits, updates = [0] * actors, [0] * actors, 0
    for _ in range(10**6):
        total = sum(steps)
        if total >= 10_100:
            break
        if rng.random() < learner_share:
            if flow.may_update(total):
                flow.count_update()
                updates += 1
            continue
        actor = rng.integers(actors)
        if flow.may_grant(total):
            limits[actor] = steps[actor] + flow.quota(total, actors)
        steps[actor] = limits[actor]
    assert total >= 10_100
    assert updates * 32 / (total - 100) == pytest.approx(ratio, rel=0.02)


@pytest.mark.parametrize("ratio", [0.5, 8, 32, FREE])
@pytest.mark.parametrize("steps", [0, 140, 1001])
def test_it_knows_how_long_the_actors_will_sleep(ratio, steps):
    flow = FlowControl(make_config(samples_per_insert=ratio), 0)
    foretold, updates = flow.updates_until_grant(steps), 0
    while not flow.may_grant(steps):
        flow.count_update()
        updates += 1
    assert foretold <= updates <= foretold + 1


@pytest.mark.parametrize("ratio", [0.1, 8, 32, 100])
@pytest.mark.parametrize("steps", [101, 140, 1001])
def test_it_knows_how_many_updates_may_follow_each_other(ratio, steps):
    flow = FlowControl(make_config(samples_per_insert=ratio), 0)
    foretold, updates = flow.updates_owed(steps), 0
    while flow.may_update(steps):
        flow.count_update()
        updates += 1
    assert foretold <= updates <= foretold + 1


def test_a_gpu_has_work_until_slow_actors_have_answered():
    flow, actors, answer_ticks = FlowControl(make_config(device="cuda"), 0), 13, 40
    steps, idle_ticks, answers = 0, 0, {}
    for tick in range(5000):  # each is one update's time
        steps += answers.pop(tick, 0)
        if not answers and flow.may_grant(steps):
            answers[tick + answer_ticks] = actors * flow.quota(steps, actors)
        if flow.may_update(steps):
            flow.count_update()
        else:
            idle_ticks += tick > 1000
    assert idle_ticks == 0


def test_nothing_is_learnt_before_learning_starts():
    flow = FlowControl(make_config(learning_starts=100), 0)
    assert (flow.may_update(100), flow.may_update(101), flow.may_grant(100)) == (False, True, True)


def test_only_steps_that_can_be_sampled_count_towards_learning_starts():
    flow = FlowControl(make_config(learning_starts=100, envs_per_actor=8), 0, lookahead=51)

    def is_due(env_steps, transitions):
        flow.follow(env_steps, transitions)
        return flow.may_update(env_steps)

    assert [is_due(steps, steps - 400) for steps in (408, 496, 504)] == [False, False, True]
    flow.count_update()
    assert not flow.may_update(504)  # and it owes nothing for those 400


def test_a_ring_that_evicts_before_learning_starts_does_not_wait_for_ever():
    flow = FlowControl(config := make_config(learning_starts=100), 0, lookahead=3)
    flow.follow(env_steps := 101 + 2 * config.streams, transitions=90)
    assert flow.may_update(env_steps)


def test_a_later_learner_starts_with_no_debt():
    flow = FlowControl(make_config(), env_steps=50_000, transitions=2_000)
    assert (flow.may_update(50_000), flow.may_grant(50_000)) == (False, True)


def test_a_run_that_lost_its_replay_refills_it_first():
    flow = FlowControl(make_config(learning_starts=100), env_steps=50_000, transitions=0)
    assert (flow.may_update(50_100), flow.may_update(50_101)) == (False, True)


def test_free_throttles_neither_side():
    flow = FlowControl(make_config(samples_per_insert=FREE), 0)
    assert flow.may_grant(10**9)
    for _ in range(1000):
        flow.count_update()
    assert flow.may_update(100)
