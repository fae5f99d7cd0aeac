"""Real sinks send episodes to the learner's service, over a line that loses and repeats them."""

import copy
from contextlib import closing

import numpy as np
import pytest

from ringrl.actors.sink import Sink
from ringrl.core.errors import RefusedError
from ringrl.core.specs import RunSpec
from ringrl.learner.counters import Counters
from ringrl.learner.flow import FlowControl
from ringrl.learner.service import ActorService
from ringrl.protocol.adjustments import MOST_CALL_BYTES, Adjustments, Call
from ringrl.protocol.episodes import EpisodeCounts
from ringrl.protocol.link import Link
from ringrl.protocol.membership import Membership
from ringrl.protocol.messages import Commit, Grant
from ringrl.protocol.wire import decode, encode, pack_table
from ringrl.supervisor.scores import TrainingScores

from rigs import Ring, make_config


class KilledError(Exception):
    pass


class Line:
    """A stand-in for both sockets, which delivers each message zero, one or two times."""

    def __init__(self, rng):
        self.rng, self.copies, self.commits, self.grants = rng, [0, 1, 1, 2], [], []

    def send(self, *message):
        if len(message) == 1:
            sent = b"actor", decode(encode(*message), Commit)
            self.commits += [sent] * self.rng.choice(self.copies)
        else:
            self.grants += [message[1]] * self.rng.choice(self.copies)
        return True


class End:
    def __init__(self, line, queue):
        self.send, self.receive = line.send, lambda: [queue.pop(0) for _ in range(len(queue))]


def sink_on(line, ring, config):
    run = RunSpec(
        config=config, env=ring.env, replay=ring.replay, ring=ring.shape, weights={}, working_dir=""
    )
    sink = Sink(
        Membership(run=run, epoch=1, endpoint="inproc://no", ring_fd=ring.fd, weights_fd=0), 1
    )
    sink.close()
    sink._socket = End(line, line.grants)
    return sink


@pytest.mark.parametrize("is_serial", [True, False])
@pytest.mark.parametrize(("is_answered", "expected"), [(True, [0, 64, 128]), (False, [0, 64])])
def test_an_actor_commits_early_only_if_its_last_commit_was_answered(
    is_answered, expected, is_serial, monkeypatch
):
    monkeypatch.setattr("ringrl.actors.sink.COMMIT_EVERY_S", np.inf)
    line, ring, bursts = Line(np.random.default_rng(0)), Ring(), []
    line.copies, sink = [1], sink_on(line, ring, make_config(serial=is_serial))
    sink.commit_if_due(waiting=True)
    while sink.steps < 128:
        if sink.steps == 0 or (is_answered and sink.steps == 64):
            line.grants.append(
                Grant(1, 1, sink.steps + 128, pack_table(ring.ledger.lease_up_to(1, 2)), 0)
            )
        assert sink.has_room()
        bursts.append(sink.burst_steps())
        sink.steps += bursts[-1]
        sink.commit_if_due(waiting=False)
    assert (max(bursts) == 1) == is_serial
    assert [commit.steps for _, commit in line.commits] == expected
    sink.commit_if_due(waiting=not sink.has_room())
    assert line.commits[-1][1].steps == 128


@pytest.mark.parametrize("seed", range(20))
def test_each_episode_arrives_once_whatever_is_lost_repeated_or_killed(seed):
    rng, ring, config = np.random.default_rng(seed), Ring(), make_config(samples_per_insert=np.inf)
    line, scores, arrived = Line(rng), TrainingScores(config, EpisodeCounts()), []
    sink = sink_on(line, ring, config)

    def report(episodes):
        if rng.random() < kill_probability:
            raise KilledError
        arrived.extend(values["return"] for _, values in scores.add(episodes))
        if rng.random() < kill_probability:
            raise KilledError

    def new_learner(epoch):
        counters, flow = Counters(ring.ledger.counters), FlowControl(config, 0)
        counters.episode_counts = copy.deepcopy(scores.counts)
        socket = End(line, line.commits)
        return counters, ActorService(
            config, epoch, socket, ring.ledger, counters, flow, report=report
        )

    (counters, service), ended, kill_probability = new_learner(2), 0, 0.1
    for turn in range(40):
        if turn == 38:
            line.copies, kill_probability = [1], 0
        for _ in range(rng.integers(5) if turn < 38 else 0):
            sink.count_episode(float(ended), {"padding" * 4000: 0.0})  # so that batches are split
            ended += 1
        sink.commit_last()
        try:
            service.serve()
        except KilledError:
            counters, service = new_learner(3 + turn)
        if rng.random() < 0.7 or turn >= 38:
            sink.has_room(look=True)
    assert arrived == list(range(ended))
    assert (counters.episodes, counters.recent_returns) == (ended, arrived[-20:])
    assert sink.episodes == []


def test_calls_are_kept_in_order_within_one_message_with_each_methods_latest():
    kept = Adjustments().merged(Adjustments(1, {"lr": 0.1}, [Call(1, "first", b"")]))
    for version in range(2, 300):
        kept = kept.merged(Adjustments(version, calls=[Call(version, "again", bytes(1000))]))
    versions = [call.version for call in kept.calls]
    assert versions == [1, *range(2 + kept.forgotten_calls, 300)]
    assert (kept.settings, 100 < len(versions) < 200) == ({"lr": 0.1}, True)
    one, other = Link.pair()
    with closing(one), closing(other):
        one.send(kept)
        assert other.receive(Adjustments) == kept
    with pytest.raises(RefusedError, match="env_kwargs"):
        kept.merged(Adjustments(300, calls=[Call(300, "large", bytes(MOST_CALL_BYTES))]))
