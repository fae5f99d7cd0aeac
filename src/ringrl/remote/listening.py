"""The run's side of a network, before anything starts: its port, and whether Ray is there."""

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

_RAY_PATIENCE_S = 5.0
_PORT = ".port"
_EVERYWHERE = ("0.0.0.0", "::")


def require_ray(ray_address: str | None) -> None:
    with needing_extra("ray", "--ray-address"):
        if ray_address and not find_spec("ray"):
            raise ImportError("No module named 'ray'")


def open_port(run: RunSpec) -> socket.socket:
    """The supervisor holds it, so a new gateway has the same one."""
    config = run.config
    assert config.listen is not None
    if config.ray_address:
        files_to_sync(run)
        _require_answer(config.ray_address)
    host, port = split_address(config.listen)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listen = partial(socket.create_server, family=family, backlog=socket.SOMAXCONN)
    listener = None
    if not port and config.resume:  # actors that outlived a crash are still calling the old port
        with contextlib.suppress(OSError, ValueError, OverflowError):
            listener = listen((host, int(_port_file(config).read_text())))
    try:
        listener = listener or listen((host, port))
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise RefusedError(
            f"Cannot listen on {config.listen}: {cause}. Give --listen one of this machine's "
            "addresses, or 0.0.0.0, and a free port, or 0 for any."
        ) from None
    listener.setblocking(False)
    return listener


def keep_port(config: RunConfig, listening_fd: int) -> None:
    """Notes the port that the run was given, for a resume that may take any."""
    if config.run_dir:
        with contextlib.suppress(OSError):
            port = split_address(address_of(listening_fd, "localhost"))[1]
            write_atomically(_port_file(config), str(port).encode())


def _port_file(config: RunConfig) -> Path:
    return Path(config.run_dir or "", _PORT).expanduser()


def address_of(listening_fd: int, this_machine: str | None = None) -> str:
    """What another machine should connect to."""
    with socket.socket(fileno=os.dup(listening_fd)) as listener:
        listener.setblocking(False)
        host, port, *_ = listener.getsockname()
    host = this_machine or socket.gethostname() if host in _EVERYWHERE else host
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _require_answer(ray_address: str) -> None:
    """Ray itself would try for many minutes."""
    with contextlib.suppress(ValueError):  # such as "auto"
        address = split_address(ray_address.removeprefix("ray://"))
        try:
            socket.create_connection(address, _RAY_PATIENCE_S).close()
        except OSError as error:
            raise RefusedError(
                f"No Ray cluster answers at {ray_address}: {error.strerror or error}. Start one "
                "with `ray start --head`, and pass the address that it prints."
            ) from None
