// The GPU's version of codec.decode_rows. It reads the ring in host memory, over the bus.
// A warp of LANES threads decodes one window. codec.py has the format.

typedef long long Word;

const int GROUP_WORDS = 9;
const int IN_FLIGHT = 8;  // concurrent loads per lane, which hide the bus's latency
const unsigned ALL_LANES = 0xFFFFFFFF;

__device__ int lane() { return threadIdx.x; }

__device__ void copy_words(Word* target, const Word* source, Word count) {
    for (Word first = lane(); first < count; first += IN_FLIGHT * LANES) {
        Word held[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i * LANES < count) held[i] = source[first + i * LANES];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i * LANES < count) target[first + i * LANES] = held[i];
    }
    __syncwarp();
}

__device__ int sum_up_to_this_lane(int value) {
    for (int distance = 1; distance < LANES; distance *= 2) {
        int earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane() >= distance) value += earlier;
    }
    return value;
}

// Each lane applies one group. A prefix sum gives the position at which each group begins.
__device__ void apply_changes(Word* record, const Word* changes, int count) {
    int reached = -1;
    for (int first = 0; first < count; first += GROUP_WORDS * LANES) {
        int group = first + GROUP_WORDS * lane(), values = count - group - 1, length = 0;
        Word gaps = values > 0 ? changes[group] : 0, held[8];
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (i < values) {
                held[i] = changes[group + 1 + i];
                length += (gaps >> 8 * i & 0xFF) + 1;
            }
        int end = reached + sum_up_to_this_lane(length), position = end - length;
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (i < values) {
                position += (gaps >> 8 * i & 0xFF) + 1;
                record[position] = held[i];
            }
        reached = __shfl_sync(ALL_LANES, end, LANES - 1);
    }
    __syncwarp();
}

struct Block {
    const Word* words;
    Word table_rows;

    __device__ int parent_of(int row) const { return words[row] >> 32 & 0xFFFF; }
    __device__ Word end_of(int row) const { return words[row] & 0xFFFFFFFF; }
    __device__ Word start_of(int row) const { return row ? end_of(row - 1) : table_rows; }

    __device__ void apply_row(int row, Word* record) const {
        apply_changes(record, words + start_of(row), end_of(row) - start_of(row));
    }

    __device__ void decode_row(int row, Word* record, Word width) const {
        int key = row;
        while (parent_of(key) == key - 1) key--;
        int raw = parent_of(key);
        copy_words(record, words + start_of(raw), width);
        for (int later = key + (raw == key); later <= row; later++) apply_row(later, record);
    }
};

struct Span {  // windows.locate writes these
    Word block, oldest, begin, end;
};

__device__ void decode_window(Word* record, Block block, Span span, Word height, Word width) {
    for (int i = 0; i < height; i++, record += width) {
        int row = span.oldest + i - span.begin;
        if (i < span.begin || i >= span.end) {
            for (Word word = lane(); word < width; word += LANES) record[word] = 0;
        } else if (i > span.begin && block.parent_of(row) == row - 1) {
            copy_words(record, record - width, width);
            block.apply_row(row, record);
        } else {
            block.decode_row(row, record, width);
        }
    }
}

// `located` holds a span for each window, then `other_words` words that are only copied.
// `out` receives the windows, each `height` rows of `width` words, then the copied words.
extern "C" __global__ void __launch_bounds__(LANES * WARPS) decode_windows(
    Word* out, const Span* located, const Word* blocks, Word block_words, Word table_rows,
    Word count, Word height, Word width, Word other_words
) {
    Word warp = blockIdx.x * WARPS + threadIdx.y;
    for (Word index = warp; index < count; index += gridDim.x * WARPS) {
        Span span = located[index];
        Block block = {blocks + span.block * block_words, table_rows};
        decode_window(out + index * height * width, block, span, height, width);
    }
    if (warp == 0)
        copy_words(out + count * height * width, (const Word*)(located + count), other_words);
}
