"""Prepares a run for remote actors: opens its port, and checks that Ray is reachable."""

import contextlib
import os
import socket
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from ringrl.core.config import RunConfig, split_address
from ringrl.core.errors import RefusedError, needing_extra
from ringrl.core.specs import RunSpec
from ringrl.core.system.files import write_atomically
from ringrl.remote.code_sync import files_to_sync

_RAY_TIMEOUT_S = 5.0
_PORT = ".port"
_WILDCARD_HOSTS = ("0.0.0.0", "::")


def require_ray(ray_address: str | None) -> None:
    with needing_extra("ray", "--ray-address"):
        if ray_address and not find_spec("ray"):
            raise ImportError("No module named 'ray'")


def open_port(run: RunSpec) -> socket.socket:
    """Opens the listening socket. The supervisor holds it, so it outlives a gateway's restart."""
    config = run.config
    assert config.listen is not None
    if config.ray_address:
        files_to_sync(run)
        _require_reachable(config.ray_address)
    return listen_at(config.listen, config.run_dir if config.resume else None)


def listen_at(address: str, resumed_dir: str | None) -> socket.socket:
    host, port = split_address(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listen = partial(socket.create_server, family=family, backlog=socket.SOMAXCONN)
    listener = None
    if not port and resumed_dir:  # Actors that outlived a crash still connect to the old port.
        with contextlib.suppress(OSError, ValueError, OverflowError):
            listener = listen((host, int(_port_file(resumed_dir).read_text())))
    try:
        listener = listener or listen((host, port))
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise RefusedError(
            f"Cannot listen on {address}: {cause}. Give --listen one of this machine's "
            "addresses, or 0.0.0.0, and a free port, or 0 for any."
        ) from None
    listener.setblocking(False)
    return listener


def keep_port(config: RunConfig, listening_fd: int) -> None:
    """Records the run's port, so that a resume with port 0 can reuse it."""
    if config.run_dir:
        with contextlib.suppress(OSError):
            port = split_address(address_of(listening_fd, "localhost"))[1]
            write_atomically(_port_file(config.run_dir), str(port).encode())


def _port_file(run_dir: str) -> Path:
    return Path(run_dir, _PORT).expanduser()


def address_of(listening_fd: int, this_machine: str | None = None) -> str:
    """Returns the address to which another machine should connect."""
    with socket.socket(fileno=os.dup(listening_fd)) as listener:
        listener.setblocking(False)
        host, port, *_ = listener.getsockname()
    host = this_machine or socket.gethostname() if host in _WILDCARD_HOSTS else host
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _require_reachable(ray_address: str) -> None:
    """Fails fast if the cluster is unreachable. Ray itself would retry for many minutes."""
    with contextlib.suppress(ValueError):  # An address such as "auto" has no host to check.
        address = split_address(ray_address.removeprefix("ray://"))
        try:
            socket.create_connection(address, _RAY_TIMEOUT_S).close()
        except OSError as error:
            raise RefusedError(
                f"No Ray cluster answers at {ray_address}: {error.strerror or error}. Start one "
                "with `ray start --head`, and pass the address that it prints."
            ) from None
