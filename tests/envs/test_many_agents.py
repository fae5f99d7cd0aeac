"""Tests of PettingZoo's parallel environments, whose agents join and leave."""

import importlib
import os
import signal
import sys
from dataclasses import replace

import numpy as np
import pytest

import ringrl as package
from ringrl import RefusedError
from ringrl.actors.evaluation import play_episodes
from ringrl.actors.playing import Player
from ringrl.envs.interfaces import host

from counting import CountingAgents, RandomPolicy, check_batch, count_gaps, length_of, starts_in
from rigs import SMALL_RING, Ring, Writer
from runs import CUT_CHECKER, SUPPORT, TESTS


def test_every_step_of_every_agent_is_stored_once_and_no_other():
    ring, environments = Ring(replace(SMALL_RING, blocks=120)), host(CountingAgents, 2, None, 0, 1)
    Writer(ring, environments=environments).step(200).commit()
    ring.ledger.cut(1)
    check_batch(batch := ring.everything(), cuts=True)
    agents = [own for env in environments._made for own in env.own.values()]
    taken = [sum(length_of(a.identity, n) for n in range(a.episode)) + a.t for a in agents]
    starts = starts_in(batch)
    assert (count_gaps(starts), len(set(starts)), len(starts)) == (0, sum(taken), sum(taken))
    assert 50 < min(taken) < max(taken) < 200


@pytest.mark.parametrize("limit", [None, 3])
def test_an_episode_has_the_teams_return_and_each_agents(limit):
    played, player = [], Player(host(CountingAgents, 2, limit, 0, 1), RandomPolicy(0), 1)
    play_episodes(player, 5, 999, [0, 1], 0, on_episode=played.append)
    assert len(played) == 5
    for episode in played:
        assert [*episode.info] == ["return.a", "return.b", "return.c"]
        assert episode.episode_return == sum(episode.info.values()) > 0
        assert episode.length <= (limit or 60)
    assert any(episode.info["return.c"] for episode in played) == (limit is None)


@pytest.mark.filterwarnings("error")
def test_a_large_team_reports_its_least_and_its_most_return():
    class Crowd(CountingAgents):
        possible_agents = ("a", "b", "c", *map(str, range(20)))

    played, player = [], Player(host(Crowd, 1, None, 0, 1), RandomPolicy(0), 1)
    play_episodes(player, 1, 999, [0], 0, on_episode=played.append)
    ((least, most),) = (episode.info.values() for episode in played)
    assert least == 0 < most < played[0].episode_return


def test_kills_lose_no_step_of_agents_that_leave_or_of_sequences(ringrl):
    flags = f"--env {SUPPORT}/counting.py:CountingAgents --envs-per-actor 2 --time 1h"
    sequences = "--set stride=3 --set burn_in=2 --set lookahead=6 --replay-capacity 1M"
    run = ringrl(f"train {flags} {CUT_CHECKER} {sequences}")
    for victim in ("actor 0", "learner"):
        run.wait_for_updates(run.metrics[-1]["updates"] + 50 if run.metrics else 50)
        os.kill(pid := ringrl.pid_of(victim), signal.SIGKILL)
        ringrl.pid_of(victim, other_than=pid)
    run.wait_for_updates(run.metrics[-1]["updates"] + 200)
    run.process.terminate()
    assert "Traceback" not in run.exits(143).log
    check_batch(batch := run.saved_replay(stride=3, burn_in=2, lookahead=6), cuts=True)
    assert count_gaps(starts_in(batch), stride=3) == 0
    assert batch.steps.clamp(max=3).sum() == run.summary["env_steps"]


@pytest.mark.extended
def test_the_example_runs_on_the_real_package(ringrl):
    run = ringrl.start([sys.executable, TESTS.parent / "examples/many_agents.py", "1500"]).exits()
    assert "of 3 agents" in run.out
    episodes = package.open_run(ringrl.folder / "runs/spread").history("episodes")
    by_agent = sum(np.array(episodes[f"return.agent_{i}"]) for i in range(3))
    np.testing.assert_allclose(by_agent, episodes["return"], rtol=1e-4)
    assert set(episodes["length"]) == {25}


@pytest.mark.parametrize(
    ("module", "factory", "cause"),
    [("simple_spread_v4", "env", "parallel_env"), ("simple_adversary_v3", "parallel_env", "Pad")],
)
def test_what_one_policy_cannot_play_is_refused(module, factory, cause):
    make = getattr(importlib.import_module(f"mpe2.{module}"), factory)
    with pytest.raises(RefusedError, match=cause):
        host(make, 1, None, 0, 1)
