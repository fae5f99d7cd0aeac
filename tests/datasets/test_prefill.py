"""`--prefill` gives the same ring from every convention of saving the same transitions."""

from dataclasses import replace

import h5py
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

from ringrl.core.errors import RefusedError, RingrlWarning
from ringrl.core.spaces import Space
from ringrl.core.specs import EnvSpec, ReplaySpec
from ringrl.learner.replay_store import Loader
from ringrl.storage.datasets.reading import read_rows

from rigs import Ring

pytestmark = pytest.mark.filterwarnings("error::ringrl.core.errors.RingrlWarning")

ENV = EnvSpec(observation=Space((2,), "float32"), action=Space.discrete(3))
STEPS = np.arange(1.0, 13)
TERMINATED, TRUNCATED = np.isin(STEPS, [3, 9]), np.isin(STEPS, [7, 8])
AFTER = STEPS + np.where(TERMINATED | TRUNCATED, 0.5, 1)
BASE = {"observations": np.c_[STEPS, -STEPS], "actions": STEPS % 3, "rewards": STEPS}
NEXT = {"next_observations": np.c_[AFTER, -AFTER]}
D4RL = {"terminals": TERMINATED, "timeouts": TRUNCATED}
SB3 = {"dones": (TERMINATED | TRUNCATED).astype("f4"), "timeouts": TRUNCATED.astype("f4")}
# Maps a start to the observation two steps later (or at the episode's end) and its terminal flag.
WINDOWS = {1: (3, 0), 2: (3.5, 1), 3: (3.5, 1), 4: (6, 0), 5: (7, 0), 6: (7.5, 0), 7: (7.5, 0)}
WINDOWS |= {8: (8.5, 0), 9: (9.5, 1), 10: (12, 0), 11: (13, 0), 12: (13, 0)}


@pytest.fixture(autouse=True, params=[100, 1 << 20], ids=["small pieces", "one piece"])
def _in_a_folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr("ringrl.storage.datasets.tables._PIECE_BYTES", request.param)
    monkeypatch.chdir(tmp_path)


def read(path, env=ENV):
    ring = Ring(env=env, replay=ReplaySpec(lookahead=2))
    Loader(ring.ledger, env, ring.replay).write_stream(read_rows(path, env))
    return ring.everything().transitions(1)


def prefill(folder, arrays, env=ENV):
    np.savez_compressed(folder / "data.npz", **arrays)
    return read(folder / "data.npz", env)


def windows_of(batch):
    starts, ends = batch.observations[:, 0].tolist(), batch.next_observations[:, 0].tolist()
    assert batch.actions.tolist() == [start % 3 for start in starts]
    assert len(set(starts)) == len(starts)
    return dict(zip(starts, zip(ends, batch.terminated.tolist(), strict=True), strict=True))


@pytest.mark.parametrize(
    "flags",
    [
        {"terminated": TERMINATED, "truncated": TRUNCATED},
        {"Terminations": TERMINATED[:, None], "truncations": TRUNCATED.astype(int)},
        {"terminals": TERMINATED},
        D4RL | {"infos/qpos": np.zeros(3), "notes": np.array({"unread": "pickle"})},
        D4RL | {"dones": SB3["dones"]},
        SB3,
    ],
)
@pytest.mark.parametrize("save", [np.array, np.asfortranarray, lambda a: a.astype(">f8")])
def test_each_convention_gives_the_same_windows(flags, save, tmp_path):
    arrays = {name: save(array) for name, array in (BASE | NEXT).items()}
    assert windows_of(prefill(tmp_path, arrays | flags)) == WINDOWS


def test_d4rls_own_file_has_no_next_observations(tmp_path):
    with h5py.File(tmp_path / "data.hdf5", "w") as file:
        file.update(BASE | D4RL | {"metadata/algorithm": "SAC"})
    with pytest.warns(RingrlWarning, match="left out: 3 in all"):
        found = windows_of(read(tmp_path / "data.hdf5"))
    expected = {1: (3, 0), 2: (3, 1), 3: (3, 1), 4: (6, 0), 5: (7, 0), 6: (7, 0), 9: (9, 1)}
    assert found == expected | {10: (12, 0), 11: (12, 0)}


def sb3_buffer(size, n_envs, actions=None, scale=1.0, **options):
    space = actions or Discrete(3)
    buffer = ReplayBuffer(size * n_envs, Box(-999, 999, (2,)), space, n_envs=n_envs, **options)
    offsets = 30 * np.arange(n_envs)
    for t, step in enumerate(STEPS):
        observation, after = (
            np.c_[value + offsets, -offsets - value] for value in (step, AFTER[t])
        )
        action = np.full(n_envs, scale * (step % 3 - 1) if actions else step % 3)
        infos = [{"TimeLimit.truncated": TRUNCATED[t]}] * n_envs
        buffer.add(observation, after, action, step, SB3["dones"][t], infos)
    return vars(buffer)


