import copy
import shlex
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ringrl import load_policy
from ringrl.agents.muzero import scalars
from ringrl.agents.muzero.agent import MuZero
from ringrl.agents.muzero.consistency import Consistency, augment
from ringrl.agents.muzero.search import Search, SearchSettings
from ringrl.agents.muzero.targets import unroll_targets
from ringrl.agents.parts.factories import example_inputs
from ringrl.agents.parts.optimizers import AdamW
from ringrl.agents.parts.returns import observations_at
from ringrl.agents.registry import find_algorithm
from ringrl.core.spaces import Space
from ringrl.core.specs import RingShape
from ringrl.envs.gym import GymEnvironments

from counting import length_of, starts_in
from known import CHOICE, GAMMA, VALUES
from rigs import CPU, FRAMES, VECTORS, Ring, Writer, bare, make_environments, random_batch
from runs import SUPPORT, TESTS
from slow_search import TableModel, slow_search
from spaces_zoo import Zoo

EXAMPLES = shlex.quote(str(TESTS.parent / "examples"))
SMALL = bare(
    MuZero, hidden=(8,), channels=4, projection=8, simulations=3, unroll=2, n_step=2, support=3
)


@given(
    actions=st.integers(1, 6),
    simulations=st.integers(1, 30),
    is_gumbel=st.booleans(),
    considered=st.sampled_from([1, 3, 16]),
    entropy=st.sampled_from([0, 0.3]),
    explores=st.booleans(),
    is_game=st.booleans(),
)
def test_the_search_equals_its_slow_twin(
    actions, simulations, is_gumbel, considered, entropy, explores, is_game
):
    torch.manual_seed(simulations)
    model = TableModel(
        actions, torch.randn(997), torch.randn(997, actions).softmax(1), torch.randn(997)
    )
    model.signs = torch.randint(-1, 2, (997,)).float() if is_game else None
    settings = SearchSettings(
        simulations=simulations,
        gamma=0.9,
        is_gumbel=is_gumbel,
        considered=considered,
        entropy=entropy,
        temperature=0,
    )
    states, masks = torch.tensor([0, 50, 400]), torch.rand(3, actions) < 0.7
    masks[:, -1] = True
    search, rngs = (
        Search(settings),
        [np.random.default_rng(0) if explores else None for _ in range(2)],
    )
    found = search.run(model, states, masks, rngs[0])
    priors, noise = search._at_the_root(model.look(states).priors.numpy(), masks.numpy(), rngs[1])
    assert ((priors > 0) == masks.numpy()).all()
    assert not found.policies[~masks].any()
    for i in range(3):
        value, action, policy = slow_search(model, states[i : i + 1], priors[i], noise[i], settings)
        assert found.actions[i] == action
        np.testing.assert_allclose(found.policies[i], policy, atol=1e-5)
        assert found.values[i] == pytest.approx(value, abs=1e-5)


@pytest.mark.parametrize(("is_gumbel", "simulations"), [(False, 300), (True, 16)])
def test_the_search_sees_past_a_bait_and_a_misleading_prior(is_gumbel, simulations):
    """Action 0 pays 0.3 at once. Action 2 pays nothing, but then any action finds 1."""
    rewards = torch.zeros(10**5)
    rewards[1], rewards[10:13] = 0.3, 1
    model = TableModel(
        3, rewards, torch.tensor([0.5, 0.3, 0.2]).expand(10**5, 3), torch.zeros(10**5)
    )
    search = Search(SearchSettings(simulations=simulations, gamma=0.95, is_gumbel=is_gumbel))
    masks = torch.tensor([[True, True, True], [True, True, False]])
    found = search.run(model, torch.zeros(2, dtype=torch.int64), masks, None)
    assert found.actions.tolist() == found.policies.argmax(1).tolist() == [2, 0]


