"""The memory that a process holds, by whatever this kernel tells of it.

Only anonymous memory counts, and page tables. That leaves out the ring, which is counted once for
the whole run, and mapped files, which the kernel can drop.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ringrl.core.system.machine import parse_numbers
from ringrl.core.system.process_tree import ProcessTree, proc_text

_MAPPING = re.compile(
    r"^Pss: +(\d+) kB$.*?^Private_Dirty: +(\d+) kB$.*?^Anonymous: +(\d+) kB$",
    re.MULTILINE | re.DOTALL,
)


class ProcessMemory(NamedTuple):
    """In bytes. All are 0 if the process is gone."""

    resident: int
    """With the whole of each page that it shares with its fork siblings."""
    share: int
    """With its proportional share of those pages."""
    unshared: int
    """Without them."""
    page_tables: int


def process_memory(pid: int, *, exact: bool) -> ProcessMemory:
    """`exact` costs a walk of its page tables. Without it, only `resident` can be relied on."""
    status = parse_numbers(proc_text(pid, "status"))
    resident, page_tables = status.get("RssAnon"), status.get("VmPTE", 0)
    if resident is not None and not exact:
        return ProcessMemory(resident, resident, resident, page_tables)
    rollup = parse_numbers(proc_text(pid, "smaps_rollup"))
    if resident is not None and "Pss_Anon" in rollup:
        return ProcessMemory(resident, rollup["Pss_Anon"], rollup["Private_Dirty"], page_tables)
    # Before Linux 5.3, and in gVisor, only the list of mappings tells the kinds of memory apart.
    anonymous = share = unshared = 0
    for sizes in _MAPPING.findall(proc_text(pid, "smaps")):
        pss, dirty, anon = (int(size) * 1024 for size in sizes)
        anonymous += anon
        share += min(pss, anon)
        unshared += min(dirty, anon)
    if not anonymous:  # its mappings are not ours to read, or it has just ended
        anonymous = share = unshared = parse_numbers(proc_text(pid, "status")).get("RssAnon", 0)
    return ProcessMemory(anonymous, share, unshared, page_tables)


def private_bytes(pids: Iterable[int]) -> int:
    """What forked processes share is split among them."""
    sizes = (process_memory(pid, exact=True) for pid in pids)
    return sum(size.share + size.page_tables for size in sizes)


def tree_bytes(root: int) -> int:
    return private_bytes(ProcessTree().family(root))


def unshared_tree_bytes(root: int, *, exact: bool = True) -> int:
    """What ending this process and its descendants would give back. Unless `exact`, at most."""
    sizes = (process_memory(pid, exact=exact) for pid in ProcessTree().family(root))
    return sum(size.unshared + size.page_tables for size in sizes)


def can_see_sharing() -> bool:
    """gVisor reports every page as unshared. It is known by the lack of this line, which Linux has
    had since 4.5."""
    return "RssAnon" in proc_text("self", "status")
