import msgpack
import numpy as np
import pytest
import torch
import zmq
from hypothesis import given
from hypothesis import strategies as st

from ringrl.core.specs import BlockRows, Lease
from ringrl.protocol.link import ClosedError, Link
from ringrl.protocol.messages import Commit, Grant, LiveActors, Progress, Stop
from ringrl.protocol.sockets import ActorSocket, LearnerSocket
from ringrl.protocol.wire import (
    PROTOCOL_VERSION,
    MalformedError,
    OtherVersionError,
    decode,
    encode,
    pack_table,
)

from runs import wait_for

COMMIT = Commit(3, 128, pack_table([BlockRows(1, 2, 30, False)]), [b"one", b"two"], 7)
GRANT = Grant(1, 3, 256, pack_table([Lease(1, 2), Lease(7, 1)]), 1000)


@pytest.mark.parametrize("message", [COMMIT, GRANT, Stop(), Progress(metrics={"loss": 0.5})])
def test_a_message_survives_the_wire(message):
    assert decode(encode(message), type(message)) == message


def test_numpy_scalars_become_plain_numbers():
    commit = Commit(np.int64(3), np.uint8(128), COMMIT.blocks, COMMIT.episodes, 7)
    assert decode(encode(commit), Commit) == COMMIT


@pytest.mark.parametrize("payload", [np.zeros(3), torch.zeros(3), object()])
def test_no_array_or_object_can_be_sent(payload):
    with pytest.raises(TypeError, match="cannot carry"):
        encode(Commit(1, 1, b"", [payload]))


@pytest.mark.parametrize(
    "body",
    [[3, 128, b""], [3, "128", b"", [], 0], [3, 128, bytes(24), [], 0], [3, 1.5, b"", [], 0], None],
)
def test_wrong_fields_are_refused(body):
    with pytest.raises(MalformedError):
        decode(msgpack.packb([PROTOCOL_VERSION, "Commit", body]), Commit)


def test_other_versions_and_kinds_are_refused():
    with pytest.raises(OtherVersionError):
        decode(msgpack.packb([PROTOCOL_VERSION + 1, "Stop", []]), Stop)
    with pytest.raises(MalformedError, match="Grant"):
        decode(encode(GRANT), Commit)


@given(st.integers(0, len(encode(COMMIT)) - 1), st.binary(max_size=4), st.integers(0, 4))
def test_damage_gives_a_commit_or_one_kind_of_error(position, inserted, removed):
    data = encode(COMMIT)
    try:
        commit = decode(data[:position] + inserted + data[position + removed :], Commit)
    except MalformedError:
        return
    assert decode(encode(commit), Commit).blocks == commit.blocks


def test_live_actors_confirm_only_deaths_that_it_knows_of():
    live_actors = LiveActors(live_actors=[2], next_epoch=4)
    assert [epoch for epoch in range(1, 6) if live_actors.confirms_death(epoch)] == [1, 3]


@pytest.fixture
def endpoint(tmp_path_factory):
    return f"ipc://{tmp_path_factory.mktemp('s')}/learner"


def test_a_commit_and_its_grant_cross_real_sockets(endpoint):
    actor = ActorSocket(endpoint)
    assert not actor.send(COMMIT)  # nothing is queued for a learner that is not there
    learner = LearnerSocket(endpoint)
    wait_for(lambda: actor.send(COMMIT))
    ((address, commit),) = wait_for(lambda: list(learner.receive()))
    learner.send(address, GRANT)
    assert (commit, wait_for(lambda: list(actor.receive()))) == (COMMIT, [GRANT])
    actor.close()
    learner.close()


def test_malformed_and_oversized_messages_are_dropped_and_counted(endpoint):
    learner = LearnerSocket(endpoint)
    with zmq.Context.instance().socket(zmq.DEALER) as sender:
        sender.linger = 0
        sender.connect(endpoint)
        for data in (b"", b"\xc1", encode(GRANT), bytes(2 << 20), encode(COMMIT)):
            sender.send(data)
        ((_, commit),) = wait_for(lambda: list(learner.receive()))
    assert (commit, learner.dropped) == (COMMIT, 4)
    learner.close()


def test_a_link_delivers_what_was_sent_before_it_reports_the_end():
    one, other = Link.pair()
    one.send(Stop())  # never read, which makes the close a reset
    other.send(GRANT)
    other.close()
    assert one.receive(Grant) == GRANT
    with pytest.raises(ClosedError):
        one.receive(Grant)
    assert not one.send(Stop())
    one.close()
