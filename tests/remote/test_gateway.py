"""Tests the gateway's parser against a reference implementation, and its checks on corrupt
input."""

import contextlib
import os
import socket
from dataclasses import replace
from types import SimpleNamespace

import msgpack
import numba
import numpy as np
import pytest

from ringrl import __version__
from ringrl.actors.playing import Player
from ringrl.actors.rows import RowMaker
from ringrl.core.specs import ReplaySpec, RunSpec, WeightSpec
from ringrl.envs.gym import GymEnvironments
from ringrl.learner.counters import Counters
from ringrl.learner.flow import FlowControl
from ringrl.learner.service import ActorService
from ringrl.protocol.keys import new_keys
from ringrl.protocol.membership import Membership
from ringrl.protocol.messages import LiveActors
from ringrl.protocol.remote_messages import Delivery, Hello, Poll, task_checksum
from ringrl.protocol.sockets import LearnerSocket
from ringrl.protocol.wire import MalformedError, encode
from ringrl.remote import code_sync
from ringrl.remote.connection import Connection
from ringrl.remote.gateway import Gateway
from ringrl.remote.unpacking import Unpacker
from ringrl.shm import packets
from ringrl.shm.codec import CONTEXT, ENDED, FIRST, OVERRIDDEN
from ringrl.shm.layout import as_words, record_dtype
from ringrl.shm.memory import reserve
from ringrl.shm.weights import WeightsReader, WeightsWriter, weights_memory_bytes

from counting import Checker, Counting, RandomPolicy, check_batch, starts_in
from rigs import COUNTING, Ring, make_config
from spaces_zoo import Zoo

STREAMS = 2
REPLAY = Checker().replay_spec(COUNTING)
RECORD = record_dtype(COUNTING, REPLAY)
WORDS = RECORD.itemsize // 8


def deliveries(count, steps=6):
    """Returns deliveries, each with its packet and the rows in that packet."""
    environments, writer, rows = (
        GymEnvironments(Counting, STREAMS, None),
        packets.PacketWriter(RECORD, STREAMS),
        [],
    )
    extend = writer.extend

    def noting(records, flags, streams):
        rows.extend(
            row for row in zip(streams, flags, records.tolist(), strict=True) if row[1] >= 0
        )
        return extend(records, flags, streams)

    writer.extend, everything = noting, np.ones(STREAMS, bool)
    player = Player(environments, RandomPolicy(0), REPLAY.history)
    player.reset(everything, [1, 2])
    maker = RowMaker(writer, environments, REPLAY)
    maker.record_reset(everything)
    maker.flush()
    for number in range(1, count + 1):
        episodes = []
        for step in range((number - 1) * steps + 1, number * steps + 1):
            decision, ended = player.step(0, evaluation=False)
            maker.record_step(decision)
            for i in np.flatnonzero(ended).tolist():
                result = environments.episode_returns.item(i), environments.episode_steps.item(i)
                episodes.append(msgpack.packb((step * STREAMS, *result, {"stream": i}, i)))
            player.reset(ended)
            maker.record_reset(ended)
            maker.flush()
        yield Delivery(number, episodes), writer.take(), rows.copy()
        rows.clear()


def slow_unpack(words, previous, is_open):
    """A reference parser on plain lists. It returns None for a malformed packet."""
    rows = []
    while words:
        header = words[0] % 2**64
        size, stream, flags = header % 2**32, header >> 32 & 0xFFFF, header >> 48
        data, words = words[1 : 1 + size], words[1 + size :]
        if len(data) < size or size > WORDS or stream >= STREAMS:
            return None
        allowed = (0, 2, 4, 6, 32, 34, 36, 38) if is_open[stream] else (FIRST,)
        if flags & ~CONTEXT not in allowed + tuple(x | OVERRIDDEN for x in allowed if x != FIRST):
            return None
        is_open[stream], place = not flags & ENDED, -1
        if size == WORDS:
            previous[stream], data = data, []
        while data:
            gaps, values, data = (data[0] % 2**64).to_bytes(8, "little"), data[1:9], data[9:]
            for gap, value in zip(gaps, values, strict=False):
                if (place := place + gap + 1) >= WORDS:
                    return None
                previous[stream][place] = value
        rows.append((stream, flags, previous[stream].copy()))
    return rows


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at, size = rng.integers(len(data) + 1), rng.choice([1, 8, 64])
        match rng.integers(5):
            case 0:
                del data[at & -8 : (at & -8) + size]
            case 1:
                data[at & -8 : at & -8] = rng.bytes(size)
            case 2:
                del data[at & -size :]
            case 3 if at < len(data):
                data[at] = rng.choice([0, 1, 2, WORDS - 1, WORDS, WORDS + 1, 127, 128, 255])
            case _ if at < len(data):
                data[at % rng.choice([8, len(data)])] ^= 1 << rng.integers(8)
    return bytes(data)


