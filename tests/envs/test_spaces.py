"""Tests each kind of space with the ring, DQN, both data set formats, prefill and export."""

import shutil
import sys
from dataclasses import replace
from functools import partial

import gymnasium
import minari
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple

from ringrl.agents.dqn import DQN
from ringrl.agents.export import export_policy
from ringrl.agents.parts.factories import example_inputs
from ringrl.agents.qrdqn import QRDQN
from ringrl.agents.rainbow import Rainbow
from ringrl.agents.sac import SAC
from ringrl.core.errors import RefusedError, RingrlError
from ringrl.core.gym_spaces import read_action_space, read_observation_space
from ringrl.core.spaces import map_parts
from ringrl.core.specs import RingShape
from ringrl.envs.gym import GymEnvironments
from ringrl.learner.replay_store import Loader, save_replay
from ringrl.protocol.wire import decode, encode
from ringrl.storage.datasets.reading import read_rows
from ringrl.storage.datasets.writing import export_replay
from ringrl.storage.replay_file import ReplayReader

import warm
from rigs import Ring, Scripted, Writer, bare, make_environments, stepped
from spaces_zoo import ACTIONS, OBSERVATIONS, Zoo, assert_same

SHAPE = RingShape(blocks=12, block_bytes=256 << 10, rows_per_block=16)
DQN_SMALL = bare(DQN, n_step=2, hidden=(8,), channels=2)
SAC_SMALL = bare(SAC, n_step=2, hidden=(8,), channels=2)
CASES = [
    *({"observations": name} for name in OBSERVATIONS),
    {"observations": "nested", "masks": True},
    {"observations": "Discrete", "actions": "MultiDiscrete"},
    {"observations": "Discrete", "actions": "MultiBinary"},
    *({"observations": "Discrete", "actions": name} for name in ("Box", "scalar", "whole")),
]


def played(environments, steps, masks=False, shape=SHAPE):
    spec = replace(environments.spec, has_action_masks=masks)
    ring = Ring(shape, spec, DQN_SMALL.replay_spec(spec))
    policy = (SAC_SMALL if spec.is_continuous else DQN_SMALL).make_policy(spec, 0)
    Writer(ring, environments=environments, policy=policy).step(steps).commit()
    ring.ledger.cut(1)
    return ring


def exported(ring, out):
    save_replay(out.parent / "replay", ring.ledger, ring.env, ring.replay)
    with (out.parent / "replay").open("rb") as file:
        assert export_replay(ReplayReader(file), out, lambda *_: None) == ring.ledger.transitions
    return out


def prefilled(path, env, replay, shape=SHAPE):
    ring = Ring(shape, env, replay)
    Loader(ring.ledger, env, replay).write_stream(read_rows(path, env))
    return ring


def assert_same_windows(one, other):
    batches = [vars(ring.everything()) for ring in (one, other)]
    # Compare them in the environment's units.
    for batch in batches if one.env.is_continuous else ():
        happened = torch.arange(batch["rewards"].shape[1]) < batch["steps"][:, None]
        taken = one.env.env_actions(batch["actions"][happened].numpy())
        batch["actions"] = torch.from_numpy(taken).double().round(decimals=4)
    torch.testing.assert_close(*batches, rtol=0, atol=0)


@pytest.mark.parametrize("frame_stack", [1, 3])
@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case.values())))
def test_exports_equal_what_happened_and_prefill_the_same_ring(
    case, frame_stack, tmp_path, monkeypatch
):
    env = Zoo(**case)
    ring = played(GymEnvironments(lambda: env, 1, None, 0, frame_stack), 40, env.masks)
    space, log = env.observation_space, env.log
    log[-1] = (*log[-1][:3], True)  # The data set ends in the middle of this episode.

    data = dict(np.load(exported(ring, tmp_path / "data.npz")))
    assert {len(column) for column in data.values()} == {len(log)}
    for i, (action, reward, *flags) in enumerate(log):
        assert_same(env.action_space, data["actions"][i], action)
        assert [data[key][i] for key in ("rewards", "terminated", "truncated")] == [reward, *flags]
        for prefix, number in {"": int(reward) - 1, "next_": int(reward)}.items():
            assert_same(space, data[f"{prefix}observations"][i], env.observation_at(number))
            if env.masks:
                assert (data[f"{prefix}action_masks"][i] == env.mask_at(number)).all()

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    exported(ring, tmp_path / "zoo-v0")
    dataset = minari.load_dataset("zoo-v0")
    assert (dataset.observation_space, dataset.action_space) == (space, env.action_space)
    assert (dataset.total_steps, dataset.total_episodes) == (40, 6)
    steps = iter(log)
    for episode in dataset:
        for t, reward in enumerate(episode.rewards):
            action, *rest = next(steps)
            assert_same(env.action_space, episode.actions[t], action)
            assert [reward, episode.terminations[t], episode.truncations[t]] == rest
            for later in (0, 1):
                stored = map_parts(lambda part: part[t + later], episode.observations)  # noqa: B023
                assert_same(space, stored, env.observation_at(int(reward) - 1 + later))

    for name in ("data.npz", "zoo-v0"):
        assert_same_windows(prefilled(tmp_path / name, ring.env, ring.replay), ring)


