import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ringrl.core.errors import RingrlError
from ringrl.learner.feed import make_feed
from ringrl.learner.sampler import LEAST_PRIORITY
from ringrl.shm.layout import tree_levels
from ringrl.shm.priorities import PriorityTree

from rigs import SMALL_RING, Ring, Writer


def empty_tree(size):
    leaves, *sums = tree_levels(size)
    return PriorityTree(np.zeros(leaves, np.float32), np.zeros(sum(sums)))


def find(tree, points):
    slots = np.zeros(len(points), np.int64)
    tree.find(np.asarray(points, float), slots)
    return slots


@given(size=st.sampled_from([1, 2, 15, 16, 17, 256, 257, 5000]), seed=st.integers(0, 2**32))
def test_the_tree_agrees_with_a_linear_search(size, seed):
    rng = np.random.default_rng(seed)
    tree, plain = empty_tree(size), np.zeros(size)
    for _ in range(10):
        slots = rng.choice(size, min(size, 8), replace=False)
        plain[slots] = rng.integers(9, size=len(slots))  # whole numbers sum exactly
        tree.update(slots, plain[slots].astype(np.float32))
        first, end = sorted(rng.choice(size + 1, 2, replace=False))
        plain[first:end] = tree.leaves[first:end] = rng.integers(2)
        tree.refresh(first, end)

        assert tree.total == plain.sum()
        points = np.arange(plain.sum())
        expected = np.searchsorted(plain.cumsum(), points, side="right")
        np.testing.assert_array_equal(find(tree, points), expected)


def test_a_point_past_the_end_lands_on_a_slot_that_has_a_priority():
    tree = empty_tree(1000)
    tree.update(np.array([3, 600]), np.array([0.1, 0.7], np.float32))
    assert find(tree, [0, tree.total, 2 * tree.total]).tolist() == [3, 600, 600]


def test_sums_do_not_drift():
    tree, rng = empty_tree(300), np.random.default_rng(0)
    slots = np.arange(300)
    for _ in range(200):
        tree.update(slots, (10.0 ** rng.uniform(-6, 9, 300)).astype(np.float32))
    tree.update(slots, np.zeros(300, np.float32))
    assert tree.total == 0


@pytest.mark.parametrize("exponent", [0, 0.5])
def test_drawing_ahead_changes_no_batch(exponent):
    ring = Ring(priority_exponent=exponent)
    Writer(ring).step(100).commit()
    leaves, seen = ring.ledger.tree.leaves.copy(), {1: [], 3: []}
    for ahead, batches in seen.items():
        ring.ledger.tree.update(np.arange(len(leaves)), leaves)
        rng = np.random.default_rng(0)
        feed = make_feed(ring.ledger, ring.env, ring.replay, 5, rng, None, most_ahead=ahead)
        for _ in range(7):
            batches.append(copy.deepcopy(vars(feed.next_batch())))
            feed.take_priorities(torch.arange(5.0) * 100)
    torch.testing.assert_close(seen[3], seen[1])


def prioritized_ring():
    ring = Ring(priority_exponent=0.5)
    ring.replay = type(ring.replay)(**vars(ring.replay) | {"importance_exponent": 0.4})
    writer = Writer(ring).step(30)
    writer.commit()
    return ring, writer


def test_draws_and_weights_follow_the_priorities():
    ring, _ = prioritized_ring()
    sampler, sample, _ = ring.sampler(20_000)
    sampler.draw()
    sampler.update_priorities((sample.slots % 7).astype(float))
    sampler.draw()

    slots, counts = np.unique(sample.slots, return_counts=True)
    assert len(slots) == ring.ledger.transitions
    probabilities = (slots % 7 + LEAST_PRIORITY) ** 0.5
    probabilities /= probabilities.sum()
    expected = probabilities * len(sample.slots)
    assert (abs(counts - expected) < 5 * np.sqrt(expected)).all()
    weights = (len(slots) * probabilities) ** -0.4
    weights = weights[np.searchsorted(slots, sample.slots)]
    np.testing.assert_allclose(sample.weights, weights / weights.max(), rtol=1e-5)


@pytest.mark.parametrize(("recency", "share"), [(1, 1), (2, 1), (4, 1), (4, 0.5), (4, 0.3), (4, 0)])
def test_recency_makes_a_fraction_of_the_samples_the_newest_of_several_draws(recency, share):
    ring = Ring(replace(SMALL_RING, blocks=6))
    ring.replay = replace(ring.replay, recency=recency, recent_share=share)
    writer, leaves = Writer(ring, streams=1), ring.ledger.tree.leaves
    arrivals = np.zeros(len(leaves))
    for step in range(400):  # the ring wraps, so a later slot is not a newer one
        arrivals[leaves == 0] = step
        writer.step().commit()
    oldest_first = sorted(np.flatnonzero(leaves), key=arrivals.__getitem__)
    assert oldest_first != sorted(oldest_first)

    sampler, sample, _ = ring.sampler(100_000)
    sampler.draw()
    even = np.linspace(0, 1, len(oldest_first) + 1)[1:]
    expected = share * even**recency + (1 - share) * even
    for slots in np.split(sample.slots, 2):  # SAC's policy learns from the first half alone
        counts = np.bincount(slots, minlength=len(leaves))[oldest_first]
        np.testing.assert_allclose(counts.cumsum() / len(slots), expected, atol=0.01)


def test_a_new_transition_gets_the_highest_priority_so_far():
    ring, writer = prioritized_ring()
    sampler, _, _ = ring.sampler(1)
    sampler.draw()
    sampler.update_priorities(np.array([100 - LEAST_PRIORITY]))
    known = ring.ledger.tree.leaves > 0
    writer.step(10).commit()
    leaves = ring.ledger.tree.leaves
    assert np.unique(leaves[(leaves > 0) & ~known]) == pytest.approx([10])


def test_priorities_for_a_reused_block_are_dropped():
    ring, writer = prioritized_ring()
    sampler, _, _ = ring.sampler(64)
    sampler.draw()
    writer.step(1500).commit()
    before = ring.ledger.tree.leaves.copy()
    sampler.update_priorities(np.zeros(64))
    np.testing.assert_array_equal(ring.ledger.tree.leaves, before)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1, 1e300])
def test_a_bad_priority_is_refused_and_changes_nothing(bad):
    ring, _ = prioritized_ring()
    sampler, _, _ = ring.sampler(2)
    sampler.draw()
    with pytest.raises(RingrlError, match="priorities"):
        sampler.update_priorities(np.array([5, bad]))
    assert ring.ledger.tree.total == ring.ledger.transitions
