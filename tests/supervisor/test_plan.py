"""What the start of a run says, and what it refuses before taking the memory."""

import json
import re
import warnings
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from ringrl.accel.compiler.schedule import Target
from ringrl.core.config import parse_flags
from ringrl.core.errors import RefusedError
from ringrl.supervisor.jobs import ActorSizing
from ringrl.supervisor.plan import defaults, device
from ringrl.supervisor.plan.actor_sizing import leaves_learner_idle, size_actors
from ringrl.supervisor.plan.plan import make_plan
from ringrl.supervisor.serial import call_here

from marks import extended
from runs import SUPPORT

GREEDY = f"{SUPPORT}/greedy.py"


def plan_of(call=call_here, **flags):
    """Plans in this process, which suits only plans that the guard need not interrupt."""
    try:
        return make_plan(parse_flags({"serial": True, "accelerate": False} | flags), call)
    finally:
        torch.set_flush_denormal(False)  # the trial update turned it on for this process


def blamed(error):
    return re.findall(r"(?m)^(.*) is [\d,]+ times its default", str(error))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"set": ["n_step=1M", "epsilon_steps=1G"]}, "--set n_step=1000000"),
        ({"frame_stack": "1M"}, "--frame-stack 1000000"),
        ({"set": ["hidden=100k,100k"]}, "--set hidden=100000,100000"),
        ({"set": ["hidden=12k,12k"], "memory_limit": "2GiB"}, "--set hidden=12000,12000"),
        ({"set": ["hidden=1e18"]}, f"--set hidden={10**18}"),
        ({"algo": "rainbow", "set": ["atoms=1G"]}, "--set atoms=1000000000"),
        ({"envs_per_actor": "1M"}, "--envs-per-actor 1000000"),
        ({"actors": "1M"}, "--actors 1000000"),
        ({"batch_size": "5M"}, "--batch-size 5000000"),
    ],
)
def test_an_absurd_size_is_refused_by_name(flags, named):
    with pytest.raises(RefusedError) as refusal:
        plan_of(**flags)
    assert blamed(refusal.value) == [named]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--algo muzero --set simulations=200k", "--set simulations=200000"),
        slow("--env ALE/Pong-v5 --set atari.size=100k", "--set atari.size=100000"),
        slow("--actors 1M --replay-capacity 100M", "--actors 1000000"),
        slow("--batch-size 5M --replay-capacity 5M --memory-limit 900MiB", "--batch-size 5000000"),
    ],
)
def test_a_trial_of_an_absurd_size_is_cut_short_with_nothing_written(ringrl, flags, named):
    refusal = ringrl(f"train {flags}").exits(2)
    assert blamed(refusal.error)[0] == named
    assert not refusal.run_dir.exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (
            {"encoder": f"{GREEDY}:huge_encoder", "memory_limit": "900MiB"},
            "The network needs more .* --memory-limit allows",
        ),
        ({"eval_episodes": "1M"}, "--eval-episodes 1000000"),
        ({"set": ["lr=linear:1"]}, "lr"),
        ({"wrapper": "nowhere.py:Wrapper"}, "nowhere.py"),
    ],
)
def test_what_cannot_start_is_refused_by_the_plan(flags, words):
    with pytest.raises(RefusedError, match=words):
        plan_of(**flags)


def test_what_an_environment_holds_counts_and_what_it_only_reserves_does_not(ringrl):
    line = f"plan --env {GREEDY}:Greedy --envs-per-actor 1 --no-accelerate --memory-limit 500MiB"
    refusal = ringrl(f"{line} --env-kwargs '{{\"mb\": 3000}}'").exits(2)
    assert "the environment needs more" in refusal.error
    assert "total" in ringrl(f"{line} --env-kwargs '{{\"reserved_mb\": 600}}'").exits().out


def test_a_limit_that_torch_alone_fills_still_gets_its_plan():
    memory = plan_of(memory_limit="20MiB").memory.as_json()
    assert (memory["fits"], memory["available_bytes"]) == (False, 20 << 20)


def test_the_start_names_the_network_and_gives_memory_one_line_unless_it_is_tight():
    plan = plan_of(set={"hidden": "16", "dueling": False, "layer_norm": False})
    assert f"Network: MLP 16, {4 * 16 + 16 + 16 * 4 + 4} parameters" in plan.describe()
    assert plan.describe().splitlines()[-1].startswith("Memory: ")
    tight = plan_of(memory_limit=int(1.5 * plan.memory.planned_bytes))
    assert "\n  total" in tight.describe()


@pytest.mark.parametrize(("steps", "every"), [("1M", 2500), ("2k", 1000)])
def test_a_validation_environment_turns_evaluation_on(steps, every):
    assert plan_of(eval_env_kwargs={}, steps=steps).run.config.eval_every == every


