"""Installing outside the checkout, which takes minutes."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from runs import TESTS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_trains_and_keeps_the_torch_that_is_there(ringrl, source):
    folder, url = ringrl.folder, f"git+{TESTS.parent.as_uri()}"
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    # The new environment sees this one's packages, but not the hook of its editable ringrl.
    (packages,) = (folder / "venv").glob("lib/*/site-packages")
    (packages / "outer.pth").write_text(sysconfig.get_path("purelib"))
    pip = [folder / "venv/bin/pip", "--quiet"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, url], check=True)
        (url,) = folder.glob("*.whl")
    subprocess.run([*pip, "install", "--ignore-installed", "--no-deps", url], check=True)
    subprocess.run([*pip, "install", url], check=True)
    assert not (packages / "torch").exists()
    assert (packages / "ringrl/py.typed").exists()
    assert (packages / "ringrl/shm/codec.cu").exists()

    (folder / "learner.py").write_text("raise SystemExit('a file of the user was imported')")
    run = ringrl.start([folder / "venv/bin/ringrl", "train", "--steps", "2k", "--run-dir", "run"])
    assert run.exits().summary["updates"] > 200
    assert list(Path(packages, "ringrl/shm/__pycache__").glob("*.nbi"))
