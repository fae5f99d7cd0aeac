"""`ringrl export`, on copies of stored runs."""

import io
import shutil
import subprocess
import sys

import minari
import numpy as np
import onnxruntime
import pytest

import ringrl
from ringrl.cli.export_command import export
from ringrl.cli.gymnasium_spec import gymnasium_spec
from ringrl.core.errors import RefusedError
from ringrl.core.settings import ATARI_PREFIX, list_settings
from ringrl.envs.atari import AtariSettings
from ringrl.reporting.console import Console

import warm
from rigs import make_config
from runs import TESTS

pytestmark = pytest.mark.filterwarnings("error:Misconfigured dataset")


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(TESTS / "stored/v1/dqn-vectors", tmp_path / "run")


def exported(run, out, recording=False):
    export(run, out, None, recording, Console(said := io.StringIO()))
    return said.getvalue()


@pytest.mark.parametrize("dataset_id", ["cartpole-v0", "lab/cartpole/dqn-v3"])
def test_minari_loads_an_export_by_its_id_and_recovers_the_environment(
    dataset_id, run, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("MINARI_DATASETS_PATH", raising=False)
    assert repr(dataset_id) in exported(run, tmp_path / ".minari/datasets" / dataset_id)
    assert list(minari.list_local_datasets()) == [dataset_id]
    assert len(minari.namespace.list_local_namespaces()) == dataset_id.count("/")
    dataset = minari.load_dataset(dataset_id)
    env, episode = dataset.recover_environment(), dataset[1]
    assert (dataset.id, env.spec.id) == (dataset_id, "CartPole-v1")
    env.reset()
    env.unwrapped.state = episode.observations[0]
    np.testing.assert_allclose(env.step(episode.actions[0])[0], episode.observations[1], atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ({"env": "ALE/Pong-v5", "set": list_settings(AtariSettings(), ATARI_PREFIX)}, (4, 84, 84)),
        ({"env": "FrozenLake", "env_kwargs": {"map_name": "8x8", "is_slippery": False},
          "show_kwarg": ["map_name"], "wrapper": ["gymnasium.wrappers:FlattenObservation"]}, (64,)),
        ({"env": "rigs:Scripted"}, (2,)),
    ],
)  # fmt: skip
def test_the_recovered_environment_is_made_as_the_runs_was(flags, shape):
    spec = gymnasium_spec(make_config(max_episode_steps=20, **flags))
    env = type(spec).from_json(spec.to_json()).make(disable_env_checker=True)
    assert np.shape(env.reset(seed=0)[0]) == shape
    steps = next(step for step in range(1, 99) if env.step(0)[3])
    assert steps == 20 or (shape == (4, 84, 84) and 12 <= steps <= 20)  # its no-ops count


@pytest.mark.parametrize("name", ["policy.pt", "data.csv", "data", "data-v0.zip"])
def test_an_unknown_format_is_refused(name, run, tmp_path):
    with pytest.raises(RefusedError, match=r"FILE\.onnx or FILE\.pt2"):
        exported(run, tmp_path / "new" / name)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("name", ["data.npz", "data-v0"])
def test_a_failed_write_gives_one_line_and_leaves_nothing(name, tmp_path):
    command = warm.start(
        [sys.executable, "-m", "ringrl", "export", TESTS / "stored/v1/dqn-images", "--out", name],
        first="import resource; sys.dont_write_bytecode = True\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))",
        cwd=tmp_path,
        stderr=subprocess.PIPE,
    )
    assert command.wait(60) == 1
    assert command.stderr.read().decode() == f"Cannot write {tmp_path / name}: File too large.\n"
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_policy_is_written_in_the_format_of_its_suffix(run, tmp_path):
    out = tmp_path / "new/policy.onnx"
    assert "best policy" in exported(run, out)
    session = onnxruntime.InferenceSession(out)
    observations = np.random.default_rng(0).normal(size=(30, 4)).astype(np.float32)
    (actions,) = session.run(None, {session.get_inputs()[0].name: observations})
    assert actions.tolist() == list(map(ringrl.load_policy(run), observations))


def test_a_damaged_recording_is_named(run, tmp_path):
    with (run / "recording.ring").open("r+b") as file:
        file.seek(100)
        file.write(b"????")
    with pytest.raises(RefusedError, match=r"recording\.ring is damaged"):
        exported(run, tmp_path / "data.npz", recording=True)
