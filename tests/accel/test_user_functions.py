"""`ringrl.capture` on the loops that people write. Each is held to the same loop without it."""

import contextlib
import copy
import gc
import os
import pickle
import signal
import threading
import warnings
import weakref
from collections import namedtuple
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest import mock

import cloudpickle
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import ringrl
from ringrl import open_run
from ringrl.accel import function
from ringrl.accel.compiler.program import Program
from ringrl.accel.rewrites import Rewrites
from ringrl.accel.transitions import compiled_transitions
from ringrl.storage.checkpoint_folder import CheckpointFolder
from ringrl.storage.model_file import read_state

from rigs import CPU, VECTORS, random_batch
from runs import TESTS

CLOSE = {"atol": 2e-5, "rtol": 1e-4}
CALLS = 14


def mlp(inputs=4, outputs=2):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def run(loop, wrap):
    """Returns what the loop gave, the warnings, and the number of replays."""
    torch.manual_seed(0), np.random.seed(0)
    with (
        warnings.catch_warnings(record=True, action="always") as said,
        mock.patch.object(
            Program, "__call__", autospec=True, side_effect=Program.__call__
        ) as replay,
    ):
        result = loop(wrap)
    return (result, torch.get_rng_state()), [str(each.message) for each in said], replay.call_count


def assert_replayed(loop, least=CALLS - 3):
    found, said, replays = run(loop, ringrl.capture)
    assert said == []
    assert replays >= least
    torch.testing.assert_close(found, run(loop, lambda plain: plain)[0], **CLOSE)


def assert_eager(loop, words):
    found, said, _ = run(loop, ringrl.capture)
    assert len(said) == 1
    assert words in said[0]
    torch.testing.assert_close(found, run(loop, lambda plain: plain)[0], **CLOSE)


def regression(make_optimizer=torch.optim.Adam, between=lambda state, call: None, calls=CALLS):
    """A loop with a target network. `between` changes its state before each call."""

    def loop(wrap):
        online = mlp()
        state = SimpleNamespace(online=online, target=copy.deepcopy(online), scale=1.0)
        state.optimizer = make_optimizer(online.parameters())

        @wrap
        def update(x):
            with torch.no_grad():
                targets = state.target(x) + x[:, :2]
            loss = functional.mse_loss(state.online(x), targets) * state.scale
            state.optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(state.online.parameters(), 0.5)
            state.optimizer.step()
            for slow, fast in zip(state.target.parameters(), online.parameters(), strict=False):
                slow.data.lerp_(fast.data, 0.1)
            return loss

        kept = []
        for call in range(calls):
            between(state, call)
            kept.append(update(torch.randn(16, 4)))
        saved = state.optimizer.state_dict()
        gradients = [parameter.grad for parameter in online.parameters()]
        return kept, gradients, online.state_dict(), state.target.state_dict(), saved["state"]

    return loop