@pytest.mark.parametrize("observations", OBSERVATIONS)
@pytest.mark.parametrize("kind", [DQN, QRDQN, Rainbow, SAC])
def test_every_agent_acts_and_learns_on_every_kind_of_observation(kind, observations):
    env = Zoo(observations, "Box" if kind is SAC else "Discrete")
    environments = GymEnvironments(lambda: env, 1, None, 0, 2)
    spec, agent = environments.spec, kind(n_step=2, hidden=(8,), channels=8, prioritized=True)
    ring = Ring(replace(SHAPE, blocks=3), spec, agent.replay_spec(spec))
    Writer(ring, environments=environments, policy=agent.make_policy(spec, 0)).step(7).commit()
    trainer, batch = agent.make_trainer(spec, torch.device("cpu"), torch.float32), ring.everything()
    assert all(trainer.update(batch).priorities.isfinite().all() for _ in range(4))


@pytest.mark.parametrize("actions", ["Box", "scalar", "whole"])
def test_continuous_actions_span_their_bounds_and_an_export_gives_the_same(actions, tmp_path):
    env = Zoo("float64", actions)
    ring = played(GymEnvironments(lambda: env, 1, None), 9)
    spec, space, step = ring.env, env.action_space, ring.everything().transitions(1)
    ends = np.float32([-1, 1]).repeat(spec.action_size).reshape(2, -1)
    np.testing.assert_array_equal(spec.env_actions(ends), [space.low, space.high])
    policy = SAC_SMALL.make_policy(spec, 0)
    export_policy(policy, spec, example_inputs(spec, 2), 0, tmp_path / "policy.pt2")
    found = torch.export.load(tmp_path / "policy.pt2").module()(step.observations.contiguous())
    expected = spec.env_actions(policy.network(step.observations)[0].tanh().numpy())
    torch.testing.assert_close(found, torch.from_numpy(expected))


def test_atari_exports_hold_stacks_and_are_small(tmp_path):
    shape = replace(SHAPE, blocks=4, rows_per_block=256)
    ring = played(make_environments("ALE/Pong-v5", max_episode_steps=350), 750, shape=shape)
    step = ring.everything().transitions(1)
    data = np.load(exported(ring, tmp_path / "pong.npz"))
    assert data["observations"].shape == (ring.ledger.transitions, 4, 84, 84)
    assert sorted(map(bytes, data["observations"])) == sorted(map(bytes, step.observations.numpy()))
    exported(ring, tmp_path / "pong-v0")
    for path in (tmp_path / "pong.npz", tmp_path / "pong-v0/data/main_data.hdf5"):
        assert path.stat().st_size < data["observations"].nbytes / 10
    for name in ("pong.npz", "pong-v0"):
        again = prefilled(tmp_path / name, ring.env, ring.replay, replace(shape, blocks=9))
        np.testing.assert_array_equal(again.everything().frames[:, :4], data["observations"])


