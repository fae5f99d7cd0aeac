"""Compiled code against torch, over any shapes and strides, and for each agent as it is shipped."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as nnf

from ringrl import DQN, QRDQN, SAC, MuZero, Rainbow
from ringrl.accel import capture
from ringrl.accel.apply import accelerate, accelerate_policy
from ringrl.accel.compiler.linking import link
from ringrl.accel.compiler.plan import Plan
from ringrl.accel.compiler.program import Program
from ringrl.accel.compiler.schedule import Target
from ringrl.accel.trace import Trace
from ringrl.agents.parts.factories import example_inputs
from ringrl.core.networks import load_weights, weights_of
from ringrl.core.spaces import Space

from rigs import CPU, FRAMES, TORQUES, VECTORS, random_batch

SIZES = st.sampled_from([1, 2, 3, 5, 8, 15, 16, 17, 33])
SHAPES = st.lists(SIZES, min_size=1, max_size=4).filter(lambda shape: math.prod(shape) < 9000)
SIDES = st.one_of(SIZES, st.sampled_from([48, 64, 65, 129, 200, 256]))
quick = settings(max_examples=15)


@st.composite
def tensors(draw, shape, may_repeat=True):
    """Draws a tensor with dimensions in any order, with offsets, gaps and broadcast elements."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2, 0] if may_repeat else [1, 1, 2])) for _ in shape]
    strides, reach = [0] * len(shape), 1
    for dim in order:
        strides[dim] = reach * steps[dim]
        reach = max(strides[dim] * shape[dim] + draw(st.integers(0, 1)), reach)
    offset = draw(st.integers(0, 3))
    return torch.zeros(offset + reach).as_strided(shape, strides, offset)


def memory_of(tensor):
    return torch.empty(0).set_(tensor.untyped_storage())


def assert_as_torch(function, *inputs):
    """The inputs' whole memory is compared too, so a store beside a view shows."""
    trace = Trace(lambda: function(*inputs))
    assert trace.obstacle is None
    plan = Plan(trace.calls, trace.result, Target.host())
    program = Program(trace.calls, trace.result, link(plan))
    outcomes = []
    for run in (program, lambda: function(*inputs)):
        torch.manual_seed(0)
        memories = [memory_of(tensor).normal_() for tensor in inputs]
        outcomes.append([*run(), *map(torch.clone, memories)])
    for found, expected in zip(*outcomes, strict=True):
        scale = float(expected.abs().max())
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4 * max(scale, 1))


def with_gradients(function):
    def both(*inputs):
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        outputs = function(*inputs)
        return outputs.detach(), *torch.autograd.grad(outputs, inputs, outputs.detach().tanh())

    return both


@quick
@given(st.data(), SHAPES)
def test_broadcasting_and_changes_in_place(data, shape):
    def function(x, y, into):
        into.lerp_(torch.where(x > y, x * y, y.exp()), 0.3)
        return into.tanh() + x, torch.cat([x, into], -1)

    fewer = [
        data.draw(st.sampled_from([1, size])) for size in shape[data.draw(st.integers(0, 1)) :]
    ]
    inputs = tensors(shape), tensors(fewer), tensors(shape, may_repeat=False)
    assert_as_torch(function, *map(data.draw, inputs))


@quick
@given(st.data(), SHAPES, st.booleans())
def test_reductions_and_indexing(data, shape, keepdim):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    dims = sorted(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))

    def function(x):
        picked = x.gather(dim, x.argmax(dim, keepdim=True))
        gradients = with_gradients(lambda x: x.log_softmax(dim) * x.softmax(dim))(x)
        return (x * x).sum(dims, keepdim), x.mean(dims), x.amax(dims), picked, *gradients

    assert_as_torch(function, data.draw(tensors(shape)))


@quick
@given(st.data(), SIDES, SIDES, SIDES, st.booleans())
def test_products(data, rows, terms, columns, has_zeros):
    def layer(x, weight, bias):
        return nnf.linear(x.relu() if has_zeros else x, weight, bias) / math.sqrt(terms)

    shapes = [rows, terms], [columns, terms], [columns]
    assert_as_torch(with_gradients(layer), *(data.draw(tensors(shape)) for shape in shapes))


@quick
@given(st.data(), SIZES, SIZES, st.tuples(*[st.integers(1, 4)] * 4), st.integers(0, 2))
def test_convolutions(data, channels, filters, kernel_and_stride, padding):
    kernel, stride = kernel_and_stride[:2], kernel_and_stride[2:]
    sides = [side + data.draw(st.integers(0, 8)) for side in kernel]
    shapes = [data.draw(st.integers(1, 3)), channels, *sides], [filters, channels, *kernel]
    function = with_gradients(lambda x, w: nnf.conv2d(x, w / 8, None, stride, padding))
    assert_as_torch(function, *(data.draw(tensors(shape)) for shape in shapes))


GRIDS = replace(VECTORS, observation=Space((10, 10, 4), "bool"))
HUMANOID = replace(
    VECTORS,
    observation=Space((348,), "float64"),
    action=Space((17,), "float32", "Box", (-1,), (1,)),
)
SHIPPED = {
    "dqn": (DQN, VECTORS),
    "dqn on images": (DQN, FRAMES),
    "dqn on atari": (DQN, replace(FRAMES, is_atari=True)),
    "qrdqn": (QRDQN, VECTORS),
    "rainbow": (Rainbow, VECTORS),
    "sac": (SAC, TORQUES),
    "muzero": (MuZero, VECTORS),
}
ALSO_SHIPPED = {
    "dqn on grids": (DQN, GRIDS),
    "qrdqn on images": (QRDQN, FRAMES),
    "rainbow on images": (Rainbow, FRAMES),
    "sac on a humanoid": (SAC, HUMANOID),
    "sac with choices": (SAC, VECTORS),
    "sac on images": (SAC, replace(FRAMES, action=TORQUES.action)),
    "muzero on grids": (MuZero, GRIDS),
    "muzero on images": (MuZero, FRAMES),
}


@pytest.mark.filterwarnings("error::ringrl.core.errors.RingrlWarning")
@pytest.mark.parametrize(
    "name", [*SHIPPED, *(pytest.param(name, marks=pytest.mark.slow) for name in ALSO_SHIPPED)]
)
def test_each_agent_passes_every_check_at_its_shipped_size(name, monkeypatch):
    def compare(*arguments, real=capture.compare):
        result, difference = real(*arguments)
        assert difference is None
        return result, difference

    monkeypatch.setattr(capture, "compare", checks := mock.Mock(wraps=compare))
    monkeypatch.setattr(capture, "_MOST_CALLS_BETWEEN_CHECKS", 2)
    torch.manual_seed(0)
    kind, env = (SHIPPED | ALSO_SHIPPED)[name]
    agent = kind.defaults_for(env)
    size = agent.run_defaults(env).batch_size
    dtype = torch.bfloat16 if env is FRAMES and Target.host().multiplies_pairs else torch.float32
    trainer, batch = agent.make_trainer(env, CPU, dtype), random_batch(agent, env, size)
    (captured,) = accelerate(trainer)
    for _ in range(5):
        trainer.update(batch)
    assert captured.replay
    assert (of_the_update := checks.call_count) >= 2

    policy, inputs = agent.make_policy(env, seed=0), example_inputs(env, 8)
    load_weights(policy.network.eval(), weights_of(trainer.acting_network))
    accelerate_policy(policy)
    for _ in range(3):
        inputs.observations.random_(2)
        with torch.no_grad():
            policy.act(replace(inputs, evaluation=True))
    assert checks.call_count > of_the_update
