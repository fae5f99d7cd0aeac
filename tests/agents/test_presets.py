"""The same request trains the same agent, however it is worded."""

import contextlib
import dataclasses
import inspect
import re
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from safetensors.numpy import load_file

import ringrl
from ringrl import DQN, QRDQN, SAC, MuZero, Preset, Rainbow, RefusedError, setting
from ringrl.agents.registry import find_algorithm, name_and_settings
from ringrl.core.settings import list_settings
from ringrl.core.spaces import Space
from ringrl.core.user_code.loading import load_object
from ringrl.supervisor.jobs import ProbeActor
from ringrl.supervisor.plan.algorithm_choice import follow_width_and_steps
from ringrl.supervisor.plan.init_from import NETWORK_SETTINGS
from ringrl.supervisor.plan.width import Width
from tools.learning.control import Regulator

from rigs import CPU, FRAMES, TORQUES, VECTORS, random_batch

AGENTS = {"dqn": DQN, "qrdqn": QRDQN, "rainbow": Rainbow, "sac": SAC, "muzero": MuZero}
BODY = replace(
    TORQUES, observation=Space((40,), "float32"), action=Space((17,), "float32", "Box", (-1,), (1,))
)
ENVS = {
    "vectors": VECTORS,
    "table": replace(VECTORS, observation=Space.discrete(5)),
    "grid": replace(VECTORS, observation=Space((10, 10, 4), "bool")),
    "images": FRAMES,
    "atari": replace(FRAMES, is_atari=True),
}
CHOOSING = {"preset", "encoder", "recurrent", "her", "long_run"}
"""These settings say what kind of task it is, so they may change others."""


def passing_through(kind):
    class Mine(kind):
        def loss(self, *given):
            return super().loss(*given)

        def make_head(self, features, outputs):
            return super().make_head(features, outputs)

        def make_optimizer(self, parameters, lr):
            return super().make_optimizer(parameters, lr)

    return Mine


def settings_of(agent, env, data=()):
    """The settings that a run of this agent would store."""
    kind, chosen = name_and_settings(agent)
    built = AGENTS.get(kind, kind)().with_settings(chosen).with_preset(env, data)
    return list_settings(built) | vars(built.run_defaults(env))


def tasks_of(name):
    for env in [*ENVS.values(), *([TORQUES, BODY] if name == "sac" else [])]:
        yield env, {}, []
        if name != "muzero":
            yield env, {"recurrent": "gru"}, []
            yield env, {"her": "future"}, ["demonstrations"]
            yield env, {"encoder": "torch.nn:Flatten"}, ["dataset"]


@pytest.mark.parametrize(("pays", "pessimistic"), [(False, True), (True, False)])
@pytest.mark.usefixtures("nothing_left")
def test_sac_keeps_to_the_lesser_critic_where_it_has_seen_a_cost(pays, pessimistic):
    flags = {"steps": 10, "serial": True, "quiet": True, "accelerate": False}
    run = ringrl.train(env=Regulator, env_kwargs={"pays": pays}, **flags)
    assert tomllib.loads((run.dir / "config.toml").read_text())["set"]["pessimistic"] is pessimistic


@pytest.mark.parametrize("name", AGENTS)
def test_naming_any_setting_with_its_default_changes_nothing(name):
    for env, task, data in tasks_of(name):
        usual = find_algorithm(name, task, env, data)
        for key, value in list_settings(usual).items():
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value).lower()
            text = value if isinstance(value, str) else text
            assert find_algorithm(name, task | {key: text}, env, data) == usual, key


def other_values(usual):
    """Another allowed value for each setting that does not choose among the presets."""
    others = {"optimizer": "rmsprop", "search": "puct", "graph": "false", "recency": 2, "shift": 2}
    others |= {"critic_only": ["state"], "atoms": 7}
    refused = {"atoms"} if "quantiles" in usual else set()
    for key in usual.keys() - CHOOSING - refused:
        match value := usual[key]:
            case _ if key in others:
                yield key, others[key]
            case bool():
                yield key, not value
            case int():
                yield key, value + 1
            case float():
                yield key, value / 2 or 0.25
            case _:
                yield key, [3] if isinstance(value, list) else 0.125


