"""Machines made of namespaces, joined by cables and by nothing else. None has a route out."""

import os
import shlex
import signal
import subprocess
from pathlib import Path

from runs import needs_command, wait_for

UNSHARE = [
    "unshare",
    "--net",
    "--uts",
    "--mount",
    "--pid",
    "--fork",
    "--mount-proc",
    "--kill-child",
]
needs_hosts = needs_command(*UNSHARE, "ip", "link", "add", "name", "one", "type", "veth")


class Host:
    def __init__(self, ringrl, name, number, hidden=()):
        """The host has its own /mnt and /dev/shm, and cannot see into the `hidden` folders."""
        self.ringrl, self.name, self.address = ringrl, name, f"10.77.0.{number}"
        self._holder = ringrl.start([*UNSHARE, "sleep", "infinity"])
        children = Path(f"/proc/{self._holder.pid}/task/{self._holder.pid}/children")
        self.pid = int(wait_for(children.read_text))
        wait_for(lambda: Path(f"/proc/{self.pid}/comm").read_text() == "sleep\n")
        # Keeps the network namespace alive after a power-off, or the peer would lose its address.
        ringrl.start(["nsenter", f"--target={self.pid}", "-n", "sleep", "infinity"])
        proxies = [f"--unset={name}" for name in os.environ if name.lower().endswith("_proxy")]
        self.prefix = ["nsenter", f"--target={self.pid}", "-n", "-u", "-m", "-p"]
        self.prefix += [f"--wdns={ringrl.folder}", "env", *proxies]
        names = ringrl.folder / f"{name}.hosts"
        names.write_text(f"127.0.0.1 localhost\n{self.address} {name}\n")
        self.run(f"hostname {name}", "ip link set lo up", f"mount --bind {names} /etc/hosts")
        self.run(*(f"mount -t tmpfs none {folder}" for folder in ("/mnt", "/dev/shm", *hidden)))

    def __call__(self, line, **options):
        return self.ringrl(line, prefix=self.prefix, **options)

    def run(self, *lines):
        for line in lines:
            subprocess.run([*self.prefix, *shlex.split(line)], check=True)

    def power_off(self):
        """Takes the link down first, so that the peer sees no connection close."""
        self.run("ip link set cable down")
        os.kill(self.pid, signal.SIGKILL)

    def cable_bytes(self):
        """Returns the bytes received and sent, headers included."""
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        (numbers,) = (line.partition(":")[2].split() for line in lines if "cable:" in line)
        return int(numbers[0]), int(numbers[8])

    def tries_to_leave(self):
        """The kernel's count of packets and connections for which it had no route."""
        names, numbers = Path(f"/proc/{self.pid}/net/snmp").read_text().splitlines()[:2]
        return int(dict(zip(names.split(), numbers.split(), strict=True))["OutNoRoutes"])


def join_by_cable(one, other):
    cable = f"ip link add name cable type veth peer name cable netns {other.pid}"
    subprocess.run(["nsenter", f"--target={one.pid}", "-n", *cable.split()], check=True)
    for host in (one, other):
        host.run(f"ip address add {host.address}/24 dev cable", "ip link set cable up")
