"""Tests of learning in two-player games, where a value changes sign with the player."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from ringrl import load_policy
from ringrl.agents.muzero.search import Search, SearchSettings
from ringrl.agents.muzero.targets import unroll_targets
from ringrl.agents.muzero.trainer import POLICY, ROOT_VALUE, from_stored_searches
from ringrl.agents.muzero.turns import for_imagined_players, predicted_signs, turn_loss
from ringrl.agents.parts.boards import ActionPlaces
from ringrl.agents.parts.factories import example_inputs
from ringrl.agents.parts.returns import cut_windows, observations_at
from ringrl.agents.registry import find_algorithm
from ringrl.core.gym_spaces import read_observation_space
from ringrl.core.spaces import Space
from ringrl.core.specs import EnvSpec
from ringrl.envs.interfaces import host

from counting import starts_in
from games import COUNTING_GAME, CountingGame, Race, seat_at
from rigs import CPU, Ring, Writer, random_batch
from slow_search import TableModel

UNROLL, N_STEP = 2, 3


@pytest.fixture(scope="module")
def batch():
    ring = Ring(env=COUNTING_GAME, history=1, lookahead=UNROLL + N_STEP)
    Writer(ring, environments=host(CountingGame, 2, None, 0, 1)).step(70).commit()
    return ring.everything()


def negamax(batch, i, first, end):
    """Backs up window i from offset `end` to `first`. A state is worth 100 times its step."""
    start = starts_in(batch)[i][2]
    value = 0 if batch.terminated[i] and end == batch.steps[i] else 100 * (start + end)
    for k in reversed(range(first, end)):
        sign = 1 if seat_at(start + k) == seat_at(start + k + 1) else -1
        value = batch.rewards[i, k].item() + sign * value / 2
    return value


@pytest.mark.parametrize("is_cut", [False, True])
def test_transitions_equal_a_plain_negamax_loop(batch, is_cut):
    if is_cut:
        batch = cut_windows(batch, lambda observations, actions, masks: actions == 0)
    step = batch.transitions(0.5)
    targets = step.rewards + step.discounts * 100 * step.next_observations[:, 2]
    assert targets.tolist() == [negamax(batch, i, 0, n) for i, n in enumerate(batch.steps.tolist())]
    assert set(step.discounts.sign().tolist()) == {-1, 0, 1}


def values_of_steps(batch):
    return lambda ends: 100.0 * observations_at(batch, ends)[:, 2].view(ends.shape)


def test_muzeros_targets_equal_a_plain_negamax_loop(batch):
    targets = unroll_targets(batch, UNROLL, 0.5, values_of_steps(batch))
    for i, k in targets.is_known.nonzero().tolist():
        assert targets.values[i, k] == negamax(batch, i, k, min(k + N_STEP, batch.steps[i].item()))
    assert torch.equal(targets.rewards, batch.rewards[:, :UNROLL])


def test_stored_searches_cut_a_return_at_an_unfavoured_action_and_at_the_windows_end(batch):
    policies = torch.tensor([0.1, 0.4, 0.25, 0.25]).expand(*batch.actions.shape, 4)
    values = 100.0 * batch.frames[:, :-1, 2]
    stored = replace(batch, extras={POLICY: policies, ROOT_VALUE: values})
    values_at, is_cut = from_stored_searches(stored)
    targets = unroll_targets(stored, UNROLL, 0.5, values_at, is_off_policy=is_cut)
    for i, k in targets.happened.nonzero().tolist():
        end, last = k, batch.steps[i].item() - (not batch.terminated[i])
        while end < min(k + N_STEP, last) and batch.actions[i, end] != 0:
            end += 1
        assert targets.values[i, k] == negamax(batch, i, k, end)


def test_the_turn_loss_teaches_who_moves_next_and_when_the_game_ends(batch):
    logits = torch.zeros(len(batch.steps), UNROLL, 2, requires_grad=True)
    learnt = predicted_signs(-torch.autograd.grad(turn_loss(logits, batch).sum(), logits)[0])
    for i, (_, _, start) in enumerate(starts_in(batch)):
        for k in range(min(UNROLL, batch.steps[i])):
            sign = 1 if seat_at(start + k) == seat_at(start + k + 1) else -1
            assert learnt[i, k] == (0 if batch.terminated[i] and k + 1 == batch.steps[i] else sign)


def test_targets_follow_the_player_whom_the_model_imagines(batch):
    real = unroll_targets(batch, UNROLL, 0.5, values_of_steps(batch))
    imagined = for_imagined_players(real, batch, -torch.ones(len(batch.steps), UNROLL + 1, 2))
    for i, k in real.happened.nonzero().tolist():
        start = starts_in(batch)[i][2]
        flip = 1 if (seat_at(start + k) != seat_at(start)) == k % 2 else -1
        assert imagined.values[i, k] == flip * real.values[i, k]
        assert k == UNROLL or imagined.rewards[i, k] == flip * real.rewards[i, k]


@pytest.mark.parametrize(("is_gumbel", "simulations"), [(False, 300), (True, 16)])
@pytest.mark.parametrize(("sign", "best"), [(1, 1), (-1, 0)])
def test_the_search_takes_a_prize_only_if_it_keeps_the_turn(is_gumbel, simulations, sign, best):
    """Action 0 pays 0.3 at once. After action 1, whoever moves next finds 1."""
    rewards, signs = torch.zeros(10**5), torch.ones(10**5)
    rewards[1], rewards[5:7], signs[2] = 0.3, 1, sign
    model = TableModel(2, rewards, torch.full((10**5, 2), 0.5), torch.zeros(10**5), signs)
    search = Search(SearchSettings(simulations=simulations, gamma=0.95, is_gumbel=is_gumbel))
    assert search.run(model, torch.zeros(1, dtype=torch.int64), None, None).actions == [best]


def board_game(actions, *, has_rest=True):
    board = read_observation_space(Box(0, 1, (5, 6, 2), np.int8))
    parts = {"board": board, "score": Space((2,), "float32")}
    observation = Space((), "", "Dict", parts=parts) if has_rest else board
    return EnvSpec(observation=observation, action=Space.discrete(actions), takes_turns=True)


@pytest.mark.parametrize(("actions", "count"), [(6, 6), (30, 30), (31, 30)])
def test_an_action_is_marked_where_its_features_are_read(actions, count):
    env = board_game(actions, has_rest=False)
    places = ActionPlaces(env, env.observation.grid_layout)
    marks = places.planes(torch.arange(actions)).expand(-1, 5, -1, -1)
    assert torch.equal(places.features(marks)[..., 0], torch.eye(actions, count))


@pytest.mark.parametrize(
    ("algo", "actions"), [("dqn", 6), ("rainbow", 31), ("qrdqn", 4), ("muzero", 31), ("muzero", 4)]
)
def test_a_board_network_fits_a_batch_and_sees_the_observations_other_parts(algo, actions):
    torch.manual_seed(0)
    env = board_game(actions)
    settings = {"channels": 4, "hidden": 8, "lr": 0.003, "mean_head": False}
    settings |= {} if algo == "muzero" else {"noisy": False, "advantage_learning": 0}
    agent = find_algorithm(algo, settings, env)
    trainer, batch = agent.make_trainer(env, CPU, torch.float32), random_batch(agent, env, 8)
    for extra in batch.extras.values():
        extra.abs_()
    losses = [trainer.update(batch).metrics["loss"].item() for _ in range(12)]
    assert losses[-1] < losses[0]
    policy, inputs = agent.make_policy(env, 0), example_inputs(env, 2)
    policy.network.load_state_dict(trainer.acting_network.state_dict())
    assert "board CNN" in policy.network.description
    inputs.observations["score"][1] = 5
    assert not torch.allclose(*policy.values(inputs))


def test_a_board_of_bytes_is_scaled_by_its_bounds():
    space = read_observation_space(Box(0, 2, (5, 6), np.uint8))
    env = replace(board_game(6), observation=space)
    policy, inputs = find_algorithm("dqn", {}, env).make_policy(env, 0), example_inputs(env, 5)
    inputs = replace(inputs, observations=torch.randint(3, (5, 5, 6)).byte(), evaluation=True)
    planes = policy.network.encoder[0].planes(inputs.observations)
    assert torch.equal(planes[..., 0], inputs.observations / 2)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("slip", "flags"),
    [
        (0.75, "--algo dqn --steps 12k"),
        (0, "--algo qrdqn --steps 12k"),
        (0, "--algo rainbow --steps 12k"),
        # Stored searches are targets, so the replay must have dropped the untrained ones.
        (0, "--algo muzero --steps 12k --replay-capacity 2k"),
        (0.75, "--algo muzero --steps 24k --set fresh_values=true --set reanalyse=0.1"),
    ],
)
def test_self_play_learns_exact_values_where_a_player_may_move_twice(ringrl, slip, flags):
    run = ringrl(
        f"train --env games:Race --env-kwargs '{{\"slip\": {slip}}}' --serial {flags} "
        "--set gamma=0.9"
    ).exits(patience_s=600)
    policy = load_policy(run.run_dir, policy="final")
    for stones in range(1, Race.STONES + 1):
        exact = Race(slip).values(stones, 0.9)
        np.testing.assert_allclose(policy.values(stones), exact, atol=0.1)
        assert exact[policy(stones)] == max(exact)