@pytest.mark.parametrize("name", AGENTS)
def test_changing_one_setting_changes_no_other(name):
    env = BODY if name == "sac" else VECTORS
    usual = list_settings(find_algorithm(name, {}, env))
    others = dict(other_values(usual))
    for key, other in others.items():
        assert other != usual[key]
        assert list_settings(find_algorithm(name, {key: other}, env)) == usual | {key: other}
    assert len(others) > 40


@pytest.mark.filterwarnings("ignore:normalize_observations has no effect")
@pytest.mark.parametrize("name", [*AGENTS, "ppo"])
def test_init_from_inherits_every_setting_that_shapes_the_weights(name):
    def shapes(settings, env):
        network = find_algorithm(name, settings, env).make_network(env)
        return {key: weight.shape for key, weight in network.state_dict().items()}

    for env in (VECTORS, FRAMES, *([BODY] if name in ("sac", "ppo") else [])):
        usual = shapes({}, env)
        for key, other in other_values(list_settings(find_algorithm(name, {}, env))):
            if key not in NETWORK_SETTINGS:
                with contextlib.suppress(RefusedError):  # PPO refuses the off-policy settings.
                    assert shapes({key: other}, env) == usual, key


@pytest.mark.parametrize("name", AGENTS)
def test_a_subclass_and_a_replaced_agent_have_the_same_settings(name):
    kind = AGENTS[name]
    for env, task, data in tasks_of(name):
        expected = settings_of(kind(**task, n_step=5, layer_norm=False), env, data)
        for agent in (
            passing_through(kind)(**task, n_step=5, layer_norm=False),
            replace(kind(**task), n_step=5, layer_norm=False),
            replace(replace(kind(n_step=5), **task), layer_norm=False),
        ):
            assert settings_of(agent, env, data) == expected
        assert (expected["n_step"], expected["layer_norm"]) == (5, False)


@pytest.mark.parametrize("name", AGENTS)
def test_a_pass_through_subclass_learns_the_same_weights(name):
    def weights(kind):
        torch.manual_seed(0)
        agent, env = kind(hidden=(8,)), TORQUES if name == "sac" else VECTORS
        trainer = agent.make_trainer(env, CPU, torch.float32)
        for seed in range(3):
            trainer.update(random_batch(agent, env, 8, seed))
        return trainer.state_dict()

    kind = AGENTS[name]
    torch.testing.assert_close(weights(passing_through(kind)), weights(kind), rtol=0, atol=0)


@pytest.mark.extended
@pytest.mark.parametrize(("kind", "env"), [(DQN, "CartPole-v1"), (SAC, "Pendulum-v1")])
def test_every_wording_of_a_serial_run_gives_the_same_bits(kind, env, tmp_path):
    def weights(algo, **flags):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        flags |= {"steps": 400, "learning_starts": 200, "serial": True, "quiet": True}
        assert ringrl.train(env=env, algo=algo, run_dir=folder, **flags).summary["updates"] > 30
        return {key: x.tobytes() for key, x in load_file(folder / "policy.safetensors").items()}

    source = Path(inspect.getfile(kind)).read_text()
    (copy := tmp_path / f"my_{kind.__name__}.py").write_text(source)
    assert not issubclass(load_object(f"{copy}:{kind.__name__}"), kind)
    expected = weights(kind.__name__.lower())
    usual = list_settings(kind.defaults_for(TORQUES if kind is SAC else VECTORS))
    usual.pop("random_steps", None)  # It depends on the number of action dimensions.
    assert weights(f"{copy}:{kind.__name__}") == expected
    assert weights(replace(passing_through(kind)(), gamma=0.99), set=usual) == expected
    assert weights(kind(gamma=0.9)) != expected


def test_a_subclass_can_add_rows_and_settings():
    @dataclass(frozen=True, kw_only=True)
    class Mine(DQN):
        presets = (*DQN.presets, Preset(width=1), Preset("grids|images", width=2, batch_size=5))
        width: int = setting(above=0)

    assert [Mine.defaults_for(env).width for env in (VECTORS, FRAMES)] == [1, 2]
    assert Mine().run_defaults(FRAMES).batch_size == 5
    with pytest.raises(RefusedError, match="width got 0, but must be above 0"):
        Mine(width=0)