def test_rows_arrive_as_they_were_written():
    unpacker, previous, is_open = (
        Unpacker(COUNTING, REPLAY, STREAMS),
        [[0] * WORDS for _ in range(2)],
        [False] * 2,
    )
    for delivery, packet, rows in deliveries(30):
        found = unpacker.unpack(delivery, packet)
        assert list(zip(found.streams, found.flags, found.words.tolist(), strict=True)) == rows
        assert slow_unpack(np.frombuffer(packet, np.int64).tolist(), previous, is_open) == rows


@pytest.mark.parametrize("tries", [3000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_no_damage_makes_a_kernel_leave_its_arrays(tries):
    """Compiles the kernels with bounds checks.

    Slices clip silently, which `slow_unpack` catches.
    """
    find_fault, unpack = (
        numba.njit(k.py_func, boundscheck=True) for k in (packets.find_fault, packets.unpack)
    )
    rng, faults = np.random.default_rng(0), set()
    originals = [next(deliveries(1, steps))[1] for steps in (1, 3, 30)]
    for attempt in range(tries):
        data = damaged(originals[attempt % 3], rng)
        packet = np.frombuffer(data[: len(data) & -8], np.int64)
        fault, rows = find_fault(packet, WORDS, 1000, np.zeros(STREAMS, bool))
        expected = slow_unpack(packet.tolist(), [[0] * WORDS for _ in range(2)], [False] * 2)
        assert bool(fault) == (expected is None)
        faults.add(fault)
        if not fault:
            words, streams, flags = np.zeros((rows, WORDS), int), *np.zeros((2, rows), int)
            unpack(packet, np.zeros((STREAMS, WORDS), int), words, streams, flags)
            assert list(zip(streams, flags, words.tolist(), strict=True)) == expected
    assert faults == {0, 1, 2, 3, 4, 5}
    with pytest.raises(IndexError):  # This shows that the checks are on, in the codec too.
        unpack(np.array([2, 255, 1]), *np.zeros((2, 1, WORDS), int), *np.zeros((2, 1), int))


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("action", 3),
        ("action", -1),
        ("reward", 1e300),
        ("note", np.nan),
        ("action_mask", 0),
        ("action_mask", 2),
        ("observation", 3),
    ],
)
def test_a_value_that_no_local_actor_could_store_is_refused(column, value):
    env = replace(GymEnvironments(lambda: Zoo("Discrete"), 1, None).spec, has_action_masks=True)
    replay = ReplaySpec(extras={"note": WeightSpec((2,), "float32")})
    writer = packets.PacketWriter(record_dtype(env, replay), 1)
    records = np.zeros(1, writer.record)
    records["action_mask"] = True
    writer.extend(as_words(records), np.array([FIRST]), np.array([0]))
    unpacker = Unpacker(env, replay, 1)
    unpacker.unpack(Delivery(1, []), writer.take())
    values = records[column]
    (values.view(np.uint8) if values.dtype == bool else values)[...] = value
    writer.extend(as_words(records), np.array([0]), np.array([0]))
    with pytest.raises(MalformedError, match=column.replace("_", ".")):
        unpacker.unpack(Delivery(2, []), writer.take())


WEIGHTS = {"w": WeightSpec((1,), "int64"), "big": WeightSpec((1 << 17,), "int64", is_frozen=True)}


class Rig:
    """A gateway with a learner's service, in this process. Messages are handed straight to it."""

    def __init__(self, stack):
        self.ring, self.epoch, weights = Ring(), 1, WEIGHTS
        config = make_config(envs_per_actor=STREAMS, samples_per_insert=float("inf"))
        run = self.run = RunSpec(
            config=config,
            env=COUNTING,
            replay=REPLAY,
            ring=self.ring.shape,
            weights=weights,
            working_dir="",
        )
        endpoint, ledger = f"inproc://{id(self)}", self.ring.ledger
        learner = stack.enter_context(contextlib.closing(LearnerSocket(endpoint)))
        self.service = ActorService(
            config, 1, learner, ledger, Counters(ledger.counters), FlowControl(config, 0)
        )
        port = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        stack.callback(os.close, weights_fd := reserve("test", weights_memory_bytes(weights)))
        self.weights = WeightsWriter(weights_fd, weights)
        own = Membership(
            run=run,
            epoch=1,
            endpoint=endpoint,
            ring_fd=-1,
            weights_fd=weights_fd,
            listening_fd=port.fileno(),
        )

        def take_slot():
            self.epoch += 1
            fds = {"ring_fd": os.dup(self.ring.fd), "weights_fd": os.dup(weights_fd)}
            return replace(own, epoch=self.epoch, listening_fd=None, **fds)

        self.gateway = stack.enter_context(
            contextlib.closing(Gateway(own, new_keys()[0], take_slot))
        )

    def give(self, *frames, sender=b"actor"):
        self.gateway.take(sender, list(frames))
        for _ in range(3):
            self.service.serve()
            self.gateway.advance_all()
        live = [session.membership.epoch for session in self.gateway._sessions.values()]
        self.service.follow(LiveActors(live, self.epoch + 1))


HELLO = Hello(__version__, "machine", "host", "actor 0", 1)


@pytest.fixture
def rig():
    with contextlib.ExitStack() as stack:
        yield Rig(stack)