OPTIMIZERS = {
    "Adam": torch.optim.Adam,
    "AdamW": torch.optim.AdamW,
    "SGD": torch.optim.SGD,
    "RMSprop": torch.optim.RMSprop,
    "Nesterov": lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9, nesterov=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_is_replayed_with_its_default_arguments(name):
    assert_replayed(regression(OPTIMIZERS[name]))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_scheduler_changes_the_learning_rate_of_a_replay(name):
    def between(state, call):
        if call == 0:
            state.scheduler = torch.optim.lr_scheduler.StepLR(state.optimizer, 4, 0.5)
        else:
            state.scheduler.step()
        assert type(state.optimizer.param_groups[0]["lr"]) is float
        assert not state.optimizer.param_groups[0].get("fused")

    assert_replayed(regression(OPTIMIZERS[name], between), least=CALLS - 4)


def reload_optimizer(state):
    saved = copy.deepcopy(state.optimizer.state_dict())
    saved["state"][0]["exp_avg"].neg_()
    state.optimizer.load_state_dict(saved)


def replace_memory(state):
    vector = nn.utils.parameters_to_vector(state.target.parameters())
    nn.utils.vector_to_parameters(vector.detach() * 2, state.target.parameters())


CHANGES = {
    "reloaded target": lambda state: state.target.load_state_dict(mlp().state_dict()),
    "reloaded optimizer": reload_optimizer,
    "new optimizer": lambda state: vars(state).update(
        optimizer=torch.optim.SGD(state.online.parameters(), 0.1)
    ),
    "new target": lambda state: vars(state).update(target=mlp()),
    "new layer": lambda state: state.target.__setitem__(2, nn.Linear(8, 2)),
    "added layer": lambda state: state.online.append(nn.ReLU()),
    "new parameter": lambda state: setattr(state.target[0], "bias", nn.Parameter(torch.ones(8))),
    "new memory": replace_memory,
    "frozen layer": lambda state: state.online[0].requires_grad_(False),
    "forward hook": lambda state: state.online.register_forward_hook(lambda _, __, y: y * 2),
    "gradient hook": lambda state: state.online[0].bias.register_hook(torch.neg),
    "betas": lambda state: state.optimizer.param_groups[0].update(betas=(0.5, 0.9)),
    "setting": lambda state: vars(state).update(scale=0.01),
    "cleared gradients": lambda state: state.optimizer.zero_grad(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_calls_reaches_the_next_call(name):
    loop = regression(between=lambda state, call: call == 6 and CHANGES[name](state))
    assert_replayed(loop, least=CALLS - 6)


def test_state_that_keeps_changing_makes_the_function_eager():
    loop = regression(between=lambda state, call: vars(state).update(scale=1 / (1 + call)))
    assert_eager(loop, "state.scale")


def test_an_optimizer_that_cannot_be_made_capturable_runs_eagerly():
    assert_eager(regression(torch.optim.NAdam), "depends on a tensor's values")


GRADIENT_STYLES = {
    "the step is outside": ("zero backward", "step"),
    "only backward is inside": ("backward", "step zero"),
    "only the step is inside": ("step", "zero backward"),
    "zeroed last": ("backward step zero", ""),
    "zeroed in place": ("keep backward step", ""),
    "never zeroed": ("backward step", ""),
    "added to, then replaced": ("backward step zero backward", ""),
    "added to outside": ("zero backward", "backward step"),
}


@pytest.mark.parametrize("name", GRADIENT_STYLES)
def test_gradients_pass_between_the_function_and_its_caller(name):
    def loop(wrap):
        network = mlp()
        optimizer = torch.optim.SGD(network.parameters(), 0.1)
        actions = {
            "zero": lambda x: optimizer.zero_grad(),
            "keep": lambda x: optimizer.zero_grad(set_to_none=False),
            "backward": lambda x: (network(x) - 1).square().mean().backward(),
            "step": lambda x: optimizer.step(),
        }

        def do(words, x):
            for word in words.split():
                actions[word](x)

        inside, outside = GRADIENT_STYLES[name]
        captured = wrap(do)
        for _ in range(CALLS):
            captured(inside, torch.randn(16, 4))
            do(outside, torch.randn(16, 4))
        return network.state_dict(), [parameter.grad for parameter in network.parameters()]

    assert_replayed(loop)


def calls_of(body, arguments=lambda call: (torch.randn(3),), calls=CALLS):
    def loop(wrap):
        captured = wrap(body)
        given = [arguments(call) for call in range(calls)]
        return [captured(*each) for each in given], [each[0] for each in given]

    return loop


def with_float(call):
    return torch.randn(3), 0.9**call


Samples = namedtuple("Samples", "observations discounts")


@dataclass
class Parts:
    first: torch.Tensor
    others: dict


def test_arguments_and_results_may_be_nested():
    def loop(wrap):
        @wrap
        def body(samples, *, parts):
            total = samples.observations + parts.first * parts.others["list"][0]
            return Parts(total, {"best": total.max(0), "name": "total", "input": parts.first})

        results = [
            body(
                Samples(torch.randn(5, 3)[1:].T, None),
                parts=Parts(torch.randn(4), {"list": [torch.randn(())]}),
            )
            for _ in range(CALLS)
        ]
        assert {each.others.pop("name") for each in results} == {"total"}
        return [(each.first, each.others["best"].indices, each.others) for each in results]

    assert_replayed(loop)


def test_floats_may_change_in_every_call():
    def body(x, tau):
        return (x * (1 - tau)).add_(x.square(), alpha=tau).clamp(-tau, tau)

    assert_replayed(calls_of(body, with_float))


def test_each_shape_and_bool_gets_its_own_replay():
    def arguments(call):
        return torch.randn(3 + call % 2), call % 4 < 2

    loop = calls_of(lambda x, is_due: x.exp() if is_due else x * 2, arguments, calls=24)
    assert_replayed(loop, least=12)


def test_an_argument_that_is_changed_in_place_changes_for_the_caller():
    assert_replayed(calls_of(lambda x: x.clamp_(0, 1).sum()))


@pytest.mark.parametrize(
    "body",
    [
        functional.mse_loss,
        lambda x, y: torch.tanh(x) + y.relu().tanh(),
        nn.HuberLoss(delta=0.5),
        nn.SmoothL1Loss(beta=0.5),
        nn.SmoothL1Loss(beta=0),
        nn.MSELoss(reduction="sum"),
        lambda x, y: (x * 100).logsumexp(1),
        lambda x, y: torch.logsumexp(x + y, (0, -1), keepdim=True),
        lambda x, y: x.masked_fill(y > -1, -torch.inf).logsumexp(-1),
        lambda x, y: x.addcdiv(y, x, value=torch.tensor(2.0)).sub(y, alpha=torch.tensor(3.0)),
    ],
)
def test_a_rewritten_function_has_torchs_values_and_gradients(body):
    torch.manual_seed(0)
    inputs, found = torch.randn(2, 32, 3, requires_grad=True), []
    for context in (Rewrites(), contextlib.nullcontext()):
        with context:
            value = body(*inputs)
        found.append((value, torch.autograd.grad(value.sum(), inputs)))
    torch.testing.assert_close(*found, **CLOSE, equal_nan=True)


def test_a_squashed_policys_log_slope_is_eagers_where_tanh_saturates():
    def arguments(call):
        return (torch.linspace(-12, -8, 9),)

    assert_replayed(calls_of(lambda x: torch.log(1 - x.tanh().pow(2) + 1e-6), arguments))


@pytest.mark.slow
def test_a_captured_algorithm_survives_a_restart_and_a_resume(ringrl):
    def assert_optimizer_has_every_update(run):
        path, note = next(CheckpointFolder(run.run_dir).whole_models(lambda *_: None))
        optimizer = read_state(path, note)["trainer"]["_extra_state"]
        assert optimizer["state"][0]["step"] == note.updates == run.summary["updates"]
        assert not optimizer["param_groups"][0]["fused"]
        assert "plain PyTorch" not in run.out + run.error

    cache = ringrl.folder / "cache"
    flags = "--env CartPole-v1 --actors 1 --threads 1 --learning-starts 100 --time 1h"
    line = f"train --algo {TESTS.parent}/examples/own_algorithm.py:SoftQ {flags}"
    run = ringrl(line, env={"XDG_CACHE_HOME": str(cache)})
    run.wait_for_updates(100)
    os.kill(killed := ringrl.pid_of("learner"), signal.SIGKILL)
    ringrl.pid_of("learner", other_than=killed)
    updates = open_run(run.run_dir).summary["updates"]
    run.wait_for_updates(2 * updates + 100)
    run.process.terminate()
    assert_optimizer_has_every_update(run.exits(143))
    before = run.summary
    assert before["learner_restarts"] == 1
    assert any((cache / "ringrl/updates").iterdir())
    resumed = ringrl(f"train --resume --steps {before['env_steps'] + 1000}").exits()
    assert_optimizer_has_every_update(resumed)
    assert resumed.summary["updates"] > before["updates"] + 100


def test_compiled_transitions_equal_plain_ones_even_if_a_loop_changes_them():
    agent, env = ringrl.DQN(n_step=3), replace(VECTORS, has_action_masks=True)
    batch, transitions_of = random_batch(agent, env, 8), compiled_transitions(0.9, True, CPU)

    def loop(_):
        for seed in range(CALLS):
            for name, values in vars(random_batch(agent, env, 8, seed)).items():
                if isinstance(values, torch.Tensor):
                    getattr(batch, name).copy_(values)
            step = transitions_of(batch)
            torch.testing.assert_close(vars(step), vars(batch.transitions(0.9, True)))
            step.actions.unsqueeze_(1), step.rewards.mul_(2)

    assert run(loop, None)[1:] == ([], CALLS - 2)


def stores(x, holder):
    holder.latest = x * 2


HOLDER, WEIGHT = SimpleNamespace(latest=None), torch.ones(3, requires_grad=True)
NOT_REPLAYED = {
    "item": (calls_of(lambda x: x.sum().item()), "depends on a tensor's values"),
    "branch on a float": (
        calls_of(lambda x, rate: x * max(rate, 0.5), with_float),
        "once its changing floats",
    ),
    "type of a float": (
        calls_of(lambda x, rate: x * isinstance(rate, float), with_float),
        "gives other values",
    ),
    "returned float": (calls_of(lambda x, rate: (x, rate), with_float), "returns something"),
    "counter": (
        calls_of(lambda x, step: x * (step % 3), lambda call: (torch.randn(3), call), 300),
        "pass a changing number as a float",
    ),
    "new shapes": (
        calls_of(torch.neg, lambda call: (torch.randn(call),), 300),
        "combinations of shapes",
    ),
    "filled dict": (
        calls_of(lambda into, x: into.update(y=x * 2), lambda call: ({}, torch.randn(3))),
        "changes a list, a dict",
    ),
    "kept tensor": (calls_of(stores, lambda call: (torch.randn(3), HOLDER)), "latest"),
    "graph in the result": (calls_of(lambda x: x * WEIGHT), "can still be differentiated"),
    "graph in an argument": (
        calls_of(torch.neg, lambda call: (torch.randn(3) * WEIGHT,)),
        "part of an autograd graph",
    ),
    "numpy's generator": (calls_of(lambda x: x * np.random.rand()), "np.random"),
}


@pytest.mark.parametrize("name", NOT_REPLAYED)
def test_what_cannot_be_replayed_runs_eagerly_and_says_why(name):
    assert_eager(*NOT_REPLAYED[name])


def test_a_side_effect_that_begins_in_the_second_call_happens_once_a_call():
    def loop(wrap):
        state = SimpleNamespace(is_warm=False, calls=0)

        def count():
            state.calls += 1

        @wrap
        def body(x):
            if state.is_warm:
                count()
            state.is_warm = True
            return -x

        return [body(torch.randn(3)) for _ in range(CALLS)], state.calls

    assert_eager(loop, "state.calls")


def test_a_numpy_argument_that_is_refilled_is_never_stale():
    def loop(wrap):
        body, array = wrap(lambda x: torch.tensor(x) * 2), np.zeros(3)
        return [body(np.add(array, 1, out=array)) for _ in range(CALLS)]

    assert_eager(loop, "takes a tensor from numpy")


def test_an_object_in_the_result_is_never_stale():
    def loop(wrap):
        body = wrap(lambda x: torch.distributions.Normal(x, 1.0))
        return [body(torch.randn(3)).mean for _ in range(CALLS)]

    assert_eager(loop, "returns something other than tensors")


def test_a_failed_attempt_leaves_modules_as_the_function_would():
    def loop(wrap):
        network = mlp()

        @wrap
        def body(x, rate):
            network.eval().requires_grad_(False)
            y = network(x) * rate.as_integer_ratio()[0].bit_length()
            network.train().requires_grad_(True)
            return y

        results = [body(torch.randn(4), 0.9**call) for call in range(CALLS)]
        return results, network.training, network[0].weight.requires_grad

    assert_eager(loop, "AttributeError")


def test_ringrls_own_objects_are_not_frozen_by_a_replay():
    def body(x):
        return x + (ringrl.Learner.dir.fget(SimpleNamespace(_run=SimpleNamespace(dir=1))))

    assert_eager(calls_of(body), "calls ringrl's Learner.dir")


def soft_actor_critic(wrap):
    """Two captured methods share networks, and the actor's loss adds to the critic's gradients."""

    class Agent:
        def __init__(self):
            self.actor, self.critic = mlp(4, 4), mlp(6, 1)
            self.target, self.log_alpha = copy.deepcopy(self.critic), nn.Parameter(torch.zeros(1))
            self.actor_optimizer = torch.optim.Adam([*self.actor.parameters(), self.log_alpha])
            self.critic_optimizer = torch.optim.Adam(self.critic.parameters())

        def act(self, x):
            mean, log_std = self.actor(x).chunk(2, 1)
            normal = torch.distributions.Normal(mean, log_std.exp())
            sample = normal.rsample()
            return sample.tanh(), normal.log_prob(sample).sum(1, keepdim=True)

        @wrap
        def train_critic(self, x, actions, rewards):
            with torch.no_grad():
                following, log_p = self.act(x)
                targets = self.target(torch.cat([x, following], 1)) - self.log_alpha.exp() * log_p
            values = self.critic(torch.cat([x, actions], 1))
            loss = functional.smooth_l1_loss(values, rewards + 0.9 * targets)
            self.critic_optimizer.zero_grad()
            loss.backward()
            self.critic_optimizer.step()
            return {"loss": loss, "value": values.mean()}

        @wrap
        def train_actor(self, x, baseline):
            actions, log_p = self.act(x)
            values = self.critic(torch.cat([x, actions], 1)) - baseline
            loss = (self.log_alpha.exp() * log_p - values).square().mean()
            self.actor_optimizer.zero_grad()
            loss.backward()
            self.actor_optimizer.step()
            for fast, slow in zip(self.critic.parameters(), self.target.parameters(), strict=True):
                slow.data.copy_(0.1 * fast.data + 0.9 * slow.data)
            return loss

    agent, kept = Agent(), []
    for call in range(2 * CALLS):
        x = torch.randn(16, 4)
        kept.append(agent.train_critic(x, torch.randn(16, 2), torch.randn(16, 1)))
        if call % 3:
            kept.append(agent.train_actor(x, kept[-1]["value"].detach()))
    gradients = [parameter.grad for parameter in agent.critic.parameters()]
    return kept, gradients, [each.state_dict() for each in (agent.actor, agent.target)]


def test_two_methods_that_share_state_are_right_together():
    assert_replayed(soft_actor_critic, least=2 * CALLS + 10)


class Scaler(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.register_buffer("scale", torch.tensor(scale))

    @ringrl.capture
    def scaled(self, x):
        """Multiplies."""
        return x * self.scale


class Shifted(Scaler):
    @ringrl.capture
    def scaled(self, x):
        return super().scaled(x) + 1


@pytest.mark.filterwarnings("error::ringrl.core.errors.RingrlWarning")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_each_instance_has_its_own_replay_and_is_freed_with_it(duplicate):
    first, x = Shifted(2.0), torch.ones(3)
    assert [first.scaled(x)[0] for _ in range(5)] == [3] * 5
    (second := duplicate(first)).scale.fill_(5)
    assert [(first.scaled(x)[0], second.scaled(x)[0]) for _ in range(5)] == [(3, 6)] * 5
    assert list(first.state_dict()) == ["scale"]
    assert Scaler(1.0).scaled.__doc__ == "Multiplies."
    reference = weakref.ref(first)
    del first
    gc.collect()
    assert reference() is None


def test_the_state_of_a_nested_capture_is_guarded():
    def loop(wrap):
        scale, results = 1.0, []
        inner = wrap(lambda x: x * scale)
        outer = wrap(lambda x: inner(x) + 1)
        for call in range(CALLS):
            scale = 1.0 + (call > 6)
            results += inner(torch.randn(3)), outer(torch.randn(3))
        return results

    assert_replayed(loop)


def test_a_captured_function_can_be_sent_to_another_process():
    captured = ringrl.capture(lambda x: x + 1)
    assert [captured(torch.ones(())) for _ in range(4)] == [2] * 4
    assert pickle.loads(cloudpickle.dumps(captured))(torch.ones(())) == 2


def test_a_second_thread_never_shares_the_buffers_of_a_call():
    captured, results = ringrl.capture(torch.neg), []
    for _ in range(4):
        captured(torch.zeros(3))
    replay = Program.__call__

    def interrupted(program):
        thread = threading.Thread(target=lambda: results.append(captured(torch.ones(3) * 2)))
        thread.start(), thread.join()
        return replay(program)

    with mock.patch.object(Program, "__call__", interrupted):
        results.append(captured(torch.ones(3)))
    assert [each[0] for each in results] == [-2, -1]


def test_no_accelerate_turns_capture_off(monkeypatch):
    monkeypatch.setattr(function, "_is_enabled", True)
    function.set_enabled(False)
    assert run(regression(), ringrl.capture)[1:] == ([], 0)


def test_capture_refuses_what_is_no_function():
    with pytest.raises(TypeError, match="takes a function or a method"):
        ringrl.capture(torch.zeros(1))
