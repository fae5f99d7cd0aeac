"""Recurrent agents: the learner unrolls the same features that the actor had."""

import shlex
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch

import ringrl as package
from ringrl import DQN, QRDQN, SAC, MuZero, RefusedError
from ringrl.agents.export import export_policy
from ringrl.agents.parts.backbone import Unrolled
from ringrl.agents.parts.factories import example_inputs
from ringrl.agents.parts.sequences import sequence_priorities, sequence_transitions, unroll
from ringrl.core.networks import load_weights, weights_of
from ringrl.core.specs import STATE, RingShape
from ringrl.envs.gym import GymEnvironments
from ringrl.learner.ledger import Ledger
from ringrl.learner.replay_store import load_replay, save_replay

from counting import Counting, check_batch, count_gaps, starts_in
from rigs import (
    CPU,
    FLOATS,
    SMALL_RING,
    TORQUES,
    VECTORS,
    Ring,
    Scripted,
    Writer,
    bare,
    random_batch,
)
from runs import TESTS

SMALL = {"hidden": (8,), "recurrent_size": 5, "sequence_length": 6, "n_step": 2}


class Noise(Scripted):
    """Episodes of 17 steps. An observation's first number tells it from every other."""

    def __init__(self, actions=None):
        super().__init__(FLOATS, lambda t: [self.seen / 100, np.sin(t * t)], actions=actions)
        self.seen = 0

    def reset(self, *, seed=None, options=None):
        self.seen += 1
        return super().reset()

    def step(self, action):
        self.seen += 1
        return super().step(action)[0], 0.0, False, len(self.taken) % 17 == 0, {}


