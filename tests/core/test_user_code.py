"""Tests of how a run handles users' environment variables, generators and library defaults."""

import copy
import importlib
import random
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch

from ringrl import RefusedError, RingrlWarning
from ringrl.core.user_code import (
    generators,
    library_defaults,
    pickled_arguments,
    privacy,
    script_modules,
    variables,
)
from ringrl.core.user_code.loading import import_source
from ringrl.core.user_code.once_flags import once_flags


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Imports source text as the user's only module, and removes it after the test."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(script_modules, "users_modules", lambda: {"mine": sys.modules["mine"]})
    monkeypatch.setattr(library_defaults, "of_users", {})
    monkeypatch.setattr(generators, "_found", [])
    monkeypatch.setattr(privacy, "_names", {})

    def load(text):
        (tmp_path / "mine.py").write_text(textwrap.dedent(text))
        sys.modules.pop("mine", None)
        importlib.invalidate_caches()
        return import_source("mine")

    yield load
    sys.modules.pop("mine", None)


def test_a_checksum_has_collisions_but_distinguishes_most_values():
    sums = [privacy.checksum("PIN", str(pin)) for pin in range(20_000)]
    assert 19_700 < len(set(sums)) < 19_900  # 20 bits give about 190 collisions
    assert privacy.checksum("PIN", "1") != privacy.checksum("OTHER", "1")


def test_once_flags_are_only_the_lazily_initialised_attributes(module):
    mine = module("""
        def connect():
            global client
            if client is None:
                client = 0
        def start():
            global up
            if up:
                return
            up = True
        def ensure():
            if not warm:
                heat()
        def heat():
            global warm
            warm = True
        def load(path):
            global table
            if table is None:
                table = open(path).read()
        def harden():
            global initialized, level
            initialized, level = True, level + 1
        class Env:
            def __init__(self):
                if Env.count > 0:
                    raise RuntimeError
                Env.count += 1
                if self.size is None:
                    self.size = 3
    """)
    assert once_flags(mine) == {"client", "up", "warm", "count"}


GENERATORS = """
    import random, numpy as np, torch
    modern, legacy = np.random.default_rng(0), np.random.RandomState(0)
    nested = {"deep": (torch.Generator().manual_seed(0),)}
    class Env:
        own = random.Random(0)
    def make(hidden=np.random.default_rng(0), method=np.random.RandomState(1).rand):
        return lambda: [hidden.random(), method()]
    closure = make()
    def draw():
        from_torch = torch.rand((), generator=nested["deep"][0]).item()
        return [modern.random(), legacy.rand(), from_torch, Env.own.random(), *closure()]
"""


def test_each_process_draws_its_own_numbers_and_the_same_seed_draws_the_same(module, monkeypatch):
    def draws_of_a_process(seed, users_seed=0):
        mine, argument = module(GENERATORS), np.random.default_rng(users_seed)
        twin = copy.deepcopy(argument)  # A generator passed in two arguments is unpickled twice.
        monkeypatch.setattr(pickled_arguments, "loaded", [{"rng": argument}, twin])
        generators.reseed_shared(seed)
        return [*mine.draw(), mine.modern.spawn(1)[0].random(), argument.random(), twin.random()]

    before = random.getstate(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
    first, second = draws_of_a_process(1), draws_of_a_process(2)
    assert len({*first, *second}) == 2 * len(first)
    assert draws_of_a_process(1) == first
    assert draws_of_a_process(1, users_seed=1)[-1] != first[-1]
    after = random.getstate(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
    assert after == before

    with generators.keeping_shared():
        drawn = sys.modules["mine"].draw()
    assert sys.modules["mine"].draw() == drawn


def test_a_modules_defaults_hold_for_its_environments_and_nowhere_else(module):
    mine = module("""
        import numpy as np, torch
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        np.seterr(divide="raise")
        class Envs:
            def __init__(self):
                torch.set_default_device("meta")
            def step(self):
                x = torch.ones(1)
                return x.dtype, x.device.type, torch.is_grad_enabled(), np.geterr()["divide"]
            reset = call = render = close = step
    """)
    environments = library_defaults.for_environments(mine.Envs)()
    assert environments.step() == (torch.float64, "meta", False, "raise")
    assert mine.Envs.step(None) == (torch.float32, "cpu", True, "warn")


def test_a_default_that_is_set_too_late_is_refused_by_name():
    with (
        library_defaults.usual(),
        pytest.raises(RefusedError, match=r"torch\.set_default_dtype"),
        library_defaults.refusing_late_changes(),
    ):
        torch.set_default_dtype(torch.float64)
    assert torch.get_default_dtype() == torch.float32


def test_the_variables_that_users_code_reads_are_noted_and_compared(module, monkeypatch):
    for name in ("FEE", "LEVEL", "UNUSED", "FOR_C", "PORT"):
        monkeypatch.setenv(name, "made-up")
    monkeypatch.delenv("ABSENT", raising=False)
    monkeypatch.setattr(variables, "set_by_script", {"UNUSED": False, "FOR_C": True})
    with variables.watching() as reads:
        module("""
            import os
            os.environ["FEE"], os.getenv("LEVEL"), "ABSENT" in os.environ, os.environ.copy()
            os.environ["PORT"] = "1"
            os.environ["PORT"]
        """)
    stored = reads.stored_form(["mine"])
    assert variables.names_in(stored) == ["ABSENT", "FEE", "FOR_C", "LEVEL"]
    assert variables.names_in(stored, only_read=True) == ["ABSENT", "FEE", "LEVEL"]
    assert "made-up" not in str(stored)

    monkeypatch.setenv("ABSENT", "another")
    monkeypatch.delenv("FOR_C")
    with pytest.warns(RingrlWarning) as said:
        variables.warn_of_differences(stored, "")
    assert [str(each.message).split(",")[0] for each in said] == [
        "The variable ABSENT has another value here",
        "The variable FOR_C is not set here",
    ]
    assert privacy.hide("GET /?key=another") == "GET /?key=<ABSENT>"


@pytest.mark.parametrize(("value", "words"), [(None, "not set here"), ("\udcff", "not UTF-8")])
def test_a_variable_that_cannot_be_sent_is_refused(value, words, monkeypatch):
    monkeypatch.delenv("FEE", raising=False)
    if value:
        monkeypatch.setenv("FEE", value)
    with pytest.raises(RefusedError, match=f"FEE.*{words}"):
        variables.to_send(["FEE"])


PATCHING = """
import shutil, subprocess, sys
from ringrl.agents import dqn
from ringrl.api.script_state import capture
from ringrl.core.user_code.pickled_arguments import dumps

shutil.copy(dqn.__file__, "my_dqn.py")
import my_dqn
dqn.DQN.loss = my_dqn.DQN.loss = lambda self, *arguments: 0
in_the_run = '''
import pickle, sys
pickle.load(sys.stdin.buffer).restore()
import my_dqn, ringrl.agents.dqn
from ringrl.core.user_code import script_modules
print(*sorted(script_modules.changed))
'''
state = dumps("state", capture(["my_dqn:DQN"]))
subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", in_the_run], input=state)
"""


def test_a_copied_agent_and_a_built_in_one_get_the_scripts_patch_and_nothing_else(tmp_path):
    done = subprocess.run([sys.executable, "-c", PATCHING], cwd=tmp_path, capture_output=True)
    assert done.stdout.split() == [b"my_dqn.DQN.loss", b"ringrl.agents.dqn.DQN.loss"], done.stderr