@pytest.mark.parametrize("fault", ["lost", "repeated"])
def test_a_lost_or_repeated_packet_ends_the_session_and_keeps_what_came_before(rig, fault):
    rig.give(encode(HELLO))
    sent = list(deliveries(6))
    for delivery, packet, _ in sent[:3] + sent[4 if fault == "lost" else 2 :]:
        rig.give(encode(delivery), packet)
    assert (rig.gateway.rejected, rig.ring.ledger.owners()) == (1, [])
    check_batch(batch := rig.ring.everything(), cuts=True)
    assert len(set(starts_in(batch))) == len(batch.steps) == 3 * 6 * STREAMS


def test_a_relay_is_sent_frozen_weights_only_when_it_lacks_them(rig, monkeypatch):
    answers, sizes = [], []

    def answer(sender, message, *attached):
        answers.append((message, attached))
        sizes.extend(map(len, attached))

    monkeypatch.setattr(rig.gateway._socket, "send", answer)
    caller = SimpleNamespace(
        send=lambda poll: rig.gateway.take(b"relay", [encode(poll)]) or True,
        receive=lambda *_: [answers.pop()] if answers else [],
        close=lambda _: None,
    )
    with contextlib.closing(Connection(caller)) as relay:
        for version, frozen in enumerate([7, 7, 7, 8, 8], 1):
            weights = {"w": np.array([version]), "big": np.full(1 << 17, frozen)}
            rig.weights.publish(weights, 0)
            for _ in range(8):
                relay._next_request_s = 0
                relay.step({})
            np.testing.assert_equal(WeightsReader(relay.fds[0], WEIGHTS).read_newer(), weights)
    assert [size > 1 << 20 for size in sizes] == [True, False, False, False, True, False]


def test_only_actors_that_have_the_run_as_it_is_now_are_admitted(rig):
    other = task_checksum(replace(rig.run, config=replace(rig.run.config, env_kwargs={"a": 1})))
    present = rig.gateway._edition
    for edition, sessions in [(f"{other}/0", 0), (f"{task_checksum(rig.run)}/0", 0), (present, 1)]:
        rig.give(encode(replace(HELLO, machine=f"machine/{edition}")))
        assert len(rig.gateway._sessions) == sessions


def test_an_actor_that_ignores_its_credit_is_cut_off(rig):
    rig.gateway.take(b"actor", [encode(HELLO)])
    for number in range(1, 100):
        rig.gateway.take(b"actor", [encode(Delivery(number, [])), bytes(1 << 16)])
    assert (rig.gateway.rejected, rig.gateway._sessions) == (1, {})


@pytest.mark.parametrize("tries", [300, pytest.param(30_000, marks=pytest.mark.slow)])
def test_no_damaged_message_crashes_the_gateway_or_spoils_the_ring(rig, tries):
    rng, sent = np.random.default_rng(0), list(deliveries(3))
    poll = Poll(__version__, "machine", 1, {"actor 0": 5}, wants_weights_after=0)
    for attempt in range(tries):
        messages = [
            [encode(HELLO)],
            [encode(poll)],
            *([encode(d), packet] for d, packet, _ in sent),
        ]
        frames = messages[rng.integers(len(messages))]
        part = rng.integers(len(frames))
        frames[part] = damaged(frames[part], rng)
        for frames in [*messages, [encode(replace(poll, is_leaving=True))]]:
            rig.give(*frames, sender=b"%d" % attempt)
        # A corrupt Hello may have opened a session for another machine.
        for sender in list(rig.gateway._sessions):
            rig.give(b"", sender=sender)
        if rig.ring.ledger.transitions:
            batch = rig.ring.everything()
            assert 1 <= batch.steps.min() <= batch.steps.max() <= REPLAY.lookahead
            assert 0 <= batch.actions.min() <= batch.actions.max() < 4
            assert batch.rewards.isfinite().all()
    assert rig.gateway.rejected > tries / 3
    assert rig.ring.ledger.env_steps > tries * 5


def test_code_is_shipped_without_runs_or_environments_and_found_in_its_new_place(tmp_path):
    names = ["sim/env.py", "sim/data.csv", ".git/x", "venv/pyvenv.cfg", "runs/a/metrics.jsonl"]
    for path in [*(tmp_path / "work" / name for name in names), tmp_path / "lib/net.py"]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    config = make_config(
        env=f"{tmp_path}/work/sim/env.py:Env", set={"encoder": f"{tmp_path}/lib/net.py:Net"}
    )
    run = RunSpec(
        config=config,
        env=COUNTING,
        replay=REPLAY,
        ring=None,
        weights={},
        working_dir=f"{tmp_path}/work",
    )
    assert code_sync.code_folders(replace(run, config=make_config(env="ALE/Pong-v5"))) == []
    places = code_sync.gather_code(run, node := tmp_path / "node")
    assert sorted(path.name for path in node.rglob("*.*")) == ["data.csv", "env.py", "net.py"]
    there = code_sync.relocated(run, {old: str(node / new) for old, new in places.items()})
    assert there.config.env == f"{there.working_dir}/sim/env.py:Env"
    assert there.config.set["encoder"].startswith(str(node))
    assert code_sync.relocated(run, {run.working_dir: "/nowhere"}).config == config
