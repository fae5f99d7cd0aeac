import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringrl.shm.codec import KEY_EVERY, append_row, decode_rows, words_used


def changing_rows(seed, words, shares):
    """Each row replaces a fraction of the words of the row before."""
    rng = np.random.default_rng(seed)
    rows = [rng.integers(-(2**63), 2**63, words)]
    for share in shares:
        fresh = rng.integers(-(2**63), 2**63, words)
        rows.append(np.where(rng.random(words) < share, fresh, rows[-1]))
    return np.array(rows)


def encode(rows, data_words):
    """Returns the block, and the number of rows that fitted."""
    block = np.full(len(rows) + data_words, -1, np.int64)
    for i, row in enumerate(rows):
        before = block.copy()
        fitted = append_row(block, len(rows), i, row, rows[i - 1], i % 32)
        written = np.r_[:i, len(rows) : words_used(before, len(rows), i)]
        np.testing.assert_array_equal(block[written], before[written])
        if not fitted:
            return block, i
    return block, len(rows)


def decode_slowly(block, table_rows, row):
    """A slow decoder, written straight from the format's description."""
    header = int(block[row])
    begin = int(block[row - 1]) & 0xFFFFFFFF if row else table_rows
    data, parent = block[begin : header & 0xFFFFFFFF].tolist(), header >> 32 & 0xFFFF
    if parent == row:
        return data
    record, position = decode_slowly(block, table_rows, parent), -1
    for group in range(0, len(data), 9):
        gaps = data[group].to_bytes(8, "little", signed=True)
        for gap, value in zip(gaps, data[group + 1 : group + 9], strict=False):
            position += gap + 1
            record[position] = value
    return record


@given(
    seed=st.integers(0, 2**32),
    words=st.sampled_from([1, 2, 9, 64, 255, 256, 257, 900]),
    shares=st.lists(st.sampled_from([0, 0, 0.002, 0.02, 0.3, 0.66, 1]), max_size=70),
    room=st.floats(0.05, 1),
    data=st.data(),
)
def test_any_run_of_rows_decodes_to_what_was_appended(seed, words, shares, room, data):
    rows = changing_rows(seed, words, shares)
    block, count = encode(rows, max(round(room * rows.size), words))
    for row in range(count):
        assert decode_slowly(block, len(rows), row) == rows[row].tolist()
    first = data.draw(st.integers(0, count - 1))
    decoded = np.zeros((count - first, words), np.int64)
    decode_rows(block, len(rows), first, decoded)
    np.testing.assert_array_equal(decoded, rows[first:count])


@pytest.mark.parametrize("changed", [[0], [255], [256], [257], [1999], [0, 256, 513, 1999]])
def test_gaps_longer_than_a_byte(changed):
    rows = np.ones((2, 2000), np.int64)
    rows[1, changed] = 7
    block, _ = encode(rows, rows.size)
    assert decode_slowly(block, 2, 1) == rows[1].tolist()
    assert words_used(block, 2, 2) - words_used(block, 2, 1) <= 14


def test_noise_is_stored_raw_and_costs_no_more():
    rows = changing_rows(0, 100, [1] * 40)
    block, count = encode(rows, rows.size)
    assert count == len(rows)
    np.testing.assert_array_equal(block[len(rows) :], rows.ravel())


def test_a_still_image_costs_one_frame():
    rows = changing_rows(0, 882, [0] * 100)
    block, count = encode(rows, 890)
    assert (count, words_used(block, len(rows), count)) == (101, 101 + 882)


def test_no_row_is_far_from_a_raw_one():
    rows = changing_rows(1, 500, [0.01] * 200)
    block, count = encode(rows, rows.size)
    for row in range(count):
        hops = 0
        while (parent := block[row] >> 32 & 0xFFFF) != row:
            row, hops = parent, hops + 1
        assert hops <= KEY_EVERY