def test_an_export_that_would_not_fit_the_disk_is_refused(tmp_path, monkeypatch):
    ring = played(GymEnvironments(partial(Zoo, "HW"), 1, None), 40)
    size = exported(ring, tmp_path / "first.npz").stat().st_size
    usage = partial(type(shutil.disk_usage(".")), 0, 0)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage(size - 1))
    with pytest.raises(RefusedError, match="would take about"):
        exported(ring, tmp_path / "second.npz")
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage(3 * size))
    exported(ring, tmp_path / "second.npz")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rewards": np.array([1, np.nan, 1])}, "rewards has the value nan"),
        ({"actions": np.array([0, 1, 4])}, "actions has the value 4"),
        ({"observations": np.zeros((3, 5))}, r"observations has float64 \[5\].*float32 \[2\]"),
        ({"terminated": np.zeros(2, bool)}, "differ in length"),
        ({"truncated": None}, "lacks truncated"),
        ({"actions": np.array([0, 1, None])}, "must be of numbers"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*as if shuffled")
def test_a_bad_data_set_is_refused(change, words, tmp_path):
    good = {"observations": np.zeros((3, 2)), "next_observations": np.ones((3, 2))}
    good |= {"actions": np.ones((3, 1)), "rewards": np.ones(3)}
    good |= {"terminated": np.zeros(3), "truncated": np.zeros(3, bool)}
    env = stepped(Scripted()).spec
    np.savez(tmp_path / "good.npz", **good)
    # These transitions are unrelated, so no window may span two of them.
    ring = prefilled(tmp_path / "good.npz", env, DQN_SMALL.replay_spec(env))
    assert ring.everything().steps.tolist() == [1, 1, 1]
    np.savez(tmp_path / "bad.npz", **{k: v for k, v in (good | change).items() if v is not None})
    with pytest.raises(RefusedError, match=words):
        list(read_rows(tmp_path / "bad.npz", env))


def test_every_image_part_is_compressed():
    image = np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8)
    space = Dict(a=Box(0, 255, (64, 64), np.uint8), b=Discrete(999))
    env = Scripted(Tuple([space, space]), lambda t: ({"a": image, "b": t}, {"a": ~image, "b": 0}))
    shape = replace(SHAPE, rows_per_block=500)
    ring = played(
        GymEnvironments(lambda: env, 1, None, 0, 4), 400, shape=replace(shape, block_bytes=1 << 16)
    )
    assert ring.ledger.bytes_used() / 400 < image.nbytes / 10


@pytest.mark.parametrize("double", [False, True])
def test_targets_take_only_allowed_actions(double):
    ring = played(GymEnvironments(partial(Zoo, "Discrete", masks=True), 1, None), 40, masks=True)
    dqn = replace(DQN_SMALL, dueling=False, double=double, gamma=1.0, cut_returns=False)
    trainer = dqn.make_trainer(ring.env, torch.device("cpu"), torch.float32)
    head = trainer.acting_network.head
    head.weight.data[:], head.bias.data[:] = 0, torch.tensor([100.0, 20.0, 0.0])
    batch = ring.everything()
    numbers = np.array([n for n in range(46) if n % 8 != 7][:40])
    after = numbers + 100 * 10**6 + batch.steps.numpy()
    batch.rewards.zero_()
    expected = np.where(after % 3 == 0, 20, 100) * ~batch.terminated.numpy()
    assert trainer.update(batch).metrics["mean_target"] == pytest.approx(expected.mean())


def test_an_exported_policy_runs_without_ringrl(tmp_path):
    env = Zoo(masks=True)
    ring = played(GymEnvironments(lambda: env, 1, None, 0, 2), 30, masks=True)
    policy, step = DQN_SMALL.make_policy(ring.env, 0), ring.everything().transitions(1)
    export_policy(policy, ring.env, example_inputs(ring.env, 2), 0, tmp_path / "policy.pt2")
    values = policy.network(step.observations).masked_fill(~step.action_masks, -torch.inf)
    inputs = map_parts(torch.Tensor.contiguous, (step.observations, step.action_masks))
    torch.save((inputs, values.argmax(1) - 1), tmp_path / "case.pt")
    program = (
        "import sys, torch\n"
        "sys.modules |= {name: None for name in sys.modules if name.startswith('ringrl')}\n"
        "inputs, expected = torch.load('case.pt')\n"
        "policy = torch.export.load('policy.pt2').module()\n"
        "assert torch.equal(policy(*inputs), expected) and len(expected.unique()) > 1\n"
        "first = torch.utils._pytree.tree_map(lambda part: part[:1], inputs)\n"
        "assert torch.equal(policy(*first), expected[:1])"
    )
    assert warm.start([sys.executable, "-c", program], cwd=tmp_path).wait() == 0


@pytest.mark.parametrize(
    ("observations", "actions", "words"),
    [
        (Dict(a=Tuple([Discrete(2), Text(5)])), None, r"observation\['a'\]\[1\] is Text"),
        (Sequence(Discrete(2)), None, "observation is Sequence"),
        (Dict(), None, "None may be empty"),
        (Discrete(2), Box(-np.inf, np.inf, (2,)), r"Box\(-inf, inf.*finite bounds"),
        (Discrete(2), Dict(a=Text(5)), "Text"),
        (Discrete(2), Tuple([Discrete(2), Box(-np.inf, np.inf, (2,))]), "finite bounds"),
    ],
)
def test_a_space_that_cannot_work_is_refused_by_name(observations, actions, words):
    with pytest.raises(RefusedError, match=words):
        GymEnvironments(lambda: Scripted(observations, actions=actions), 1, None)


