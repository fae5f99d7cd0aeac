"""The CSV files, metrics.jsonl and TensorBoard: through bounds, crashes, resumes and damage."""

import csv
import io
import itertools
import json
import math
import resource
import shutil
import signal

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ringrl import RefusedError, RingrlWarning
from ringrl.core.events import RunEvent
from ringrl.reporting.console import Console
from ringrl.reporting.curves import EpisodeMeans
from ringrl.reporting.sinks import Sinks
from ringrl.storage.csv_table import TableWriter
from ringrl.storage.history import read_history
from ringrl.storage.metrics_file import append_line, read_lines
from ringrl.storage.run_folder import RunFolder

from rigs import make_config
from runs import TESTS


class Session:
    """One start of a run, as its sinks see it."""

    def __init__(self, path, env_steps=0):
        self.out, self.folder = io.StringIO(), RunFolder(path)
        self.sinks = Sinks(make_config(), self.folder, Console(self.out), env_steps)

    def publish(self, kind, *steps, **values):
        for step in steps:
            row = {"return": step / 2, "length": 10} | values
            if kind == "metrics":
                row = {"env_steps": step, "elapsed_s": step / 100} | values
                self.folder.append_metrics(row)
            self.sinks.publish(RunEvent(kind, step, step / 100, row))
        return self

    def close(self):
        self.sinks.close({})
        return self.out.getvalue()


def plotted(path, tag):
    return [
        (point.step, point.value) for point in EventAccumulator(str(path)).Reload().Scalars(tag)
    ]


def test_pandas_and_history_read_the_same_rows_and_names_stay_text(tmp_path):
    names = ["=1+1", "@x", "a;-b", "'q", 'x,"y"', "größe"]
    session = Session(tmp_path).publish("episode", 10).publish("metrics", 10, trainer={"loss": 2})
    session.publish("episode", 20, **dict.fromkeys(names, True), env_steps=-1, gap=math.nan)
    assert session.publish("episode", 30, **{"two\nlines": -math.inf}).close() == ""

    history, frame = read_history(tmp_path, "episodes"), pd.read_csv(tmp_path / "episodes.csv")
    assert history["env_steps"] == [10, 20, 30]
    assert history["return"] == [5, 10, 15]
    assert [history[name] for name in names] == [[None, 1, None]] * len(names)
    assert history["info.env_steps"] == [None, -1, None]
    assert history["two lines"] == [None, None, -math.inf]
    assert frame.pop("format_version").tolist() == [1, 1, 1]
    assert frame.pop("gap").isna().all()
    assert frame.fillna(7).values.tolist() == pd.DataFrame(history).fillna(7).values.tolist()
    for delimiter in ",;":
        head = next(csv.reader([",".join(frame.columns)], delimiter=delimiter))
        assert not [cell for cell in head if cell[0] in "=+-@"]
    assert read_history(tmp_path, "metrics")["trainer.loss"] == [2]
    with pytest.raises(RefusedError, match="episodes, evaluations, metrics"):
        read_history(tmp_path, "episode")


def test_a_resume_drops_the_episodes_that_are_played_again_and_keeps_every_evaluation(tmp_path):
    first = Session(tmp_path).publish("episode", 10, 20, 30).publish("evaluation", 12, 14, 28)
    first.publish("episode", 40)  # and is killed, in the middle of a line
    with (tmp_path / "episodes.csv").open("a") as file:
        file.write("4,15,0.4,20.0,1")
    assert read_history(tmp_path, "episodes")["env_steps"] == [10, 20, 30]

    assert Session(tmp_path, 20).publish("episode", 26).publish("evaluation", 32).close() == ""
    frame = pd.read_csv(tmp_path / "episodes.csv")
    assert (frame.number.tolist(), frame.env_steps.tolist()) == ([1, 2, 3], [10, 20, 26])
    assert plotted(tmp_path, "return/greedy") == [(12, 6), (14, 7), (28, 14), (32, 16)]
    assert plotted(tmp_path, "return/episodes") == [(10, 5), (20, 10), (26, 13)]


def test_a_resume_says_that_it_reads_a_long_log_of_episodes(tmp_path):
    first = Session(tmp_path)
    first.sinks.publish_episodes(1, [(i, {"return": i / 7, "length": 1}) for i in range(90_000)])
    assert first.close() == ""
    assert "MiB of earlier episodes" in Session(tmp_path, 90_000).close()


def test_a_run_of_the_first_format_has_a_history_and_keeps_its_evaluation_on_a_resume(tmp_path):
    path = shutil.copytree(TESTS / "stored/v1/dqn-vectors", tmp_path / "run")
    assert read_history(path, "evaluations")["return"] == [68]
    assert read_history(path, "metrics")["mean_return"] == [None, 20.5]
    with pytest.warns(RingrlWarning, match="no episodes.csv"):
        assert read_history(path, "episodes")["return"] == []
    Session(path, 160).publish("evaluation", 200).close()
    assert plotted(path, "return/greedy") == [(136, 68), (200, 100)]