@pytest.mark.parametrize(
    ("agent", "stack"),
    [
        (bare(DQN, recurrent="lstm", burn_in=3, **SMALL), 1),
        (bare(QRDQN, recurrent="gru", burn_in=2, **SMALL), 3),
        (bare(SAC, recurrent="lstm", burn_in=5, **SMALL), 2),
        (bare(SAC, recurrent="gru", burn_in=0, **SMALL), 1),
    ],
)
def test_a_stored_state_and_a_burn_in_give_the_features_that_the_actor_had(agent, stack):
    actions = FLOATS if isinstance(agent, SAC) else None
    environments = GymEnvironments(lambda: Noise(actions), 1, None, 0, stack)
    env = environments.spec
    trainer, policy = agent.make_trainer(env, CPU, torch.float32), agent.make_policy(env, 0)
    load_weights(policy.network, weights_of(trainer.acting_network))
    had = {}
    policy.network.memory.register_forward_hook(
        lambda _, __, result: had.update({environments.observations[0, 0]: result[0][0]})
    )
    ring = Ring(
        RingShape(blocks=20, block_bytes=8192, rows_per_block=36), env, agent.replay_spec(env)
    )
    Writer(ring, environments=environments, policy=policy).step(102).commit()
    batch = ring.everything()
    assert (len(batch.steps), ring.ledger.transitions) == (6 * -(-17 // ring.replay.stride), 102)
    unrolled = unroll(batch, trainer.acting_network.features, trainer._target_features).by_core
    assert len(unrolled) == 2
    for features in unrolled.values():
        for frames, steps, found in zip(batch.frames.numpy(), batch.steps, features, strict=True):
            expected = [had[frame[0]] for frame in frames[batch.history - 1 :][:steps]]
            torch.testing.assert_close(found[:steps], torch.stack(expected))
    # A state takes room only where it changes.
    changes = batch.extras[STATE].diff(dim=1).any(2)[batch.steps == 7].sum(1)
    assert changes.max() <= -(-6 // ring.replay.stride)


def test_each_step_of_a_sequence_is_the_transition_that_a_window_from_there_gives():
    agent = bare(DQN, recurrent="gru", burn_in=0, **SMALL | {"n_step": 3, "prioritized": True})
    batch = random_batch(agent, replace(VECTORS, has_action_masks=True), 40)
    batch.rewards.mul_(torch.arange(8) < batch.steps[:, None])
    features = Unrolled({"online": batch.frames.clone().requires_grad_(), "target": -batch.frames})
    found = sequence_transitions(batch, features, 3, torch.tensor(0.9), None)
    for row in range(40 * 6):
        (i, place), steps = divmod(row, 6), int(batch.steps[row // 6])
        now = place % steps
        later = min(now + 3, steps)
        is_terminal = later == steps and batch.terminated[i]
        assert found.weights[row] == (batch.weights[i] if place < steps else 0)
        assert found.actions[row] == batch.actions[i, now]
        assert found.discounts[row] == pytest.approx(0 if is_terminal else 0.9 ** (later - now))
        rewards = sum(
            0.9**k * reward for k, reward in enumerate(batch.rewards[i, now:later].tolist())
        )
        assert found.rewards[row] == pytest.approx(rewards, abs=1e-6)
        assert found.observations.by_core["online"][row].equal(batch.frames[i, now])
        assert found.next_observations.by_core["target"][row].equal(-batch.frames[i, later])
        assert found.next_action_masks[row].equal(batch.action_masks[i, later])


def test_a_priority_is_mostly_the_largest_error_of_the_steps_that_happened():
    errors, weights = torch.tensor([1.0, 4, 1, 2, 9, 9]), torch.tensor([1.0, 1, 1, 0.5, 0, 0])
    assert sequence_priorities(errors, weights, 3).tolist() == pytest.approx([3.8, 2])


def test_strided_windows_outlive_a_new_learner_a_dead_actor_and_a_save(tmp_path):
    settings = {"stride": 3, "burn_in": 2, "lookahead": 6, "priority_exponent": 1.0}
    ring = Ring(replace(SMALL_RING, blocks=12), **settings)
    Writer(ring, environments=GymEnvironments(Counting, 2, None)).step(300).commit()
    transitions = ring.ledger.transitions
    ring.ledger = Ledger(ring.fd, ring.shape, 6)
    assert ring.ledger.transitions == transitions
    ring.ledger.cut(1)
    slots = np.flatnonzero(ring.ledger.tree.leaves)
    ring.ledger.tree.update(slots, slots.astype(np.float32) + 1)
    save_replay(tmp_path / "replay", ring.ledger, ring.env, ring.replay)
    other = Ring(replace(SMALL_RING, blocks=60, rows_per_block=30), **settings)
    load_replay(tmp_path / "replay", other.ledger, other.env, other.replay)

    def priorities(ring):
        check_batch(batch := ring.everything(), cuts=True)
        leaves = ring.ledger.tree.leaves
        return dict(zip(starts_in(batch), leaves[leaves > 0].tolist(), strict=True))

    before = priorities(ring)
    assert count_gaps(before, stride=3) == sum(step % 3 for *_, step in before) == 0
    assert priorities(other) == before


@pytest.mark.parametrize("suffix", [".pt2", pytest.param(".onnx", marks=pytest.mark.slow)])
def test_an_export_takes_and_gives_the_state(suffix, tmp_path):
    env, path = replace(TORQUES, frame_stack=1), tmp_path / f"policy{suffix}"
    policy = bare(SAC, recurrent="lstm", burn_in=2, **SMALL).make_policy(env, 0)
    policy.network.eval()
    export_policy(policy, env, example_inputs(env, 2), 0, path)
    observations, state = torch.randn(3, 4), torch.randn(3, policy.recurrent_state_size)
    inputs = replace(
        example_inputs(env, 3), observations=observations, evaluation=True, state=state
    )
    actions, extras = policy.act(inputs)
    if suffix == ".pt2":
        found = torch.export.load(path).module()(observations, state)
    else:
        feed = {"observations": observations.numpy(), "state": state.numpy()}
        found = onnxruntime.InferenceSession(path).run(["actions", "next_state"], feed)
    np.testing.assert_allclose(found[0], env.env_actions(actions.numpy()), atol=1e-5)
    np.testing.assert_allclose(found[1], extras[STATE], atol=1e-5)


@pytest.mark.extended
def test_the_example_remembers_its_cue_and_resumes(ringrl):
    ringrl.example("memory.py")
    policy = package.load_policy(ringrl.folder / "runs/memory")
    for cue in (0, 1, 1, 0):
        policy.reset()
        for seen in (cue, 2, 2):
            policy(seen)
        before = policy.values(last := np.array(2))
        assert policy(last) == cue
        np.testing.assert_array_equal(policy.values(last), before)
    resume = f"train --resume --env {shlex.quote(str(TESTS.parent))}/examples/memory.py:Cue"
    assert "burn_in 2" in ringrl(f"{resume} --set burn_in=1", "runs/memory").exits(2).error
    assert ringrl(f"{resume} --steps 4100", "runs/memory").exits().summary["env_steps"] >= 4100


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: bare(DQN, recurrent="lstm", burn_in=17), "at most sequence_length, 16"),
        (lambda: bare(DQN, recurrent="lstm", her="future"), "cannot go with"),
        (lambda: bare(MuZero, recurrent="gru"), "one observation"),
    ],
)
def test_what_cannot_work_is_refused(make, cause):
    with pytest.raises(RefusedError, match=cause):
        make()
