"""A script's values stay out of the run's folder, and off other machines."""

import json
import re
import sys

import pytest

from ringrl import open_run

from runs import files_in

LAB = """
import os, random, gymnasium as gym, numpy as np, torch
torch.set_default_dtype(torch.float64)
np.random.seed(0)
KEY = _TOKEN = None
SCALE, AT_IMPORT, rng = 1, os.environ.get("DB_PASS"), random.Random(0)

class Meter(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, key=None, fails_at=None, draw=lambda: 0):
        self.steps, self.fails_at, self.draw = 0, fails_at, draw

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.steps += 1
        if self.steps == self.fails_at and os.path.exists("run/config.toml"):
            raise OSError(f"GET /?key={KEY}&password={AT_IMPORT}")
        info = dict(
            scale=SCALE, has_password=AT_IMPORT is not None, bits=torch.ones(1).itemsize * 8,
            of_module=rng.random(), of_numpy=np.random.rand(), of_script=self.draw(),
        )
        return 0, float(os.environ.get("FEE", 0)), True, False, info

def wrap(env, key):
    return env
"""
START = """
import functools, os, sys, gymnasium as gym, numpy as np, ringrl
os.environ.update(DB_PASS="secret-variable", UNUSED="secret-unused", FEE="3")
import lab
lab.KEY, lab._TOKEN, lab.SCALE = "secret-public", {"private": ["secret-private"]}, 5
SMALL = dict(learning_starts=20, batch_size=8, samples_per_insert=1, envs_per_actor=1, threads=1)
SMALL |= dict(accelerate=False, set={"hidden": (4,)}, run_dir="run")
"""


@pytest.fixture
def script(ringrl):
    (ringrl.folder / "lab.py").write_text(LAB)
    return lambda text: ringrl.start([sys.executable, "-c", START + text])


@pytest.mark.parametrize("serial", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_no_value_of_the_script_is_stored_but_a_change_is_noticed(script, ringrl, serial):
    run = script(f"""
gym.register("Mine-v0", lab.Meter, kwargs=dict(key="secret-registered", fails_at=30))
key = "secret-closure"
wrappers = [functools.partial(lab.wrap, key="secret-partial"), lambda env: lab.wrap(env, key)]
ringrl.train(env="Mine-v0", wrapper=wrappers, steps=70, actors=1, serial={serial}, **SMALL)
""").exits(int(serial))
    ringrl("report run").exits()
    stored = b"".join(files_in(run.run_dir).values())
    assert not re.findall(rb"secret-\w+", stored)
    assert b"GET /?key=<lab.KEY>&password=<DB_PASS>" in stored
    config = (run.run_dir / "config.toml").read_text()
    assert all(name in config for name in ("lab._TOKEN", "the variable FEE", "the id Mine-v0"))
    assert not re.search("#[0-9a-f]{6}", config)

    played = ringrl("eval run --env lab.py:Meter --wrapper gymnasium:Wrapper", env={"FEE": "3"})
    warned = played.exits().error
    assert ("lab.SCALE" in warned, "DB_PASS" in warned, "FEE" in warned) == (True, True, False)


def test_other_actors_get_the_named_variables_and_draw_their_own_numbers(script, ringrl):
    run = script("""
rng = np.random.default_rng(0)
ringrl.train(env=lab.Meter, env_kwargs={"draw": lambda: rng.random()}, send_env="FEE", actors=0,
    max_actors=1, listen="127.0.0.1:0", time="1h", **SMALL,
    callback=lambda event: not os.path.exists("enough"))

from ringrl.api.script_state import capture
from ringrl.core.user_code.pickled_arguments import SCRIPT_STATE, for_other_machines, pack
from ringrl.storage.run_folder import RunFolder
gym.register("Unused-v0", lab.Meter, kwargs=dict(key="secret-registered"))
used = RunFolder("run").config().script_state
open("sent", "wb").write(for_other_machines(pack({SCRIPT_STATE: capture([])}), used))
""")
    address = run.wait_until(lambda: re.search(r"--connect (\S+)", run.out))[1]
    joined = ringrl("actor", env={"FEE": "1"})
    remote = ringrl(f"actor --connect {address} --key run/actor.key --actors 2")

    def all_have_played():
        status = json.loads((run.run_dir / "status.json").read_text())
        steps = [actor["steps"] for actor in status["remote_actors"]]
        return len(steps) == 2 and min(steps) > 20 and status["env_steps"] > sum(steps) + 500

    run.wait_until(all_have_played)
    (ringrl.folder / "enough").touch()
    assert "reads DB_PASS, which remote actors are not sent" in run.exits().out
    for command in (joined, remote):
        assert "--send-env DB_PASS" in command.exits().out

    episodes = open_run(run.run_dir).history()
    assert [{*episodes[name]} for name in ("return", "scale", "bits")] == [{3}, {5}, {64}]
    assert {*episodes["has_password"]} == {0, 1}  # Only the local actor has it.
    sent = (ringrl.folder / "sent").read_bytes()
    assert set(re.findall(rb"secret-[a-z]{6}", sent)) == {b"secret-public", b"secret-privat"}
    for name in ("of_module", "of_numpy", "of_script"):
        assert len({*episodes[name]}) > 0.99 * len(episodes[name])
