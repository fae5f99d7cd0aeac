"""Reports of one run and of several, from stored runs with known episodes."""

import json
import math
import re

import numpy as np
import pytest

from ringrl import RefusedError
from ringrl.reporting.grouping import group_runs
from ringrl.reporting.html.charts import Series, chart
from ringrl.reporting.html.comparison import over_seeds
from ringrl.reporting.report import Report, report_html, write_report
from ringrl.reporting.run_data import STEPS, RunData, moving_mean

from pages import Page
from reported_runs import HOSTILE, STORED, stored_run


def test_one_run_shows_every_episode_and_evaluation_and_its_text_stays_text(tmp_path):
    path = stored_run(tmp_path / HOSTILE, [*range(130), math.nan, math.inf], **{HOSTILE: 1})
    with (path / "episodes.csv").open("a") as file:
        file.write("damage\n")
    page = Page(write_report([path], None, (said := []).append).read_text())
    for title in ("Return", "Return by time"):
        assert page.paths(title, "dots")[0].count("M") == 130
        assert page.paths(title, "markers")[0].count("M") == 13
    assert HOSTILE in page.charts
    assert not {"script", "link", "img"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes
    assert said == [f"Skipped 1 damaged line of {path / 'episodes.csv'}."]
    assert said[0] in page.text
    assert not {"html", "body"} & set(Page(report_html([path])).tags)


def test_seeds_make_one_band_and_the_settings_that_differ_are_listed(tmp_path):
    for seed in (0, 2, 10):
        changes = [("seed = 0", f"seed = {seed}"), ("threads = 1", f"threads = {seed + 1}")]
        stored_run(tmp_path / f"slow/seed-{seed}", [seed] * 30, *changes)
    changes = [("lr = 0.001", "lr = 0.01"), ("n_step = 5", "n_step = 1")]
    fast = stored_run(
        tmp_path / "fast", [50] * 30, *changes, ("record", "accelerate = true\nrecord")
    )
    out = write_report([tmp_path / "slow", fast, fast], tmp_path / "all.html", pytest.fail)
    page = Page(out.read_text())
    for title in ("Training return", "Greedy return", "Training return by time"):
        assert (len(page.paths(title, "band")), len(page.paths(title, "line"))) == (1, 2)
    assert "4 runs of dqn on CartPole-v1" in page.text
    beginnings = [row[:3] for row in page.rows]
    assert ["dqn, lr=0.001", "3", "4 ± 5.3"] in beginnings
    assert ["lr", "n_step"] in [row[-2:] for row in page.rows]
    assert ["dqn, lr=0.01", "0.01", "1"] in beginnings
    assert "accelerate" not in page.text  # the older runs had that too
    seeds = [(row[0], row[-1]) for row in page.rows if row[0].startswith("slow/")]
    assert seeds == [("slow/seed-0", "1"), ("slow/seed-2", "3"), ("slow/seed-10", "11")]


def test_reports_name_what_may_be_secret_and_show_only_what_is_asked_for(tmp_path):
    """The runs are of the first format, whose script_state holds the values themselves."""
    for name, (key, size, scale) in {
        "a": ("key-one", 1111, 3333),
        "b": ("key-one", 1111, 3333),
        "c": ("key-one", 2222, 3333),
        "d": ("key-one", 1111, 4444),
    }.items():
        kwargs = json.dumps(json.dumps({"key": key, "size": size}))
        state = {
            "lab.TOKEN": "'token-two'",
            "lab.SCALE": str(scale),
            "the id X": '{"k": "id-three"}',
        }
        path = stored_run(
            tmp_path / name,
            [7],
            ('env = "CartPole-v1"', 'env = "<python env>:make#0badf00d"'),
            (
                'env_kwargs = "{}"',
                f"env_kwargs = {kwargs}\nscript_state = {json.dumps(json.dumps(state))}",
            ),
        )
        summary = json.loads((path / "summary.json").read_text())
        (path / "summary.json").write_text(json.dumps(summary | {"error": f"Refused {key}"}))
    one, several = (Page(report_html([path])) for path in (tmp_path / "a", tmp_path))
    for page in (one, several):
        assert not re.search(r"key-one|token-two|id-three|([1-4])\1{3}|#[0-9a-f]{5}\b", page.text)
    assert "lab.TOKEN" in one.text
    assert "Refused <env_kwargs.key>" in one.text
    scores = Report([tmp_path], pytest.fail).to_json()
    assert [(each["task"], each["agent"], each["runs"]) for each in scores["tasks"]] == [
        ("make, env_kwargs.size=hidden 1", "dqn, script_state.lab.SCALE=hidden 1", 2),
        ("make, env_kwargs.size=hidden 2", "dqn, script_state.lab.SCALE=hidden 1", 1),
        ("make, env_kwargs.size=hidden 1", "dqn, script_state.lab.SCALE=hidden 2", 1),
    ]
    shown = write_report([tmp_path], None, pytest.fail, ["size"]).read_text()
    assert ("env_kwargs.size=2222" in shown, "key-one" in shown) == (True, False)


def test_the_band_is_the_seeds_range_and_ends_with_the_shortest():
    curves = [([0, 10], [0, 10]), ([0, 5, 20], [0, 15, 60]), ([], [])]
    mean, rest = over_seeds("", [tuple(np.array(curve, float)) for curve in curves], 0)
    assert (mean.x[0], mean.x[-1]) == (0, 10)
    np.testing.assert_allclose([mean.y, *mean.band], [2 * mean.x, mean.x, 3 * mean.x])
    assert (rest.x.tolist(), rest.y.tolist()) == ([10, 20], [30, 60])


def test_the_moving_mean_is_that_of_a_plain_loop():
    values = np.random.default_rng(0).normal(size=50)
    plain = [values[max(end - 7, 0) : end].mean() for end in range(1, 51)]
    np.testing.assert_allclose(moving_mean(values, 7), plain)


def test_runs_of_the_first_format_are_drawn_from_their_metrics():
    runs = [RunData(path, pytest.fail) for path in sorted(STORED.iterdir())]
    labels = [(group.task, group.agent) for group in group_runs(runs)]
    assert len(set(labels)) == len(runs)
    run = RunData(STORED / "dqn-vectors", pytest.fail)
    assert np.array(run.training(STEPS, "return")).tolist() == [[160], [20.5]]
    assert len(Page(report_html([STORED])).paths("Greedy return", "line")) == len(runs)


@pytest.mark.parametrize("values", [[0, 0], [-5], [1e-320, 0], [1e308, -1e299], [1e9, 1e9 + 1e-6]])
def test_a_chart_of_extreme_values_stays_within_its_frame(values):
    y = np.array(values, float)
    page = Page(chart("", [Series("", np.zeros_like(y), y)], "steps"))
    heights = [float(place.split()[1]) for place in page.paths("", "line")[0][1:-2].split("L")]
    assert heights
    assert all(10 <= height <= 220 for height in heights)


def test_what_cannot_be_reported_is_named(tmp_path):
    good, bad = (stored_run(tmp_path / name, [1]) for name in ("good", "bad"))
    (bad / "summary.json").write_text("{")
    write_report([tmp_path], None, (said := []).append)
    assert f"Left out {bad}" in said[0]
    for paths, out, words in [
        ([good, bad], None, "bad"),
        ([good, tmp_path / "none"], None, "none holds no run"),
        ([good], good / "config.toml", "not a page"),
        ([good], tmp_path / "none/r.html", "Cannot write .*none/r.html"),
    ]:
        with pytest.raises(RefusedError, match=words):
            write_report(paths, out, print)
