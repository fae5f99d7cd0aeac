"""Multi-step returns end where their actions leave the policy, in every agent."""

from dataclasses import replace

import pytest
import torch

from ringrl import DQN, SAC, MuZero
from ringrl.agents.muzero.targets import unroll_targets
from ringrl.agents.parts.backbone import Unrolled
from ringrl.agents.parts.returns import cut_windows
from ringrl.agents.parts.sequences import sequence_transitions

from rigs import CPU, TORQUES, VECTORS, bare, random_batch

GAMMA = 0.9


def takes_action_two(observations, actions, masks):
    return actions == 2


def plain_return(batch, row, start, n_step, first_checked=1):
    """The discounted rewards of one return, its discount, and the step at which it ends."""
    total, at, steps = 0.0, start, int(batch.steps[row])
    while at < min(start + n_step, steps):
        if at - start >= first_checked and batch.actions[row, at] == 2:
            break
        total += GAMMA ** (at - start) * batch.rewards[row, at].item()
        at += 1
    is_terminal = at == steps and batch.terminated[row]
    return total, 0 if is_terminal else GAMMA ** (at - start), at


@pytest.mark.parametrize("n_step", [2, 5])
def test_a_window_is_cut_as_a_plain_loop_cuts_it(n_step):
    batch = random_batch(bare(DQN, n_step=n_step), VECTORS, 200)
    found = cut_windows(batch, takes_action_two).transitions(GAMMA)
    cuts = 0
    for row in range(200):
        total, discount, end = plain_return(batch, row, 0, n_step)
        assert (found.rewards[row], found.discounts[row]) == pytest.approx(
            (total, discount), abs=1e-6
        )
        assert found.next_observations[row].equal(batch.frames[row, end])
        cuts += end < batch.steps[row]
    assert 0 < cuts < 200


def test_each_step_of_a_sequence_is_cut_on_its_own():
    agent = bare(DQN, recurrent="gru", burn_in=0, sequence_length=4, n_step=3)
    batch = random_batch(agent, VECTORS, 40)
    features = Unrolled({"target": batch.frames})
    found = sequence_transitions(batch, features, 3, torch.tensor(GAMMA), takes_action_two)
    for index in range(40 * 4):
        row, place = divmod(index, 4)
        total, discount, end = plain_return(batch, row, place % int(batch.steps[row]), 3)
        assert (found.rewards[index], found.discounts[index]) == pytest.approx(
            (total, discount), abs=1e-6
        )
        assert found.next_observations.by_core["target"][index].equal(batch.frames[row, end])


@pytest.mark.parametrize("n_step", [1, 3])
def test_muzeros_value_of_a_state_is_cut_before_its_own_action_too(n_step):
    batch = random_batch(bare(MuZero, unroll=2, n_step=n_step), VECTORS, 60)
    found = unroll_targets(batch, 2, GAMMA, lambda ends: 10.0 + ends, batch.actions == 2)
    for row in range(60):
        for state in range(min(3, int(batch.steps[row]))):
            total, discount, end = plain_return(batch, row, state, n_step, first_checked=0)
            assert found.values[row, state] == pytest.approx(
                total + discount * (10 + end), abs=1e-5
            )


@pytest.mark.parametrize(("step", "tolerance"), [(0, 0.2), (1000, 0.05)])
def test_dqn_cuts_before_an_allowed_actions_regret_that_is_over_a_falling_tolerance(
    step, tolerance
):
    torch.manual_seed(0)
    env = replace(VECTORS, has_action_masks=True)
    agent = bare(
        DQN, n_step=2, regret_tolerance=0.2, lr="linear:4e-3:1e-3:1k", advantage_learning=0.5
    )
    trainer, batch = agent.make_trainer(env, CPU, torch.float32), random_batch(agent, env, 300)
    trainer.acting_network.head.weight.data *= 30
    trainer.set_progress(step)
    trainer.update(batch)
    batch.steps.fill_(2), batch.terminated.fill_(False)
    policy = agent.make_policy(env, 0)
    policy.network.load_state_dict(trainer.target_network.state_dict())
    masks = batch.action_masks[:, 1]
    returns = policy.network.allowed_returns(policy.network(batch.frames[:, 1]), masks)
    best = returns.amax(1)
    regrets = best - returns[range(300), batch.actions[:, 1]]
    is_cut = trainer.transitions(batch).discounts > 0.985
    is_allowed = masks[range(300), batch.actions[:, 1]]
    assert is_cut[is_allowed].equal(regrets[is_allowed] > tolerance)
    assert ((regrets > 0.05) & (regrets < 0.2) & is_allowed).any()


def test_sac_cuts_before_an_action_that_its_critics_value_below_the_policys():
    torch.manual_seed(0)
    agent = bare(SAC, n_step=2, hidden=(8,))
    trainer, batch = (
        agent.make_trainer(TORQUES, CPU, torch.float32),
        random_batch(agent, TORQUES, 8),
    )
    trainer.update(batch)
    trainer.target_critics.forward = lambda _, actions: actions[:, :1].expand(-1, 2)
    batch.steps.fill_(2), batch.terminated.fill_(False)
    batch.actions[:, 1, 0] = torch.tensor([-2.0, 1] * 4)
    assert (trainer.transitions(batch).discounts > 0.985).tolist() == [True, False] * 4
