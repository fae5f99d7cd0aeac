"""With no setting changed, each agent finds optima that are known exactly.

These are the quick tasks. `make marks ARGS=known` has more tasks, and three seeds of each.
"""

import functools

import gymnasium
import numpy as np
import pytest

import ringrl
from tools.learning import control, tabular
from tools.learning.known_answers import GAMMA, TOLERANCE, Errors, errors_of, is_right

from marks import extended

pytestmark = pytest.mark.usefixtures("nothing_left")


def trained(env, **flags):
    run = ringrl.train(env=env, serial=True, threads=1, quiet=True, **flags)
    return ringrl.load_policy(run.dir, policy="final")


@pytest.mark.parametrize(
    ("name", "optimum"),
    [("FrozenLake-v1", 0.5420), ("CliffWalking-v1", -(1 - GAMMA**13) / (1 - GAMMA))],
)
def test_the_models_optimum_is_what_its_best_policy_earns(name, optimum):
    env = gymnasium.make(name).unwrapped
    model = tabular.Model(env, GAMMA)
    best, returns = model.best_policy(), np.zeros(400)
    assert model.value(best) == pytest.approx(optimum, abs=1e-4)
    for episode in range(len(returns)):
        state, discount, is_over = env.reset(seed=episode)[0], 1, False
        while not is_over:
            state, reward, is_over, *_ = env.step(best[state])
            returns[episode] += discount * reward
            discount *= GAMMA
    assert returns.mean() == pytest.approx(optimum, abs=0.05)


def test_no_linear_policy_beats_the_regulators_optimum():
    env = control.Regulator()
    gains = [(k, d) for k in (1.2, 1.5, 1.8) for d in (1.5, 1.85, 2.2)]
    best = max(env.value(lambda state, gain=gain: -np.array([gain]) @ state) for gain in gains)
    assert 1.005 * env.optimum() < best < env.optimum()


def test_an_answer_is_right_by_the_median_size_of_each_error():
    assert is_right([Errors(0, 0.04), Errors(-0.5, -0.04), Errors(0, 0.5)])
    assert not is_right([Errors(0, 0.06), Errors(0, -0.06), Errors(0, 0)])
    assert not is_right([Errors(-0.06, None)])


@pytest.mark.parametrize(
    ("algo", "task", "steps"),
    [
        ("dqn", tabular.ledge, 12_000),
        ("dqn", tabular.jackpot, 15_000),
        extended("qrdqn", tabular.bets, 20_000),
        extended("dqn", tabular.bets, 20_000),
        extended("qrdqn", tabular.jackpot, 15_000),
        extended("rainbow", tabular.bets, 20_000),
        extended("rainbow", tabular.jackpot, 15_000),
        extended("muzero", tabular.ledge, 30_000),
        extended("muzero", tabular.bets, 20_000),
    ],
)
def test_a_discrete_agent_finds_the_best_action_of_every_state(algo, task, steps):
    policy, model = trained(task, algo=algo, steps=steps), tabular.Model(task(), GAMMA)
    best = model.best_policy()
    assert [policy(state) for state in range(len(best))] == best.tolist()
    # A bet's estimate is as noisy as the mean of its few rare outcomes.
    tolerance = 3 * TOLERANCE if task is tabular.bets else TOLERANCE
    expected = model.action_values(best).max(1)
    found = [policy.values(state).max() for state in range(len(best))]
    np.testing.assert_allclose(found, expected, rtol=tolerance)


@pytest.mark.parametrize("kind", ["peak", extended("edge")])
def test_sac_finds_the_best_action_of_a_bandit(kind):
    bandit = functools.partial(control.Bandit, kind)
    assert is_right([errors_of(trained(bandit, steps=5_000), bandit())])


@pytest.mark.extended
@pytest.mark.parametrize(("push", "steps", "seed"), [(0, 25_000, 4), (0.05, 100_000, 2)])
def test_sac_finds_a_regulators_optimum_although_its_first_episodes_blow_up(push, steps, seed):
    regulator = functools.partial(control.Regulator, push=push)
    assert is_right([errors_of(trained(regulator, steps=steps, seed=seed), regulator())])


@pytest.mark.extended
def test_ppo_steadies_a_regulator_whose_episodes_end_far_from_all_other_states():
    paying = functools.partial(control.Regulator, pays=True)
    assert is_right([errors_of(trained(paying, algo="ppo", steps=200_000), paying())])


def record(env, choose, count):
    rows, is_over = [], True
    for step in range(count):
        if is_over:
            state = env.reset(seed=step)[0]
        action = choose()
        following, reward, is_over, *_ = env.step(action)
        rows.append((state, action, reward, following, is_over, False))
        state = following
    names = "observations", "actions", "rewards", "next_observations", "terminated", "truncated"
    np.savez("data.npz", **dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)))
    return "data.npz"


def test_offline_dqn_beats_the_data_and_keeps_to_the_actions_in_it():
    """The data mostly leaves the ledge, and never takes action 2."""
    rng = np.random.default_rng(0)
    data = record(tabular.ledge(), lambda: int(rng.random() < 0.6), 8_000)
    policy = trained(tabular.ledge, dataset=data, updates=3_000, eval_every=0)
    assert is_right([errors_of(policy, tabular.ledge())])
    assert all(policy.values(state).argmin() == 2 for state in range(5))


@pytest.mark.parametrize(
    ("high", "least", "most"), [(4, 0.95, 1), (1, 0, 0.6)], ids=["complete", "narrow"]
)
@pytest.mark.extended
def test_offline_sac_beats_the_data_as_far_as_that_reaches(high, least, most):
    """The best action is (1, 3.5), and the data's are uniform from 0 to `high`."""
    rng, bandit = np.random.default_rng(0), control.Bandit()
    data = record(bandit, lambda: rng.uniform(0, high, 2).astype("f4"), 4_000)
    policy = trained(control.Bandit, dataset=data, updates=3_000, eval_every=0)
    assert least < bandit.value(policy) < most
