"""Compiled code against torch: every operator, on awkward shapes and layouts, for both widths."""

import copy
import os
import random
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as nnf

from ringrl.accel.compiler import forks
from ringrl.accel.compiler.blocks import cheapest
from ringrl.accel.compiler.linking import link
from ringrl.accel.compiler.loops import Call
from ringrl.accel.compiler.lowering import Lowering
from ringrl.accel.compiler.plan import Plan
from ringrl.accel.compiler.pointwise import POINTWISE
from ringrl.accel.compiler.program import Program
from ringrl.accel.compiler.schedule import Target, schedule
from ringrl.accel.torch_internals import openmp_functions
from ringrl.accel.trace import Trace
from ringrl.agents.parts.optimizers import AdamW

HOST = Target.host()


class OtherWidth(Target):
    """LLVM runs vectors of any width on any CPU."""

    def lanes_and_registers(self):
        return (8, 16) if HOST.has("avx512f") else (16, 32)


@pytest.fixture(params=[HOST, OtherWidth(*HOST)], ids=["host", "other width"])
def target(request):
    torch.manual_seed(0), random.seed(0)
    return request.param


class Planned(Program):
    """A program that bypasses the cache, and keeps its plan for tests to inspect."""

    def __init__(self, trace, target=HOST):
        self.plan = Plan(trace.calls, trace.result, target)
        self.steps = forks.in_order(self.plan.every_run)
        super().__init__(trace.calls, trace.result, link(self.plan))


def awkward(*shape, dtype=torch.float32):
    """Random values, with the dimensions in any order in memory, and perhaps with gaps."""
    order, gap = random.sample(range(len(shape)), len(shape)), random.choice([0, 0, 1])
    whole = torch.randn([shape[dim] + gap for dim in order]).to(dtype)
    whole = whole.permute([order.index(dim) for dim in range(len(shape))])
    return whole[tuple(slice(gap, None) for _ in shape)]


def check(function, inputs, target, by_torch=(), **tolerance):
    """Compares with torch on new values. `by_torch` names the operators left uncompiled."""
    trace = Trace(lambda: function(*inputs))
    assert trace.obstacle is None
    program = Planned(trace, target)
    if by_torch is not None:
        assert {str(s.op).split(".")[1] for s in program.steps if isinstance(s, Call)} == {
            *by_torch
        }
    for _ in range(2):
        for tensor in inputs:
            if tensor.is_floating_point():
                tensor.detach().copy_(torch.randn(tensor.shape).where(tensor.isfinite(), tensor))
        twins = copy.deepcopy(inputs)
        found, expected = (program(), inputs), (function(*twins), twins)
        torch.testing.assert_close(
            found, expected, equal_nan=True, **{"atol": 1e-4, "rtol": 1e-4} | tolerance
        )
    return program


def with_gradients(function):
    def both(*inputs):
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        outputs = function(*inputs)
        ramp = torch.arange(outputs.numel()).view(outputs.shape).cos().to(outputs.dtype)
        return outputs.detach(), torch.autograd.grad(outputs, inputs, ramp)

    return both


