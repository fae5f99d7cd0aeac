"""An agent that is written from public names gets all that the built-in agents have."""

import ast
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import ringrl as package
from ringrl import DQN, QRDQN, SAC, MuZero, Rainbow, RefusedError, parts
from ringrl.accel.apply import accelerate
from ringrl.agents.parts.factories import example_inputs
from ringrl.core.networks import load_weights, weights_of
from ringrl.core.spaces import Space
from ringrl.core.user_code.loading import load_object

from marks import extended
from rigs import CPU, TORQUES, VECTORS, random_batch
from runs import TESTS

EXAMPLES, AGENTS = TESTS.parent / "examples", Path(package.__file__).parent / "agents"
TD3 = load_object(f"{EXAMPLES}/td3.py:TD3")
CAMERA = replace(TORQUES, observation=Space((36, 36), "uint8"), frame_stack=2)
# MuZero's tree is numba kernels, which use ringrl's cache and are compiled without importing torch.
KERNEL_MODULES = {"ringrl.shm.kernel", "ringrl.core.spaces"}


@pytest.mark.parametrize(
    "path",
    [
        *(AGENTS / f"{name}.py" for name in ("dqn", "qrdqn", "rainbow", "sac", "ppo")),
        *sorted(AGENTS.glob("muzero/*.py")),
        *(EXAMPLES / f"{name}.py" for name in ("td3", "rnd", "munchausen")),
    ],
    ids=lambda path: path.name,
)
def test_agents_use_only_public_names(path):
    public = {"ringrl": {*package.__all__}, "ringrl.parts": {*parts.__all__}}
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.ImportFrom(module=module) if module.startswith("ringrl"):
                is_own = module.startswith("ringrl.agents.muzero")
                is_own |= path.name == "tree.py" and module in KERNEL_MODULES
                if not (path.parent.name == "muzero" and is_own):
                    assert {name.name for name in node.names} <= public[module]
            case ast.Attribute(value=ast.Name(id="ringrl" | "parts" as module)):
                assert node.attr in public.get(module, public["ringrl.parts"])


def trained(agent, env, updates=8, is_accelerated=False):
    torch.manual_seed(0)
    trainer, batch = agent.make_trainer(env, CPU, torch.float32), random_batch(agent, env, 8)
    steps = accelerate(trainer) if is_accelerated else []
    for _ in range(updates):
        trainer.update(batch)
    assert all(step.replay for step in steps)
    return trainer


@pytest.mark.parametrize(
    ("settings", "env"),
    [
        ({"n_step": 3}, TORQUES),
        extended({"channels": 2, "shift": 1}, CAMERA),
        extended({"recurrent": "gru", "sequence_length": 2, "burn_in": 1}, TORQUES),
    ],
    ids=["vectors", "images", "recurrent"],
)
def test_both_of_td3s_steps_are_compiled_and_equal_eager(settings, env):
    agent = TD3(hidden=(8,), adam_eps=1e-3, **settings)
    compiled, eager = (trained(agent, env, 10, each).state_dict() for each in (True, False))
    torch.testing.assert_close(compiled, eager, atol=1e-4, rtol=1e-3)


def test_td3_delays_its_actor_and_its_targets():
    def changed(before, after):
        return {
            name.split(".")[0] for name, x in before.named_parameters() if not x.equal(after[name])
        }

    agent = TD3(hidden=(8,), policy_delay=3)
    first, second, third = (trained(agent, TORQUES, updates) for updates in (1, 2, 3))
    assert changed(first, second.state_dict()) == {"critics"}
    assert changed(second, third.state_dict()) == {
        *("critics", "acting_network", "target_actor", "target_critics")
    }


class Reach(gymnasium.Env):
    """A point that moves towards a goal on a line."""

    action_space = line = gymnasium.spaces.Box(-1, 1, (1,))
    observation_space = gymnasium.spaces.Dict(achieved_goal=line, desired_goal=line)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-1, 1, (2, 1)).astype("f")
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place = (self.place + action / 4).clip(-1, 1)
        reward = float(self.compute_reward(self.place, self.goal, {}))
        return {"achieved_goal": self.place, "desired_goal": self.goal}, reward, False, False, {}

    def compute_reward(self, achieved, desired, info):
        return (abs(achieved - desired)[..., 0] < 0.1) - 1.0


@pytest.mark.extended
def test_td3_learns_with_hindsight_and_resumes_and_exports(tmp_path):
    flags = {"env": Reach, "max_episode_steps": 12, "serial": True, "quiet": True}
    flags |= {"run_dir": tmp_path / "run", "algo": f"{EXAMPLES}/td3.py:TD3"}
    with warnings.catch_warnings(action="error", category=package.RingrlWarning):
        package.train(**flags, set={"her": "future", "hidden": (32, 32)}, steps=2_000)
        run = package.train(**flags, resume=True, steps=3_000)
    assert run.summary["updates"] > 1_900
    policy = package.load_policy(run)
    # Random play has about -11, and the best policy about -2.
    assert package.evaluate(policy, Reach, episodes=30, max_episode_steps=12)["mean_return"] > -4
    policy.export(tmp_path / "td3.onnx")
    seen = {"achieved_goal": np.float32([0.2]), "desired_goal": np.float32([0.3])}
    feed = {f"observations.{name}": values[None] for name, values in seen.items()}
    (actions,) = onnxruntime.InferenceSession(tmp_path / "td3.onnx").run(None, feed)
    np.testing.assert_allclose(actions[0], policy(seen), atol=1e-5)


