"""Makes run folders with known episodes, for tests of reports."""

import shutil

import pytest

from ringrl.storage.csv_table import TableWriter

from runs import TESTS

STORED = TESTS / "stored/v1"
HOSTILE = "<img src=x onerror=alert(1)>"


def stored_run(path, returns, *changes, **info):
    path.mkdir(parents=True)
    for name in ("config.toml", "summary.json"):
        shutil.copy(STORED / "dqn-vectors" / name, path)
    config = (path / "config.toml").read_text()
    for old, new in changes:
        assert old in config
        config = config.replace(old, new)
    (path / "config.toml").write_text(config)
    for name, every in {"episodes.csv": 1, "evaluations.csv": 10}.items():
        table = TableWriter(path / name, pytest.fail)
        for number, value in list(enumerate(returns, 1))[::every]:
            table.add(10 * number, number / 10, {"return": value, "length": 10} | info)
        table.flush()
    return path
