"""A policy's file works alone and imports nothing, and a moved run finds its code."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pygame
import pytest
import torch

import ringrl as api
from ringrl.cli.arguments import parse_arguments
from ringrl.cli.eval_command import run_eval
from ringrl.reporting.window import Window
from ringrl.storage.config_file import read_config
from ringrl.storage.policy_file import read_policy, save_policy
from ringrl.storage.run_folder import RunFolder

from runs import TESTS, Commands, needs_command, wait_for

CODE = """
import dataclasses, pathlib, gymnasium, torch, ringrl
from gymnasium.envs.classic_control import CartPoleEnv

pathlib.Path(__file__).with_suffix(".imported").touch()

class Pole(CartPoleEnv):
    def __init__(self, key, pay=1):
        super().__init__()
        self.pay = pay * len(key)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.pay, *rest

class Doubled(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2 * reward

@dataclasses.dataclass(frozen=True, kw_only=True)
class Mine(ringrl.DQN):
    pass

def encoder():
    return torch.nn.Linear(4, 8)
"""
PLANTED_ID = json.dumps({"entry_point": "planted:Thing", "additional_wrappers": []})
KEY = "hunter2hunter2"
CARTPOLE = TESTS / "stored/v1/dqn-vectors"


def evaluate(*words):
    return json.loads(run_eval(parse_arguments(["eval", *map(str, words), "--json"]), None))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A project with code of its own, which has been moved since it was trained."""
    old = tmp_path_factory.mktemp("first-machine")
    (old / "code").mkdir()
    (old / "code/mine.py").write_text(CODE)
    commands = Commands(old)
    commands(
        "train --env code/mine.py:Pole --algo code/mine.py:Mine --encoder code/mine.py:encoder "
        f"""--env-kwargs '{{"key": "{KEY}", "pay": 3}}' --wrapper code/mine.py:Doubled """
        "--max-episode-steps 5 --frame-stack 1 --steps 60 --learning-starts 40 --eval-every 50 "
        "--serial --no-accelerate",
        run_dir="runs/a",
    ).exits()
    commands.close()
    return old.rename(old.with_name("moved"))


@pytest.fixture
def project(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "project")
    (folder / "code/mine.imported").unlink()
    return folder


@pytest.mark.parametrize("name", ["policy", "best_policy"])
def test_a_file_holds_no_path_and_no_text_of_an_argument(trained, name):
    content = (trained / f"runs/a/{name}.safetensors").read_bytes()
    assert b"mine.py:Mine" in content
    assert not [text for text in ("first-machine", "/proc", KEY) if text.encode() in content]


def test_a_file_says_what_it_needs_and_then_plays_as_its_run_does(project, monkeypatch):
    monkeypatch.chdir(project / "code")  # The code that the file names is within reach.
    words = [project / "runs/a/best_policy.safetensors"]
    for key, name in {
        "algo": "Mine",
        "encoder": "encoder",
        "env": "Pole",
        "wrapper": "Doubled",
    }.items():
        with pytest.raises(api.RefusedError, match=f"never imports.*--{key} mine.py:{name},"):
            evaluate(*words)
        assert Path("mine.imported").exists() == (key in ("env", "wrapper"))
        words += [f"--{key}", f"mine.py:{name}"]
    with pytest.raises(api.RefusedError, match="lacks the environment's key,"):
        evaluate(*words)
    result = evaluate(*words, "--env-kwargs", json.dumps({"key": KEY}))
    assert (result["mean_return"], result["policy"]) == (5 * 2 * 3 * len(KEY), "best")
    with pytest.warns(api.RingrlWarning, match=f"{project}/code/mine.py is used in its place"):
        assert evaluate(project / "runs/a") == result


def test_a_file_exports_with_the_code_that_is_passed(project, ringrl):
    shutil.copy(project / "runs/a/policy.safetensors", ringrl.folder / "p.safetensors")
    code = {"algo": f"{project}/code/mine.py:Mine", "encoder": f"{project}/code/mine.py:encoder"}
    flags = " ".join(f"--{key} {value}" for key, value in code.items())
    ringrl(f"export p.safetensors --out p.pt2 {flags}").exits()
    policy = api.load_policy(ringrl.folder / "p.safetensors", **code)
    observations = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))
    exported = torch.export.load(ringrl.folder / "p.pt2").module()
    assert exported(observations).tolist() == list(map(policy, observations))
    assert b"project" not in (ringrl.folder / "p.pt2").read_bytes()
    assert "holds no transitions" in ringrl("export p.safetensors --out p.npz").exits(2).error


