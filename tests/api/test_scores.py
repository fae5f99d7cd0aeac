"""Tests of a run's episode and evaluation scores, including after its environment changes."""

from dataclasses import replace

import msgpack
import numpy as np
import pytest

import ringrl
from ringrl.protocol.episodes import EpisodeCounts, Episodes
from ringrl.protocol.messages import Evaluation, LiveActors
from ringrl.storage.checkpoint_folder import ModelNote
from ringrl.storage.csv_table import TableWriter, read_rows
from ringrl.storage.policy_file import BEST_POLICY, StoredPolicy, save_policy
from ringrl.storage.run_folder import RunFolder
from ringrl.supervisor.changed_environment import set_aside_old_results
from ringrl.supervisor.resume import Past
from ringrl.supervisor.scores import EvaluationScores, TrainingScores

from counting import Checker, Counting
from rigs import COUNTING, make_config

WIDE = make_config(envs_per_actor=400, stop_return=180)


def test_the_mean_that_met_the_goal_stays_and_later_episodes_still_count():
    scores = TrainingScores(make_config(stop_return=1), EpisodeCounts())
    records = [msgpack.packb((0, value, 3, {}, 0)) for value in [1.0] * 20 + [0.0] * 5]
    assert len(list(scores.add(Episodes(1, 0, records[:19])))) == 19
    assert not scores.has_reached_goal
    assert len(list(scores.add(Episodes(1, 0, records[19:])))) == 6
    summary = scores.summary()
    assert (scores.has_reached_goal, summary["mean_return"], summary["episodes"]) == (True, 1, 25)


def test_skipped_cut_and_abandoned_evaluations_are_counted(tmp_path):
    config = make_config(eval_every=100, eval_episodes=4)
    scores = EvaluationScores(config, 0, tmp_path / BEST_POLICY)
    assert not scores.begin(350, updates=0)
    # Evaluations due before the first update do not count as skipped.
    assert scores.begin(360, updates=1)
    scores.add(Evaluation(360, {"return": 1.0}))
    assert (scores.begin(399, 2), list(scores.caveats(399))) == (False, [])
    assert scores.begin(600, 3)
    scores.add(Evaluation(600, {"return": 0.0}, cut_episodes=3))
    assert scores.begin(700, 4)
    abandoned, skipped, cut = scores.caveats(850)
    assert "abandoned" in abandoned
    assert "2 evaluations were played, and 3 were skipped" in skipped
    assert cut.startswith("3 of 8 evaluation episodes were cut")


def test_the_best_score_is_that_of_the_stored_policy(tmp_path):
    path, config = tmp_path / BEST_POLICY, make_config(eval_every=100)
    save_policy(path, StoredPolicy({}, COUNTING, 360, mean_return=5.0))
    scores = EvaluationScores(config, 0, path)
    scores.add(Evaluation(400, {"return": 9.0}, warning="The disk is full."))
    assert (scores.best_return, scores.best_steps) == (5, 360)
    save_policy(path, StoredPolicy({}, COUNTING, 500, mean_return=7.0))
    scores.add(Evaluation(500, {"return": 7.0}))
    assert (scores.best_return, scores.best_steps) == (7, 500)


def test_an_info_key_with_a_reserved_name_gets_its_own_column(tmp_path):
    info = {"length": 4, "info.length": 5, "return": 6, "info.number": 7, "number": 8}
    scores = TrainingScores(make_config(), EpisodeCounts())
    table = TableWriter(tmp_path / "episodes.csv", pytest.fail)
    table.extend(0.5, scores.add(Episodes(1, 0, [msgpack.packb((9, 2.0, 3, info, 0))])))
    table.flush()
    (row,) = read_rows(table.path, pytest.fail)
    assert (row["number"], row["return"], row["length"], row["info.length"]) == (1, 2, 3, 4)
    assert sorted(value for name, value in row.items() if "info." in name) == [4, 5, 6, 7, 8]


OLD_DATA = {"data": "<python env_kwargs.data>:DataFrame#00000"}
NEW_DATA = {"data": "<python env_kwargs.data>:DataFrame#00001"}
HELD_OUT = {"eval_env_kwargs": {"data": "held out"}}