@pytest.mark.parametrize(
    ("flags", "step_s", "counts"),
    [
        ({}, 0.0003, (1, 1, 1)),
        ({}, 0.0025, (3, 3, 1)),
        ({}, 1, (8, 8, 1)),
        ({}, None, (8, 8, 8)),
        ({"samples_per_insert": 32}, 1, (8, 8, 1)),
        ({"samples_per_insert": 32, "serial": True}, 1, (1, 1, 4)),
        ({"samples_per_insert": 32}, 0.0003, (2, 2, 4)),
        ({"samples_per_insert": "free"}, 0.0003, (8, 8, 8)),
        ({"actors": 4}, 0.0003, (4, 4, 1)),
        ({"max_actors": 4}, 0.0003, (1, 4, 1)),
        ({"envs_per_actor": 8}, 0.0003, (8, 8, 8)),
    ],
)
def test_sac_gets_no_more_environments_than_keep_its_learner_busy(flags, step_s, counts, sac_facts):
    flags = parse_flags({"env": "Pendulum-v1"} | flags)
    values = defaults.before_probe(flags, 16, own_actors=True)
    job = SimpleNamespace(
        **{"batch_size": None, "samples_per_insert": None} | values,
        is_width_given="envs_per_actor" in flags,
    )
    sizing = size_actors(job, sac_facts.defaults, step_s, vector_envs=None if step_s else 8)
    facts = replace(sac_facts, sizing=sizing)
    config = defaults.after_probe(flags, values, facts, 16, own_actors=True)
    assert (config.actors, config.max_actors, config.envs_per_actor) == counts


@pytest.mark.parametrize(("flags", "actors"), [({}, 2), ({"actors": 1}, 1), ({"max_actors": 1}, 1)])
def test_an_actor_shares_the_core_of_a_learner_that_has_little_to_do(flags, actors, sac_facts):
    on_policy = replace(sac_facts.replay, minibatches=1)
    assert leaves_learner_idle(sac_facts.env, on_policy, step_s=1e-4)
    assert not leaves_learner_idle(sac_facts.env, on_policy, step_s=1e-6)
    assert not leaves_learner_idle(sac_facts.env, sac_facts.replay, step_s=1e-4)
    facts = replace(sac_facts, sizing=ActorSizing(8, leaves_learner_idle=True))
    values = defaults.before_probe(flags, 2, own_actors=True)
    config = defaults.after_probe(flags, values, facts, 2, own_actors=True)
    assert config.actors == config.max_actors == actors


@pytest.fixture(scope="module")
def sac_facts():
    answers = []

    def call(*arguments):
        answers.append(call_here(*arguments))
        return answers[-1]

    assert plan_of(call, env="Pendulum-v1").run.config.envs_per_actor == 1
    return answers[0]


def old_driver():
    warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)
    return False


@pytest.mark.parametrize(
    ("is_available", "words"),
    [(old_driver, "driver on your system is too old"), (lambda: True, "no kernel image")],
)
def test_a_gpu_that_cannot_be_used_is_not_picked_in_silence(is_available, words, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    failure = RuntimeError("CUDA error: no kernel image is available\nSearch for it")
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=failure))
    chosen = device.choose_device("auto")
    assert (chosen.name, words in chosen.warning) == ("cpu", True)
    with pytest.raises(RefusedError, match=words):
        device.choose_device("cuda")


@pytest.mark.parametrize("has_driver", [False, True])
def test_a_cpu_build_of_torch_is_warned_of_only_beside_a_gpu(has_driver, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(device, "_NVIDIA_DRIVER", tmp_path if has_driver else tmp_path / "none")
    chosen = device.choose_device("auto")
    assert ("has no CUDA" in chosen.remark, bool(chosen.warning)) == (True, has_driver)


@pytest.mark.parametrize(
    ("flags", "may_round"),
    [
        ({}, True),
        ({"precision": "fp32"}, False),
        extended({"set": ["recurrent=gru"]}, False),
        extended({"env": "CartPole-v1"}, False),
        extended({"env": "CartPole-v1", "set": ["bf16_products=true"]}, True),
    ],
)
def test_sac_may_round_its_products_unless_fp32_is_asked_for_and_says_so(flags, may_round):
    plan = plan_of(**{"env": "Pendulum-v1", "device": "cpu", "accelerate": True} | flags)
    assert plan.run.config.set["bf16_products"] == may_round
    assert ("bf16 products" in plan.describe()) == (may_round and Target.host().multiplies_pairs)


def test_an_update_that_is_not_compiled_is_not_said_to_round():
    plan = plan_of(env="Pendulum-v1", device="cpu", accelerate=True, set=["graph=false"])
    assert plan.run.config.set["bf16_products"]
    assert "bf16 products" not in plan.describe()


@pytest.mark.extended
def test_the_plan_has_room_for_the_compiler_even_if_the_probe_finds_all_cached(ringrl, tmp_path):
    line, env = "plan --env Pendulum-v1 --device cpu --json", {"XDG_CACHE_HOME": str(tmp_path)}
    cold, warm = (json.loads(ringrl(line, env=env).exits().out)["parts"] for _ in range(2))
    assert warm["learner"] == pytest.approx(cold["learner"], rel=0.2)
