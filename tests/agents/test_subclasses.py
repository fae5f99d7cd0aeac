"""Changing one part of a built-in agent, and choosing its settings from Python."""

import copy
from dataclasses import dataclass

import cloudpickle
import pytest
import torch
from torch import nn

from ringrl import DQN, QRDQN, SAC, MuZero, Rainbow, RefusedError
from ringrl.agents.registry import find_algorithm, name_and_settings
from ringrl.core.user_code.loading import load_object
from ringrl.storage.model_file import split_state

from rigs import CPU, FRAMES, TORQUES, VECTORS, bare, random_batch
from runs import TESTS

AGENTS = [(DQN, VECTORS), (QRDQN, VECTORS), (Rainbow, VECTORS), (SAC, TORQUES), (MuZero, VECTORS)]
EXAMPLES = TESTS.parent / "examples"


def test_settings_that_were_passed_win_and_the_others_follow_the_environment():
    chosen = cloudpickle.loads(cloudpickle.dumps(DQN(lr=1e-3, hidden=(8, 8))))
    assert name_and_settings(chosen) == ("dqn", {"lr": 1e-3, "hidden": (8, 8)})
    found = find_algorithm(*name_and_settings(chosen), FRAMES)
    assert (found.lr, found.hidden, found.publish_every) == (1e-3, (8, 8), 32)
    assert name_and_settings(SAC) == name_and_settings(SAC()) == ("sac", {})
    soft_q = load_object(f"{EXAMPLES}/own_algorithm.py:SoftQ")
    assert name_and_settings(soft_q(1e-3)) == (soft_q, {"lr": 1e-3})
    with pytest.raises(RefusedError, match="not a subclass"):
        name_and_settings(nn.Linear)


def test_a_subclasss_own_defaults_hold_in_every_environment():
    @dataclass(frozen=True, kw_only=True)
    class Declared(Rainbow):
        lr: float = 1e-3
        double: bool = False

    class Plain(Declared):
        hidden = (7,)

    found = Plain.defaults_for(FRAMES)
    assert (found.lr, found.double, found.hidden, found.publish_every) == (1e-3, False, (7,), 32)
    assert name_and_settings(Plain(atoms=5)) == (Plain, {"atoms": 5})


@pytest.mark.parametrize(("kind", "env"), AGENTS)
def test_one_method_changes_the_head_or_the_loss(kind, env):
    class Headed(kind):
        def make_head(self, features, outputs):
            return nn.Sequential(nn.Linear(features, 3), nn.Tanh(), nn.Linear(3, outputs))

    class Doubled(Headed):
        def loss(self, *given):
            return 2 * super().loss(*given).losses

    class Averaged(kind):
        def loss(self, *given):
            return super().loss(*given).losses.mean()

    def first_loss(subclass):
        torch.manual_seed(0)
        agent = bare(subclass, **{"consistency_weight": 0} if kind is MuZero else {})
        trainer = agent.make_trainer(env, CPU, torch.float32)
        return trainer.update(random_batch(agent, env, 8)).metrics["loss"]

    assert first_loss(Doubled) == 2 * first_loss(Headed)
    assert Headed().make_policy(env, 0).network.head[0].out_features == 3
    with pytest.raises(RefusedError, match="Leave out the mean"):
        first_loss(Averaged)


@pytest.mark.parametrize(
    "name",
    [
        "Adadelta",
        "Adafactor",
        "Adagrad",
        "Adam",
        "Adamax",
        "AdamW",
        "ASGD",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
        "SGD",
    ],
)
def test_any_optimizer_follows_a_schedule_and_resumes_exactly(name):
    class Own(DQN):
        def make_optimizer(self, parameters, lr):
            groups = [{"params": parameters[:1], "lr": lr / 10}, {"params": parameters[1:]}]
            return getattr(torch.optim, name)(groups, lr=lr)

    def run(trainer, steps):
        for step in steps:
            trainer.set_progress(step)
            trainer.update(random_batch(agent, VECTORS, 8, step))
        return trainer

    agent = Own(lr="linear:0:0.01:10", hidden=(8,))
    first, second = (agent.make_trainer(VECTORS, CPU, torch.float32) for _ in range(2))
    state = copy.deepcopy(run(first, range(3)).state_dict())
    split_state(state)
    second.load_state_dict(state)
    weights = [run(trainer, range(3, 6)).acting_network.state_dict() for trainer in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert not torch.equal(weights[0]["head.weight"], state["acting_network.head.weight"])
    rates = [float(group["lr"]) for group in second.optimizer.optimizer.param_groups]
    assert rates == pytest.approx([0.0005, 0.005])


def test_the_munchausen_example_has_the_papers_loss():
    agent = load_object(f"{EXAMPLES}/munchausen.py:Munchausen").defaults_for(VECTORS)
    agent = agent.with_settings({"normalize_observations": False})
    trainer = agent.make_trainer(VECTORS, CPU, torch.float32)
    batch, tau = random_batch(agent, VECTORS, 16), agent.temperature
    step, network = batch.transitions(0.99), trainer.acting_network
    with torch.no_grad():
        q, after = network(step.observations), network(step.next_observations)
    taken = torch.arange(16), step.actions
    bonus = (tau * (q / tau).softmax(1).log()[taken]).clamp(-1, 0)
    policy = (after / tau).softmax(1)
    soft = (policy * (after - tau * policy.log())).sum(1)
    expected = nn.functional.huber_loss(
        q[taken], step.rewards + 0.9 * bonus + step.discounts * soft
    )
    assert trainer.update(batch).metrics["loss"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(("kind", "env"), AGENTS)
def test_a_soft_target_moves_its_share_in_every_update(kind, env):
    agent = bare(kind, tau=0.25, target_every=2, lr=0.1)
    trainer = agent.make_trainer(env, CPU, torch.float32)
    target, source = (
        (trainer.target_critics, trainer.critics)
        if kind is SAC
        else (trainer.target_network, trainer.acting_network)
    )
    expected = copy.deepcopy(source.state_dict())
    for seed in range(4):
        trainer.update(random_batch(agent, env, 8, seed))
        moved = {k: 0.75 * expected[k] + 0.25 * now for k, now in source.named_parameters()}
        expected = source.state_dict() | moved  # buffers are copied
        torch.testing.assert_close(dict(target.state_dict()), expected)


def test_weight_decay_leaves_the_temperature_alone():
    temperatures = []
    for weight_decay in (0, 10):
        torch.manual_seed(0)
        sac = SAC(weight_decay=weight_decay)
        trainer = sac.make_trainer(TORQUES, CPU, torch.float32)
        trainer.update(random_batch(sac, TORQUES, 8))
        temperatures.append(trainer.temperature)
    assert temperatures[0] == temperatures[1] != sac.temperature


def test_the_start_can_name_the_network():
    for agent, env, line in [
        (bare(DQN), VECTORS, "MLP 128-128, 17,668 parameters"),
        (DQN.defaults_for(FRAMES), FRAMES, "Nature CNN of 16 channels and 256, "),
        (SAC(encoder="torch.nn:Flatten"), TORQUES, "your Flatten with 4 features, then MLP 128"),
    ]:
        assert agent.describe_network(env, agent.make_policy(env, 0).network).startswith(line)
