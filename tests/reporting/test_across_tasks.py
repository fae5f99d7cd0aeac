"""Reports over several tasks: the grouping, the aggregates and `--json`."""

import itertools
import shutil

import numpy as np
import pytest

from ringrl import RefusedError
from ringrl.reporting.aggregates import estimate, interquartile_mean, weighted_mean
from ringrl.reporting.report import Report

from pages import Page
from reported_runs import HOSTILE, STORED, stored_run
from runs import strict_loads


def plain_iqm(scores):
    cut = len(scores) // 4
    return np.mean(sorted(scores)[cut : len(scores) - cut])


def make_runs(folder, task, scores, lr=0.001, algo="dqn"):
    for seed, score in enumerate(scores):
        changes = [('env = "CartPole-v1"', f'env = "{task}"'), ("seed = 0", f"seed = {seed}")]
        changes += [("lr = 0.001", f"lr = {lr}"), ('algo = "dqn"', f'algo = "{algo}"')]
        # The best evaluation is the first, and the final one is the last.
        stored_run(folder / f"{task}-{algo}-{lr}/{seed}", [9999] * 10 + [score], *changes)


@pytest.mark.parametrize(("tasks", "seeds"), [(1, 1), (2, 1), (2, 3), (6, 3), (5, 4), (7, 5)])
def test_the_iqm_is_the_mean_of_the_middle_half(tasks, seeds):
    scores = np.random.default_rng(tasks).normal(size=(tasks, seeds))
    found = estimate(interquartile_mean, scores.tolist())
    assert found.value == pytest.approx(plain_iqm(scores.ravel()))
    assert (found.interval is None) == (seeds == 1)


def test_the_interval_is_that_of_every_resampling_within_tasks():
    tasks = [[1.0, 5.0, 6.0], [100.0, 130.0, 190.0]]
    each = [list(itertools.product(runs, repeat=3)) for runs in tasks]
    exact = sorted(plain_iqm(a + b) for a, b in itertools.product(*each))
    low, high = np.round(estimate(interquartile_mean, tasks).interval, 9)
    assert np.percentile(exact, 1.5) <= low <= np.percentile(exact, 3.5)
    assert np.percentile(exact, 96.5) <= high <= np.percentile(exact, 98.5)


def test_more_seeds_give_a_task_no_more_weight():
    for statistic in (interquartile_mean, weighted_mean):
        assert estimate(statistic, [[0] * 7, [10]]).value == pytest.approx(5)


def test_a_game_is_named_by_its_module(tmp_path):
    make_runs(tmp_path, "pettingzoo.classic.tictactoe_v3:env", [1])
    make_runs(tmp_path, "games.py:Nim", [1])
    tasks = Report([tmp_path], pytest.fail).to_json()["tasks"]
    assert {each["task"] for each in tasks} == {"tictactoe_v3", "Nim"}


def test_an_agent_is_followed_across_tasks_whose_defaults_differ(tmp_path):
    make_runs(tmp_path, "A", [1, 2, 3], lr=0.001)
    make_runs(tmp_path, HOSTILE, [100, 200, 300], lr=0.003)
    make_runs(tmp_path, "A", [4, 5, 9], lr=0.5)
    make_runs(tmp_path, HOSTILE, [400, 500, 900], lr=0.5)
    report = Report([tmp_path], pytest.fail)
    found = report.to_json()
    usual, quick = found["aggregates"]
    assert (usual["agent"], quick["agent"]) == ("dqn, lr=0.003 or 0.001", "dqn, lr=0.5")
    assert [usual["iqm"], quick["mean"]] == pytest.approx([305 / 4, 303])
    assert [usual["normalized_iqm"], quick["normalized_iqm"]] == pytest.approx([1 / 8, 19 / 32])
    assert usual["iqm_interval"][0] < usual["iqm"] < usual["iqm_interval"][1]
    assert (found["score"], found["notes"]) == ("final_greedy_return", [])
    last = found["runs"][-1]
    assert (last["task"], last["seed"], last["final_greedy_return"]) == ("A", 2, 9)

    page = Page(report.body())
    for task in ("A", HOSTILE):  # Each has a panel of greedy returns, and one of training returns.
        assert len(page.paths(task, "band")) == 4
    assert len(page.paths("Normalised IQM", "interval")) == 2
    assert ["A", "2 (1 to 3)", "5 (4 to 9)"] in [row[:3] for row in page.rows]
    assert "img" not in page.tags

    ranges = {"A": (0, 10), HOSTILE: (0, 1000)}
    scaled = Report([tmp_path], pytest.fail, ranges=ranges).to_json()["aggregates"][0]
    assert scaled["normalized_iqm"] == pytest.approx(0.2)
    for ranges, words in [({"A": (0, 1)}, "every task"), ({"B": (0, 1)}, "Unknown task")]:
        with pytest.raises(RefusedError, match=words):
            Report([tmp_path], pytest.fail, ranges=ranges)


def test_missing_scores_and_missing_tasks_are_named(tmp_path):
    make_runs(tmp_path, "A", [1, 2, 3])
    make_runs(tmp_path, "B", [1, 2, 3])
    make_runs(tmp_path, "A", [4, 5, 6], lr=0.5)
    (tmp_path / "B-dqn-0.001/0/evaluations.csv").unlink()
    found = Report([tmp_path], pytest.fail).to_json()
    assert [(each["runs"], each["tasks"]) for each in found["aggregates"]] == [
        (5, ["A", "B"]),
        (3, ["A"]),
    ]
    assert found["aggregates"][0]["normalized_iqm"] is None
    assert "left out of the scores: 1" in found["notes"][0]
    assert "different tasks" in found["notes"][1]

    for path in tmp_path.glob("*/*/evaluations.csv"):
        path.unlink()
    found = Report([tmp_path], pytest.fail).to_json()
    assert (found["score"], found["aggregates"][0]["iqm"]) == ("last_training_return", 20.5)


def test_an_agent_is_shown_with_only_the_settings_that_it_has(tmp_path):
    for name, (algo, setting) in enumerate(
        [("dqn", "gap = 1"), ("dqn", "gap = 2"), ("mine.py:Mine", "other = 1")]
    ):
        changes = [('algo = "dqn"', f'algo = "{algo}"'), ("[set]", f"[set]\n{setting}")]
        stored_run(tmp_path / str(name), [1], *changes)
    body = Report([tmp_path], pytest.fail).body()
    assert ["dqn, gap=2", "dqn", "2"] in Page(body).rows
    assert "<td>mine.py:Mine</td><td></td></tr>" in body


def test_the_command_prints_json_and_can_play_the_final_policies(ringrl):
    shutil.copytree(STORED / "dqn-vectors", ringrl.folder / "runs/a")
    stored_run(ringrl.folder / "runs/no-policy", [1])
    command = ringrl("report runs --json --episodes 2 --score-range CartPole-v1=0:500").exits()
    found = strict_loads(command.out)
    played = strict_loads(ringrl("eval runs/a --policy final --episodes 2 --json").exits().out)
    assert [run["final_greedy_return"] for run in found["runs"]] == [played["mean_return"], None]
    assert found["aggregates"][0]["normalized_iqm"] == played["mean_return"] / 500
    assert "Could not play" in command.error
    assert not list(ringrl.folder.rglob("*.html"))
    assert "LOW under HIGH" in ringrl("report runs --score-range A=2:1").exits(2).error
