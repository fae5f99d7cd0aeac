"""A remote actor's sink, which packs rows and sends them while the gateway gives credit."""

import time
from collections.abc import Callable, Mapping

import msgpack

from ringrl.core.errors import RingrlError
from ringrl.core.specs import RunSpec
from ringrl.core.system import heartbeat
from ringrl.protocol.actor_report import ActorReport
from ringrl.protocol.adjustments import Adjustments
from ringrl.protocol.curve import Caller
from ringrl.protocol.messages import Refusal
from ringrl.protocol.remote_messages import (
    Admission,
    Credit,
    Delivery,
    Resend,
    RunEnded,
    SessionEnded,
)
from ringrl.shm.layout import record_dtype
from ringrl.shm.packets import PacketWriter

MOST_HELD_BYTES = 1 << 20
"""An actor stops sending while this many of its bytes have yet to reach the ring."""
MOST_EPISODE_BYTES = 64 << 10
"""An actor sends a delivery once its episode records take this many bytes."""
_SEND_EVERY_S = 0.025
_KEEPALIVE_EVERY_S = 1.0
_WAIT_S, _LAST_DELIVERY_S = 0.25, 0.5


class RemoteSink:
    def __init__(self, caller: Caller, run: RunSpec) -> None:
        self._caller = caller
        self.writer = PacketWriter(record_dtype(run.env, run.replay), run.config.streams_per_actor)
        self._credit = Credit(limit=0, taken_bytes=0, env_steps=0)
        self.report: Callable[[], ActorReport | None] = lambda: None
        self.on_adjustments: Callable[[Adjustments], object] = lambda adjustments: None
        self._adjustments_version = 0
        self._pack = msgpack.Packer().pack
        self._sent_at_s = self._linger_s = 0.0
        self._has_run_ended = False
        self._begin_session()

    @property
    def env_steps(self) -> int:
        return self._credit.env_steps

    @property
    def has_had_grant(self) -> bool:
        return self._credit.limit > 0

    def has_room(self) -> bool:
        if not self._fits():
            self._take_messages()
        return self._fits()

    def burst_steps(self) -> int:
        """Returns 1 at most, since the episodes of any step may fill a delivery."""
        return int(self.has_room())

    def count_episode(
        self, episode_return: float, info: Mapping[str, float], length: int = 1, env: int = 0
    ) -> None:
        self._episodes.append(record := self._pack((self.steps, episode_return, length, info, env)))
        self._episode_bytes += len(record)

    def commit_if_due(self, *, waiting: bool) -> None:
        since_s = time.monotonic() - self._sent_at_s
        is_full = self._is_full()
        has_news = self.steps > self._sent_steps or self._unsent or self._episodes or is_full
        if has_news and (waiting or since_s >= _SEND_EVERY_S or is_full):
            self._deliver()
        elif since_s >= _KEEPALIVE_EVERY_S:  # the delivery's number also reveals a lost one
            self._caller.send(self._delivery([]))
        else:
            return
        self._sent_at_s = time.monotonic()
        self._after_sending()

    def commit_again(self) -> None:
        """Makes a delivery or a heartbeat due at once."""
        self._sent_at_s = 0.0

    def wait(self) -> None:
        self._caller.wait(_WAIT_S)

    def commit_last(self) -> None:
        self._deliver()
        self._linger_s = _LAST_DELIVERY_S

    def close(self) -> None:
        self._caller.close(self._linger_s)

    def _begin_session(self) -> None:
        self.writer.clear()
        self.steps = self._number = self._sent_bytes = self._sent_steps = self._episode_bytes = 0
        self._credit = Credit(limit=0, taken_bytes=0, env_steps=self._credit.env_steps)
        self._episodes: list[bytes] = []
        self._unsent: tuple[Delivery, bytes] | None = None

    def _after_sending(self) -> None:
        self._take_messages()

    def _is_full(self) -> bool:
        return self._episode_bytes >= MOST_EPISODE_BYTES or not self.writer.has_room()

    def _fits(self) -> bool:
        return (
            self.steps < self._credit.limit
            and self._sent_bytes - self._credit.taken_bytes < MOST_HELD_BYTES
            and self._unsent is None
            and not self._has_run_ended
            and not self._is_full()
        )

    def _deliver(self) -> None:
        if self._unsent is None:
            self._number += 1
            self._unsent = self._delivery(self._episodes), self.writer.take()
            self._episodes, self._episode_bytes, self._sent_steps = [], 0, self.steps
        if self._caller.send(*self._unsent):
            self._note_sent(*self._unsent)
            self._unsent = None

    def _delivery(self, episodes: list[bytes]) -> Delivery:
        version = self._adjustments_version
        return Delivery(self._number, episodes, version, self.steps, self.report())

    def _note_sent(self, delivery: Delivery, packet: bytes) -> None:
        self._sent_bytes += delivery.size_with(packet)

    def _take_messages(self) -> None:
        # A repeated Hello is answered again, so a late Admission or Refusal may arrive here.
        expected = Credit, Resend, SessionEnded, RunEnded, Admission, Refusal
        for message, _ in self._caller.receive(*expected):
            self._take(message)

    def _take(self, message: object) -> None:
        match message:
            case Credit():
                if message.adjustments:
                    self.on_adjustments(message.adjustments)
                    self._adjustments_version = message.adjustments.version
                self._credit = message
                if message.taken_bytes:
                    heartbeat.reach(heartbeat.Stage.PRODUCTIVE)
            case SessionEnded(reason) if not self._has_run_ended:
                raise RingrlError(f"The gateway ended this actor's session: {reason}.")
            case RunEnded():
                # The relay hears of the end too, and stops this actor.
                self._has_run_ended = True
