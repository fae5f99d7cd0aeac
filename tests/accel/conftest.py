import pytest


@pytest.fixture
def uncached(tmp_path, monkeypatch):
    """For a test that changes the compiler: it must neither load nor leave an executable."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
