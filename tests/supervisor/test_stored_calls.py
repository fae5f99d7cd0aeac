"""Callbacks' calls reach the disk before they take effect. Whole runs are in api/test_resuming."""

import itertools
from types import SimpleNamespace

from ringrl.protocol.adjustments import Adjustments
from ringrl.storage.calls_file import CALLS, read_calls
from ringrl.storage.run_folder import RunFolder
from ringrl.supervisor import stored_calls


def test_a_change_is_said_to_be_stored_only_once_it_is(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count().__next__)  # so each write takes 1 s
    monkeypatch.setattr(stored_calls, "time", clock)
    calls, answers = stored_calls.StoredCalls(RunFolder(tmp_path)), []
    for version in range(1, 50):
        answers.append(calls.store(Adjustments(version, {"lr": version})))
        assert answers[-1] == (read_calls(tmp_path / CALLS)[0].version == version)
    assert 1 < sum(answers) < 5
