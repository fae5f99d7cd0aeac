"""Installing in each way, and using the install from outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import hatchling
import jedi
import pytest

from ringrl.core.version import __version__

from runs import TESTS, needs_command

ROOT = TESTS.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
ALONE = {"PYTHONPATH": ""}
"""Environment variables with which a command finds only what is installed."""
SOURCES = ["zip", "wheel", "sdist", "git", "editable", "editable-from-zip"]


def run(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(folder, *arguments):
    run(folder / "venv/bin/python", "-m", "pip", *arguments, env=os.environ | ALONE)


def make_venv(folder):
    """Returns the site-packages of a new environment that sees this one's packages, except the
    editable ringrl."""
    venv.create(folder / "venv", symlinks=True)
    (packages,) = (folder / "venv").glob("lib/*/site-packages")
    outer = dict.fromkeys(Path(module.__file__).parents[1] for module in (pytest, hatchling))
    (packages / "outer.pth").write_text("\n".join(map(str, outer)))
    return packages


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A bare git repository whose one commit is the working tree, uncommitted changes included."""
    path = tmp_path_factory.mktemp("installing") / "ringrl.git"
    run("git", "init", "--quiet", "--bare", path)
    git = "git", f"--git-dir={path}", f"--work-tree={ROOT}", "-c", "core.looseCompression=0"
    run(*git, "add", "--all", cwd=ROOT)
    author = "-c", "user.name=tests", "-c", "user.email=tests@example.invalid"
    run(*git, *author, "commit", "--quiet", "--no-gpg-sign", "--no-verify", "--message=Snapshot")
    return path


def pip_arguments(source, repository, folder):
    """Makes one of SOURCES in `folder`, and returns the arguments that install it."""
    if source == "git":
        return [f"git+{repository.as_uri()}"]
    tree = folder / "tree"
    if "zip" in source:
        run("git", "archive", "--format=zip", "-o", folder / "ringrl.zip", "HEAD", cwd=repository)
        if source == "zip":
            return [folder / "ringrl.zip"]
        shutil.unpack_archive(folder / "ringrl.zip", tree)
        assert (tree / "src/ringrl/shm").is_file(), "Python unzips a link as a text file"
        return ["--editable", tree]
    run("git", "clone", "--quiet", repository, tree)
    if source == "editable":
        return ["--editable", tree]
    run(sys.executable, "-m", "hatchling", "build", "-t", source, "-d", folder / "dist", cwd=tree)
    shutil.rmtree(tree)
    return list((folder / "dist").iterdir())


def contents(package):
    return {
        Path(folder, name).relative_to(package): Path(folder, name).read_bytes()
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if "__pycache__" not in folder
    }


def installed_package(folder):
    code = "import ringrl.protocol; print(ringrl.__path__[0])"
    python = folder / "venv/bin/python"
    return Path(run(python, "-c", code, cwd=folder, env=os.environ | ALONE).strip())


def assert_trains(ringrl):
    folder = ringrl.folder
    (folder / "learner.py").write_text("raise SystemExit('a file of the user was imported')")
    command = [folder / "venv/bin/ringrl", "train", "--steps", "2k", "--run-dir", "run"]
    assert ringrl.start(command, env=ALONE).exits(patience_s=600).summary["updates"] > 200
    assert list((installed_package(folder) / "shm/__pycache__").glob("*.nbi"))


@pytest.mark.parametrize("source", SOURCES)
def test_every_install_has_exactly_the_packages_files(ringrl, repository, source):
    """Only the zip trains here, because a first run compiles the kernels. The other installs
    are shown to have the same bytes, and the slow test below trains from each."""
    folder, packages = ringrl.folder, make_venv(ringrl.folder)
    offline = "--no-index", "--no-build-isolation", "--no-deps", "--no-cache-dir", "--no-compile"
    arguments = pip_arguments(source, repository, folder)
    pip(folder, "install", "--ignore-installed", *offline, *arguments)

    package = installed_package(folder)
    assert package == (folder / "tree/src" if "editable" in source else packages) / "ringrl"
    found, expected = contents(package), contents(ROOT / "src/ringrl")
    assert found.keys() == expected.keys()
    assert [path for path in expected if found[path] != expected[path]] == []
    assert [path.name for path in packages.iterdir() if "ringrl" not in path.name] == ["outer.pth"]
    said = run(folder / "venv/bin/ringrl", "--version", cwd=folder, env=os.environ | ALONE)
    assert said == f"ringrl {__version__}\n"
    if source == "zip":
        assert_trains(ringrl)


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES)
def test_an_install_trains_and_keeps_the_torch_that_is_there(ringrl, repository, source):
    folder, packages = ringrl.folder, make_venv(ringrl.folder)
    arguments = pip_arguments(source, repository, folder)
    pip(folder, "install", "--ignore-installed", "--no-deps", *arguments)
    pip(folder, "install", *arguments)
    assert not (packages / "torch").exists()
    assert_trains(ringrl)


