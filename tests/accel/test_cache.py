"""A cached executable serves every trace that does the same, and none that does anything else."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from ringrl.accel.compiler import cache
from ringrl.accel.compiler.program import compiled
from ringrl.accel.compiler.schedule import Target
from ringrl.accel.trace import Trace


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    torch.manual_seed(0)
    return tmp_path / "ringrl/updates"


def check(function, target=None):
    x, y = torch.randn(2, 4, 4), torch.randn(2, 4, 4)
    trace = Trace(lambda: function(x, y))
    program = compiled(trace.calls, trace.result, target)
    twins = x.normal_().clone(), y.normal_().clone()
    torch.testing.assert_close((program(), x, y), (function(*twins), *twins))


def mixed(x, y):
    """Has loops, calls to torch, both kinds of constant, and results that are its inputs."""
    y.add_(x.cumsum(1) * torch.tensor([1.0, 2, 3, 4]) + torch.arange(4))
    return {"best": (x @ y).argmax(1), "parts": (x[1], y.tril().sum(0))}


def test_the_same_work_on_other_tensors_is_not_planned_again(monkeypatch):
    check(mixed)
    monkeypatch.delattr(cache, "Plan")
    check(mixed)


def test_a_cached_program_draws_from_the_generator_of_its_own_trace(folder):
    generators = [torch.Generator() for _ in range(2)]
    for seed, generator in enumerate(generators):
        trace = Trace(lambda generator=generator: torch.rand(5, generator=generator) * 2)
        program = compiled(trace.calls, trace.result)
        expected = torch.rand(5, generator=generator.manual_seed(seed)) * 2
        generator.manual_seed(seed)
        torch.testing.assert_close(program(), expected)
    assert len(list(folder.iterdir())) == 1


def literals(*values, dtypes=(None, None)):
    def both(x, y):
        first, second = (torch.tensor(v, dtype=d) for v, d in zip(values, dtypes, strict=True))
        return x * first.float() + second.float()

    return both


NEAR_TWINS = {
    "operator": (lambda x, y: x + y, lambda x, y: x - y),
    "number": (lambda x, y: x * 2.0, lambda x, y: x * 3.0),
    "number's type": (lambda x, y: (x > 0) * 1, lambda x, y: (x > 0) * 1.0),
    "keyword": (lambda x, y: x.add(y, alpha=2), lambda x, y: x.add(y, alpha=3)),
    "same tensor twice": (lambda x, y: x * x, lambda x, y: x * y),
    "order": (lambda x, y: x.exp() - y + x, lambda x, y: x.exp() - y + y),
    "offset": (lambda x, y: -x[0], lambda x, y: -x[1]),
    "shape": (lambda x, y: -x[:, :2], lambda x, y: -x[:, :3]),
    "strides": (lambda x, y: x + y, lambda x, y: x + y.mT),
    "dtype": (lambda x, y: x.float() > 1, lambda x, y: x.view(torch.int32) > 1),
    "result": (lambda x, y: (x + y, x - y)[0], lambda x, y: (x + y, x - y)[1]),
    "result's place": (lambda x, y: (x - y, x), lambda x, y: (x - y, y)),
    "in place": (lambda x, y: x.add(y), lambda x, y: x.add_(y)),
    "torch's argument": (lambda x, y: x.cumsum(1), lambda x, y: x.cumsum(2)),
    "literal": (literals(2.0, 3.0), literals(4.0, 5.0)),
    "equal literals": (literals(2.0, 2.0), literals(2.0, 3.0)),
    "literals' dtypes": (
        literals(2.0, 2.0, dtypes=(torch.float32, torch.bfloat16)),
        literals(2.0, 2.0, dtypes=(torch.bfloat16, torch.float32)),
    ),
}


@pytest.mark.parametrize("difference", NEAR_TWINS)
def test_traces_that_differ_in_one_thing_each_give_their_own_result(difference):
    for function in 2 * NEAR_TWINS[difference]:
        check(function)


def test_each_target_has_its_own_executable(folder):
    check(mixed)
    check(mixed, Target.host()._replace(rounds_factors=True))
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("kept", [0, 20, -100])
def test_a_damaged_executable_is_made_again(folder, kept):
    check(mixed)
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[:kept])
    check(mixed)
    assert path.read_bytes() == whole


def test_an_executable_under_the_name_of_another_is_made_again(folder):
    for function in NEAR_TWINS["operator"]:
        check(function)
    shutil.copy(*folder.iterdir())
    for function in NEAR_TWINS["operator"]:
        check(function)


def test_only_its_owner_can_write_to_the_cache(folder):
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    check(mixed)
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
@pytest.mark.parametrize("what", ["folder", "file"])
def test_no_code_is_loaded_that_another_user_owns(folder, monkeypatch, what):
    check(mixed)
    os.chown(folder if what == "folder" else next(folder.iterdir()), 12345, -1)
    monkeypatch.setattr(cache, "link", link := mock.Mock(wraps=cache.link))
    check(mixed)
    link.assert_called_once()


@pytest.mark.parametrize("setting", ["", "relative"])
def test_with_no_home_nothing_is_cached(tmp_path, monkeypatch, setting):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", setting)
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    check(mixed)
    assert not list(tmp_path.iterdir())


@pytest.mark.extended
def test_a_changed_compiler_does_not_use_what_the_one_before_made(tmp_path):
    compiler = tmp_path / "compiler"
    shutil.copytree(Path(cache.__file__).parent, compiler)
    script = f"""
import ringrl.accel, torch
ringrl.accel.__path__.insert(0, {str(tmp_path)!r})
from ringrl.accel.compiler.program import compiled
from ringrl.accel.trace import Trace
x = torch.ones(1)
trace = Trace(x.neg)
print(compiled(trace.calls, trace.result)().item())
"""
    x = torch.ones(1)
    trace = Trace(x.neg)
    assert compiled(trace.calls, trace.result)().item() == -1
    rules = compiler / "pointwise.py"
    rules.write_text(rules.read_text().replace('"neg": lambda x: x * -1', '"neg": lambda x: x * 7'))
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "7.0\n"
