"""A loaded policy gives the same answers before and after it is compiled."""

import shutil
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch

import ringrl as api
from ringrl.accel import greedy
from ringrl.accel.capture import Captured
from ringrl.accel.compiler.program import Program
from ringrl.agents.dqn import EpsilonGreedy
from ringrl.core.gym_spaces import to_gymnasium

from runs import TESTS

STORED = TESTS / "stored"
CARTPOLE = STORED / "v1/dqn-vectors"


@pytest.fixture
def replays(monkeypatch):
    """Counts the runs of compiled code."""
    monkeypatch.setattr(greedy, "PLAIN_CALLS", 4)
    with mock.patch.object(Program, "__call__", autospec=True, side_effect=Program.__call__) as spy:
        yield spy


def play(policy, steps=30, with_masks=False):
    (space := to_gymnasium(policy._env.observation)).seed(1)
    rng, actions = np.random.default_rng(0), []
    for step in range(steps):
        if step % 11 == 0:
            policy.reset()
        mask = rng.random(policy._env.action_count) < 0.6 if with_masks and step % 3 else None
        actions.append(policy(space.sample(), mask))
    return actions


@pytest.mark.parametrize(
    ("run", "with_masks"),
    [("v2/dqn-lstm", True), ("v1/sac-images", False), ("v1/muzero-vectors", False)],
)
@pytest.mark.parametrize("accelerate", [None, True])
def test_a_compiled_policy_acts_as_the_plain_one_does(
    run, with_masks, accelerate, replays, tmp_path
):
    config = shutil.copytree(STORED / run, tmp_path / "run") / "config.toml"
    config.write_text(config.read_text().replace("accelerate = false", "accelerate = true"))
    expected = play(api.load_policy(STORED / run, accelerate=False), with_masks=with_masks)
    assert not replays.called
    policy = api.load_policy(config.parent, accelerate=accelerate)
    replays.reset_mock()
    np.testing.assert_allclose(play(policy, with_masks=with_masks), expected, atol=1e-5)
    assert replays.call_count >= 10 or (accelerate and "muzero" in run)


def test_the_first_calls_compile_nothing_and_after_accelerate_no_call_traces(replays):
    ready = api.load_policy(CARTPOLE, accelerate=True)
    with mock.patch.object(Captured, "__call__", side_effect=AssertionError):
        play(api.load_policy(CARTPOLE), 4)
        replays.reset_mock()
        play(ready, 60)
    assert replays.call_count == 60


def test_a_change_to_the_network_is_followed(replays):
    policy = api.load_policy(CARTPOLE)
    assert set(play(policy)) == {0, 1}
    policy.network.head.register_forward_hook(lambda *_: torch.tensor([[0.0, 0.0, 1.0]]))
    assert len(set(play(policy))) == 1


def test_torchs_modes_in_the_caller_do_no_harm(replays):
    policy, expected = (
        api.load_policy(CARTPOLE),
        play(api.load_policy(CARTPOLE, accelerate=False), 60),
    )
    with torch.inference_mode():
        assert play(policy) == expected[:30]
    assert play(policy, 60) == expected
    assert replays.call_count > 60


class Alternating(EpsilonGreedy):
    calls = 0

    def choose(self, outputs, inputs):
        self.calls += 1
        return torch.full((len(outputs),), self.calls % 2)


@dataclass(frozen=True, kw_only=True)
class Counting(api.DQN):
    def make_policy(self, env, seed):
        return Alternating(self, env, seed)


def test_a_policy_with_python_state_stays_plain(replays):
    assert play(api.load_policy(CARTPOLE, algo=Counting), 10) == [1, 0] * 5


def test_evaluation_is_compiled_and_does_not_depend_on_earlier_calls(replays):
    policy = api.load_policy(STORED / "v1/sac-vectors")
    first = api.evaluate(policy, episodes=12)
    assert replays.call_count > 10
    assert api.evaluate(policy, episodes=12) == first