def test_a_moved_run_resumes_and_keeps_its_best_policy(project, ringrl):
    run = ringrl("train --resume --steps 70", run_dir="project/runs/a").exits()
    assert "is used in its place" in run.out
    assert "has changed" not in run.out
    assert not list(run.run_dir.glob("*old*"))


def test_a_run_without_its_code_says_how_to_pass_it(project):
    (project / "code").rename(project / "elsewhere")
    with pytest.raises(api.RefusedError, match=r"not here.*--algo FILE.py:Mine"):
        api.load_policy(project / "runs/a")


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file to another user")
def test_another_users_file_is_not_taken_for_a_runs_code(project):
    os.chown(project / "code/mine.py", 12345, 12345)
    with pytest.raises(api.RefusedError, match="not here"):
        api.load_policy(project / "runs/a")


@pytest.mark.parametrize(
    "change",
    [
        {"algo": "planted:Thing"},
        {"algo": "own-loop", "settings": {"network": "planted.py:Thing", "act": "planted:act"}},
        {"settings": {"encoder": ["planted:Thing"]}},
        {"flags": {"env": "planted:Thing-v0"}},
        {"flags": {"eval_env": "planted.py:Thing"}},
        {"flags": {"wrapper": ["planted:Thing"]}},
        {"flags": {"script_state": {"the id CartPole-v1": PLANTED_ID}}},
    ],
    ids=str,
)
def test_no_name_in_a_file_is_imported(change, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("planted.py").write_text("raise SystemExit('it was imported')")
    stored = read_policy(CARTPOLE / "policy.safetensors")
    flags = {"env": "CartPole-v1"} | change.get("flags", {})
    save_policy(Path("p.safetensors"), stored._replace(**change | {"flags": flags}))
    with pytest.raises(api.RefusedError, match=r"never imports|registered CartPole-v1 with code"):
        evaluate("p.safetensors")


@pytest.mark.parametrize("release", ["v1-817239e", "v2"])
def test_an_older_file_loads_alone_and_asks_for_its_environment(release, tmp_path):
    run = TESTS / "stored" / release / "sac-vectors"
    alone, from_run = (
        shutil.copy(run / "policy.safetensors", tmp_path),
        api.load_policy(run, policy="final"),
    )
    flags = read_config(run / "config.toml")
    task = {"env": flags["env"], "env_kwargs": flags["env_kwargs"], "episodes": 1}
    observation = np.full(read_policy(Path(alone)).env.observation.shape, 0.5)
    np.testing.assert_equal(api.load_policy(alone)(observation), from_run(observation))
    with pytest.raises(api.RefusedError, match="does not name an environment"):
        api.evaluate(alone)
    assert api.evaluate(alone, **task)["lengths"] == api.evaluate(from_run, **task)["lengths"]


def test_a_file_of_the_first_release_takes_its_flags_from_the_config_beside_it():
    assert evaluate(CARTPOLE / "policy.safetensors") == evaluate(CARTPOLE, "--policy", "final")


class Privileged(gymnasium.Env):
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, keys=2):
        part = gymnasium.spaces.Box(-1, 1, (2,))
        self.observation_space = gymnasium.spaces.Dict(
            dict.fromkeys(["arm", "secret"][:keys], part)
        )

    def reset(self, *, seed=None, options=None):
        return {key: np.float32([0.5, -0.5]) for key in self.observation_space}, {}

    def step(self, action):
        return self.reset()[0], float(action[0]), True, False, {}