def test_every_pointwise_operator(target):
    aten = torch.ops.aten

    def everything(x, y, row, whole):
        positive, mask = x.abs() + 0.1, x > y
        return [
            *(x + row, x.add(y, alpha=2), x.sub(3, alpha=2), 1 - x, x * y, x / y, -x, x.sgn()),
            *(x**2, positive**y, x.reciprocal(), positive.rsqrt(), positive.sqrt(), x.floor()),
            *(
                (x * 10).exp(),
                x.sigmoid(),
                positive.log(),
                positive.log1p(),
                x.tanh(),
                x.copysign(y),
                x.lerp(y, 0.3),
                x.relu(),
            ),
            *(x.addcmul(y, row, value=3), x.addcdiv(y, row), x.clamp(-0.5, 0.5), x.clamp(y, row)),
            *(x.clamp_min(0), x.clamp_max(0), x.maximum(y), x.minimum(y), x.masked_fill(mask, 2)),
            *(x < y, x <= 0, x >= row, whole == 1, x != x, mask & (y > 0), mask | (y > 0)),
            *(mask.logical_and(whole), mask.logical_not(), x.where(mask, row), mask + mask),
            *(whole * 3 - 1, whole / 2, whole.clamp(0, 1), whole.to(torch.uint8), mask * x),
            *(whole.int() * 2, whole.bool(), x.nan_to_num(0, 0, 0).long(), x.bfloat16() * 3),
            *(nnf.softplus(x * 30, beta=2), nnf.huber_loss(x, y, reduction="none", delta=0.5)),
            *(
                aten.threshold_backward(x, y, 0),
                aten.tanh_backward(x, y),
                aten.sigmoid_backward(x, y),
            ),
            *(
                aten.softplus_backward(row, y * 30, 2, 20),
                aten.huber_loss_backward(row, x, y, 0, 0.5),
            ),
            *(
                x.clone().zero_(),
                x.clone().fill_(2),
                x.clone().copy_(row),
                x.new_ones(2),
                x.new_zeros(2),
            ),
            *(torch.zeros(2), torch.ones(2), torch.full((2,), 3), torch.scalar_tensor(2.5)),
            *(torch.zeros_like(x), torch.ones_like(x), torch.full_like(whole, 7)),
        ]

    inputs = [awkward(5, 19), awkward(5, 19), awkward(19), torch.randint(-2, 3, (5, 19))]
    inputs[0][0, :3] = inputs[1][1, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    used = {
        str(call.op).split(".")[1].removesuffix("_")
        for call in Trace(lambda: everything(*inputs)).calls
    }
    assert used >= POINTWISE.keys()
    check(everything, inputs, target, by_torch=["nan_to_num"])


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 17, 2), (32, 48, 5), (2, 1, 130)])
def test_reductions_and_indexing(target, shape):
    bounds = torch.arange(-3.0, 18)

    def everything(x, index):
        results = [x.sum(), x.mean((0, 2)), x.norm(dim=1), x[0] @ x[0, 0], torch.stack([x, x], -1)]
        results.append(torch.bucketize(x.floor().contiguous(), bounds))
        results += [
            torch.embedding(x[0], index % shape[1]),
            torch.embedding(x[0].T, index[0].int() % shape[2]),
        ]
        for dim in range(-1, 2):
            one = index.narrow(dim, 0, 1) % x.shape[dim]
            results += [
                x.sum(dim, True),
                x.amax(dim),
                x.amin(dim),
                x.floor().argmax(dim),
                tuple(x.floor().min(dim, True)),
            ]
            results += [x.gather(dim, index % x.shape[dim]), torch.cat([x, x * 2], dim)]
            results += [
                x.index_select(dim, index[0, 0] % x.shape[dim]),
                x[0, 0].take(index % -shape[2]),
            ]
            results += [
                x.scatter(dim, one, x.gather(dim, one) + 1),
                x.scatter_add(dim, one, x.sum(dim, True)),
            ]
        return results

    x = awkward(*shape)
    x[-1, -1, -1] = torch.nan if shape[0] == 3 else 0
    check(everything, [x, torch.randint(999, shape)], target, by_torch=["remainder"], atol=1e-3)


def test_softmax_and_slices(target):
    for dim in (0, -1):
        x = awkward(7, 19)
        x[2, 4] = -torch.inf
        for kind in (torch.softmax, torch.log_softmax):
            check(with_gradients(lambda x, f=kind, dim=dim: f(x * 9, dim)[1:, -15::2]), [x], target)
    check(with_gradients(lambda x: x[2] * x[-1] + x[:, -3][4]), [awkward(7, 19)], target)


@pytest.mark.parametrize("function", [torch.exp, torch.tanh])
def test_functions_are_right_to_the_last_bits(target, function):
    extremes = torch.tensor([-torch.inf, -200, 0, 1e-20, 90, torch.nan])
    x = torch.cat([torch.linspace(-87, 88, 9999), torch.linspace(-1, 1, 9999), extremes])
    trace = Trace(lambda: function(x))
    found, expected = Planned(trace, target)(), function(x.double()).float()
    torch.testing.assert_close(found, expected, atol=0, rtol=6e-7, equal_nan=True)