@pytest.mark.parametrize("rewards", [(0.0, 0.0, 0.0), (0.0, 0.1, 0.3)])
def test_entropy_leads_a_confident_prior_to_the_softmax_of_the_values(rewards):
    def after_learning(entropy):
        priors, paid = torch.tensor([[0.998, 0.001, 0.001]]), torch.tensor([0, *rewards])
        settings = SearchSettings(simulations=3, gamma=0.9, is_gumbel=True, entropy=entropy)
        for _ in range(30):
            model = TableModel(3, paid, priors.expand(4, 3), torch.zeros(4))
            found = Search(settings).run(model, torch.zeros(1, dtype=torch.int64), None, None)
            priors = torch.from_numpy(found.policies)
        return priors[0]

    torch.testing.assert_close(after_learning(0.1), (torch.tensor(rewards) / 0.1).softmax(0))
    assert after_learning(0).max() > 0.99


@pytest.mark.parametrize(("unroll", "n_step"), [(1, 1), (3, 2), (5, 5)])
def test_targets_equal_a_plain_loop_at_every_boundary(unroll, n_step):
    ring = Ring(history=2, lookahead=unroll + n_step)
    Writer(ring).step(140).commit()
    ring.ledger.cut(1)  # so its newest rows have short windows too
    batch, kinds = ring.everything(), set()

    def values_at(ends):  # 100 times the step of the stack's newest frame
        return 100.0 * observations_at(batch, ends)[:, -1, 2].view(ends.shape)

    targets = unroll_targets(batch, unroll, 0.5, values_at)
    for i, (identity, episode, start) in enumerate(starts_in(batch)):
        steps, left = int(batch.steps[i]), length_of(identity, episode) - start
        is_terminal = steps == left and episode % 2 == 0
        kinds.add(
            "terminated"
            if is_terminal
            else "truncated"
            if steps == left
            else steps < unroll + n_step
        )
        for k in range(unroll + 1):
            assert targets.happened[i, k] == (k < steps)
            assert targets.is_known[i, k] == (k < steps or is_terminal)
            value, discount, at = 0.0, 1.0, k
            while at < min(k + n_step, steps):
                value, discount, at = value + discount * batch.rewards[i, at], discount / 2, at + 1
            if not (is_terminal and at >= steps):
                value += discount * 100 * (start + at)
            assert not targets.is_known[i, k] or targets.values[i, k] == value
            assert k == unroll or targets.rewards[i, k] == (batch.rewards[i, k] if k < steps else 0)
    assert kinds == {"terminated", "truncated", True, False}


def test_a_greedy_value_is_that_of_the_best_allowed_step():
    torch.manual_seed(0)
    muzero, env = replace(SMALL, greedy_values=True), replace(VECTORS, has_action_masks=True)
    trainer, batch = muzero.make_trainer(env, CPU, torch.float32), random_batch(muzero, env, 6)
    model, ends = trainer.target_network, torch.randint(5, (6, 3))
    model.head.weight.normal_()
    batch.action_masks.copy_(torch.rand(batch.action_masks.shape) < 0.4)
    values, counts = trainer._values_at(batch, ends), set()
    latents = model.represent(observations_at(batch, ends)).view(6, 3, 1, -1)
    for i, k in np.ndindex(6, 3):
        allowed = batch.action_masks[i, ends[i, k]].nonzero()[:, 0].tolist()
        counts.add(len(allowed))
        steps = [model.imagine(latents[i, k], torch.tensor([a])) for a in allowed or range(3)]
        best = max(step.rewards + muzero.gamma * step.values for step in steps)
        assert values[i, k].item() == pytest.approx(best.item(), abs=1e-3)
    assert counts >= {0, 1, 2}


def test_an_actions_own_layer_changes_only_that_actions_step():
    torch.manual_seed(0)
    model = replace(SMALL, action_layers=True).make_network(VECTORS)
    latents, actions = model.represent(torch.randn(1, 4)).expand(3, -1), torch.arange(3)
    before = model.advance(latents, actions)
    model.action_layers.weight.data.view(3, -1)[1].normal_()
    assert (model.advance(latents, actions) != before).any(1).tolist() == [False, True, False]


