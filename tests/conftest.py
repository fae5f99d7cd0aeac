import gc
import os
import signal
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

from ringrl.core.system.machine import THREAD_SETTINGS
from ringrl.core.system.signals import ABANDON, STOP_SIGNALS

_set_handler = signal.signal  # a test may patch signal.signal
os.environ.update(THREAD_SETTINGS | {"OMP_NUM_THREADS": "1"})
# A background job ignores SIGINT, and nohup SIGHUP. The tests' commands would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
pytest.register_assert_rewrite("counting", "rigs", "runs", "soak", "spaces_zoo")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_xdist_setupnodes():
    import warm

    warm.start_origin()  # its imports overlap with the workers' own


def pytest_collection_finish():
    gc.freeze()  # spares each full collection from walking the imported libraries' objects


@pytest.fixture(autouse=True)
def _own_signal_handlers():
    """Restores the signal handlers that an in-process command replaces."""
    handlers = {number: signal.getsignal(number) for number in (*STOP_SIGNALS, ABANDON)}
    yield
    for number, handler in handlers.items():
        if signal.getsignal(number) is not handler:
            _set_handler(number, handler)


@pytest.fixture
def ringrl(tmp_path):
    """Starts `ringrl` commands in a folder of their own, and fails if a process outlives them."""
    from runs import Commands

    commands = Commands(tmp_path)
    yield commands
    commands.close()


@pytest.fixture
def nothing_left(tmp_path, monkeypatch, request):
    """Starts the test's in-process runs warm, and fails if they leave a process behind."""
    import warm

    warm.start_template()
    monkeypatch.setattr(subprocess, "Popen", warm.Popen)
    monkeypatch.chdir(tmp_path)
    # Other test modules would count as the user's code, and be pickled for every run.
    for name in [name for name in sys.modules if name.startswith("test_")]:
        if name != request.module.__name__:
            monkeypatch.delitem(sys.modules, name)
    before = warm.started_processes()
    yield
    assert warm.started_processes() <= before
