"""The regression of expected returns: its minimum is the mean, whatever the rewards' tail."""

import pytest
import torch

from ringrl.agents.parts.mean_head import MeanHead
from ringrl.agents.parts.normalizer import RewardScale


def scale_of(rewards):
    scale = RewardScale(measures_tail=True)
    scale.observe(torch.tensor(rewards))
    return scale


@pytest.mark.parametrize("resolution", [None, scale_of([1.0, -3, 10]).resolution()])
def test_with_ordinary_rewards_it_is_a_squared_error(resolution):
    head, outputs = MeanHead(), torch.randn(2, 50, requires_grad=True)
    head.threshold.fill_(100)
    targets = torch.randn(50)
    found = head.loss(head(outputs[0], resolution), targets, outputs[1], resolution)
    expected = (outputs[0] - targets).square() / 2
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), outputs) for x in (found, expected)))


def test_a_table_learns_the_means_of_rare_outcomes_at_every_scale():
    """Each row has one outcome in 100 that is 300 times the others, and of the opposite sign."""
    sizes = torch.tensor([[1.0], [1e2], [1e4]])
    rewards = sizes * torch.tensor([1.0] * 99 + [-300])
    head, scale = MeanHead(), scale_of([1.0] * 10_000 + [3e6])
    table = torch.zeros(2, 3, 1, requires_grad=True)
    optimizer = torch.optim.Adam([table], betas=(0.9, 0.9))
    assert scale.resolution() < 1e-3
    for lr in torch.logspace(-1, -3.5, 1500).tolist():
        values = head(table[0], scale.resolution())
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        head.loss(values, rewards / scale(), table[1], scale.resolution()).mean().backward()
        optimizer.step()
    found = head(table[0], scale.resolution()).detach() * scale()
    torch.testing.assert_close(found, -2.01 * sizes, rtol=0.01, atol=0)


def test_a_state_with_a_huge_value_pulls_by_its_relative_error():
    head, resolution = MeanHead(), torch.tensor(1e-3)
    outputs = torch.tensor([20.0, 100.0, -500.0], requires_grad=True)
    values = head(outputs, resolution)
    head.loss(values, 0.9 * values, torch.zeros(3), resolution).sum().backward()
    torch.testing.assert_close(outputs.grad, torch.tensor([0.1, 0.1, -0.1]), rtol=0.01, atol=0)


def test_one_huge_error_is_clipped_and_one_that_keeps_coming_is_not():
    head, errors = MeanHead(), torch.tensor([0.5, -1e3], requires_grad=True)
    slopes = [
        torch.autograd.grad(head.loss(errors, torch.zeros(2), errors, None).sum(), errors)[0]
        for _ in range(300)
    ]
    assert slopes[0].tolist() == [0.5, -1]
    assert slopes[-1].tolist() == [0.5, -1e3]
    assert head.threshold < 1.1e3


def test_a_shaped_cost_that_is_mostly_tiny_is_resolved_finely():
    distances = torch.linspace(0, 8, 1000)
    assert scale_of((-(-distances.square()).exp()).tolist()).resolution() < 1e-3


def test_a_shaped_reward_that_is_mostly_tiny_has_no_heavy_tail():
    distances = torch.linspace(0, 8, 1000)
    assert scale_of((-distances.square()).exp().tolist()).resolution() == 1


def test_a_rare_reward_stays_rare_when_priorities_draw_it_often():
    rewards, weights = torch.tensor([[1.0] * 90 + [1e6] * 10, [1.11] * 90 + [0.01] * 10])
    scale = RewardScale(measures_tail=True)
    scale.observe(rewards, weights)
    assert scale.resolution() < 1e-3