def test_advantage_learning_widens_the_models_gaps_and_not_the_policys_values():
    """Every episode is one step, which pays its action's number divided by 10."""
    torch.manual_seed(0)
    table = replace(VECTORS, observation=Space.discrete(1))
    muzero = MuZero(lr=2e-3, target_every=10, normalize_rewards=False, hidden=(16,))
    trainer, batch = muzero.make_trainer(table, CPU, torch.float32), random_batch(muzero, table, 32)
    batch.steps.fill_(1), batch.terminated.fill_(True), batch.frames.zero_()
    batch.rewards.zero_()[:, 0] = batch.actions[:, 0] / 10
    for _ in range(300):
        trainer.update(batch)
    policy = muzero.make_policy(table, 0)
    policy.network.load_state_dict(trainer.acting_network.state_dict())
    start, model = batch.frames[:1, 0], policy.network
    widened = model.action_values(model.represent(start), torch.arange(3)[None], 0.99)
    assert widened[0].tolist() == pytest.approx([0.2 - 0.2 / 0.3, 0.2 - 0.1 / 0.3, 0.2], abs=0.02)
    inputs = SimpleNamespace(observations=start, action_masks=None, env_steps=0)
    assert policy.values(inputs)[0].tolist() == pytest.approx([0, 0.1, 0.2], abs=0.02)


@pytest.mark.parametrize(
    ("env_steps", "evaluation", "share"),
    [(0, False, 0.5), (50, False, 0.25), (100, False, 0), (0, True, 0)],
)
def test_epsilon_replaces_the_searchs_action_with_an_allowed_one(env_steps, evaluation, share):
    """Of the random actions, half are the other allowed one."""
    count, greedy = 2000, replace(SMALL, temperature=0, dirichlet_share=0)
    inputs = replace(
        example_inputs(VECTORS, count),
        observations=torch.ones(count, 4),
        action_masks=torch.tensor([True, False, True]).expand(count, 3),
        env_steps=env_steps,
        evaluation=evaluation,
    )
    planner = greedy.make_policy(VECTORS, 0)
    searched, columns = planner.act(inputs)
    planner.tune(epsilon="linear:1:0:100")
    taken, same_columns = planner.act(inputs)
    assert 1 not in taken
    assert (taken != searched).mean() == pytest.approx(share, rel=0.15)
    np.testing.assert_equal(same_columns, columns)


@pytest.mark.parametrize("search", ["puct", "gumbel"])
@pytest.mark.parametrize(("repeat", "held"), [(0, 1 / 3), (0.9, 0.9 + 0.1 / 3)])
def test_repeated_noise_holds_an_action_and_favours_none(search, repeat, held):
    """A new model's policy is uniform and its values are 0, so only the noise chooses."""
    muzero = replace(SMALL, search=search, noise_repeat=repeat, dirichlet_share=0, temperature=1)
    planner = muzero.make_policy(VECTORS, 0)
    inputs = replace(example_inputs(VECTORS, 3000), evaluation=False)
    first, second, third = (planner.act(inputs)[0] for _ in range(3))
    assert (first == second).mean() == pytest.approx(held, abs=0.03)
    assert (second == third).mean() == pytest.approx(held, abs=0.03)
    np.testing.assert_allclose(np.bincount(third) / len(third), [1 / 3] * 3, atol=0.03)


def test_of_many_actions_only_the_likeliest_allowed_ones_are_imagined():
    torch.manual_seed(0)
    env = replace(VECTORS, action=Space.discrete(40))
    trainer = replace(SMALL, greedy_values=True).make_trainer(env, CPU, torch.float32)
    model, masks = trainer.target_network, torch.rand(5, 40) < torch.tensor([[0.1]] * 2 + [[1]] * 3)
    model.head.weight.normal_()
    latents = model.represent(torch.randn(5, 4))
    q = model.action_values(latents, torch.arange(40).expand(5, -1), trainer.gamma)
    rows = zip(q, model.predict(latents)[0], masks, trainer._best_step(latents, masks), strict=True)
    for values, logits, mask, found in rows:
        tried = sorted(mask.nonzero()[:, 0].tolist(), key=lambda action: -logits[action])[:8]
        assert found.item() == pytest.approx(values[tried].max().item(), rel=1e-4)


