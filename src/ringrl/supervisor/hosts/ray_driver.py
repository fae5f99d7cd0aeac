"""`--ray-address`: Ray places one slot for each remote actor, and places it again if it is lost.

Ray carries the user's code and the key. Rows and weights go through the gateway, never through Ray.
"""

import logging
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from ringrl.core.errors import RefusedError, RingrlError, needing_extra
from ringrl.core.system import heartbeat
from ringrl.core.system.files import HeldPath
from ringrl.protocol.keys import ACTOR_KEY, Key
from ringrl.protocol.membership import Membership
from ringrl.protocol.messages import Notice
from ringrl.remote.code_sync import gather_code
from ringrl.remote.listening import address_of
from ringrl.supervisor.hosts.shared_relay import Orders, hold_slot

_CHECK_EVERY_S = 0.25
_NOTICE_EVERY_S = 10.0


class _Slot:
    """A Ray actor that holds one slot. The work starts in the constructor, which Ray runs again as
    soon as a node dies. A method call would be retried only once its connection had timed out."""

    def __init__(self, orders: Orders) -> None:
        here = Path.cwd()  # Ray puts the shipped code in the working folder
        moved = {old: str(here / new) for old, new in orders.moved.items()}
        self._holding = ThreadPoolExecutor(1).submit(hold_slot, replace(orders, moved=moved))

    def wait(self) -> None:
        self._holding.result()


def drive(membership: Membership) -> None:
    run, config = membership.run, membership.run.config
    assert config.run_dir is not None
    assert membership.listening_fd is not None
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Under `uv run`, Ray would start its workers through uv too, in a copy of the working folder.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    with needing_extra("ray", "--ray-address"):
        import ray

    with tempfile.TemporaryDirectory(prefix="ringrl-ray-") as staging:
        moved = gather_code(run, Path(staging))
        try:
            ray.init(
                config.ray_address,
                runtime_env={"working_dir": staging} if moved else None,
                logging_level=logging.WARNING,
            )
        except (OSError, RuntimeError, ValueError) as error:
            raise RefusedError(
                f"Cannot join the Ray cluster at {config.ray_address}: {error}"
            ) from None
    try:
        address = address_of(membership.listening_fd, ray.util.get_node_ip_address())
        orders = Orders(address, str(Key.read(HeldPath(config.run_dir, ACTOR_KEY))), moved)
        options = {"max_restarts": -1, "max_task_retries": -1, "scheduling_strategy": "SPREAD"}
        slot = ray.remote(num_cpus=1, **options)(_Slot)
        slots = [slot.remote(orders) for _ in range(config.remote_actors)]
        heartbeat.reach(heartbeat.Stage.WARM)
        _follow(ray, [each.wait.remote() for each in slots], membership)
    finally:
        ray.shutdown()


def _follow(ray: Any, slots: list[Any], membership: Membership) -> None:
    supervisor = membership.supervisor
    assert supervisor is not None
    told_cpus, next_notice_s = None, time.monotonic() + _NOTICE_EVERY_S
    while not supervisor.readable(_CHECK_EVERY_S):
        heartbeat.beat()
        ended, slots = ray.wait(slots, timeout=0) if slots else ([], [])
        try:
            ray.get(ended)
        except ray.exceptions.RayTaskError as error:
            raise RingrlError(f"A remote actor cannot go on. {error.cause}") from None
        except ray.exceptions.RayError as error:
            raise RingrlError(
                f"Ray cannot start an actor. Is ringrl on each node? {error}"
            ) from None
        if time.monotonic() >= next_notice_s:
            next_notice_s = time.monotonic() + _NOTICE_EVERY_S
            cpus = int(ray.cluster_resources().get("CPU", 0))
            if cpus < len(slots) and cpus != told_cpus:
                waiting = f"{len(slots) - cpus} of the {len(slots)} remote actors wait"
                supervisor.send(Notice(f"{waiting} for a CPU: the Ray cluster has {cpus}."))
            told_cpus = cpus
