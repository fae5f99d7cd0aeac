"""A run sees what the script that started it had set up."""

import json
import sys
import textwrap

import pytest

LAB = """
import functools, gymnasium as gym, numpy as np
import knobs

class Meter(gym.Env):
    "One step, whose info says what this process has."
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    size = 1

    def __init__(self, prize=0, scale_at_import=knobs.SCALE):
        self.prize, self.scale_at_import = prize, scale_at_import

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def bonus(self):
        return 0

    def step(self, action):
        import os, late
        from gymnasium.envs.toy_text import frozen_lake
        info = dict(
            scale=knobs.SCALE, size=self.size, bonus=self.bonus(), lr=knobs.OPTIONS.lr,
            at_import=self.scale_at_import, late=late.VALUE, level=int(os.environ.get("LEVEL", 0)),
            lake=len(frozen_lake.MAPS["4x4"]), started=knobs.started,
            cached=len(knobs._cache), connected=knobs.link is not None,
        )
        return np.float32([0]), self.prize, True, False, info

gym.register("Lab-v0", Meter, kwargs={"prize": 1})

def by_id():
    return gym.make("CartPole-v1")
"""
KNOBS = """
import threading, types, numpy as np, torch
SCALE, OPTIONS, started, _cache = 1, types.SimpleNamespace(lr=1), False, {}
LOCK, RNG, NAMES, TABLE = threading.Lock(), np.random.default_rng(), {"a", "b", "c"}, torch.ones(9)
link = None

def connect():
    global link
    if link is None:
        link = 7
"""
START = """
import functools, json, os, gymnasium as gym, ringrl
SMALL = dict(steps=40, learning_starts=20, batch_size=8, samples_per_insert=1, envs_per_actor=2)
SMALL |= dict(threads=1, accelerate=False, set={"hidden": (4,)})
"""


@pytest.fixture
def script(ringrl):
    for name, text in {"lab": LAB, "knobs": KNOBS, "late": "VALUE = 1"}.items():
        (ringrl.folder / f"{name}.py").write_text(text)

    def start(text):
        (ringrl.folder / "script.py").write_text(START + textwrap.dedent(text))
        return ringrl.start([sys.executable, "script.py"])

    return start


def played(ringrl, flags=""):
    return json.loads(ringrl(f"eval run --json --episodes 2 {flags}").exits().out)


def test_changed_attributes_and_patches_reach_the_actors_and_the_rest_is_named(script, ringrl):
    run = script("""
        import torch
        torch.set_default_dtype(torch.float64)
        import knobs
        knobs.SCALE = 2
        import lab, late
        from gymnasium.envs.toy_text import frozen_lake
        knobs.SCALE, knobs.OPTIONS.lr, lab.Meter.size, late.VALUE = 3, 4, 5, 6
        knobs.started, knobs._cache["x"] = True, 1
        knobs.connect()
        frozen_lake.MAPS["4x4"] = ["SG"]
        os.environ["LEVEL"] = "7"
        lab.Meter.action_space.sample()
        before = lab.Meter.bonus
        lab.Meter.bonus = functools.wraps(before)(lambda self: before(self) + 8)
        run = ringrl.train(env="lab.py:Meter", run_dir="run", **SMALL)
        assert ringrl.load_policy("run")([0]) in (0, 1)
        print("IN THE SCRIPT", json.dumps(lab.Meter().step(0)[4]))
    """).exits()
    expected = json.loads(run.out.partition("IN THE SCRIPT")[2]) | {"connected": 0}
    assert run.summary["episode_info"] == expected
    assert [expected[key] for key in ("scale", "at_import", "bonus", "lake")] == [3, 2, 8, 1]
    warned = [line for line in run.out.splitlines() if line.startswith("Warning")]
    assert [line.split()[1] for line in warned] == ["knobs.link"]
    assert (expected["started"], expected["cached"]) == (1, 1)
    assert not any(name in run.out for name in ("LOCK", "RNG", "NAMES", "TABLE", "action_space"))
    said = ringrl("eval run").exits().error
    for name in ("knobs.SCALE", "torch.set_default_dtype"):
        assert f"had changed {name}, which differs here" in said


