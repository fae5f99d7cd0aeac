import dataclasses
from typing import Literal

import pytest

import ringrl
from ringrl.agents.registry import find_algorithm
from ringrl.cli.arguments import parse_arguments
from ringrl.cli.main import main
from ringrl.core import names
from ringrl.core.config import FREE, RunConfig, flag_keys, parse_flags
from ringrl.core.errors import RefusedError
from ringrl.core.settings import apply_settings, list_settings
from ringrl.storage.config_file import format_config, read_config

from rigs import COUNTING, make_config


@pytest.mark.parametrize(
    ("key", "spellings", "value"),
    [
        ("steps", ["1000000", "1_000_000", "1e6", "1M", "1000k", 1e6], 1_000_000),
        ("replay_memory", ["512MiB", "0.5GiB", "512m", "512 mib"], 512 << 20),
        ("replay_memory", ["2GB"], 2 * 10**9),
        ("memory_limit", ["2g", "2GiB"], 2 << 30),
        ("time", ["1800", "1800s", "30m", "0.5h", 1800], 1800),
        ("samples_per_insert", ["free"], FREE),
        ("env_kwargs", ['{"a": true, "b": null}', "{'a': True, 'b': None}"], {"a": 1, "b": None}),
    ],
)
def test_each_spelling_of_a_value_is_parsed(key, spellings, value):
    assert [parse_flags({key: text})[key] for text in spellings] == [value] * len(spellings)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train --actors -1", ["--actors", "'-1'", "0 or more"]),
        ("train --steps 0.5", ["--steps", "'0.5'", "whole number"]),
        ("train --replay-memory lots", ["'lots'", "512MiB"]),
        ("train --time 0", ["--time", "30m"]),
        ("train --samples-per-insert nan", ["above 0", "free"]),
        ("train --device gpu", ["cuda:N"]),
        ("train --env-kwargs size=8", ['{"size": 8']),
        ("train --set lr", ["KEY=VALUE"]),
        ("train --stpes 5", ["'--stpes'", "'--steps'"]),
        ("trian", ["'train'"]),
        ("train --config nowhere.toml", ["nowhere.toml"]),
        ("train --threads 1M", ["--threads 1000000", "CPUs"]),
        ("train --track tensorbored", ["wandb or mlflow"]),
        ("train --eval-env Acrobot-v1 --eval-every 0", ["--eval-every is 0"]),
        ("actor", ["--run-dir"]),
        ("learner --serial", ["--serial"]),
        ("train --st\x1b[2Jeps 5", ["\\x1b"]),
    ],
)
def test_bad_input_is_refused_with_what_is_allowed(arguments, words, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    out, error = capsys.readouterr()
    assert [word for word in words if word not in error] == []
    assert (out, list(tmp_path.iterdir())) == ("", [])
    assert "\x1b" not in error


@pytest.mark.parametrize(
    ("kind", "name", "words"),
    [
        ("key", "lr", 'set={"lr": ...}'),
        ("key", "learning_rate", 'set={"lr": ...}'),
        ("key", "net_arch", 'set={"hidden": ...}'),
        ("key", "total_timesteps", "nearest is 'steps'"),
        ("key", "total_timestep", "nearest is 'steps'"),
        ("key", "tensorboard_log", "nearest is 'run_dir'"),
        ("key", "num_env_runners", "nearest is 'actors'"),
        ("key", "train_freq", "'samples_per_insert'. It is the batch size times"),
        ("key", "batchsize", "nearest is 'batch_size'"),
        ("flag", "--learning-rate", "--set lr=VALUE"),
        ("flag", "--buffer-size=5", "nearest is '--replay-capacity'"),
        ("flag", "--batch_size", "nearest is '--batch-size'"),
        ("flag", "--tiem", "nearest is '--time'"),
        ("setting", "learning_rate", "nearest is 'lr'"),
        ("setting", "target_update_interval", "'target_every'. It counts updates"),
        ("setting", "batch_size", "pass --batch-size, or batch_size= in Python"),
        ("setting", "buffer_size", "pass --replay-capacity"),
        ("setting", "n_quantiles", "'n_quantiles'. These are known: preset, "),
        ("setting", "gae_lambda", "'gae_lambda'. These are known: preset, "),
        ("key", "clip_range", "That is a setting of the algorithm"),
        ("key", "sleep", None),
        ("key", "use_sde", None),
        ("flag", "--render", None),
    ],
)
def test_an_unknown_name_gets_a_related_one_or_none(kind, name, words):
    refuse = {
        "key": lambda: parse_flags({name: 1}),
        "flag": lambda: parse_arguments(["train", name]),
        "setting": lambda: find_algorithm("dqn", {name: 1}, COUNTING),
    }
    with pytest.raises(RefusedError) as refusal:
        refuse[kind]()
    if words is None:
        assert str(refusal.value) == f"Unknown {kind} {name!r}."
    else:
        assert words in str(refusal.value)


def test_every_suggested_name_exists():
    agents = (ringrl.DQN, ringrl.QRDQN, ringrl.Rainbow, ringrl.SAC, ringrl.PPO, ringrl.MuZero)
    settings = {field.name for agent in agents for field in dataclasses.fields(agent)} | {"beta"}
    assert set(names.SETTINGS) <= settings
    assert set(names._OTHER_LIBRARIES) <= {*names.SETTINGS, *flag_keys()}


def test_an_environment_is_found_by_a_part_of_its_id():
    known = ["ALE/Pong-v5", "CartPole-v1", "Pendulum-v1"]
    found = [names.nearest_name(name, known) for name in ("pong", "cartpole", "Maze-v1")]
    assert found == ["ALE/Pong-v5", "CartPole-v1", None]


@dataclasses.dataclass(frozen=True)
class Annotated:
    width: "OnlyForTyping" = 4  # noqa: F821
    kind: Literal["a", "b"] = "a"
    cap: "float | None" = None
    layer: type = dict


def test_settings_of_other_annotations_read_back_as_they_are_stored():
    changed = apply_settings(Annotated(), {"width": "1k", "kind": "B", "cap": "0.5"})
    assert changed == Annotated(1000, "b", 0.5)
    assert apply_settings(Annotated(), list_settings(changed)) == changed
    with pytest.raises(RefusedError, match="takes a or b"):
        apply_settings(Annotated(), {"kind": "c"})


def test_a_system_other_than_linux_is_refused(monkeypatch, capsys):
    monkeypatch.setattr("sys.platform", "darwin")
    assert main(["train"]) == 2
    assert "WSL" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("algo", "settings", "words"),
    [
        ("dqm", {}, "nearest is 'dqn'"),
        ("dqn", {"gama": "0.9"}, "nearest is 'gamma'"),
        ("dqn", {"lr": "abc"}, "lr got 'abc', but takes a number"),
        ("dqn", {"gamma": "1.5"}, "from 0 to 1"),
        ("dqn", {"n_step": "0"}, "above 0"),
        ("dqn", {"hidden": "64,0"}, "256,256"),
        ("counting:Counting", {}, "not a subclass"),
    ],
)
def test_bad_settings_are_refused(algo, settings, words):
    with pytest.raises(RefusedError, match=words):
        find_algorithm(algo, settings, COUNTING)