@pytest.mark.parametrize("n_envs", [1, 2])
@pytest.mark.parametrize("size", [8, 12, 20])
def test_an_sb3_buffer_gives_its_filled_part_in_order(size, n_envs, tmp_path):
    assert windows_of(prefill(tmp_path, sb3_buffer(size, n_envs))) == {
        start + offset: (end + offset, is_terminal)
        for start, (end, is_terminal) in WINDOWS.items()
        for offset in range(0, 30 * n_envs, 30)
        if start > 12 - size
    }


def test_an_sb3_buffer_that_optimizes_memory_skips_the_overwritten_row(tmp_path):
    arrays = sb3_buffer(8, 1, optimize_memory_usage=True, handle_timeout_termination=False)
    with pytest.warns(RingrlWarning, match="no next_observations"):
        assert list(windows_of(prefill(tmp_path, arrays))) == [6, 7, 8, 9, 10, 11]


@pytest.mark.parametrize(
    ("bound", "stored", "note", "warning"),
    [
        (1, 1, {}, None),
        (2, 1, {}, "taken as scaled"),
        (2, 1, {"scaled_actions": True}, None),
        (2, 2, {}, None),
        (0.5, 1, {}, None),
        (0.5, 0.5, {}, "taken as unscaled"),
        (0.5, 0.5, {"scaled_actions": False}, None),
    ],
)
def test_scaled_actions_are_distinguished_from_unscaled_ones(
    bound, stored, note, warning, tmp_path
):
    env = replace(ENV, action=Space((1,), "float32", "Box", (-bound,), (bound,)))
    arrays = sb3_buffer(12, 2, Box(-bound, bound, (1,)), stored) | note
    if warning:
        with pytest.warns(RingrlWarning, match=warning):
            batch = prefill(tmp_path, arrays, env)
    else:
        batch = prefill(tmp_path, arrays, env)
    assert batch.actions[:, 0].tolist() == (batch.observations[:, 0] % 3 - 1).tolist()


def test_sb3s_dict_of_images_with_channels_first(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(4, 5, 4, 3), dtype=np.uint8)
    buffer = DictReplayBuffer(9, Dict(camera=Box(0, 255, (3, 5, 4), np.uint8)), Discrete(3))
    for t in range(3):
        now, after = ({"camera": images[t + i].transpose(2, 0, 1)[None]} for i in (0, 1))
        buffer.add(now, after, np.zeros(1), 1, False, [{}])
    arrays = dict(vars(buffer))
    for name in ("observations", "next_observations"):
        arrays[f"{name}/camera"] = arrays.pop(name)["camera"]
    space = Space((), "", "Dict", parts={"camera": Space((5, 4, 3), "uint8")})
    batch = prefill(tmp_path, arrays, replace(ENV, observation=space))
    np.testing.assert_array_equal(batch.observations["camera"], images[:3])


def padded(array, length):
    return np.concatenate([array, np.zeros((length - len(array), *array.shape[1:]), array.dtype)])


@pytest.mark.parametrize("length", [13, 40])
@pytest.mark.parametrize("flags", [D4RL, {"terminated": TERMINATED, "truncated": TRUNCATED}])
def test_the_unfilled_part_of_an_array_is_left_out(flags, length, tmp_path):
    arrays = {name: padded(array, length) for name, array in (BASE | NEXT | flags).items()}
    with pytest.warns(RingrlWarning, match=f"has {length - 12} rows of zeros"):
        assert windows_of(prefill(tmp_path, arrays)) == WINDOWS


@pytest.mark.parametrize("is_flat", [False, True])
def test_episodes_that_were_padded_to_one_length_are_read_without_the_padding(is_flat, tmp_path):
    arrays = {
        name: (np.concatenate if is_flat else np.stack)(
            [padded(episode, 6) for episode in np.split(array, [3, 7, 8, 9])]
        )
        for name, array in (BASE | NEXT | D4RL).items()
    }
    with pytest.warns(RingrlWarning, match="has 18 rows of zeros"):
        assert windows_of(prefill(tmp_path, arrays)) == WINDOWS


def test_real_steps_that_are_all_zeros_are_kept(tmp_path):
    """An agent waits in state 0 for longer than a piece, and then moves on."""
    states = np.r_[np.zeros(15), 1.0][:, None].repeat(2, 1)
    episode = {"observations": states[:-1], "next_observations": states[1:]}
    episode |= {"actions": np.arange(15) == 14, "rewards": np.zeros(15)}
    episode |= {"terminals": np.arange(15) == 14}
    batch = prefill(tmp_path, {name: np.concatenate([a, a]) for name, a in episode.items()})
    assert (len(batch.actions), batch.actions.sum()) == (30, 2)