@pytest.mark.parametrize(
    ("old", "new", "keeps_mean", "keeps_best"),
    [
        ({}, {"steps": 7, "actors": 2, "set": {"lr": 0.1}, "eval_every": 3}, True, True),
        ({}, {"env": "Acrobot-v1"}, False, False),
        ({}, {"wrapper": ["a:B"]}, False, False),
        ({}, {"max_episode_steps": 5}, False, False),
        ({}, {"script_state": {"a.b": "1"}}, False, False),
        ({}, {"eval_env": "Acrobot-v1"}, True, False),
        ({}, {"eval_max_steps": 5}, True, False),
        ({"set": {"atari.sticky": 0.25}}, {"set": {"atari.sticky": 0}}, False, False),
        ({"env_kwargs": OLD_DATA}, {}, True, True),
        ({"env_kwargs": OLD_DATA}, {"env_kwargs": NEW_DATA}, False, False),
        ({"env_kwargs": OLD_DATA} | HELD_OUT, {"env_kwargs": NEW_DATA}, False, True),
        ({"env_kwargs": {"data": OLD_DATA["data"][:-6]}}, {"env_kwargs": NEW_DATA}, True, True),
    ],
)
def test_results_of_another_environment_are_set_aside(tmp_path, old, new, keeps_mean, keeps_best):
    folder, config = RunFolder(tmp_path), make_config(**old)
    folder.begin(config, [])
    (tmp_path / "best_policy.safetensors").write_text("newer")
    (tmp_path / "best_policy-old-1.safetensors").write_text("older")
    note = ModelNote(env_steps=9, updates=1, episodes=1, recent_returns=[2.0], fixed={}, state={})
    past = Past(note)
    past, told = set_aside_old_results(folder, past, replace(config, resume=True, **new))
    assert bool(past.checkpoint.recent_returns) == keeps_mean
    assert (told is None) == (keeps_mean and keeps_best)
    name = "best_policy" if keeps_best else "best_policy-old-2"
    found = {path.stem: path.read_text() for path in tmp_path.glob("best_policy*")}
    assert found == {name: "newer", "best_policy-old-1": "older"}


def test_a_short_run_ends_with_an_evaluation_of_its_present_environment(nothing_left, capsys):
    flags = {"env": Counting, "algo": Checker, "actors": 1, "run_dir": "run", "quiet": True}
    flags["set"] = {"cuts": True}
    run = ringrl.train(**flags, steps=200, eval_every=1000, eval_episodes=2)
    assert run.history("evaluations")["env_steps"] == [run.summary["env_steps"]]
    assert capsys.readouterr().out == ""
    again = ringrl.train(**flags, resume=True, steps=400, eval_max_steps=1)
    assert again.summary["best_eval_return"] < 2 < run.summary["best_eval_return"]
    told = capsys.readouterr().out
    assert "chosen on another environment (--eval-max-steps)" in told
    assert "of 2 evaluation episodes were cut" in told


def test_a_wide_runs_return_is_not_that_of_the_episodes_that_end_first():
    """An episode pays its length, which is 5 or 200 with equal probability."""
    rng, scores = np.random.default_rng(0), TrainingScores(WIDE, EpisodeCounts())
    lengths, shown = rng.choice([5, 200], 400), []
    ends = lengths.copy()
    for step in range(5, 3000, 5):
        ended = np.flatnonzero(ends == step).tolist()
        records = [msgpack.packb((step, *[lengths.item(i)] * 2, {}, i)) for i in ended]
        list(scores.add(Episodes(1, 0, records)))
        lengths[ended] = rng.choice([5, 200], len(ended))
        ends[ended] += lengths[ended]
        shown.append((summary := scores.summary())["mean_return"])
        assert summary["mean_length"] == shown[-1]
    assert set(shown[:39]) == {None}
    assert np.mean(shown[39:]) == pytest.approx(102.5, rel=0.03)
    assert not scores.has_reached_goal


def test_a_dead_actors_episodes_are_shown_only_until_another_has_ended_its_own():
    scores = TrainingScores(WIDE, EpisodeCounts())

    def shown_after(epoch, value, envs):
        list(scores.add(Episodes(epoch, 0, [msgpack.packb((0, value, 1, {}, i)) for i in envs])))
        return scores.summary()["mean_return"]

    assert shown_after(1, 10.0, range(400)) == 10
    assert shown_after(2, 30.0, range(400)) == 20
    scores.recent.follow(LiveActors([3], 4))
    assert shown_after(3, 190.0, range(399)) == 20
    assert not scores.has_reached_goal
    assert shown_after(3, 190.0, [399]) == 190
    assert scores.has_reached_goal