def test_a_subclasss_defaults_for_still_counts_and_so_does_the_task():
    class Mine(DQN):
        @classmethod
        def defaults_for(cls, env):
            return replace(super().defaults_for(env), hidden=(env.action_count,))

    globals()["Overriding"] = Mine
    found = find_algorithm(f"{__name__}:Overriding", {"her": "future"}, VECTORS)
    assert (found.hidden, found.n_step) == ((3,), 1)


def test_a_mistake_in_a_preset_is_refused_by_name():
    class Misspelt(DQN):
        presets = (*DQN.presets, Preset(n_steps=1))

    @dataclass(frozen=True, kw_only=True)
    class Incomplete(DQN):
        width: int = setting()

    for make, words in [
        (lambda: Preset("image", lr=1), "images"),
        (lambda: Misspelt.defaults_for(VECTORS), "n_step"),
        (lambda: Incomplete.defaults_for(VECTORS), "width needs a default"),
        (lambda: find_algorithm("muzero", {"preset": "paper"}, VECTORS), "no other preset"),
    ]:
        with pytest.raises(RefusedError, match=words):
            make()
    with pytest.raises(TypeError, match="with_preset"):
        bool(DQN().double)


def test_the_paper_preset_is_mnihs_dqn_and_gives_way_to_the_user():
    env = ENVS["atari"]
    dqn = find_algorithm("dqn", {"preset": "paper", "lr": 1e-4, "long_run": True}, env)
    network, flags = dqn.make_network(env), dqn.run_defaults(env)
    layers = [(8 * 8 * 4, 32), (4 * 4 * 32, 64), (3 * 3 * 64, 64), (7 * 7 * 64, 512), (512, 6)]
    expected = sum((inputs + 1) * outputs for inputs, outputs in layers)
    assert sum(x.numel() for x in network.state_dict().values()) == expected
    assert (dqn.lr, dqn.optimizer, dqn.gamma, dqn.n_step) == (1e-4, "rmsprop", 0.99, 1)
    assert (dqn.clip_rewards, dqn.double, dqn.prioritized, dqn.shift) == (True, False, False, 0)
    assert (dqn.atoms, dqn.compress_rewards, dqn.normalize_rewards) == (0, False, False)
    assert dqn.weight_decay == 0
    assert dqn.target_every * flags.batch_size / flags.samples_per_insert == 10_000


def test_the_run_says_where_it_differs_from_its_preset(ringrl):
    def line(flags):
        output = ringrl(f"plan --env Pendulum-v1 --steps 5k {flags}").exits().out
        return re.search("Settings: (.*)", output)[1]

    assert line("--set tau=0.03") == "the preset for vectors, measurements, costs"
    assert line("--set preset=paper --set hidden=8,8 --batch-size 64").endswith(
        "paper, except hidden=8,8 (preset 256,256), --batch-size 64 (preset 256)"
    )


@pytest.mark.parametrize(
    ("flags", "envs", "is_long"),
    [
        ({"steps": 1_199_999}, 8, False),
        ({"steps": 1_200_000}, 8, True),
        ({"steps": 2_000_000}, 16, False),
        ({"has_stop_criterion": False}, 8, True),
        ({}, 8, False),
        ({"set": {"long_run": True}, "steps": 10}, 8, True),
    ],
)
def test_the_defaults_follow_the_updates_that_a_run_has_steps_for(flags, envs, is_long):
    job = dict.fromkeys(field.name for field in dataclasses.fields(ProbeActor))
    job |= {"algo": "dqn", "set": {}, "observed": (), "has_stop_criterion": True}
    job = ProbeActor(**job | {"actors": 1, "max_actors": 1, "remote_actors": 0} | flags)
    env = ENVS["atari"]
    given = find_algorithm("dqn", job.set, env)
    dqn, defaults, preset = follow_width_and_steps(Width(job, envs, 1, 1e-6), given, env)
    assert dqn.long_run is is_long
    assert dqn.lr.endswith("cooldown") is is_long
    assert defaults.replay_capacity == (1_000_000 if is_long else 100_000)
    assert preset.settings == list_settings(dqn)


def test_no_agent_has_a_tuned_default_outside_the_table():
    for kind in AGENTS.values():
        literal = {f.name for f in dataclasses.fields(kind) if repr(f.default) != "FROM_PRESET"}
        assert literal == {*CHOOSING, "graph", "critic_only"}
