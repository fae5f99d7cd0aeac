"""The arithmetic and tables of the benchmark and the learning targets. No test judges a timing."""

import io
import itertools
import json
import pkgutil
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest

from ringrl.agents.registry import find_algorithm
from ringrl.bench import parts
from ringrl.bench.cases import PONG_DQN
from ringrl.bench.parts import PARTS, environments, planning
from ringrl.bench.parts.own_env import fewest_that_suffice
from ringrl.bench.parts.replay import UNIFORM
from ringrl.bench.recording import random_play
from ringrl.bench.report import format_report
from ringrl.bench.results import Bench, Cell
from ringrl.bench.rings import RecordedRing
from ringrl.reporting.console import Console
from tools.learning.__main__ import format_table, score_json
from tools.learning.curves import Curve
from tools.learning.race import Finish, Race, format_races
from tools.learning.targets import TARGETS

from rigs import FRAMES, read_everything
from runs import strict_loads


def test_turns_are_interleaved_and_the_table_says_when_a_peer_wins():
    bench, rates = Bench(1, 3, Console(io.StringIO())), iter([10, 5, 20, 30, 5, 40, 20, 5, 80])
    ours, slow, quick = (Cell("Part", name, "steps/s") for name in ("ringrl", "Slow", "Quick"))
    bench.take_turns(dict.fromkeys([ours, slow, quick], rates.__next__))
    bench.beside_best("Race", ours, [slow, quick], least=2)
    bench.beside_best("No peer", ours, [], least=2)
    bench.compare("Easy", ours, slow, least=2)
    machine = {"processor": "A chip", "cores": 2, "bf16": False, "versions": {}, "repeats": 3}
    lines = [
        " ".join(line.split()) for line in format_report(machine | bench.as_json()).split("\n")
    ]
    assert "ringrl 20.0 ±50%" in lines
    assert lines[-2:] == ["Race 0.50 ±50% 2 MISSED, Quick WINS", "Easy 4.00 ±50% 2"]


def test_a_race_on_atari_has_the_peers_network_whatever_the_defaults_are():
    env = replace(FRAMES, is_atari=True)

    def shapes(settings):
        weights = find_algorithm("dqn", settings, env).make_network(env).state_dict()
        return {name: weight.shape for name, weight in weights.items()}

    assert shapes(PONG_DQN.agent_settings()) == shapes({"preset": "paper"})


def test_the_fewest_processes_that_do_nearly_as_well_are_recommended():
    assert fewest_that_suffice({1: 10, 2: 19, 4: 37, 8: 40}) == 4
    assert fewest_that_suffice({1: 10, 2: 19, 4: 37, 8: 40}, enough=15) == 2


def test_a_ring_filled_with_copies_holds_the_recorded_frames():
    pong = random_play("Pong")
    short = replace(pong, records=pong.records[-150:], flags=np.append(1, pong.flags[-149:]))
    ring = RecordedRing(short, UNIFORM, capacity=2000)
    batch, _ = read_everything(ring.ledger, ring.env, UNIFORM)
    ring.close()
    frames = list(map(bytes, short.records["observation"]))
    pairs = {tuple(map(bytes, window)) for window in batch.frames[:, 3:5].numpy()}
    assert 1900 <= len(batch.steps) <= 2000
    assert pairs == set(itertools.pairwise(frames))


def test_a_target_is_judged_by_the_median_and_every_seed_is_listed():
    curves = [Curve([(10, 90, 0)], score) for score in (500, 9, 470)]
    row = format_table({TARGETS[0]: curves}).splitlines()[-1]
    assert row.endswith("| 475 | 470.0, missed | 500.0; 9.0; 470.0 | 1.5 |")


def test_a_game_isscore_json_by_the_episodes_that_ended_in_its_last_steps(tmp_path):
    lines = ["number,env_steps,elapsed_s,return,length,format_version"]
    lines += [f"{i},{end},0,{end},1,1" for i, end in enumerate([10, 50, 60, 100])]
    (tmp_path / "episodes.csv").write_text("\n".join(lines) + "\n")
    target = TARGETS[0]._replace(steps=100, last_steps=50)
    assert json.loads(score_json(target, tmp_path)) == {"mean_return": 80}


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [
        (Finish(20, 9, 101), "3.0"),
        (Finish(30, 9, 101), "2.0, missed"),
        (Finish(10, 9, 99), "6.0, missed"),
    ],
)
def test_a_race_is_won_only_with_the_score_and_in_a_third_of_the_time(ours, verdict):
    table = format_races({Race("Hopper-v5", 100): (ours, Finish(60, 1000, 50))})
    assert table.endswith(f"| 50 after 1,000 steps, in 60 s | 3 | {verdict} |")


@pytest.mark.parametrize("flags", ["--parts replay,nothing", "--set lr=1", "--env CartPol-v1"])
def test_bad_flags_are_refused_before_anything_is_measured(ringrl, flags):
    assert "Measuring" not in ringrl(f"bench {flags}").exits(2).error


def test_the_command_offers_every_part():
    modules = [each.name for each in pkgutil.iter_modules(parts.__path__)]
    found = [m for m in modules if hasattr(import_module(f"{parts.__name__}.{m}"), "measure")]
    assert sorted(PARTS) == found


def test_the_planning_part_times_both_searches():
    bench = Bench(0.03, 1, Console(io.StringIO()))
    planning.measure(bench)
    assert {cell[1] for cell in bench.values} == {"puct", "gumbel"}
    assert min(value for values in bench.values.values() for value in values) > 0


@pytest.mark.slow
def test_every_part_runs_and_gives_one_json_document(ringrl):
    slow = "ringrl.bench.slow_env:Waiting"
    line = f"bench --json --parts all --time 0.2 --repeats 1 --env {slow}"
    command = ringrl(line).exits(patience_s=900)
    report = strict_loads(command.out)
    titles = {result["part"].split(":")[0] for result in report["results"]}
    assert {"Transport", "Remote", "Replay", "Training", "Restarts", "Scaling"} <= titles
    assert min(result["median"] for result in report["results"]) > 0
    assert report["recommended"]["actors"] > 2


def test_the_environments_part_times_every_kind_at_both_widths(monkeypatch):
    monkeypatch.setattr(environments, "_WIDTHS", (2, 12))
    bench = Bench(0.001, 1, Console(io.StringIO()))
    environments.measure(bench)
    assert len(bench.values) == 18
    assert min(value for values in bench.values.values() for value in values) > 0
