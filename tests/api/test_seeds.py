"""Tests of `--seeds`."""

import signal
import sys

import pytest

import ringrl as library
from ringrl.api import seeds
from ringrl.storage.run_folder import RunFolder

from counting import Checker, Counting
from runs import CHECKER, COUNTING, strict_loads

QUICK = {"steps": 300, "learning_starts": 100, "batch_size": 8, "samples_per_insert": 1}
QUICK |= {"accelerate": False, "envs_per_actor": 2, "threads": 1}


def summaries(folder):
    paths = sorted(folder.glob("seed-*/summary.json"))
    return {path.parent.name: strict_loads(path.read_text()) for path in paths}


def test_a_stopped_set_saves_and_a_resume_starts_the_waiting_seeds(ringrl):
    flags = f"{COUNTING} {CHECKER} --set update_s=0.005 --envs-per-actor 2 --seeds 3"
    first = ringrl(f"train {flags} --time 1h --threads {seeds.available_cores()}")
    first.wait_until(lambda: "Seeds to run: 3, 1 at once" in first.out)
    first.process.send_signal(signal.SIGINT)
    assert "ringrl train --resume" in first.exits(130).out
    assert [(n, s["status"]) for n, s in summaries(first.run_dir).items()] == [
        ("seed-0", "interrupted")
    ]
    assert "set of seeds" in ringrl(f"train {flags}").exits(2).error

    second = ringrl("train --resume --steps 1200 --threads 1 --quiet").exits()
    assert second.out == ""
    assert [s["status"] for s in summaries(second.run_dir).values()] == ["finished"] * 3
    stored = (second.run_dir / "seed-2/config.toml").read_text()
    assert ("seed = 2\n" in stored, "update_s = 0.005" in stored) == (True, True)
    assert "[seed-" not in ringrl("train --resume").exits().out
    assert (second.run_dir / "report.html").exists()


def test_flags_of_a_stopped_resume_reach_every_seed(nothing_left, monkeypatch):
    monkeypatch.setattr(seeds, "available_cores", lambda: 1)
    flags = {"env": Counting, "algo": Checker, "run_dir": "set", "serial": True}
    library.train(seeds=2, steps=100, set={"cuts": True}, **flags)
    with pytest.raises(ZeroDivisionError):
        library.train(
            resume=True, steps=400, set={"lookahead": 2}, callback=lambda _: 1 / 0, **flags
        )
    runs = library.train(resume=True, seeds=3, **flags)
    assert [run.summary["env_steps"] >= 400 for run in runs] == [True] * 3
    assert [RunFolder(run).config().set["lookahead"] for run in runs] == [2] * 3
    assert not (runs.dir / "pending.json").exists()


@pytest.mark.parametrize("limit", [None, "750MiB"])
def test_seeds_run_at_once_as_memory_allows_and_their_events_reach_one_callback(
    nothing_left, monkeypatch, capsys, limit
):
    monkeypatch.setattr(seeds, "available_cores", lambda: 4)
    seen = set()

    def watch(event):
        seen.add(event.run.dir.name)

    # A large ring dominates the plan. The processes' own memory varies with page sharing.
    flags = QUICK | ({"memory_limit": limit, "replay_memory": "300MiB"} if limit else {})
    runs = library.train(seed=5, seeds=2, callback=watch, **flags)
    assert [run.dir.name for run in runs] == sorted(seen) == ["seed-5", "seed-6"]
    assert runs.report == runs.dir / "report.html"
    expected = "1 at once, as memory allows" if limit else "2 at once, as 4 cores allow"
    assert expected in capsys.readouterr().out


def test_an_exception_in_a_callback_stops_every_seed_with_a_checkpoint(nothing_left, tmp_path):
    def watch(event):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        library.train(seeds=2, callback=watch, run_dir="set", **QUICK | {"steps": "1G"})
    for folder in (tmp_path / "set").glob("seed-*"):
        assert library.open_run(folder).summary["status"] == "interrupted"
        assert list((folder / "checkpoints").iterdir())
    assert (tmp_path / "set/seed-0").exists()


@pytest.mark.parametrize(
    "line",
    ["train --set gama=1", "train --listen 127.0.0.1:0", "train --resume", "learner"],
)
def test_a_refused_set_leaves_nothing(ringrl, line):
    command = ringrl.start([sys.executable, "-m", "ringrl", *line.split(), "--seeds", "2"])
    command.exits(2)
    assert not (ringrl.folder / "runs").exists()