EDGES = [0.0, 1e-30, 1e-8, 0.5, 1, 15, 17, 20, 21, 87.5, 88.5, 89, 100, 103, 105, 1e30, torch.inf]
AT_THE_EDGES = {
    "exp": torch.exp,
    "softplus": nnf.softplus,
    "softplus' gradient": lambda x: torch.ops.aten.softplus_backward(x * 0 + 1, x, 1, 20),
    "log1p": torch.log1p,
    "sigmoid": torch.sigmoid,
    "the sign of abs": lambda x: 1 / x.abs(),
    "lerp": lambda x: x.lerp(torch.ones_like(x), 1.0),
    "lerp by a tensor": lambda x: x.lerp(torch.ones_like(x), torch.ones_like(x)),
    **{f"pow {y}": lambda x, y=y: x**y for y in (0, 0.5, -0.5, 3, -1, -2, 1.5)},
}


@pytest.mark.parametrize("name", AT_THE_EDGES)
def test_functions_are_as_torchs_at_the_edges(name):
    x, function = torch.tensor([*EDGES, *(-edge for edge in EDGES), torch.nan]), AT_THE_EDGES[name]
    program = Planned(Trace(lambda: function(x)))
    assert not any(isinstance(step, Call) for step in program.steps)
    torch.testing.assert_close(program(), function(x), atol=3e-45, rtol=2e-6, equal_nan=True)


def test_large_whole_numbers_stay_exact():
    x = torch.tensor([2**24 + 1, 1001])
    check(lambda x: (x.floor(), x[1] ** 5, x.abs()), [x], HOST, by_torch=["floor", "pow"], rtol=0)


def test_an_operator_with_an_argument_that_its_rule_does_not_know_is_left_to_torch():
    def layers(x, filters, weight, index):
        maps = nnf.batch_norm(nnf.conv2d(x, filters), None, None, weight, training=True)
        return nnf.layer_norm(maps, [3], weight).clone() + torch.embedding(x[0, 0], index).sum()

    inputs = torch.randn(2, 3, 3, 3), torch.randn(3, 3, 1, 1), torch.randn(3)
    learn = with_gradients(lambda *given: layers(*given, torch.zeros(1, dtype=torch.int64)))
    adam = AdamW([inputs[0]], lr=0.1, eps=1e-3)
    inputs[0].grad = torch.ones_like(inputs[0])
    for call in Trace(lambda: (learn(*inputs), adam.step(), torch.ones_like(inputs[2]))).calls:
        longer = replace(call, arguments=(*call.arguments, *[True] * 9))
        for newer in (longer, replace(call, keywords=call.keywords | {"new_option": True})):
            lowering = Lowering(HOST)
            lowering.add(newer)
            assert [type(step) for step in lowering.steps] == [Call], call.op


