"""The gateway's state for one remote actor. To the learner, a session looks like a local actor.

The learner's step limit governs what enters the ring, so the replay ratio holds. The actor may run
a window of steps ahead of that limit, and its packets wait here. The window hides the network's
round-trip time.
"""

import contextlib
import sys
import time
from collections import deque
from dataclasses import replace

from ringrl.actors.remote_sink import MOST_EPISODE_BYTES, MOST_HELD_BYTES
from ringrl.actors.sink import Sink
from ringrl.core.specs import RunSpec
from ringrl.protocol.actor_report import ActorReport
from ringrl.protocol.adjustments import Adjustments
from ringrl.protocol.link import ClosedError
from ringrl.protocol.membership import Membership
from ringrl.protocol.messages import RemoteActor, Stop
from ringrl.protocol.remote_messages import Credit, Delivery, Hello, Resend
from ringrl.protocol.wire import MalformedError
from ringrl.remote.unpacking import MOST_RECORD_BYTES, Unpacked, Unpacker, checked_report
from ringrl.shm.layout import record_dtype
from ringrl.shm.packets import most_bytes

WINDOW_S = 0.25
"""The window is `_LEAST_WINDOW_STEPS` or more, plus the steps that the ring took in this time."""
_LEAST_WINDOW_STEPS = 64
_MOST_DELIVERIES = 4096
_RATE_OVER_S = 5.0


def most_delivery_bytes(run: RunSpec) -> int:
    """Returns the largest possible size of a packet together with its episode records."""
    streams = run.config.streams_per_actor
    packet_bytes = most_bytes(record_dtype(run.env, run.replay).itemsize, streams)
    return packet_bytes + MOST_EPISODE_BYTES + streams * MOST_RECORD_BYTES


class Session:
    def __init__(self, hello: Hello, membership: Membership) -> None:
        run = membership.run
        streams = run.config.streams_per_actor
        self.hello, self.membership = hello, membership
        self.sink = Sink(membership, streams, shares_context=True)
        self.heard_s = time.monotonic()
        self.private_bytes = 0
        self._unpacker = Unpacker(
            run.env, run.replay, streams, run.config.agents, may_drop=run.config.real_time
        )
        self._least_window = max(_LEAST_WINDOW_STEPS, 2 * streams) * run.env.action_repeat
        # Steps that wait here age, which an on-policy algorithm can bear for about one rollout.
        rollout = run.replay.rollout_steps(run.config.batch_size, streams) * run.env.action_repeat
        self._most_recent_steps = rollout if run.replay.is_on_policy else sys.maxsize
        self._most_held_bytes = MOST_HELD_BYTES + most_delivery_bytes(run)
        self._waiting: deque[tuple[Delivery, bytes]] = deque()
        self._writing: tuple[Delivery, Unpacked] | None = None
        self._rows_written = self._writing_bytes = 0
        self._number = self._received_bytes = self._taken_bytes = 0
        self._in_window: deque[tuple[float, int]] = deque()
        self._rate_samples = deque([(self.heard_s, 0)])
        self._last_credit: Credit | None = None
        self._adjustments, self._applied_version = membership.adjustments, 0
        self._is_robot, self._must_stop = run.config.real_time, False
        self._actors_report: ActorReport | None = None
        self.sink.report = self._report

    def receive(self, delivery: Delivery, packet: bytes | None) -> Resend | None:
        """Returns a request for the deliveries that a robot's heartbeat shows to be lost."""
        self.heard_s = time.monotonic()
        if delivery.number != self._number + (packet is not None):
            if not self._is_robot:
                raise MalformedError("a packet was lost on the way")
            self._last_credit = None
            return Resend(self._number) if packet is None else None
        self._number, self._applied_version = delivery.number, delivery.adjustments_version
        if delivery.report:
            self._actors_report = checked_report(delivery.report)
        if packet is None:
            self._last_credit = None  # The last credit may have been lost, so send it again.
            return None
        self._received_bytes += delivery.size_with(packet)
        is_over = self._received_bytes - self._taken_bytes > self._most_held_bytes
        if is_over or len(self._waiting) >= _MOST_DELIVERIES:
            raise MalformedError("it sent more than its credit allows")
        self._waiting.append((delivery, packet))
        return None

    def advance(self) -> Credit | None:
        """Writes the rows that the learner allows. Returns the actor's credit if it has changed."""
        self._take_adjustments()
        sink = self.sink
        while sink.has_room(look=True) and self._write_next():
            sink.commit_if_due(waiting=False)
        sink.commit_if_due(waiting=not sink.has_room() or self._writing is not None)
        if not sink.has_had_grant or (
            self._last_credit and self._last_credit.taken_bytes == self._taken_bytes
        ):
            return None
        while self._in_window and self._in_window[0][0] < time.monotonic() - WINDOW_S:
            self._in_window.popleft()
        recent = sink.steps - self._in_window[0][1] if self._in_window else 0
        limit = sink.steps + self._least_window + min(recent, self._most_recent_steps)
        has_changes = self._adjustments.version > self._applied_version
        changes = self._adjustments.after(self._applied_version) if has_changes else None
        self._last_credit = Credit(
            limit, self._taken_bytes, sink.env_steps, changes, self._must_stop
        )
        return self._last_credit

    def describe(self) -> RemoteActor:
        now_s, samples = time.monotonic(), self._rate_samples
        while len(samples) > 1 and samples[0][0] < now_s - _RATE_OVER_S:
            samples.popleft()
        rate = (self.sink.steps - samples[0][1]) / max(now_s - samples[0][0], WINDOW_S)
        samples.append((now_s, self.sink.steps))
        hello, slot = self.hello, self.membership.slot
        return RemoteActor(slot, hello.host, hello.pid, self.sink.steps, rate, self.private_bytes)

    def close(self) -> None:
        self.sink.commit_last()
        self.sink.close()
        self.membership.close()

    def _report(self) -> ActorReport | None:
        report, is_behind = self._actors_report, self._waiting or self._writing
        return replace(report, has_stopped=False) if report and is_behind else report

    def _take_adjustments(self) -> None:
        link = self.membership.supervisor
        # The gateway learns of the run's end through its own link.
        with contextlib.suppress(ClosedError):
            while link and link.readable():
                if isinstance(message := link.receive(Adjustments, Stop), Adjustments):
                    self._adjustments = self._adjustments.merged(message)
                else:
                    self._must_stop = True
                self._last_credit = None

    def _write_next(self) -> bool:
        """Writes one packet. Returns False if there is none, or if it must wait for a lease."""
        if self._writing is None:
            if not self._waiting:
                return False
            delivery, packet = self._waiting.popleft()
            self._writing = delivery, self._unpacker.unpack(delivery, packet)
            self._rows_written, self._writing_bytes = 0, delivery.size_with(packet)
        sink, (delivery, rows) = self.sink, self._writing
        self._rows_written = sink.writer.extend(
            rows.words, rows.flags, rows.streams, done=self._rows_written
        )
        if self._rows_written < len(rows.flags):
            return False
        self._writing = None
        self._taken_bytes += self._writing_bytes
        self._in_window.append((time.monotonic(), sink.steps))
        sink.steps = self._unpacker.steps
        sink.episodes += delivery.episodes
        return True
