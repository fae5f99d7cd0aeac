"""Measuring a process's memory, from whichever files in /proc this kernel has.

Only anonymous memory and page tables count. That leaves out the ring, which is counted once for the
whole run, and mapped files, which the kernel can drop.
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
    """A process's memory in bytes. Every field is 0 if the process is gone."""

    resident: int
    """Anonymous memory, counting in full each page that is shared with fork siblings."""
    share: int
    """Anonymous memory, counting the process's proportional share of each shared page."""
    unshared: int
    """Anonymous memory that no other process shares."""
    page_tables: int


def process_memory(pid: int, *, exact: bool) -> ProcessMemory:
    """`exact` costs a walk of the page tables. Without it, only `resident` is reliable."""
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
    if not anonymous:  # the mappings are unreadable, or the process has just ended
        anonymous = share = unshared = parse_numbers(proc_text(pid, "status")).get("RssAnon", 0)
    return ProcessMemory(anonymous, share, unshared, page_tables)


def private_bytes(pids: Iterable[int]) -> int:
    """Returns the processes' total memory. A shared page is split among those that share it."""
    sizes = (process_memory(pid, exact=True) for pid in pids)
    return sum(size.share + size.page_tables for size in sizes)


def tree_bytes(root: int) -> int:
    return private_bytes(ProcessTree().family(root))


def unshared_tree_bytes(root: int, *, exact: bool = True) -> int:
    """Returns the memory that ending `root` and its descendants would free. Without `exact`, the
    result is an upper bound."""
    sizes = (process_memory(pid, exact=exact) for pid in ProcessTree().family(root))
    return sum(size.unshared + size.page_tables for size in sizes)


def can_see_sharing() -> bool:
    """Whether the kernel reports which pages are shared. gVisor does not, and is recognised by its
    lack of RssAnon, which Linux has had since 4.5."""
    return "RssAnon" in proc_text("self", "status")