def test_with_one_simulation_for_each_action_evaluation_follows_the_values_and_not_the_prior():
    torch.manual_seed(0)
    policy = replace(SMALL, mean_head=True, search="gumbel", simulations=3).make_policy(VECTORS, 0)
    policy.network.head.weight.normal_()
    policy.network.head.bias[0] = 50
    inputs = replace(example_inputs(VECTORS, 50), evaluation=True)
    inputs.observations.normal_()
    best = policy.values(inputs).argmax(1)
    assert best.any()
    assert policy.act(inputs)[0].tolist() == best.tolist()


def test_scalars_survive_their_encoding():
    assert scalars.squash(torch.tensor([3.0, -8.0])).tolist() == pytest.approx([1.003, -2.008])
    values, support = torch.tensor([0, 0.01, -1, 3.7, -250, 900]), torch.arange(-30, 31.0)
    logits = torch.zeros(6, 61, requires_grad=True)
    (gradient,) = torch.autograd.grad(scalars.cross_entropy(logits, values).sum(), logits)
    shares = (1 / 61 - gradient).clamp_min(0)  # the gradient is softmax less the target
    assert ((shares > 1e-6).sum(1) <= 2).all()
    torch.testing.assert_close(
        scalars.expected(shares.log(), support), values, atol=1e-4, rtol=1e-4
    )


def test_consistency_sends_no_gradient_through_what_was_seen():
    imagined, seen = torch.randn(2, 5, 8, requires_grad=True).unbind()
    gradients = torch.autograd.grad(
        Consistency(8, 4)(imagined, seen).sum(), (imagined, seen), allow_unused=True
    )
    assert (gradients[0].abs().sum() > 0, gradients[1]) == (True, None)


@pytest.mark.parametrize("shape", [(40, 44), (40, 44, 3), (3, 40, 44)])
def test_augmenting_moves_a_whole_stack_together_and_not_far(shape):
    torch.manual_seed(0)
    space, stacks = Space(shape, "uint8"), torch.zeros(300, 2, *shape, dtype=torch.uint8)
    planes = stacks.movedim(-1, 2) if space.image_layout.channels_last else stacks
    planes[..., 20, 30] = 100
    moved = augment(stacks, space, shift=2)
    moved = (moved.movedim(-1, 2) if space.image_layout.channels_last else moved).reshape(
        300, -1, 40 * 44
    )
    brightest, places = moved.max(2)
    assert (places == places[:, :1]).all()
    assert set(places[:, 0].tolist()) == {y * 44 + x for y in range(18, 23) for x in range(28, 33)}
    assert 89 < brightest.min() < 95 < 105 < brightest.max() < 111


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ({}, (128,)),
        ({"latent_map": "true"}, (16, 6, 6)),
        ({"blocks": "2", "channels": "8", "latent_map": "true"}, (8, 6, 6)),
        ({"blocks": "2"}, (128,)),
    ],
)
def test_an_images_latent_state_is_a_vector_unless_a_map_is_asked_for(settings, shape):
    model = find_algorithm("muzero", settings, FRAMES).make_policy(FRAMES, 0).network
    assert model.represent(torch.zeros(2, 4, 84, 84, dtype=torch.uint8)).shape == (2, *shape)


@pytest.mark.parametrize(
    ("observations", "options"),
    [
        ("HWC", {"search": "gumbel", "reanalyse": 0.5}),
        ("CHW", {"fresh_values": False, "blocks": 2, "greedy_values": True}),
        ("HWC", {"latent_map": False, "global_pool": True}),
        ("nested", {"reanalyse": 1.0, "greedy_values": True, "epsilon": 0.5}),
        ("Tuple", {"consistency_weight": 0, "random_steps": 9}),
        ("float64", {"encoder": "torch.nn:Flatten"}),
    ],
)
def test_it_plans_within_masks_and_learns_on_any_observation(observations, options):
    torch.manual_seed(0)
    environments = GymEnvironments(lambda: Zoo(observations, masks=True), 1, None, 0, 2)
    spec, muzero = replace(environments.spec, has_action_masks=True), replace(SMALL, **options)
    ring = Ring(
        RingShape(blocks=4, block_bytes=256 << 10, rows_per_block=16),
        spec,
        muzero.replay_spec(spec),
    )
    Writer(ring, environments=environments, policy=muzero.make_policy(spec, 0)).step(14).commit()
    trainer, batch = muzero.make_trainer(spec, CPU, torch.float32), ring.everything()
    stored = batch.extras["search_policy"].clone()
    assert stored[:, 0].sum(1).tolist() == pytest.approx([1] * 14)
    # The consistency loss chases a target that moves, so it may rise for the first few.
    updates = [copy.deepcopy(trainer.update(batch)) for _ in range(30)]
    for name in ("loss", "value_loss", "reward_loss"):
        assert updates[-1].metrics[name] < updates[0].metrics[name], name
    assert ("consistency_loss" in updates[0].metrics) == (muzero.consistency_weight > 0)
    searched, count = batch.extras["search_policy"], round(14 * muzero.reanalyse)
    assert not searched[:, 0][~batch.action_masks[:, 0]].any()
    assert torch.equal(searched[count:], stored[count:])
    assert torch.equal(searched, stored) == (count == 0)
    assert torch.equal(ring.everything().extras["search_policy"], stored)


