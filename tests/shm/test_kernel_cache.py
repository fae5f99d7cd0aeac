"""A damaged file in numba's cache is compiled again."""

import runpy

import numba
import pytest

ONE_KERNEL = """
from ringrl.shm.kernel import Int, kernel

@kernel(Int)
def twice(number):
    return 2 * number
"""


def flipped(data):
    middle = len(data) // 3
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_kernel_is_compiled_once_more(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "one.py").write_text(ONE_KERNEL)

    def is_loaded():
        twice = runpy.run_path(str(tmp_path / "one.py"), run_name="__main__")["twice"]
        assert twice(21) == 42
        return bool(twice.stats.cache_hits)

    assert [is_loaded(), is_loaded()] == [False, True]
    (file,) = tmp_path.rglob(f"*.{suffix}")
    for damage in (lambda _: b"", lambda data: data[:-9], lambda data: bytes(len(data)), flipped):
        file.write_bytes(damage(file.read_bytes()))
        assert [is_loaded(), is_loaded()] == [False, True]
