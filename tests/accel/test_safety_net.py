"""Whatever is wrong with a replay, a captured function does what the plain one does."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ringrl.accel import capture
from ringrl.accel.capture import EAGER_CALLS, Captured
from ringrl.accel.compiler.pointwise import POINTWISE, where
from ringrl.accel.compiler.program import Program
from ringrl.accel.trace import Trace
from ringrl.agents.parts.optimizers import AdamW, descend

EXACT = {"atol": 0, "rtol": 0, "equal_nan": True}


class Fit(nn.Module):
    """An update with random draws, running statistics and an optimizer. The first bias has a
    gradient of nothing but rounding error, which Adam turns into steps."""

    def __init__(self, apply=lambda layers, x: layers(x)):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 8), nn.ReLU()
        )
        self.optimizer, self.run = AdamW(self.layers.parameters(), 1e-2, eps=1e-8), apply

    def forward(self, x):
        loss = (self.run(self.layers, x) - 1).square().mean()
        descend(loss, [self.optimizer], 0)
        return {"loss": loss.detach()}


def history(fit, is_captured=True, calls=8):
    """Returns the reported obstacles, and the calls' results and final state."""
    said, x = [], torch.empty(16, 4)
    function = Captured(fit, on_obstacle=said.append) if is_captured else fit
    losses = [function(x.normal_())["loss"].clone() for _ in range(calls)]
    return said, (losses, fit.state_dict(), torch.get_rng_state())


def assert_plain(words, *options):
    (reason,), found = history(Fit(*options))
    assert words in reason
    torch.testing.assert_close(found, history(Fit(*options), False)[1], **EXACT)


def test_checks_raise_no_alarm_and_change_nothing_that_is_learnt(monkeypatch):
    results = []
    for most_between, checks in [(1, 10), (100, 1)]:
        monkeypatch.setattr(capture, "_MOST_CALLS_BETWEEN_CHECKS", most_between)
        with mock.patch.object(capture, "compare", wraps=capture.compare) as compare:
            said, result = history(Fit(), calls=12)
        assert (said, compare.call_count) == ([], checks)
        results.append(result)
    torch.testing.assert_close(*results, **EXACT)


