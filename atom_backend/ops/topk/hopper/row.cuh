// The kernel's arguments: where a row's scores are, and where its picks go.

#include "ops/topk/hopper/select.cuh"

struct Params {  // `PARAMS` in launch.py
    const Score *vectors_end, *scores;  // the first is where the storage's last whole 16 bytes end
    const int *lengths, *row_starts, *page_table, *table_rows, *offsets;  // all but the first may be null
    int *out, *raw_out;                                                   // and so may raw_out
    i64 score_stride, table_stride, out_stride, raw_stride;
    int table_step, out_step, raw_step;  // the strides of the columns; no row spans 2^31 elements
    int width, k, page_size, table_height, longest;
    int draft_rows, compress_ratio, lengths_are_ends;
};

// A window of scores. Its columns count from the 16-byte boundary at or before its start.
struct Row {
    const Score* columns;
    int head, end;     // the window's first column, and the one after its last
    int vectors_end;   // `end`, unless the storage ends inside a vector: from here on, scores are read one by one
    const int* pages;  // null without a page table
    int offset;

    METHOD int length() const { return end - head; }
};

DEVICE Row read_row(const Params& params, int index) {
    const int request = params.draft_rows == 1 ? index : index / params.draft_rows;
    const int given = params.lengths[request];
    const int start = params.row_starts ? params.row_starts[index] : 0;
    const int table_row = params.table_rows ? params.table_rows[index] : request;
    const int offset = params.offsets ? params.offsets[index] : 0;

    // What does not depend on the length comes first, while that is on its way.
    const Score* first = params.scores + index * params.score_stride + start;
    const int head = reinterpret_cast<u64>(first) % 16 / SCORE_BYTES;
    const int* pages = params.page_table ? params.page_table + table_row * params.table_stride : nullptr;
    const bool exists = start >= 0 && u32(table_row) < u32(params.table_height);
    const int longest = exists ? max(min(params.longest, params.width - start), 0) : 0;
    const int in_vectors = min(i64(0x7fffffff), i64(params.vectors_end - (first - head)));
    const int skipped = params.lengths_are_ends ? max(start, 0) : 0;

    int length = given;
    if (params.draft_rows != 1 || params.compress_ratio != 1) {
        length = max(max(given, 0) - ((request + 1) * params.draft_rows - 1 - index), 0);
        if (params.compress_ratio != 1) length /= params.compress_ratio;
    }
    const int end = head + min(max(length, skipped) - skipped, longest);
    // The row is empty either way. With this branch, ptxas spills half as much in the blocks that only filter.
    if (!BINNED && STAGES > 0 && !exists) return {};
    return {first - head, head, end, min(end, in_vectors), pages, offset};
}

// In a small batch of rows of at most COLUMNS, all that a row can hold is on its way to L2 while its length is read.
// This reads no value, so it need not wait for the previous kernel.
template <int COLUMNS>
DEVICE void prefetch_scores(const Params& params, int index) {
    constexpr int MOST_ROWS = 264;  // two for each SM
    constexpr u64 BYTES = COLUMNS * SCORE_BYTES / WARPS;
    if (params.longest > COLUMNS || gridDim.x > MOST_ROWS || params.row_starts || params.longest <= params.k) return;
    const Score* first = params.scores + index * params.score_stride;
    const u64 from = reinterpret_cast<u64>(first) / 16 * 16 + __shfl_sync(ALL_LANES, warp(), 0) * BYTES;
    const u64 end = reinterpret_cast<u64>(first + params.longest) / 16 * 16;
    if (from < end && elect_one()) prefetch_bytes(from, min(end - from, BYTES));
}

// The lookups come last, with nothing to hide them behind. So fetch the start of the table's row now.
DEVICE void prefetch_pages(const Params& params, const Row& row) {
    const int page = 32 * threadIdx.x;
    if (row.pages && i64(page) * params.page_size < row.length()) {
        prefetch_line(row.pages + page * params.table_step);
    }
}

// Takes a whole row of at most CAPACITY columns.
DEVICE Fragment fragment_from_row(const Row& row) {
    Fragment fragment;
    fragment.quads = quads_for(row.end);
    const int first = 4 * fragment.quads * threadIdx.x;
    const Quad* mine = reinterpret_cast<const Quad*>(row.columns + first);
    Quad scores[QUADS] = {};
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad) {
        if (quad < fragment.quads && first + 4 * quad < row.vectors_end) scores[quad] = __ldca(mine + quad);
    }
#pragma unroll
    for (int i = 0; i < FRAGMENT_SIZE; ++i) fragment.positions[i] = first - row.head + i;
    fragment.for_each([&](int i) { fragment.keys[i] = key_of(score_of(scores[i / 4], i % 4)); });
    if (first < row.head || first + 4 * fragment.quads > row.vectors_end) {
        fragment.for_each([&](int i) {
            if (u32(fragment.positions[i]) >= u32(row.length())) fragment.keys[i] = NO_KEY;
        });
#pragma unroll 1
        for (int column = max(row.vectors_end, row.head); column < row.end; ++column) {
            const u32 key = key_of(row.columns[column]);
            fragment.for_each([&](int i) { fragment.keys[i] = first + i == column ? key : fragment.keys[i]; });
        }
    }
    return fragment;
}

// Writes the row's k outputs. `position_at(place)` gives a pick, or -1.
template <class PositionAt>
DEVICE void write_picks(const Params& params, const Row& row, int index, PositionAt position_at) {
    constexpr int BATCH = 4;  // lookups in flight
    int* out = params.out + index * params.out_stride;
    const bool shifts = (params.page_size & (params.page_size - 1)) == 0;
    const int page_shift = highest_bit(params.page_size);
    let_next_kernel_start();
    if (row.pages && !shifts) {
#pragma unroll 1
        for (int place = threadIdx.x; place < params.k; place += THREADS) {
            const int position = position_at(place), page = position / params.page_size;
            const auto moved_by = [&] { return (row.pages[page * params.table_step] - page) * params.page_size; };
            out[place * params.out_step] = position < 0 ? -1 : moved_by() + position + row.offset;
        }
    } else {
#pragma unroll 1
        for (int first = threadIdx.x; first < params.k; first += BATCH * THREADS) {
            int positions[BATCH], pages[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                positions[i] = first + i * THREADS < params.k ? position_at(first + i * THREADS) : -1;
                pages[i] = positions[i] >> page_shift;
                if (row.pages && positions[i] >= 0) pages[i] = __ldg(row.pages + pages[i] * params.table_step);
            }
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                const int place = first + i * THREADS;
                const int slot = pages[i] * params.page_size + (positions[i] & (params.page_size - 1)) + row.offset;
                if (place < params.k) out[place * params.out_step] = positions[i] < 0 ? -1 : slot;
            }
        }
    }
    if (params.raw_out) {
        int* raw_out = params.raw_out + index * params.raw_stride;
#pragma unroll 1
        for (int place = threadIdx.x; place < params.k; place += THREADS) {
            raw_out[place * params.raw_step] = position_at(place);
        }
    }
}
