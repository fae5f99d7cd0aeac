"""Tests of turn-based games: the rows that they give, and the ones that self-play refuses."""

import os
import re
import signal
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import MultiDiscrete
from pettingzoo.classic.connect_four import connect_four
from pettingzoo.classic.rps import rps
from pettingzoo.classic.tictactoe import tictactoe

from ringrl.agents.registry import find_algorithm
from ringrl.core.errors import RefusedError
from ringrl.envs.game_trial import is_zero_sum, require_open_game
from ringrl.envs.interfaces import host
from ringrl.supervisor.plan.games import require_fit_for_turns

from counting import count_gaps, starts_in
from games import (
    COUNTING_GAME,
    Bids,
    BidsTogether,
    CountingGame,
    Game,
    GameChecker,
    Race,
    check_game_batch,
    seat_at,
)
from rigs import Ring, Writer


def hosted(make, count=1, limit=None, stack=1):
    return host(make, count, limit, 0, stack)


def test_each_move_is_one_row_with_the_movers_reward_and_the_next_seat():
    ring = Ring(env=COUNTING_GAME, history=1)
    Writer(ring, environments=hosted(CountingGame, 2)).step(70).commit()
    ring.ledger.cut(1)
    batch = ring.everything()
    check_game_batch(batch, cuts=True)
    assert len(set(starts_in(batch))) == len(batch.steps) == 140


def test_pettingzoos_game_shows_the_movers_board_and_mask_and_reports_the_first_seat():
    game, twin = hosted(tictactoe.env), tictactoe.env()
    game.reset_all([0]), twin.reset()
    for n, move in enumerate([0, 3, 1, 4, 8, 5]):
        seen = twin.last()[0]
        assert game.seats.tolist() == [n % 2]
        np.testing.assert_equal(game.observations[0]["observation"], seen["observation"])
        np.testing.assert_equal(game.action_masks[0], seen["action_mask"])
        assert game.step(np.array([move])).tolist() == [n == 5]
        twin.step(move)
    assert (game.rewards[0], game.terminated[0], game.episode_returns[0]) == (1, True, -1)
    assert game.infos[0] == {"return.player_1": -1, "return.player_2": 1}


def test_a_time_limit_counts_moves_and_truncates():
    game = hosted(Race, limit=2)
    game.reset_all([0])
    assert [game.step(np.ones(1, int))[0] for _ in range(2)] == [False, True]
    assert (game.terminated[0], game.truncated[0], game.observations[0]) == (False, True, 2)


class Cards(Bids):
    """The first player's bid stays hidden from the second."""

    def observe(self, name):
        return super().observe(name) if name == "first" else 0


class Stale(Race):
    """A player's observation is updated only at that player's turn."""

    def begin(self, seed):
        super().begin(seed)
        self.seen = dict.fromkeys(self.possible_agents, self.stones)

    def observe(self, name):
        if name == self.agent_selection:
            self.seen[name] = self.stones
        return self.seen[name]


class Lanes(Game):
    """Each player runs in a lane, and both see the lanes in the same order."""

    observations = MultiDiscrete([6, 6])

    def begin(self, seed):
        self.places = [0, 0]

    def observe(self, name):
        return self.places

    def move(self, action):
        self.places[self.seat] += 1 + action
        is_over = self.places[self.seat] > 3
        return is_over * (1 - 2 * self.seat), self.seat ^ action, is_over, False


class OwnLane(Lanes):
    def observe(self, name):
        return self.places if name == "first" else self.places[::-1]


class Dice(Race):
    def move(self, action):
        return super().move(self.rng.integers(2))


class WinnerOnly(Bids):
    def step(self, action):
        super().step(action)
        self.rewards = {name: max(reward, 0) for name, reward in self.rewards.items()}


class Three(Game):
    possible_agents = ("a", "b", "c")


