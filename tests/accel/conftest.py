import pytest


@pytest.fixture
def uncached(tmp_path, monkeypatch):
    """Gives an empty cache. A test that patches the compiler must not share executables."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