@pytest.mark.parametrize("name", ["episodes.csv", "evaluations.csv", "metrics.jsonl"])
def test_a_damaged_line_is_skipped_and_named(tmp_path, name):
    kind = name.partition(".")[0]
    session = Session(tmp_path).publish("episode", 1, 2).publish("evaluation", 1, 2)
    session.publish("metrics", 1, 2).close()
    *before, last = (tmp_path / name).read_bytes().splitlines()
    damage = [b"\0\xff\0", b"[1]", b"1,2", b"3,x,1,1,1,1", b'{"elapsed_s": 1, "env_steps": "2"}']
    # An editor on Windows saves the file in this form.
    (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + b"\r\n".join([*before, *damage, b"", last]))
    with pytest.warns(RingrlWarning, match=f"5 damaged lines of .*{name}"):
        assert read_history(tmp_path, kind)["env_steps"] == [1, 2]
    session = Session(tmp_path, 2).publish("episode", 3).publish("evaluation", 3)
    assert session.publish("metrics", 3).close().count(name) == 1
    if kind == "metrics":
        assert [line["env_steps"] for line in read_lines(tmp_path / name)] == [1, 2, 3]
    else:
        assert pd.read_csv(tmp_path / name).env_steps.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "episodes.csv is damaged"),
        ("number,env_steps,elapsed_s,return,length,format_version\n1,1,1,1,1,2\n", "newer ringrl"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused_and_a_resume_sets_it_aside(tmp_path, text, words):
    (tmp_path / "episodes.csv").write_text(text)
    with pytest.raises(RefusedError, match=words):
        read_history(tmp_path, "episodes")
    assert words in Session(tmp_path, 5).publish("episode", 6).close()
    assert [path.read_text() for path in tmp_path.glob("*.old")] == [text]
    assert read_history(tmp_path, "episodes")["env_steps"] == [6]


def test_a_failed_write_names_its_file_once_and_loses_nothing(tmp_path):
    session = Session(tmp_path).publish("episode", 1).publish("evaluation", 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (80, limits[1]))  # inside the next row
    try:
        session.publish("episode", 2, 3).publish("evaluation", 2, 3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert pd.read_csv(tmp_path / "episodes.csv").env_steps.tolist() == [1]
    said = session.close()
    for name in ("episodes.csv", "evaluations.csv", "events.out"):
        assert said.count(f"Cannot write {tmp_path / name}") == 1
    assert read_history(tmp_path, "episodes")["env_steps"] == [1, 2, 3]
    assert plotted(tmp_path, "return/greedy") == [(1, 0.5), (2, 1), (3, 1.5)]


def test_a_table_stays_within_its_bound_and_thins_its_old_rows_evenly(tmp_path):
    table = TableWriter(tmp_path / "episodes.csv", pytest.fail, most_bytes=10_000)
    for number in range(1, 20_001):
        table.add(number * 10, number, {"return": number, "length": 10})
        if number % 20 == 0:
            table.flush()
            assert table.path.stat().st_size <= 10_000
    frame = pd.read_csv(table.path)
    assert (frame["return"] == frame.number).all()
    assert frame.number.tolist()[-60:] == list(range(19_941, 20_001))
    assert set(range(256, 20_000, 256)) <= set(frame.number)


def test_adding_rows_at_once_writes_what_adding_each_does(tmp_path):
    usual = {"return": -1.5e-9, "length": 3}
    rows = [usual, usual, usual | {"won": 1.0}, usual, usual | {"won": math.inf}]
    rows += [usual | {"won": odd} for odd in (True, False, None, math.nan, 2)]
    rows += [{"length": 4, "return": 1, "won": 0}, usual | {"won": 1, "number": 7}] * 2
    quick, plain = (TableWriter(tmp_path / name, pytest.fail) for name in ("quick", "plain"))
    quick.extend(0.5, enumerate(rows))
    quick.flush()
    for step, values in enumerate(rows):
        plain.add(step, 0.5, values)
        plain.flush()
    assert quick.path.read_text() == plain.path.read_text()


def test_a_table_takes_32_numbers_of_info_and_says_so(tmp_path):
    said = Session(tmp_path).publish("episode", 1, 2, **{f"k{n}": n for n in range(40)}).close()
    assert said.count("leaves out 'k32'") == said.count("\n") == 1
    assert list(read_history(tmp_path, "episodes"))[-1] == "k31"


def test_metrics_stay_within_their_bound(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text('{"elapsed_s": 0, "env_steps": 0}\n{"elapsed_s": 0.')
    for second in range(1, 5000):
        append_line(path, json.dumps({"elapsed_s": second, "env_steps": 0}), most_bytes=10_000)
        assert path.stat().st_size < 10_100
    times = [json.loads(line)["elapsed_s"] for line in path.read_text().splitlines()]
    assert times == [line["elapsed_s"] for line in read_lines(path)] == sorted(times)
    assert (times[0], times[-50:]) == (0, list(range(4950, 5000)))
    assert max(b - a for a, b in itertools.pairwise(times)) < 200


def test_many_episodes_make_few_points_and_each_counts_once():
    means = EpisodeMeans()
    points = {n: means.add(n, {"return": n, "length": 1}) for n in range(1, 100_001)}
    ends = [0, *(number for number, point in points.items() if point)]
    assert ends[:1000] == list(range(1000))
    assert len(ends) < 3500
    for before, end in itertools.pairwise(ends):
        assert points[end] == {"return/episodes": (before + 1 + end) / 2, "length/episodes": 1}


def test_a_quiet_console_prints_only_warnings_and_logs_everything(tmp_path):
    console = Console(out := io.StringIO(), quiet=True)
    console.warn("early", once=True)
    console.open_logs(tmp_path)
    console.say("plan")
    console.show_progress(["panel"], "progress")
    console.warn("early", once=True)
    assert out.getvalue() == "Warning: early\n"
    lines = (tmp_path / "run.log").read_text().splitlines()
    assert [line.split(" ", 2)[2] for line in lines] == ["Warning: early", "plan", "progress"]