@pytest.mark.parametrize("streams", [1, 2, 12])
@pytest.mark.parametrize("axis", [0, 1], ids=["[episodes, steps]", "[steps, environments]"])
def test_the_steps_axis_is_the_one_along_which_steps_lead_to_the_next(axis, streams, tmp_path):
    offsets = range(0, 30 * streams, 30)
    arrays = {
        name: np.stack([array + offset * ("observations" in name) for offset in offsets], axis)
        for name, array in (BASE | NEXT | D4RL).items()
    }
    assert windows_of(prefill(tmp_path, arrays)) == {
        start + offset: (end + offset, is_terminal)
        for start, (end, is_terminal) in WINDOWS.items()
        for offset in offsets
    }


@pytest.mark.parametrize(
    ("axis", "place"),
    [(None, "row 9,"), (0, "episode 1, step 9,"), (1, "row 9 of environment 1,")],
)
@pytest.mark.parametrize("name", ["rewards", "observations", "actions"])
def test_a_bad_value_is_refused_with_its_place(name, axis, place, tmp_path):
    good = BASE | NEXT | D4RL
    arrays = good | {name: good[name].copy()}
    arrays[name][9] = np.nan
    if axis is not None:
        arrays = {key: np.stack([good[key], arrays[key]], axis) for key in good}
    with pytest.raises(RefusedError, match=f"{name} has the value nan at {place}"):
        prefill(tmp_path, arrays)


def test_an_action_that_was_rounded_past_its_bound_is_taken_at_the_bound(tmp_path):
    env = replace(ENV, action=Space((1,), "float32", "Box", (-2,), (2,)))
    past = np.nextafter(np.float32(2), np.float32(3)) * np.float32([1, -1] * 6)
    batch = prefill(tmp_path, BASE | NEXT | D4RL | {"actions": past}, env)
    assert batch.actions[:, 0].tolist() == [1, -1] * 6
    with pytest.raises(RefusedError, match="at row 0"):
        prefill(tmp_path, BASE | NEXT | D4RL | {"actions": past * 1.001}, env)


@pytest.mark.parametrize("place", ["action_masks", "observations/action_mask"])
def test_masks_come_from_their_column_or_from_the_observations(place, tmp_path):
    masks, later = (np.arange(3) == (steps // 1 % 3)[:, None] for steps in (STEPS, AFTER))
    parts, arrays = {"x": ENV.observation}, BASE | NEXT | D4RL | {place: masks}
    for name in ("observations", "next_observations"):
        arrays[f"{name}/x"] = arrays.pop(name)
    if place != "action_masks":
        parts["action_mask"] = Space((3,), "int8", "MultiBinary", (0,), (1,))
        arrays["next_observations/action_mask"] = later
    env = replace(ENV, observation=Space((), "", "Dict", parts=parts), has_action_masks=True)
    np.testing.assert_array_equal(prefill(tmp_path, arrays, env).action_masks, masks)


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        (BASE | NEXT | {"dones": SB3["dones"]}, "dones but no timeouts"),
        ({name: a[::-1] for name, a in (BASE | NEXT | D4RL).items()}, "as if shuffled"),
    ],
)
def test_an_ambiguous_file_gives_a_warning(arrays, words, tmp_path):
    with pytest.warns(RingrlWarning, match=words):
        prefill(tmp_path, arrays)


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        (BASE | {"terminals": TERMINATED}, "lacks truncated"),
        (BASE | NEXT, "lacks terminated"),
        (BASE | D4RL | {"obs": STEPS}, "both observations and obs"),
        (BASE | SB3 | {"dones": STEPS}, "has the value"),
        (BASE | SB3 | {"pos": 3}, "pos and full"),
        (BASE | SB3 | {"pos": 13, "full": False}, "its pos is 13"),
        ({k: np.r_[a, 0 * a] for k, a in (BASE | NEXT | SB3).items()}, "rows of zeros"),
        ({k: np.stack([a, a]) for k, a in (BASE | D4RL).items()}, r"\[episodes, steps\]"),
        (BASE | D4RL | {"observations": np.array({"a": STEPS})}, "observations/NAME"),
        (BASE | D4RL | {k: np.c_[STEPS, STEPS, -STEPS, STEPS].reshape(-1, 2, 2)
                        for k in ("observations", "next_observations")}, "moved on by one frame"),
    ],
)  # fmt: skip
def test_what_is_ambiguous_or_wrong_is_refused(arrays, words, tmp_path):
    with pytest.raises(RefusedError, match=words):
        prefill(tmp_path, arrays, replace(ENV, frame_stack=2))


@pytest.mark.parametrize("name", ["data.npz", "data.hdf5", "data.pkl", "data-v0"])
def test_a_damaged_file_is_refused_by_name(name, tmp_path):
    np.savez(tmp_path / "good.npz", **BASE | NEXT | D4RL)
    data = bytearray((tmp_path / "good.npz").read_bytes())
    data[250] ^= 1
    (tmp_path / name).mkdir() if name == "data-v0" else (tmp_path / name).write_bytes(data)
    with pytest.raises(RefusedError, match=name):
        read(tmp_path / name)