def test_longer_returns_without_regrets_are_refused_by_name():
    trainer = TD3(n_step=2).make_trainer(TORQUES, CPU, torch.float32)
    trainer.regrets = package.AgentTrainer.regrets.__get__(trainer)
    with pytest.raises(RefusedError, match="cut_returns=false"):
        trainer.update(random_batch(trainer.agent, TORQUES, 8))


def with_extras(kind):
    class Extended(kind):
        def make_extras(self, env):
            return nn.ModuleList([nn.Linear(1, 1), nn.Linear(1, 1).requires_grad_(False)])

        def loss(self, *given):
            loss = super().loss(*given)
            learnt, fixed = given[1 if kind is MuZero else 2].modules
            error = (learnt(torch.ones(1)) - fixed(torch.ones(1)) - 2).square()
            return loss._replace(losses=loss.losses + error, metrics={"error": error})

    return Extended


@pytest.mark.parametrize(("kind", "env"), [(DQN, VECTORS), (SAC, TORQUES), (MuZero, VECTORS)])
def test_extras_are_trained_and_checkpointed_and_disturb_nothing_else(kind, env):
    agent = with_extras(kind)(hidden=(8,), lr=0.05)
    trainer, fresh = trained(agent, env, 80, is_accelerated=kind is DQN), trained(agent, env, 0)
    batch = random_batch(agent, env, 8)
    assert trainer.update(batch).metrics["error"] < 0.01 < fresh.update(batch).metrics["error"]
    assert trainer.extras[1].weight.equal(fresh.extras[1].weight)
    fresh.load_state_dict(trainer.state_dict())
    torch.testing.assert_close(*(each.update(batch).metrics["error"] for each in (fresh, trainer)))
    with_them, without = (trained(each(hidden=(8,)), env, 3) for each in (type(agent), kind))
    np.testing.assert_equal(*(weights_of(each.acting_network) for each in (with_them, without)))


def test_a_module_that_would_never_be_trained_is_refused():
    class Holding(DQN):
        predictor = nn.Linear(4, 1)

        def loss(self, online, target, step):
            return (
                super().loss(online, target, step).losses + self.predictor(step.observations)[:, 0]
            )

    with pytest.raises(RefusedError, match="make_extras"):
        trained(Holding(), VECTORS, 1)
    Holding.predictor.requires_grad_(False)
    assert trained(Holding(), VECTORS, 1).updates == 1


@pytest.mark.parametrize("kind", [QRDQN, Rainbow])
def test_a_loss_that_leaves_the_acting_values_untrained_is_refused(kind):
    class DistributionOnly(kind):
        def loss(self, online, target, step):
            return online.outputs(step.observations).square().mean((1, 2))

    with pytest.raises(RefusedError, match="advantage_learning=0 --set mean_head=false"):
        trained(DistributionOnly(), VECTORS, 1)
    assert trained(DistributionOnly(mean_head=False, advantage_learning=0), VECTORS, 1).updates == 1


@dataclass(frozen=True, kw_only=True)
class Squared(DQN):
    def loss(self, online, target, step):
        q = online(step.observations).gather(1, step.actions[:, None])[:, 0]
        return (q - step.rewards) ** 2


@pytest.mark.parametrize("has_masks", [False, True])
def test_a_plain_loss_gives_every_actions_true_value_despite_advantage_learning(has_masks):
    torch.manual_seed(0)
    env = replace(VECTORS, has_action_masks=has_masks)
    agent = Squared(hidden=(16,), n_step=1, lr=0.003, normalize_observations=False)
    trainer, batch = agent.make_trainer(env, CPU, torch.float32), random_batch(agent, env, 30)
    rewards = torch.tensor([50.0, 10, -20])
    batch.frames.fill_(1), batch.actions.clamp_(min=int(has_masks))
    batch.rewards.copy_(rewards[batch.actions])
    trainer.acting_network.head.bias.data[2] = 5  # The first action looks best by far.
    for _ in range(700):
        trainer.update(batch)
    policy, inputs = agent.make_policy(env, 0), example_inputs(env, 1)
    load_weights(policy.network, weights_of(trainer.acting_network))
    inputs.observations.fill_(1)
    if has_masks:
        inputs.action_masks[:, 0], rewards[0] = False, -torch.inf
    assert trainer.agent.advantage_learning == 0.7
    torch.testing.assert_close(policy.values(inputs)[0], rewards, atol=0.5, rtol=0)