@pytest.mark.parametrize(
    ("observation", "words"),
    [
        ({"gear": 1}, r"declares observation\['arm'\]\[0\], but the dict"),
        ({"gear": 1, "arm": ([0.5],)}, r"\['arm'\]\[0\] as uint8 \[1\].*float64 \[1\] from 0.5"),
        ({"gear": 0, "arm": ([1],)}, r"\['gear'\] as Discrete from 1 to 2, but it returned 0"),
    ],
)
def test_a_wrong_part_is_named(observation, words):
    space = Dict(gear=Discrete(2, start=1), arm=Tuple([Box(0, 255, (1,), np.uint8)]))
    with pytest.raises(RingrlError, match=words):
        stepped(Scripted(space, lambda _: observation))


def test_a_stack_is_what_gymnasiums_wrapper_gives():
    ring = played(GymEnvironments(partial(Zoo, "float64"), 1, None, 0, 3), 6)
    wrapped = gymnasium.wrappers.FrameStackObservation(Zoo("float64"), 3, padding_type="zero")
    expected = [wrapped.reset(seed=100)[0], *(wrapped.step(0)[0] for _ in range(5))]
    np.testing.assert_array_equal(ring.everything().transitions(1).observations, expected)
    assert ring.env.observation_space == wrapped.observation_space


def altered(space, **attributes):
    vars(space).update(attributes)
    return space


class Simplex(Box):
    def contains(self, x):
        return super().contains(x) and np.isclose(x.sum(), 1)


class OneHot(Discrete):
    def sample(self):
        return np.eye(self.n)[super().sample()]


class Even(Discrete):
    def contains(self, x):
        return super().contains(x) and x % 2 == 0


LOOKALIKE = {"low": np.zeros(2), "high": np.ones(2), "shape": (2,), "dtype": np.float32}


@pytest.mark.parametrize(
    ("space", "words"),
    [
        (altered(Box(0, 1, (2,)), low=np.float32([0, 2])), "holds no value"),
        (altered(Box(0, 1, (2,)), high=np.float32([1, np.nan])), "a bound is NaN"),
        (altered(Box(0, 1, (2,)), high=np.ones(3)), "do not have its shape"),
        (altered(Discrete(2), n=0), "holds no value"),
        (altered(Discrete(2), n=2.5), "not Gymnasium's Discrete"),
        (altered(MultiDiscrete([2, 2]), nvec=np.array([2, 0])), "holds no value"),
        (Box(0, 1, (0,)), "is empty"),
        (type("Box", (), {"width": 3})(), "not Gymnasium's Box"),
        (type("Box", (), LOOKALIKE)(), "not one of Gymnasium's"),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("role", ["space", "actions"])
def test_a_space_that_is_valid_only_in_name_is_refused(role, space, words):
    with pytest.raises(RefusedError, match=words):
        GymEnvironments(lambda: Scripted(**{role: space}), 1, None)


@pytest.mark.parametrize(
    ("space", "words"),
    [
        (Simplex(0, 1, (3,)), r"Simplex.*does not contain \[0. 0. 0.\]"),
        (OneHot(3), r"OneHot.*sample\(\) gives"),
        (Even(5), "Even.*does not contain [13]"),
        (Box(-3e38, 3e38, (1,)), "finite bounds"),
        (Box(-np.inf, np.inf, (1,), np.int32), "finite bounds"),
        (MultiBinary(100_000), "100,000 elements, and ringrl takes 1,024"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_action_space_with_extra_constraints_is_refused(space, words):
    with pytest.raises(RefusedError, match=words):
        GymEnvironments(lambda: Scripted(actions=space), 1, None)


@pytest.mark.filterwarnings("ignore:.*Casting input")
@pytest.mark.parametrize("name", ACTIONS)
def test_a_subclass_with_the_usual_meaning_is_accepted(name):
    space = ACTIONS[name]()
    expected = read_action_space(space)
    space.__class__ = type("Named", (type(space),), {})
    assert read_action_space(space) == expected


def test_any_accepted_observation_space_fits_in_a_message():
    bounds = np.arange(1000, dtype=np.float32)
    for space in (Tuple([Box(-bounds, bounds)] * 30), Tuple([Box(-0.5, 0.5, (1,))] * 2500)):
        read = read_observation_space(space)
        assert decode(encode(read), type(read)) == read
    with pytest.raises(RefusedError, match=r"5,000 parts.*FlattenObservation"):
        read_observation_space(Tuple([Discrete(2)] * 5000))