FAULTS = {
    "a result": ("relu", lambda x: where(x < 0, 0, x * 1.002)),
    "a gradient's scale": ("threshold_backward", lambda g, x, _: where(x <= 0, 0, g * 1.01)),
    "a NaN": ("relu", lambda x: x.sqrt() * x.sqrt()),
    "a count": ("add", lambda x, y: x + (2 if y == 1 else y)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_replay_is_never_used(fault, monkeypatch, uncached):
    monkeypatch.setitem(POINTWISE, *FAULTS[fault])
    assert_plain("gives other values when it is replayed")


def fail(*_):
    raise OSError("No luck.\nMore lines.")


def test_an_error_in_compiling_or_replaying_loses_nothing(monkeypatch, uncached):
    replay = Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda program: fail(replay(program)))
    assert_plain("could not be replayed (OSError: No luck)")
    monkeypatch.setattr(capture, "compiled", fail)
    assert_plain("could not be compiled (OSError: No luck)")


def test_an_error_at_the_end_of_a_trace_takes_the_whole_update_back(monkeypatch):
    note = Trace._run_and_note

    def noting(trace, op, *given):
        result = note(trace, op, *given)
        return fail() if "fused_adam" in str(op) else result

    monkeypatch.setattr(Trace, "_run_and_note", noting)
    assert_plain("could not be traced (OSError: No luck)")


def test_the_functions_own_error_is_raised_as_it_is():
    said, x = [], torch.zeros(1, dtype=torch.int64)
    captured = Captured(torch.arange(3).take, on_obstacle=said.append)
    captured(x)
    with pytest.raises(IndexError, match="out of range"):
        captured(x.fill_(7))
    assert (captured(x.fill_(2)), said) == (2, [])


def test_a_fault_that_only_later_values_show_is_found_by_a_later_check(monkeypatch, uncached):
    monkeypatch.setitem(POINTWISE, "neg", lambda x: where(x > 20, 0, x * -1))
    said, x = [], torch.zeros(3)
    captured = Captured(torch.neg, on_obstacle=said.append)
    is_right = [captured(x.add_(1)).equal(-x) for _ in range(60)]
    assert is_right == [True] * 20 + [False] * 27 + [True] * 13
    assert said == ["gives other values when it is replayed: the result is 100.00% off"]


def test_a_single_difference_gives_the_plain_result_and_keeps_the_replay(monkeypatch, uncached):
    monkeypatch.setitem(POINTWISE, "neg", lambda x: where(x.eq(EAGER_CALLS), 0, x * -1))
    x = torch.zeros(3)
    captured = Captured(torch.neg, on_obstacle=pytest.fail)
    assert all(captured(x.add_(1)).equal(-x) for _ in range(10))
    assert captured.replay


def test_a_tie_that_rounding_decides_is_no_fault():
    def best(x):
        sums = torch.stack([x.sum(1), x.flip(1).sum(1)], 1)
        return sums.argmax(1).float()

    torch.manual_seed(0)
    x, captured = torch.empty(64, 300), Captured(best, on_obstacle=pytest.fail)
    assert not all(captured(x.normal_()).equal(best(x)) for _ in range(EAGER_CALLS))
    assert captured.replay


def test_the_last_bit_of_a_saturated_tanh_is_no_fault():
    def log_slope(x):
        return torch.log(1 - x.tanh().pow(2) + 1e-6)

    torch.manual_seed(0)
    x, captured = torch.empty(16), Captured(log_slope, on_obstacle=pytest.fail)
    with mock.patch.object(capture, "_MOST_CALLS_BETWEEN_CHECKS", 1):
        errors = [(captured(x.normal_(0, 5)) - log_slope(x)).abs().max() for _ in range(20)]
    assert max(errors) > 0.01
    assert captured.replay


def test_the_gradient_of_a_vanishing_cross_entropy_is_no_fault():
    def gradient(logits):
        logits = (logits + 18 * (torch.arange(61) == 0)).requires_grad_()
        return torch.autograd.grad(logits.log_softmax(1)[:, 0].sum(), logits)[0]

    torch.manual_seed(0)
    x, captured = torch.empty(64, 61), Captured(gradient, on_obstacle=pytest.fail)
    with mock.patch.object(capture, "_MOST_CALLS_BETWEEN_CHECKS", 1):
        errors = [
            (captured(x.normal_()) - gradient(x)).norm() / gradient(x).norm() for _ in range(8)
        ]
    assert max(errors) > 0.01
    assert captured.replay


def test_steps_that_share_state_are_right_in_any_order():
    """The second step reads the first one's result, and both train the same network."""

    def history(wrap):
        torch.manual_seed(0)
        fit, x = Fit(), torch.empty(16, 4)
        fit.optimizer.eps = 1e-3
        first = wrap(lambda x: fit(x) | {"features": fit.layers(x).detach()[:, :4]})
        second = wrap(lambda given: fit(given["features"] * given["loss"]))
        losses = []
        for call in range(24):
            losses.append((result := first(x.normal_()))["loss"].clone())
            losses += [second(result)["loss"].clone() for _ in range(call % 3)]
        return (first, second), (losses, fit.state_dict())

    steps, found = history(lambda step: Captured(step, on_obstacle=pytest.fail))
    assert all(step.replay for step in steps)
    torch.testing.assert_close(found, history(lambda step: step)[1], atol=1e-4, rtol=1e-3)


def test_a_tensor_that_one_step_stores_for_another_is_never_stale():
    said, x, kept = [], torch.zeros(3), SimpleNamespace(features=None)

    def store(x):
        kept.features = x * 2

    first = Captured(store, on_obstacle=said.append, may_keep_results=False)
    second = Captured(lambda x: kept.features + 1, may_keep_results=False)
    assert all((first(x.add_(1)), second(x))[1].equal(x * 2 + 1) for _ in range(8))
    assert said == ["uses Python state that changes (`kept.features`)"]


def with_own_generator(prepare):
    generator = torch.Generator()
    return lambda layers, x: layers(x) + torch.rand(8, generator=prepare(generator))


def in_forked_stream(layers, x):
    with torch.random.fork_rng(devices=[]):
        return layers(x)


@pytest.mark.parametrize(
    "apply",
    [
        lambda layers, x: checkpoint(layers, x, use_reentrant=False),
        in_forked_stream,
        with_own_generator(lambda generator: generator.manual_seed(1)),
    ],
)
def test_a_generator_that_is_seeded_or_rewound_is_an_obstacle(apply):
    assert_plain("seeds or rewinds a random generator", apply)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda layers, x: checkpoint(layers[3:], layers[:3](x), use_reentrant=False),
        lambda: with_own_generator(lambda generator: generator),
    ],
)
def test_draws_that_a_replay_repeats_are_no_obstacle(make):
    said, (losses, _, stream) = history(Fit(make()))
    _, (plain_losses, _, plain_stream) = history(Fit(make()), False)
    assert not said
    torch.testing.assert_close((losses, stream), (plain_losses, plain_stream))


@pytest.mark.parametrize(
    ("words", "apply"),
    [
        ("tolist", lambda layers, x: layers(x) * max(x[0].tolist())),
        ("numpy", lambda layers, x: layers(x) * float(x.numpy().max())),
        ("depends on a tensor's values", lambda layers, x: layers(x if x.sum() > 0 else -x)),
        ("values (aten.index", lambda layers, x: layers(x) * x[x > 0].sum()),
        ("a complex tensor", lambda layers, x: torch.fft.rfft(layers(x)).abs()),
    ],
)
def test_what_a_replay_cannot_repeat_is_an_obstacle(words, apply):
    assert_plain(words, apply)


@pytest.mark.slow
def test_torch_cond_runs_as_plain_pytorch():
    def apply(layers, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (layers(x),))

    assert_plain("torch.cond", apply)


def test_checks_grow_rarer_and_never_end(monkeypatch):
    monkeypatch.setattr(capture, "_MOST_CALLS_BETWEEN_CHECKS", 1000)
    x, captured, checked = torch.zeros(3), Captured(torch.neg), []
    with mock.patch.object(capture, "compare", wraps=capture.compare) as compare:
        for call in range(1, 3000):
            captured(x)
            checked += [call] * (compare.call_count - len(checked))
    assert checked == [3, 48, 768, 1768, 2768]