@pytest.mark.parametrize("fresh_values", [False, True])
def test_its_update_stays_on_its_device(fresh_values, monkeypatch):
    monkeypatch.setattr(AdamW, "step", lambda self: None)  # torch has none for the meta device
    muzero = replace(SMALL, fresh_values=fresh_values, greedy_values=fresh_values)
    meta = torch.device("meta")
    assert (
        muzero.make_trainer(VECTORS, meta, torch.float32)
        .update(random_batch(muzero, VECTORS, 8, device=meta))
        .priorities.is_meta
    )


@pytest.mark.extended
def test_it_learns_known_values_through_real_actors(ringrl):
    run = ringrl(
        f"train --env {shlex.quote(str(SUPPORT))}/known.py:Known --algo muzero --actors 2 "
        "--threads 1 --steps 3k --batch-size 64 --samples-per-insert 8 --learning-starts 200 "
        f"--set gamma={GAMMA} --set n_step=2 --set unroll=2 "
        "--set hidden=32 --set support=3 --set target_every=20 --set simulations=4 "
        "--set lr=linear:8e-3:0 "  # or the lottery's noise would move the final values
        "--set normalize_rewards=false "  # so that the value head is in the environment's units
        "--set search=gumbel --set importance_exponent=1 --set value_weight=1"
    ).exits()
    policy = load_policy(run.run_dir)
    values = policy.network.look(torch.arange(5)).values
    np.testing.assert_allclose(values[list(VALUES)], list(VALUES.values()), atol=0.25)
    assert policy(CHOICE) == 1


def test_colour_frames_of_96_take_under_2000_bytes():
    settings = {"atari.grayscale": False, "atari.size": 96}
    environments = make_environments("PongNoFrameskip-v4", set=settings)
    spec, muzero = environments.spec, replace(SMALL, random_steps=1, unroll=5, n_step=5)
    shape = RingShape(blocks=4, block_bytes=2 << 20, rows_per_block=2048)
    ring = Ring(shape, spec, muzero.replay_spec(spec))
    Writer(ring, environments=environments, policy=muzero.make_policy(spec, 0)).step(500).commit()
    assert spec.observation.shape == (96, 96, 3)
    assert ring.ledger.bytes_used() / ring.ledger.transitions < 2000


@pytest.mark.slow
@pytest.mark.parametrize("weight", [0, 2])
def test_cartpole_reaches_195_in_two_seeds_of_three(ringrl, weight):
    line = f"train --algo muzero --steps 100k --stop-return 195 --set consistency_weight={weight}"
    summaries = [
        ringrl(f"{line} --seed {seed}", str(seed)).exits(patience_s=3600).summary
        for seed in range(3)
    ]
    print([summary["env_steps"] for summary in summaries])
    assert sum(summary["reached"] == "stop_return" for summary in summaries) >= 2


@pytest.mark.slow
def test_it_learns_to_catch_from_pixels(ringrl):
    run = ringrl(f"train --config {EXAMPLES}/muzero_catch.toml --env {EXAMPLES}/catch.py:Catch")
    assert run.exits(patience_s=3600).summary["reached"] == "stop_return"
    assert run.metrics[-1]["trainer"]["consistency_loss"] > 0