@pytest.mark.parametrize(
    "make", [Race, Stale, OwnLane, Dice, Bids, tictactoe.env, connect_four.env]
)
def test_an_open_game_passes_its_trial(make):
    game = hosted(make)
    require_open_game(game)
    assert game.spec.takes_turns


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (Cards, "both players see the whole position.*Gymnasium"),
        (rps.env, "both players see the whole position.*parallel_env"),
        (WinnerOnly, "needs a zero-sum game, but one move paid first . and second ."),
        (Lanes, "from its own side, or add its seat"),
        (Three, "two players, but .* has 3"),
    ],
)
def test_a_game_that_negamax_would_get_wrong_is_refused(make, words):
    with pytest.raises(RefusedError, match=words):
        require_open_game(hosted(make))


def test_a_frame_stack_is_refused():
    with pytest.raises(RefusedError, match="--frame-stack cannot go"):
        hosted(Race, stack=2)


@pytest.mark.parametrize(
    ("algo", "change", "words"),
    [
        ("sac", {}, "--algo sac cannot train"),
        ("ppo", {}, "--algo ppo cannot train"),
        ("dqn", {"set": {"recurrent": "gru"}}, "--set recurrent cannot go"),
        ("dqn", {"set": {"her": "future"}}, "--set her cannot go"),
        ("dqn", {"prefill": "a.npz"}, "--prefill cannot go"),
        ("dqn", {"dataset": "a.npz"}, "--dataset cannot go"),
        ("dqn", {"robot": True}, "--real-time cannot go"),
        ("muzero", {"repeat": 2}, "--action-repeat cannot go"),
    ],
)
def test_what_cannot_go_with_turns_is_refused_by_name(algo, change, words):
    plain = {"set": {}, "repeat": 1, "robot": None} | dict.fromkeys(
        ["prefill", "demonstrations", "dataset"]
    )
    job = SimpleNamespace(**plain | change)
    env = replace(COUNTING_GAME, action_repeat=job.repeat)
    with pytest.raises(RefusedError, match=words):
        require_fit_for_turns(job, algo, find_algorithm(algo, job.set, env), env)


def test_a_parallel_environment_is_zero_sum_only_if_its_rewards_cancel():
    assert is_zero_sum(hosted(BidsTogether))
    assert not is_zero_sum(hosted(lambda: BidsTogether(shared=True)))


def test_rows_stay_exact_through_kills_a_remote_actor_and_a_resume(ringrl):
    run = ringrl(
        "train --env games:CountingGame --algo games:GameChecker --set cuts=true --actors 1 "
        "--listen 127.0.0.1:0 --remote-actors 1 --envs-per-actor 2 --replay-capacity 100k "
        "--time 1h --set update_s=0.01 --eval-every 500 --eval-episodes 4"
    )
    address = run.wait_until(lambda: re.search(r"--connect (\S+)", run.out))[1]
    for name in ("actor 0", "learner"):
        run.wait_for_updates((run.metrics[-1]["updates"] if run.metrics else 0) + 20)
        os.kill(pid := ringrl.pid_of(name), signal.SIGKILL)
        ringrl.pid_of(name, other_than=pid)
    ringrl(f"actor --connect {address} --key {run.run_dir / 'actor.key'}")
    run.wait_until(lambda: run.metrics[-1]["remote_hosts"] and run.metrics[-1]["eval_steps"])
    run.wait_until(lambda: any(a["steps"] > 100 for a in ringrl.status()["remote_actors"]))
    run.process.terminate()
    run.process.wait()
    steps = run.summary["env_steps"] + 300
    resumed = ringrl(f"train --resume --steps {steps}").exits()
    assert (resumed.summary["actor_restarts"], resumed.summary["learner_restarts"]) == (1, 1)
    assert "Traceback" not in resumed.log  # The learner raises if it samples a wrong row.
    batch = resumed.saved_replay(env=COUNTING_GAME, replay=GameChecker().replay_spec(COUNTING_GAME))
    check_game_batch(batch, cuts=True)
    starts = starts_in(batch)
    assert len(set(starts)) == len(starts) == resumed.summary["replay"]["transitions"]
    assert count_gaps(starts) == 0

    ringrl("export run --out rows.npz").exits()
    rows = np.load(ringrl.folder / "rows.npz")
    np.testing.assert_equal(rows["seats"], seat_at(rows["observations"][:, 2]))
    np.testing.assert_equal(rows["next_seats"], seat_at(rows["next_observations"][:, 2]))