def test_compiled_code_uses_the_thread_pool_that_is_preloaded(tmp_path):
    if not (shutil.which("cc") and (names := list(openmp_functions()))):
        pytest.skip("needs a C compiler, and a torch with OpenMP")
    library, source = tmp_path / "libpool.so", "".join(f"int {n}() {{return 1;}}" for n in names)
    subprocess.run(["cc", "-xc", "-shared", "-o", library, "-"], input=source.encode(), check=True)
    script = f"""
import ctypes
from ringrl.accel.torch_internals import openmp_functions
pool = ctypes.CDLL({str(library)!r})
own = {{name: ctypes.cast(pool[name], ctypes.c_void_p).value for name in {names}}}
assert openmp_functions() == own
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"LD_PRELOAD": library}, check=True
    )


def test_float64_is_centred_before_it_is_rounded(target):
    def centred(x, row, index):
        far, origin = x + (1e9 + 0.1), torch.where(row > 0, row.clone(), row.float()).add(1e9)
        return (far.index_select(0, index) - origin).float(), x.sub(index[0]).long(), x.exp()

    inputs = [awkward(5, 19, dtype=torch.float64), awkward(19, dtype=torch.float64)]
    check(centred, [*inputs, torch.tensor([4, 0, 2])], target, by_torch=["gt", "exp"])


@pytest.mark.parametrize("bad", [40, -1, 2**40])
@pytest.mark.parametrize(
    "pick", [lambda x, index: x.gather(1, index), lambda x, index: x.index_select(0, index[:, 0])]
)
def test_an_index_out_of_range_is_an_error(target, pick, bad):
    x, index = torch.randn(40, 40), torch.zeros(5, 1, dtype=torch.int64)
    program = check(pick, [x, index], target)
    index[4] = bad
    with pytest.raises(IndexError, match="out of range"):
        program()


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (7, 3, 33), (64, 32, 48), (100, 17, 2), (16, 300, 130)]
)
def test_products(target, shape):
    rows, terms, columns = shape
    inputs = [awkward(rows, terms), awkward(columns, terms), awkward(columns)]
    check(with_gradients(lambda *given: nnf.linear(*given).relu()), inputs, target, atol=1e-3)
    check(torch.bmm, [awkward(2, rows, terms), awkward(2, terms, columns)], target)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("channels", "size", "stride", "padding"),
    [(16, 4, 2, 0), (3, 3, 1, 1), (2, (3, 2), (2, 3), (0, 2)), (32, 1, 2, 0)],
)
def test_convolutions(target, dtype, channels, size, stride, padding):
    filters = awkward(
        18, channels, *(size if isinstance(size, tuple) else (size, size)), dtype=dtype
    )
    inputs = [awkward(4, channels, 11, 10, dtype=dtype), filters, awkward(18, dtype=dtype)]
    function = with_gradients(lambda *given: nnf.conv2d(*given, stride, padding))
    if dtype == torch.float32:
        check(function, inputs, target, atol=1e-3)
    else:
        check(function, inputs, target, by_torch=None, atol=0.15, rtol=0.02)


def ways_of_blocks(program, target):
    """Says of each blocked product whether it skips zeros, and whether its sums span blocks."""
    found = [cheapest(step, target)[1] for step in program.steps]
    return {
        (schedule(blocks.each[-1], target, True).skipping_dim is not None, bool(blocks.after))
        for blocks in filter(None, found)
    }


def test_large_products_in_blocks_with_and_without_zeros(target):
    def layers(x, first, second, bias):
        return nnf.linear(nnf.linear(x.relu(), first / 16).tanh(), second / 16, bias).relu()

    ways = set()
    for rows, terms, columns in [(256, 256, 256), (162, 48, 384), (35, 202, 120), (300, 96, 56)]:
        shapes = (rows, terms), (columns, terms), (256, columns), (256,)
        inputs = [awkward(*shape) for shape in shapes]
        # A ReLU's gradient jumps at 0, where rounding could decide.
        smooth = with_gradients(lambda *given: layers(*given).square())
        ways |= ways_of_blocks(check(smooth, inputs, target, atol=1e-3), target)
    assert ways >= {(True, True), (True, False), (False, True)}


@pytest.mark.parametrize(("size", "stride", "side"), [(4, 2, 20), (3, 1, 9), (2, 1, 11)])
def test_large_convolutions_skip_zeros(target, size, stride, side):
    inputs = torch.randn(6, 64, side, side), torch.randn(128, 64, size, size)
    inputs = [tensor.contiguous(memory_format=torch.channels_last) for tensor in inputs]
    function = with_gradients(lambda x, w: nnf.conv2d(x.relu(), w / 16, None, stride).relu() ** 2)
    program = check(function, inputs, target, atol=3e-3)
    assert any(skips for skips, _ in ways_of_blocks(program, target))


def test_rows_with_no_zero_or_nothing_else_or_a_nan(target):
    x, weights = torch.randn(64, 256), torch.randn(256, 256)
    x[0], x[1], x[-1], x[2, 77] = -1, 1, 0, torch.nan
    trace = Trace(lambda: x.relu() @ weights)
    program = Planned(trace, target)
    assert ways_of_blocks(program, target) == {(True, True)}
    torch.testing.assert_close(program(), x.relu() @ weights, equal_nan=True, atol=1e-3, rtol=0)


def test_a_large_tensor_is_reduced_to_one_number(target):
    check(lambda x: (x.norm(), x.mean(), x.sum()), [awkward(600, 500)], target, atol=0.01)


@pytest.mark.parametrize("shape", [(6, 5), (4, 17, 3, 2)])
def test_norms(target, shape):
    def batch_norm(mean, variance, *given):
        variance.abs_()
        return [
            with_gradients(
                lambda x, *own, mode=mode: nnf.batch_norm(x, mean, variance, *own, mode)
            )(*given)
            for mode in (True, False)
        ]

    vectors = [torch.randn(shape[1]) for _ in range(4)]
    check(batch_norm, [*vectors[:2], awkward(*shape), *vectors[2:]], target)
    inputs = [awkward(*shape), awkward(*shape[1:]), awkward(*shape[1:])]
    check(with_gradients(lambda x, *own: nnf.layer_norm(x, shape[1:], *own)), inputs, target)


CHANGES = [
    lambda x, y: x + y,
    lambda x, y: x.T,
    lambda x, y: x @ y / 4,
    lambda x, y: x.mul_(0.5),
    lambda x, y: x.copy_(y.T + 1),
    lambda x, y: (x[1:3].add_(y[2:4] * 2), x)[1],
    lambda x, y: (x[:, ::2].zero_(), y)[1],
    lambda x, y: x - y.mean(0),
    lambda x, y: x.flatten().view(2, 8).relu().view(4, 4),
    lambda x, y: x.cumsum(0),
    lambda x, y: x.clone().tril_(),
    lambda x, y: x.clone().view(torch.int32).view(torch.float32),
    lambda x, y: x * torch.tensor([1.0, 2, 3, 4]).mul_(0.5),
    lambda x, y: torch.cat([x[2:], y[:2]]) + torch.arange(4),
    lambda x, y: torch.zeros(4, 4).add_(x[0]),
    lambda x, y: (x[:, :, None] * y).sum(1).clamp(-3, 3),
]


@pytest.mark.parametrize("seed", range(25))
def test_any_chain_of_views_and_changes_in_place(seed):
    def chain(*values):
        rng, values = random.Random(seed), list(values)
        for _ in range(14):
            values.append(rng.choice(CHANGES)(rng.choice(values[-3:]), rng.choice(values)))
        return {"last": values[-1], "any": rng.choice(values)[1:]}

    torch.manual_seed(seed)
    check(chain, [torch.randn(4, 4), torch.randn(4, 4)], HOST, by_torch=None)


def forks_of(program):
    return [step for step in program.plan.every_run if isinstance(step, forks.Fork)]


def assert_no_race(program):
    """Looks only at addresses, so it does not matter which thread happens to be first."""

    def start_of(buffer):
        if buffer.storage is None:
            return program._address((0, program.plan.offsets[buffer]))
        return buffer.storage.data_ptr()

    def spans(views):
        starts = {start_of(view.buffer): view.buffer for view in views}
        return [(start, start + buffer.nbytes) for start, buffer in starts.items()]

    for fork in forks_of(program):
        for one, other in (fork, fork[::-1]):
            written = spans(view for loop in one for view in loop.stores)
            touched = spans(view for loop in other for view in loop.views)
            assert all(a[1] <= b[0] or b[1] <= a[0] for a in written for b in touched)


@pytest.mark.parametrize("seed", range(15))
def test_forks_in_any_tangle_of_loops_never_race(seed, monkeypatch):
    monkeypatch.setattr(forks, "_WAIT_CYCLES", 0)
    changes = CHANGES[:9] + CHANGES[-3:]  # These call no torch, which would end a stretch.

    def tangle(*values):
        rng, values = random.Random(seed), list(values)
        for _ in range(40):
            values.append(rng.choice(changes)(*rng.choices(values[-12:], k=2)))
        return values[::3]

    torch.manual_seed(seed)
    program = check(tangle, list(map(torch.randn, [(4, 4)] * 6)), HOST, by_torch=None, atol=1e-3)
    assert forks_of(program)
    assert_no_race(program)


def twins(x, *weights):
    first, second = (
        ((x @ a / 8).tanh() @ b / 8).tanh() @ c / 8 for a, b, c in (weights[:3], weights[3:])
    )
    return first * second


def twin_inputs():
    return [torch.randn(shape) for shape in [(96, 64), *[(64, 64), (64, 64), (64, 8)] * 2]]


def test_each_twin_keeps_to_one_thread_forwards_and_backwards(target):
    inputs = twin_inputs()
    program = check(with_gradients(twins), inputs, target)
    assert_no_race(program)
    threads = {tensor.data_ptr(): [] for tensor in inputs}
    for fork in forks_of(program):
        for thread, loops in enumerate(fork):
            for view in (view for loop in loops for view in loop.loads if view.buffer.storage):
                threads[view.buffer.storage.data_ptr()].append(thread)
    assert [threads[inputs[i].data_ptr()] for i in (2, 5)] == [[0, 0], [1, 1]]


def test_forks_do_not_add_large_temporaries_to_the_arena(monkeypatch):
    _, *weights = twin_inputs()
    x = torch.randn(10_000, 64)
    trace = Trace(lambda: twins(x, *weights))
    size = Plan(trace.calls, trace.result, HOST).arena_bytes
    monkeypatch.setattr("ringrl.accel.compiler.plan.with_forks", lambda steps, _: steps)
    assert size == Plan(trace.calls, trace.result, HOST).arena_bytes


def test_any_number_of_threads_rounds_alike():
    maps, filters = torch.randn(7, 32, 20, 20), torch.randn(64, 32, 4, 4)
    function = with_gradients(lambda x, w: nnf.conv2d(x.relu(), w, stride=2).relu())
    inputs = twin_inputs()
    trace = Trace(lambda: (function(maps, filters), with_gradients(twins)(*inputs)))
    before, results = torch.get_num_threads(), []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        program = Planned(trace)  # A new arena holds no results from an earlier run.
        results.append(program())
    torch.set_num_threads(before)
    assert forks_of(program)
    torch.testing.assert_close(results[1:], results[:1] * 2, atol=0, rtol=0)


def test_only_the_part_of_a_result_that_is_read_is_worked_out(target):
    def parts(x, y, index):
        return (x @ y)[2:, 30:33].sum(0), (x @ y)[3, 5::7].amax(), (x @ y)[:, :9].gather(1, index)

    inputs = [awkward(6, 20), awkward(20, 40), torch.randint(9, (6, 2))]
    products = [s for s in check(parts, inputs, target).steps if len(s.loads) == 2 and s.reduction]
    assert [step.stores[0].size for step in products] == [4 * 3, 29, 6 * 40]


@pytest.mark.parametrize("width", [129, 365])
def test_long_rows_of_any_length_are_stored_in_whole_vectors(target, width):
    inputs = [torch.randn(256, width), torch.randn(128, width), torch.randn(width)]
    function = with_gradients(lambda x, w, mean: nnf.linear(x - mean, w / 16).tanh())
    for step in check(function, inputs, target, atol=1e-3).steps:
        plan = schedule(step, target)
        size = step.shape[plan.vector_dim]
        if step.stores[0].strides[plan.vector_dim] and step.stores[0].size > 20_000:
            assert size % plan.lanes == 0


def test_a_large_temporary_of_small_inputs_is_never_stored():
    def pairwise(x, y):
        errors = x[:, :, None] - y[:, None]
        return (errors * errors.abs()).sum(1), errors.clamp_min(0).sum(2)

    program = check(pairwise, [torch.randn(2, 200), torch.randn(2, 200)], HOST, atol=0.01)
    assert max(view.size for step in program.steps for view in step.stores) == 400


@pytest.mark.skipif(not HOST.multiplies_pairs, reason="this CPU has no products of bf16 pairs")
@pytest.mark.parametrize(
    "shape",
    [(32, 32, 32), (100, 64, 64), (33, 365, 47), (256, 256, 256), (31, 64, 64), (64, 31, 64)],
)
def test_a_wide_product_may_round_its_operands_but_never_its_sums(target, shape):
    rows, terms, columns = shape
    for _ in range(3):
        factors = awkward(rows, terms), awkward(terms, columns)
        trace = Trace(lambda factors=factors: torch.mm(*factors))
        program = Planned(trace, target._replace(rounds_factors=True))
        assert not any(isinstance(step, Call) for step in program.steps)
        left, right = (each.normal_().bfloat16().float() for each in factors)
        expected = left @ right if min(shape) >= 32 else torch.mm(*factors)
        torch.testing.assert_close(program(), expected, atol=1e-4, rtol=1e-4)
