"""Tests of evaluation against opponents: seats, results, the best policy, and a person's games."""

import shutil
import sys

import numpy as np
import pytest
import torch
from pettingzoo.classic.tictactoe import tictactoe

import ringrl as package
from ringrl.actors.evaluation import play_episodes
from ringrl.actors.matches import Match, is_clear_loss
from ringrl.actors.opponents import FunctionOpponent, PolicyOpponent, RandomOpponent
from ringrl.cli.human import draw
from ringrl.core.errors import RefusedError
from ringrl.core.specs import STATE
from ringrl.envs.interfaces import host
from ringrl.storage.history import read_history
from ringrl.storage.policy_file import BEST_POLICY, read_policy

from counting import Counting
from games import Bids, BidsTogether, bid_two
from runs import TESTS, strict_loads


class Always:
    def __init__(self, action):
        self.action, self.network = action, torch.nn.Identity()

    def act(self, inputs):
        return np.full(len(inputs.streams), self.action)


class FirstAllowed(Always):
    def act(self, inputs):
        return inputs.action_masks.int().argmax(1)


def play(make, policy, opponent, games, envs=3):
    played, match = [], Match(host(make, envs, None, 0, 1), policy, 1, opponent)
    play_episodes(match, games, 100, [7], 0, on_episode=played.append)
    return played


@pytest.mark.parametrize("make", [Bids, BidsTogether])
@pytest.mark.parametrize(("bid", "result"), [(3, "wins"), (2, "draws"), (0, "losses")])
def test_a_match_gives_the_policys_own_result_from_both_seats(make, bid, result):
    played = play(make, Always(bid), FunctionOpponent(bid_two, "bid_two"), 10)
    assert {(game.episode_return, game.info[result]) for game in played} == {(np.sign(bid - 2), 1)}
    assert sum("return_as_first" in game.info for game in played) == 5


def test_random_openings_vary_the_games_and_a_policy_ties_with_itself():
    played = play(tictactoe.env, FirstAllowed(0), PolicyOpponent(FirstAllowed(0)), 40)
    assert sum(game.episode_return for game in played) == 0
    assert len({(game.length, game.episode_return) for game in played}) > 4


def test_only_a_loss_beyond_the_noise_of_the_pairs_is_clear():
    assert is_clear_loss([0] * 49 + [-1])
    assert is_clear_loss([2] * 15 + [-2] * 25)
    assert not is_clear_loss([2] * 19 + [-2] * 21)
    assert not is_clear_loss([0] * 50)


def test_each_side_keeps_its_own_recurrent_state():
    class Remembering(Always):
        def __init__(self, size):
            super().__init__(size)
            self.recurrent_state_size, self.seen = size, []

        def act(self, inputs):
            self.seen.append(inputs.state[0].tolist())
            return super().act(inputs), {STATE: inputs.state + self.action}

    one, two = Remembering(1), Remembering(2)
    play(Bids, one, PolicyOpponent(two), 1, envs=1)
    assert (one.seen, two.seen) == ([[0], [1]], [[0, 0], [2, 2]])


@pytest.mark.parametrize(
    ("action", "words"),
    [(0, "which its mask .* forbids"), (9, "actions are"), ("a", "actions are")],
)
def test_an_opponents_impossible_action_is_refused(action, words):
    with pytest.raises(RefusedError, match=f"The opponent mine gave the action .*{words}"):
        play(tictactoe.env, FirstAllowed(0), FunctionOpponent(lambda *_: action, "mine"), 1)


def test_an_opponent_needs_two_seats():
    with pytest.raises(RefusedError, match="two agents, but this one has 1"):
        play(Counting, Always(0), RandomOpponent(), 1)


def test_a_board_is_drawn_with_its_moves():
    board = np.zeros((2, 3, 2), np.int8)
    board[1, 0, 0] = board[1, 2, 1] = 1
    seen = {"observation": board, "action_mask": np.ones(3)}
    assert draw(seen, [0, 1, 2]) == ". . .\nX . O\n0 1 2\nYou are X."
    assert draw(seen, list(range(6))) == "0 1 2\nX 4 O\nYou are X."


def test_the_best_policy_is_the_last_that_did_not_lose_to_the_best(ringrl):
    """Every policy but the first beats the opponent, and those after the fourth get worse."""
    line = "train --env games:Bids --algo games:Bidder --serial --eval-every 200"
    run = ringrl(f"{line} --steps 1000 --eval-opponent games:bid_zero").exits()
    assert "against games:bid_zero: won 100, drew 0 and lost 0 of 100" in run.out
    ringrl("train --resume --steps 1200").exits()  # A new evaluator reads the best from its file.
    history = read_history(run.run_dir, "evaluations")
    assert list(history["wins"]) == [0, 1, 1, 1, 1, 1]
    assert np.sign(history["return_against_best"][1:]).tolist() == [1, 1, 1, -1, -1]
    assert read_policy(run.run_dir / BEST_POLICY).weights["bid"] == 3

    policy = package.load_policy(run.run_dir)
    assert policy(0) == 3
    result = package.evaluate(policy, episodes=6, opponent=lambda observation, mask: 3)
    assert (result["wins"], result["draws"], result["losses"]) == (0, 6, 0)
    final = package.load_policy(run.run_dir, policy="final")
    assert package.evaluate(final, episodes=60, opponent=run.run_dir)["mean_return"] < 0
    assert package.evaluate(policy, episodes=60, opponent=final)["mean_return"] > 0
    shutil.copy(run.run_dir / BEST_POLICY, file := ringrl.folder / "alone.safetensors")
    alone = ringrl(f"eval {file} --env games:Bids --algo games:Bidder --json").exits()
    assert strict_loads(alone.out)["opponent"] == "random"

    (typed := ringrl.folder / "typed").write_text("7\n\n3\n1\n")
    with typed.open() as keys:
        human = ringrl("eval run --opponent human --episodes 3", stdin=keys, cold=True).exits()
    assert "'7' is not one of those" in human.error
    assert human.error.index("A draw.") < human.error.index("You lose.")
    assert "won 1, drew 1 and lost 0 of 2" in human.out  # The input ended in the third game.


def test_a_zero_sum_parallel_environment_is_scored_against_an_opponent(ringrl):
    run = ringrl("train --env games:BidsTogether --algo games:Bidder --serial --steps 800").exits()
    assert run.summary["mean_return"] == 0
    assert read_history(run.run_dir, "evaluations")["losses"][-1] == 0
    assert run.summary["best_eval_return"] > 0.4


def test_a_wrong_opponent_is_refused_before_the_run_starts(ringrl):
    run = ringrl("train --env games:Bids --algo games:Bidder --eval-opponent randm").exits(2)
    assert "An opponent is 'random', a run's folder" in run.error
    assert not run.run_dir.exists()


@pytest.mark.extended
def test_the_example_learns_tic_tac_toe(ringrl):
    run = ringrl.start([sys.executable, TESTS.parent / "examples/two_players.py"])
    assert "lost 0" in run.exits(patience_s=600).out
