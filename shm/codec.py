"""Lossless compression of the rows of one block.

A block is an array of 64-bit words: a table with one header for each row, then the rows' data.

    header:  bits 0-31 where the row's data ends | 32-47 its parent row | 48-55 its flags

A row that is its own parent is stored raw. Any other row holds only the words that differ from its
parent. They come in groups: one word of eight gaps (how many words to skip), then up to eight new
values.

Invariants:
1. Row 0 is raw, so a block decodes without any other block.
2. A row's parent is the row itself, the row before, or a raw row.
3. Every KEY_EVERY-th row is a key, whose parent is a raw row. Keys bound the work of decoding. With
   a static background, a key costs little more than any other row.
4. Appending never changes an earlier row, even when it fails.
"""

from ringrl.core.spaces import Array
from ringrl.shm.kernel import Int, Ints, Ints2, ReadOnlyInts, inline, kernel, prefetch

FIRST = 1
"""The row is an episode's first observation, so no action led to it."""
TERMINATED = 2
TRUNCATED = 4
COPIED = 8
"""The row is a copy of one in the stream's previous block."""
CONTEXT = 16
"""The row serves only as history for later windows, and is not a transition in this block."""
OFF_STRIDE = 32
"""No window starts at the row, because its step is not a multiple of the stride."""
OVERRIDDEN = 64
"""The row's action is not the policy's: a person or a filter replaced it."""
ENDED = TERMINATED | TRUNCATED
NO_ROW = -1
"""This value in place of a record's flags tells a writer to skip the record."""

FLAGS_SHIFT = 48
KEY_EVERY = 16
_LONGEST_GAP = 255
_LINE_WORDS = 8


@inline
def flags_of(block: Array, row: int) -> int:
    return block[row] >> FLAGS_SHIFT  # type: ignore[no-any-return]


@inline
def _parent_of(block: Array, row: int) -> int:
    return (block[row] >> 32) & 0xFFFF  # type: ignore[no-any-return]


@inline
def _key_of(block: Array, row: int) -> int:
    while _parent_of(block, row) == row - 1:
        row -= 1
    return row


@inline
def _data_start(block: Array, table_rows: int, row: int) -> int:
    return block[row - 1] & 0xFFFFFFFF if row else table_rows


@inline
def _data_of(block: Array, table_rows: int, row: int) -> Array:
    return block[_data_start(block, table_rows, row) : block[row] & 0xFFFFFFFF]


@inline
def copy_words(target: Array, source: Array) -> None:
    # A slice assignment is several times slower in numba.
    for i in range(len(source)):
        target[i] = source[i]


@kernel(ReadOnlyInts, Int, Int, allocates=False)
def words_used(block: Array, table_rows: int, rows: int) -> int:
    return _data_start(block, table_rows, rows)


def total_words_used(blocks: Array, indices: Array, rows: Array) -> int:
    """Sums `words_used` over these blocks, each of which has at least one row."""
    return int((blocks[indices, rows - 1] & 0xFFFFFFFF).sum())


@kernel(Ints, ReadOnlyInts, ReadOnlyInts, allocates=False)
def write_changes(out: Array, record: Array, parent: Array) -> int:
    """Encodes `record` as changes to `parent`. Returns the length, or -1 if `out` is too short."""
    used = needed = group = in_group = 0
    last = -1
    for i in range(len(record)):
        changed = record[i] != parent[i]
        # A gap too long for a byte is bridged by a word that did not change.
        if changed or i - last > _LONGEST_GAP:
            if used + (2 if in_group == 0 else 1) > len(out):
                return -1
            if in_group == 0:
                group = used
                out[group] = 0
                used += 1
            out[group] |= (i - last - 1) << (8 * in_group)
            out[used] = record[i]
            used += 1
            in_group = (in_group + 1) % 8
            last = i
            if changed:
                needed = used
    return needed


@inline
def apply_changes(record: Array, changes: Array) -> None:
    position = -1
    for group in range(0, len(changes), 9):
        gaps = changes[group]
        for i in range(group + 1, min(group + 9, len(changes))):
            position += (gaps & 0xFF) + 1
            gaps >>= 8
            record[position] = changes[i]


@kernel(Ints, Int, Int, ReadOnlyInts, ReadOnlyInts, Int, allocates=False)
def append_row(
    block: Array, table_rows: int, row: int, record: Array, previous: Array, flags: int
) -> bool:
    """Stores `record` as `row`, or returns False if it does not fit.

    `previous` is the record of the row before.
    """
    if row == table_rows:
        return False
    start = _data_start(block, table_rows, row)
    # Changes that save less than a quarter are not worth their decoding time.
    out = block[start : start + len(record) * 3 // 4]
    parent, size = row - 1, -1
    if row % KEY_EVERY:
        size = write_changes(out, record, previous)
    elif row:
        while _parent_of(block, parent) != parent:
            parent = _parent_of(block, parent)
        size = write_changes(out, record, _data_of(block, table_rows, parent))
    if size < 0:
        parent, size = row, len(record)
        if start + size > len(block):
            return False
        copy_words(block[start:], record)
    block[row] = (start + size) | parent << 32 | flags << FLAGS_SHIFT
    return True


@inline
def _prefetch_words(block: Array, first: int, end: int) -> None:
    for word in range(first & -_LINE_WORDS, end, _LINE_WORDS):
        prefetch(block, word)


@inline
def prefetch_headers(block: Array, first: int, end: int) -> None:
    _prefetch_words(block, first - KEY_EVERY, end)


@inline
def prefetch_changes(block: Array, table_rows: int, first: int, end: int) -> Array:
    """Prefetches these rows' data, and returns the raw row that decoding them also needs."""
    key = _key_of(block, first)
    _prefetch_words(block, _data_start(block, table_rows, key), block[end - 1] & 0xFFFFFFFF)
    return _data_of(block, table_rows, _parent_of(block, key))


@kernel(ReadOnlyInts, Int, Int, Ints, allocates=False)
def _decode_row(block: Array, table_rows: int, row: int, out: Array) -> None:
    key = _key_of(block, row)
    raw = _parent_of(block, key)
    copy_words(out, _data_of(block, table_rows, raw))
    for later in range(key + (raw == key), row + 1):
        apply_changes(out, _data_of(block, table_rows, later))


@kernel(ReadOnlyInts, Int, Int, Ints2, ReadOnlyInts, allocates=False)
def decode_and_prefetch(
    block: Array, table_rows: int, first: int, out: Array, ahead: Array
) -> None:
    """Decodes as `decode_rows` does, and prefetches a part of `ahead` with each row. Prefetching
    all of it at once would stall the processor."""
    for i in range(len(out)):
        _prefetch_words(ahead, len(ahead) * i // len(out), len(ahead) * (i + 1) // len(out))
        row = first + i
        if i and _parent_of(block, row) == row - 1:
            copy_words(out[i], out[i - 1])
            apply_changes(out[i], _data_of(block, table_rows, row))
        else:
            _decode_row(block, table_rows, row, out[i])


@kernel(ReadOnlyInts, Int, Int, Ints2, allocates=False)
def decode_rows(block: Array, table_rows: int, first: int, out: Array) -> None:
    """Decodes consecutive rows, starting at `first`, into `out` [rows, words]."""
    decode_and_prefetch(block, table_rows, first, out, block[:0])