@pytest.mark.parametrize("algo", ["sac", "ppo"])
def test_nothing_asks_for_the_parts_that_only_critics_see(algo, ringrl):
    ringrl(
        f"train --env {__file__}:Privileged --algo {algo} --set critic_only=secret --set hidden=8 "
        "--steps 40 --serial --no-accelerate"
    ).exits()
    policy = api.load_policy(ringrl.folder / "run/policy.safetensors", accelerate=True)
    (action,) = policy({"arm": [0.5, -0.5]})
    assert policy({"arm": [0.5, -0.5], "secret": None}) == action
    for env in (Privileged(keys=1), Privileged(keys=2)):
        assert api.evaluate(policy, env, 1)["mean_return"] == pytest.approx(action, abs=1e-6)
    policy.export(path := ringrl.folder / "p.pt2")
    exported = torch.export.load(path, extra_files=(files := {"ringrl.json": ""})).module()
    assert list(json.loads(files["ringrl.json"])["inputs"]) == ["observations.arm"]
    found = exported({"arm": torch.tensor([[0.5, -0.5]])})
    assert found.item() == pytest.approx(action, abs=1e-6)


def test_a_live_real_time_run_keeps_its_robot(tmp_path):
    run = shutil.copytree(CARTPOLE, tmp_path / "run")
    (run / "config.toml").write_text("real_time = true\n" + (run / "config.toml").read_text())
    with RunFolder(run).lock():
        for source in (run, run / "policy.safetensors"):
            with pytest.raises(api.RefusedError, match="second robot"):
                evaluate(source)
        assert evaluate(run, "--env", "gymnasium.envs.classic_control:CartPoleEnv")["returns"]
    assert evaluate(run)["returns"]


def test_a_wrong_file_is_named_for_what_it_is(tmp_path):
    for path, words in {
        tmp_path / "missing.safetensors": "Cannot read .*No such file",
        CARTPOLE / "config.toml": "config.toml is damaged",
        next(CARTPOLE.glob("checkpoints/model-*")): "is a checkpoint",
    }.items():
        with pytest.raises(api.RefusedError, match=words):
            api.load_policy(path)
    with pytest.raises(api.RefusedError, match="is a final policy"):
        api.load_policy(CARTPOLE / "policy.safetensors", policy="best")


@mock.patch.dict(os.environ, SDL_VIDEODRIVER="dummy")
def test_render_shows_each_observation_until_the_window_is_closed(monkeypatch):
    frames, show = [], Window.show

    def watch(window, environments, is_paced):
        show(window, environments, is_paced)
        frames.append(pygame.surfarray.array3d(pygame.display.get_surface()).swapaxes(0, 1))
        np.testing.assert_array_equal(frames[-1], environments.render())
        if len(frames) == 5:
            pygame.event.post(pygame.event.Event(pygame.QUIT))

    monkeypatch.setattr(Window, "show", watch)
    assert evaluate(CARTPOLE, "--render", "--max-episode-steps", 3)["lengths"] == [3]
    assert len(frames) == 6
    assert (frames[0] != frames[4]).any()


def test_render_without_a_screen_is_refused(ringrl):
    hidden = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER", "XDG_RUNTIME_DIR")
    with mock.patch.dict(
        os.environ, {k: v for k, v in os.environ.items() if k not in hidden}, clear=True
    ):
        assert "found no screen" in ringrl(f"eval {CARTPOLE} --render").exits(2).error


@pytest.mark.slow
@needs_command("which", "Xvfb", "xdotool")
def test_render_opens_a_window_on_an_x_server_and_escape_ends_it(ringrl):
    server = ringrl.start(["Xvfb", "-displayfd", "1", "-nolisten", "tcp"], cold=True)
    screen = {"DISPLAY": f":{wait_for(lambda: server.out.strip())}"}

    def xdotool(*words):
        return subprocess.run(["xdotool", *words], env=os.environ | screen, capture_output=True)

    play = ringrl(f"eval {CARTPOLE} --render --episodes 100000 --max-episode-steps 3", env=screen)
    listing = ("search", "--onlyvisible", "--maxdepth", "1", "")  # The first is the root window.
    (window,) = play.wait_until(lambda: xdotool(*listing).stdout.split()[1:])
    assert b"600x400" in xdotool("getwindowgeometry", window).stdout
    play.wait_until(lambda: re.search("Played [1-9]", play.error))
    assert xdotool("getwindowname", window).stdout.startswith(b"ringrl: ")
    xdotool("windowfocus", "--sync", window, "key", "Escape")
    assert "Mean return 3.0" in play.exits().out