@pytest.mark.slow
def test_the_lowest_allowed_versions_train_and_export(ringrl, repository):
    """PyPI's torch comes with CUDA, so this downloads about 3 GB."""
    folder = ringrl.folder
    run(sys.executable, "-m", "venv", folder / "venv")
    lowest = [requirement.replace(">=", "==") for requirement in PROJECT["dependencies"]]
    pip(folder, "install", "--no-compile", *lowest, f"git+{repository.as_uri()}")
    for name, flags in {
        "dqn": "--env ALE/Pong-v5",
        "qrdqn": "",
        "rainbow": "",
        "sac": "--env Pendulum-v1",
        "muzero": "--set simulations=4",
    }.items():
        short = "--steps 400 --learning-starts 200 --batch-size 16 --samples-per-insert 4"
        lines = [
            f"train --algo {name} {flags} {short} --run-dir {name}",
            f"train --resume --steps 500 --run-dir {name}",
            f"eval {name} --episodes 1 --eval-max-steps 20",
            f"export {name} --out {name}.npz",
        ] + [f"export {name} --out {name}.pt2"] * (name != "muzero")
        for line in lines:
            command = [folder / "venv/bin/ringrl", *line.split()]
            ringrl.start(command, env=ALONE).exits(patience_s=600)


def test_every_requirement_of_development_is_pinned():
    def name_of(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    extras = PROJECT["optional-dependencies"]
    included = re.search(r"\[(.*)\]", extras["dev"][0])[1].split(",")
    wanted = [*PROJECT["dependencies"], *(r for extra in ["dev", *included] for r in extras[extra])]
    pinned = re.findall(r"(?m)^\w.*", (ROOT / "constraints.txt").read_text())
    assert set(map(name_of, wanted)) - set(map(name_of, pinned)) == {"ringrl"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file"),
    [("ringrl.DQN", "agents/dqn.py"), ("ringrl.shm.writer.RingWriter", "shm/writer.py")],
)
def test_an_editor_follows_an_import_to_its_file(name, file):
    script = jedi.Script(f"import {name.rpartition('.')[0]}\n{name}", project=jedi.Project(ROOT))
    (found,) = script.goto(follow_imports=True)
    assert found.module_path.resolve().match(file)


def test_make_refuses_an_old_python_in_one_line_and_leaves_nothing(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 10, 13)")
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(tmp_path)}
    command = ["make", "run", f"PYTHON={sys.executable}"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "needs Python 3.11" in done.stderr
    assert not (tmp_path / ".venv").exists()


ONE_KERNEL = """
from ringrl.shm.kernel import Int, kernel

@kernel(Int)
def twice(x):
    return 2 * x

print("loaded" if twice.stats.cache_hits else "compiled", twice(2))
"""


@needs_command("unshare", "--mount", "true")
@pytest.mark.slow
def test_a_read_only_install_with_no_home_compiles_once(tmp_path):
    (install := tmp_path / "install").mkdir()
    (install / "one.py").write_text(ONE_KERNEL)
    mount = f'mount --bind -o ro {install} {install} && exec "$@"'
    read_only = ["unshare", "--mount", "sh", "-c", mount, "sh"]

    def start(prefix, temporary):
        (tmp_path / temporary).mkdir(exist_ok=True)
        homeless = {"XDG_CACHE_HOME": "/proc/none", "NUMBA_CACHE_DIR": ""}
        env = os.environ | homeless | {"TMPDIR": str(tmp_path / temporary)}
        return run(*prefix, sys.executable, install / "one.py", env=env).strip()

    assert [start(read_only, "a"), start(read_only, "a")] == ["compiled 4", "loaded 4"]
    # The kernel is compiled while an image is built, and loaded in a new container.
    assert [start([], "b"), start(read_only, "c")] == ["compiled 4", "loaded 4"]