def test_settings_take_their_fields_types():
    dqn = find_algorithm("dqn", {"lr": "1e-4", "double": "False", "hidden": "[8, 4]"}, COUNTING)
    assert (dqn.lr, dqn.double, dqn.hidden) == (1e-4, False, (8, 4))


CLEAN = 'steps = 1000000\nenvs_per_actor = 2\n[set]\n"atari.size" = 96\n'


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("1000000", "1e6"),
        CLEAN.replace("1000000", '"1M"'),
        CLEAN.replace("_", "-"),
        CLEAN.replace('"', ""),
    ],
)
def test_a_config_is_read_whatever_its_line_endings_and_spellings(text, tmp_path):
    (tmp_path / "c.toml").write_bytes(text.encode())
    expected = {"steps": 10**6, "envs_per_actor": 2, "set": {"atari.size": 96}}
    assert read_config(tmp_path / "c.toml") == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("step = 5", "nearest is 'steps'"),
        ("steps = ", "line 1|end of"),
        ("format_version = 9", "Upg"),
    ],
)
def test_a_bad_config_is_refused(text, words, tmp_path):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(RefusedError, match=words):
        read_config(tmp_path / "c.toml")


def test_a_stored_config_reads_back_the_same(tmp_path):
    config = make_config(
        samples_per_insert=FREE, env_kwargs={"a": None, "é": '"'}, set={"hidden": [8]}, time=1.5
    )
    (tmp_path / "c.toml").write_text(format_config(dataclasses.replace(config, run_dir="x")))
    assert RunConfig(**read_config(tmp_path / "c.toml")) == config
