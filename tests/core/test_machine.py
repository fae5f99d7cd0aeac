"""Tests of memory and CPU limits on copies of the kernel's files. test_memory uses real cgroups."""

import re
import subprocess
import sys

import pytest

from ringrl.core.system import machine, process_memory
from ringrl.core.system.process_tree import proc_text
from ringrl.supervisor.plan import defaults

GIB = 1 << 30
V1 = ("4:memory:/jobs/7\n2:cpu,cpuacct:/jobs/7\n", "cgroup cgroup rw,memory,cpu")
V2 = ("0::/jobs/7\n", "cgroup2 cgroup2 rw")


def fake_proc(root, version, files, mounted="/"):
    membership, mount = version
    files = {f"groups/{name}": text for name, text in files.items()} | {
        "proc/meminfo": f"MemTotal: {25 << 20} kB\nMemAvailable:  {24 << 20} kB\n",
        "proc/self/cgroup": membership,
        "proc/self/mountinfo": f"30 25 0:26 {mounted} {root}/groups rw shared:4 - {mount}\n",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return root / "proc"


def v2_memory(group, limit, usage, cache=0):
    stat = f"anon 5\nactive_file {cache}\ninactive_file {cache}\n"
    files = {"memory.max": limit, "memory.current": usage, "memory.stat": stat}
    return {f"{group}/{name}": text for name, text in files.items()}


def test_an_ancestors_limit_counts_and_file_cache_is_free(tmp_path):
    files = v2_memory("jobs/7", "max", GIB) | v2_memory("jobs", 4 * GIB, 3 * GIB, cache=GIB // 2)
    assert machine.free_memory(fake_proc(tmp_path, V2, files)).size == 2 * GIB


@pytest.mark.parametrize(("high", "free"), [(2 * GIB, GIB), (8 * GIB, 3 * GIB), ("max", 3 * GIB)])
def test_the_lower_of_memory_high_and_memory_max_counts(high, free, tmp_path):
    files = v2_memory("jobs/7", 4 * GIB, GIB) | {"jobs/7/memory.high": high}
    assert machine.free_memory(fake_proc(tmp_path, V2, files)).size == free


@pytest.fixture
def forks():
    """A process with 64 MiB of private memory, and three forks that share those pages."""
    code = "import os; x = b'x' * 2**26; os.fork(); os.fork(); os.write(1, b'.'); os.read(0, 1)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-S", "-c", code], **pipes) as process:
        assert process.stdout.read(4) == b"...."
        yield process.pid


def without_lines(monkeypatch, pattern):
    def read(pid, name):
        return re.sub(rf"(?m)^({pattern}):.*\n", "", proc_text(pid, name))

    monkeypatch.setattr(process_memory, "proc_text", read)


def test_a_kernel_without_pss_anon_gives_the_same_figure(forks, monkeypatch):
    true = process_memory.tree_bytes(forks)
    assert 64 << 20 < true < 80 << 20
    without_lines(monkeypatch, "Pss_Anon")
    assert process_memory.tree_bytes(forks) == pytest.approx(true, rel=0.02)
    assert process_memory.can_see_sharing()


def test_under_gvisor_processes_still_have_a_size(forks, monkeypatch):
    without_lines(monkeypatch, "Pss_Anon|RssAnon|VmPTE")
    assert 64 << 20 < process_memory.process_memory(forks, exact=False).resident < 80 << 20
    assert not process_memory.can_see_sharing()


def test_a_container_that_sees_only_its_own_v1_group(tmp_path):
    files = {
        "memory.limit_in_bytes": 2 * GIB,
        "memory.usage_in_bytes": GIB,
        "memory.stat": f"inactive_file 1\ntotal_inactive_file {GIB // 2}\n",
    }
    budget = machine.free_memory(fake_proc(tmp_path, V1, files, mounted="/jobs/7"))
    assert budget == (1.5 * GIB, "the container has free")


def test_a_limit_above_the_machines_memory_does_not_count(tmp_path):
    budget = machine.free_memory(fake_proc(tmp_path, V2, v2_memory("jobs/7", 64 * GIB, 0)))
    assert budget == (24 * GIB, "the machine has free")


@pytest.mark.parametrize(
    ("version", "files", "cores"),
    [
        (V2, {"jobs/7/cpu.max": "max 100000", "jobs/cpu.max": "200000 100000"}, 2),
        (V2, {"jobs/7/cpu.max": "50000 100000"}, 1),
        (V1, {"jobs/7/cpu.cfs_quota_us": 200000, "jobs/7/cpu.cfs_period_us": 100000}, 2),
        (V1, {"jobs/7/cpu.cfs_quota_us": -1, "jobs/7/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_cores_are_those_allowed_on_a_host_of_64(version, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)))
    assert machine.available_cores(fake_proc(tmp_path, version, files)) == cores


@pytest.mark.parametrize(("cores", "actors"), [(1, 1), (2, 1), (4, 3), (64, 8)])
def test_actors_are_counted_from_the_cores(cores, actors):
    assert defaults.before_probe({}, cores, own_actors=True)["actors"] == actors


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("avx2 avx512_vnni", False), ("avx512_bf16 x", True), ("amx_bf16", True)],
)
def test_bf16_is_used_only_where_the_processor_has_it(flags, expected, tmp_path):
    (tmp_path / "cpuinfo").write_text(f"flags\t: {flags}\n")
    assert machine.has_bf16(tmp_path) == expected


def test_a_process_that_ends_while_it_is_measured_has_no_size(forks, monkeypatch):
    texts = [proc_text(forks, "status")]
    monkeypatch.setattr(process_memory, "proc_text", lambda *_: texts.pop() if texts else "")
    assert process_memory.process_memory(forks, exact=True).share == 0
