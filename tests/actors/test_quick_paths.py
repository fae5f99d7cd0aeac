"""Holds the paths that only a robot's policy takes to the ordinary ones."""

import numpy as np
import pytest
import torch

from ringrl import SAC
from ringrl.accel import capture
from ringrl.accel.apply import accelerate_policy
from ringrl.actors.playing import ActionSelector
from ringrl.actors.rehearsal import rehearse_policy
from ringrl.agents.parts.distributions import SquashedGaussian
from ringrl.agents.parts.exploration import GaussianNoise
from ringrl.agents.sac import SACPolicy

from rigs import TORQUES


def test_urgent_exploration_draws_as_the_ordinary_one_does():
    outputs, draws = torch.tensor([[0.5, -1.0, 0.0, -1.0, 9.0, -2.0]]), []
    for is_urgent in (False, True):
        noise = GaussianNoise(0, repeat=0.5)
        noise.is_urgent = is_urgent
        each = [SquashedGaussian(outputs, None).explore(noise, False) for _ in range(4000)]
        draws.append(torch.cat(each))
    torch.testing.assert_close(*(each.mean(0) for each in draws), atol=0.08, rtol=0)
    torch.testing.assert_close(*(each.std(0) for each in draws), atol=0, rtol=0.08)
    assert (draws[1].diff(dim=0) == 0).all(1).float().mean() == pytest.approx(0.5, abs=0.03)


class Amplified(SACPolicy):
    gain = 2.0

    def infer(self, observations, state, evaluation):
        outputs, state = super().infer(observations, state, evaluation)
        return self.gain * outputs, state


def test_after_its_rehearsal_a_policy_is_never_traced_again_and_stays_right(monkeypatch):
    agent = SAC(hidden=(8,), random_steps=0).with_preset(TORQUES)
    policy, plain = Amplified(agent, TORQUES, 0), Amplified(agent, TORQUES, 0)
    accelerate_policy(policy)
    rehearse_policy(policy, TORQUES, 1)
    ((captured, _, _),) = policy.infer.forms.values()
    assert captured.replay is not None
    monkeypatch.setattr(capture, "_may_capture", False)
    monkeypatch.setattr(capture, "Trace", None)
    selector, rng = ActionSelector(policy, TORQUES, 1, range(1)), np.random.default_rng(0)
    for step in range(100):
        if step == 60:  # The replay has the old gain, so the policy must now run eagerly.
            policy.gain = plain.gain = 3.0
        policy.network.load_state_dict(plain.network.state_dict())
        selector.see(rng.normal(size=(1, 4)))
        observations = selector.inputs(None, 0, False).observations
        with torch.no_grad():
            outputs = [each.infer(observations, None, False)[0] for each in (policy, plain)]
        torch.testing.assert_close(*outputs)
