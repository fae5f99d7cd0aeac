"""Each agent learns values that are known, through the real command and real actor processes."""

import shlex

import numpy as np
import pytest
import torch

from ringrl import load_policy
from ringrl.agents.registry import find_algorithm
from ringrl.storage.checkpoint_folder import CheckpointFolder
from ringrl.storage.config_file import read_config
from ringrl.storage.model_file import read_state
from ringrl.storage.policy_file import read_policy

from known import BEST_TORQUE, CHOICE, GAMMA, LOTTERY, VALUES, FarFromZero
from runs import SUPPORT, TESTS

KNOWN = f"--env {shlex.quote(str(SUPPORT))}/known.py:Known"
# A learning rate that falls to 0 leaves little noise in the final values.
QUICK = (
    "--actors 2 --threads 1 --steps 8k --batch-size 256 --samples-per-insert 24 "
    f"--set gamma={GAMMA} --set n_step=2 --set hidden=32 --set lr=linear:1e-2:0:8k"
)
STATES = torch.arange(5)


def learn(ringrl, flags):
    run = ringrl(f"train {KNOWN} {QUICK} --set target_every=25 {flags}").exits()
    policy = load_policy(run.run_dir)
    q = policy.network(STATES)
    for state, value in VALUES.items():
        assert q[state].max() == pytest.approx(value, abs=0.15)
    assert q[CHOICE, 1] == pytest.approx(2, abs=0.15)
    np.testing.assert_allclose(policy.values(CHOICE), q[CHOICE], atol=1e-5)
    assert policy.values(CHOICE) == pytest.approx([0, 2], abs=0.25)  # whatever advantage learning
    assert policy(CHOICE) == 1
    return policy.network, int(q[LOTTERY].argmax())


def test_dqn_with_every_option(ringrl):
    options = "--set noisy=true --set layer_norm=true --set dueling=true --set double=true"
    learn(ringrl, f"{options} --samples-per-insert 48 --set lr=2e-3")


def test_qrdqn_finds_the_quantiles(ringrl):
    network, action = learn(ringrl, "--algo qrdqn --set quantiles=4 --set kappa=0.05")
    found = network.outputs(STATES)[LOTTERY, action]
    np.testing.assert_allclose(found, [-1.5, -0.5, 0.5, 1.5], atol=0.3)


def test_rainbow_finds_the_distribution(ringrl):
    support = "--set atoms=17 --set v_min=-3 --set v_max=5 --set compress_values=false"
    unbiased = "--set importance_exponent=1 --set epsilon_final=0.3"
    network, action = learn(ringrl, f"--algo rainbow {support} {unbiased} --set lr=linear:2e-2:0")
    probabilities = network.outputs(STATES)[LOTTERY, action].softmax(0)
    below = (network.support + 0.25 + 2).clamp(0, 4) / 4  # halfway to the next atom
    np.testing.assert_allclose(probabilities.cumsum(0), below, atol=0.1)


@pytest.mark.parametrize(
    ("unit", "frame_stack"), [(1000, 2), pytest.param(0.001, 1, marks=pytest.mark.slow)]
)
def test_normalisation_and_a_schedule_hold_across_processes_and_a_resume(ringrl, unit, frame_stack):
    flags = (
        f"--env {shlex.quote(str(SUPPORT))}/known.py:FarFromZero "
        f"--env-kwargs '{{\"unit\": {unit}}}' "
        f"--frame-stack {frame_stack} {QUICK} --set target_every=25 --set lr=linear:6e-3:0:8k "
        "--samples-per-insert 48 "
        "--set beta=linear:0.4:1 --set normalize_observations=true --set normalize_rewards=true"
    )
    first = ringrl(f"train {flags} --steps 4k").exits()
    assert first.metrics[-1]["trainer"]["lr"] == pytest.approx(3e-3, rel=0.05)
    run = ringrl("train --resume --steps 8k").exits()
    assert run.metrics[-1]["trainer"]["lr"] < 3e-4
    stored = read_config(run.run_dir / "config.toml")["set"]
    assert stored["importance_exponent"] == "linear:0.4:1:4000"
    assert 0.5 < run.summary["mean_return"] / unit < 3  # reports stay raw

    policy = load_policy(run.run_dir)
    assert policy.network.normalizer.parts[0].count == 256 * run.summary["updates"]
    for state, value in (VALUES | {CHOICE: 2}).items():
        policy.reset()
        found = policy.values(FarFromZero.observe(state)).max()
        assert found / unit == pytest.approx(value, abs=0.15)
    assert policy.values(FarFromZero.observe(CHOICE))[0] / unit == pytest.approx(0, abs=0.25)


@pytest.mark.extended
def test_an_algorithm_from_one_file_learns_and_resumes(ringrl):
    example = shlex.quote(str(TESTS.parent / "examples/own_algorithm.py"))
    run = ringrl(f"train --algo {example}:SoftQ --stop-return 100 --steps 60k --serial")
    before = run.exits().summary
    assert before["reached"] == "stop_return"
    after = ringrl(f"train --resume --steps {before['env_steps'] + 500}").exits().summary
    assert after["updates"] >= before["updates"] + 120


def trainer_of(run):
    config, env = (
        read_config(run.run_dir / "config.toml"),
        read_policy(run.run_dir / "policy.safetensors").env,
    )
    algorithm = find_algorithm(config["algo"], config["set"], env)
    trainer = algorithm.make_trainer(env, torch.device("cpu"), torch.float32)
    newest = next(CheckpointFolder(run.run_dir).whole_models(print))
    trainer.load_state_dict(read_state(*newest)["trainer"])
    return trainer.requires_grad_(False)


def test_sac_is_the_default_for_a_box_and_a_later_run_inherits_its_critics(ringrl):
    flags = f"{KNOWN} --env-kwargs '{{\"continuous\": true}}' {QUICK} --set hidden=32,32"
    cold = "--set temperature=0.01 --set learn_temperature=false --set tau=0.05"
    cold += " --set normalize_rewards=false --set recency=1"
    # A batch's own statistics are noise, as large here as what a wrong torque costs.
    flags += " --set batch_norm=false --set unit_weights=false"
    run = ringrl(f"train {flags} {cold} --serial").exits()
    assert load_policy(run.run_dir)(CHOICE) == pytest.approx([BEST_TORQUE], abs=0.7)
    later = ringrl(
        f"train {flags} --init-from {run.run_dir} --steps 100 --no-accelerate", "later"
    ).exits()
    for trainer in map(trainer_of, (run, later)):
        policy = trainer.acting_network
        q = trainer.critics(policy.encoder(STATES), policy(STATES)[0].tanh())
        for state, value in (VALUES | {CHOICE: 2}).items():
            np.testing.assert_allclose(q[state], value, atol=0.15)