def test_a_module_that_was_edited_after_its_import_is_named(script):
    run = script("""
        import lab, pathlib
        file = pathlib.Path("lab.py")
        file.write_text(file.read_text().replace("return 0", "return 100"))
        gym.register("Mine-v0", "lab:Meter")
        ringrl.train(env=lambda: gym.make("Mine-v0"), run_dir="run", serial=True, **SMALL)
    """).exits()
    assert "lab.py was edited after the script imported it" in run.out
    assert run.summary["episode_info"]["bonus"] == 100


def test_an_id_of_the_scripts_own_class_trains_evaluates_and_resumes(script, ringrl):
    run = script("""
        import lab, pandas, threading
        from gymnasium.envs.registration import WrapperSpec

        class Mine(lab.Meter):
            def __init__(self, data):
                super().__init__(float(data["close"].sum()))

        class Double(gym.RewardWrapper):
            def reward(self, reward):
                return 2 * reward

        for version in (0, 1):
            data = pandas.DataFrame({"close": [version, 2]})
            wrappers = (WrapperSpec("Double", "__main__:Double", {}),)
            gym.register(f"Mine-v{version}", "__main__:Mine", 6, kwargs={"data": data},
                         additional_wrappers=wrappers)
        gym.register("Unused-v0", Mine, kwargs={"data": threading.Lock()})
        flags = SMALL | dict(steps=None, eval_every=20, eval_episodes=2)
        first = ringrl.train(env="Mine", run_dir="run", **flags).summary
        assert (first["reached"], first["best_eval_return"]) == ("stop_return", 6), first
        steps = first["env_steps"] + 40
        ringrl.train(env="Mine-v1", run_dir="run", resume=True, steps=steps, serial=True)
        assert ringrl.evaluate("run", episodes=2)["returns"] == [6, 6]
        assert ringrl.evaluate("run", "Mine-v0", episodes=1)["returns"] == [4]
        ringrl.train(env="Unused-v0", serial=True)
    """).exits(1)
    assert "RefusedError: The id Unused-v0 cannot be sent" in run.error
    assert run.summary["mean_return"] == 6
    assert "pass --env FILE.py:NAME" in ringrl("eval run").exits(2).error
    assert played(ringrl, "--env lab.py:Lab-v0")["returns"] == [1, 1]


@pytest.mark.parametrize("env", ["lab.by_id", pytest.param("'lab:Lab-v0'", marks=pytest.mark.slow)])
def test_an_id_registered_over_another_is_stored_for_the_command_line(script, ringrl, env):
    run = script(f"""
        import lab
        gym.register_envs(lab)
        for name in ("Lab-v0", "CartPole-v1"):
            gym.register(name, lab.Meter, kwargs=dict(prize=9))
        ringrl.train(env={env}, run_dir="run", serial=True, **SMALL)
    """).exits()
    assert run.summary["mean_return"] == 9
    assert played(ringrl)["returns"] == [9, 9]
    resumed = ringrl("train --resume --steps 80").exits()
    assert (resumed.summary["mean_return"], "Warning" in resumed.out) == (9, False)


@pytest.mark.slow
def test_an_actor_that_joins_an_own_loop_has_the_scripts_id_and_variables(script, ringrl):
    run = script("""
        import lab, torch
        os.environ["LEVEL"] = "7"
        gym.register("Mine-v0", lambda: lab.Meter(prize=5))
        del SMALL["set"], SMALL["accelerate"]
        with ringrl.Learner(
            env="Mine-v0", network=lambda: torch.nn.Linear(1, 2), run_dir="run",
            act=lambda network, inputs: network(inputs.observations).argmax(1),
            **SMALL | dict(actors=1, max_actors=2, steps=None, time="1h", send_env="LEVEL"),
        ) as learner:
            for _ in learner.transitions(gamma=1):
                if os.path.exists("enough"):
                    break
    """)
    run.wait_for_updates()
    (ringrl.folder / "knobs.py").write_text(KNOBS + "# edited")
    joined = ringrl("actor")
    run.wait_until(lambda: [p["role"] for p in ringrl.status()["processes"]].count("actor") == 2)
    run.wait_for_updates(run.metrics[-1]["updates"] + 50)
    (ringrl.folder / "enough").touch()
    summary = run.exits().summary
    assert "knobs.py was edited during the run" in joined.out + joined.error
    assert (summary["mean_return"], summary["episode_info"]["level"]) == (5, 7)
