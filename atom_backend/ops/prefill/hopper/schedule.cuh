// Turns a place in the work queue into a `Work`. One warp of each block does this, from the offsets alone.
//
// The offsets cut the query rows into segments: the rows before the first request, each request, and the rows after the
// last. A segment has tiles, and a tile has splits; one split of one tile is an item, to be done once for each head.
// The queue runs through all items for a few heads, whose keys then stay in L2, before it turns to the next few.

#include "ops/prefill/hopper/layout.cuh"

constexpr int MOST_SPLITS = 32;

DEVICE int clamp(int value, int least, int most) { return min(max(value, least), most); }

// For whole numbers. The half keeps the fast division's error from crossing one.
DEVICE float divide_up(float count, float size) { return ceilf(__fdividef(count - 0.5f, size)); }

// Over this lane and those below it. A lane with none that far below gets its own value.
DEVICE int running_max(int value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) value = max(value, __shfl_up_sync(ALL_LANES, value, distance));
    return value;
}

// Reads 32 segments, one a lane. The first starts at row `start`, which then moves to the end of the last.
DEVICE Segment read_segments(const Arguments& args, int first, int& start) {
    const int index = first + threadIdx.x % 32;
    const bool is_request = index >= 1 && index <= args.requests;
    const int offset = index <= args.requests ? args.cu_seqlens_q[index] : args.q_tokens;
    const int k_start = is_request ? clamp(args.cu_seqlens_k[index - 1], 0, args.k_tokens) : 0;
    const int keys = is_request ? clamp(args.cu_seqlens_k[index], k_start, args.k_tokens) - k_start : 0;
    const int end = running_max(clamp(offset, start, args.q_tokens));
    const int previous_end = __shfl_up_sync(ALL_LANES, end, 1);
    const int q_start = index == first ? start : previous_end;
    start = __reduce_max_sync(ALL_LANES, end);
    return {q_start, end - q_start, k_start, keys, 1};
}

DEVICE int tiles_of(const Segment& segment, const Arguments& args) {
    return ((segment.q_rows - 1) >> args.log2_tile_rows) + 1;
}

// How many key tiles its average tile takes.
DEVICE int steps_of(const Segment& segment, const Arguments& args) {
    return (max(segment.keys - args.causal * segment.q_rows / 2, 0) + TILE_KEYS - 1) / TILE_KEYS;
}

// If all tiles were like these, `waves` rounds over the SMs would have room for `waves * share` splits of each.
// Take the quickest such choice. Over all segments, that makes at most SPLIT_WAVES partial results an SM.
DEVICE int choose_splits(const Segment& segment, const Arguments& args, float sms_per_step) {
    const float length = steps_of(segment, args), share = length * sms_per_step;
    const float most_that_pay = fminf(length * rsqrtf(length * args.join_steps) + 1, MOST_SPLITS);
    int best = 1;
    float best_time = ceilf(__fdividef(1, share)) * (length + 1);
#pragma unroll
    for (int waves = 1; waves <= SPLIT_WAVES; ++waves) {
        const float most = floorf(fminf(waves * share, most_that_pay));
        const float longest = divide_up(length, most), count = divide_up(length, longest);
        const float time = waves * (longest + 2 + count * args.join_steps);  // with the write and the join
        if (most >= 2 && time < best_time) best = count, best_time = time;
    }
    return best;
}

// If not, the segments are read only once, which brings a block's first copies forward.
DEVICE bool has_more_segments_than_lanes(const Arguments& args) { return args.requests + 2 > 32; }

class Schedule {
    float sms_per_step = 0;  // stays 0 if no tile may be split
    int items = 0, heads_per_pass;
    // Where the last search ended, and what lies before that.
    struct Cursor {
        int segment = 0, row = 0, items = 0, split_items = 0;
    } cursor;

  public:
    METHOD Schedule(const Arguments& args, SharedStorage& shared) {
        Segment segment;
        float steps = 0;
        for (int first = 0, row = 0; first < args.requests + 2; first += 32) {
            segment = read_segments(args, first, row);
            steps += float(tiles_of(segment, args)) * steps_of(segment, args);
        }
#pragma unroll
        for (int lanes = 16; lanes; lanes /= 2) steps += __shfl_xor_sync(ALL_LANES, steps, lanes);
        const float steps_per_sm = __fdividef(fmaxf(steps, 1) * args.heads, args.sm_count);
        if (args.partial_out) sms_per_step = __fdividef(1.0001f, steps_per_sm);  // an exact fit must count

        int most_keys = TILE_KEYS, split_items = 0;
        for (int first = 0, row = 0; first < args.requests + 2; first += 32) {
            if (has_more_segments_than_lanes(args)) segment = read_segments(args, first, row);
            if (args.partial_out) segment.splits = choose_splits(segment, args, sms_per_step);
            shared.segments[threadIdx.x] = segment;
            const int own_items = tiles_of(segment, args) * segment.splits;
            items += __reduce_add_sync(ALL_LANES, own_items);
            split_items += __reduce_add_sync(ALL_LANES, segment.splits > 1 ? own_items : 0);
            const int own_keys = segment.q_rows ? segment.keys / segment.splits : 0;
            most_keys = max(most_keys, __reduce_max_sync(ALL_LANES, own_keys));
        }
        // Partial results that no item leaves have an empty share.
        const int partial = threadIdx.x * gridDim.x + blockIdx.x;
        if (args.shares && threadIdx.x < SPLIT_WAVES && partial >= split_items * args.heads) args.shares[partial] = {};

        // A pass lasts about as long as its heaviest item, which leaves light ones enough to fill the gaps.
        const int passes = clamp(rintf(__fdividef(steps_per_sm * TILE_KEYS, most_keys)), 1, args.heads);
        heads_per_pass = uniform((args.heads + passes - 1) / passes);
    }

    // Writes the work at this place of the queue. False if the queue is shorter.
    METHOD bool describe(const Arguments& args, SharedStorage& shared, int place, Work& work) {
        if (place >= items * args.heads) {
            if (threadIdx.x == 0) work.rows = 0;
            return false;
        }
        const u32 first_head = u32(place) / (items * heads_per_pass) * heads_per_pass;
        const u32 in_pass = place - first_head * items, pass_heads = min(heads_per_pass, int(args.heads - first_head));
        const int item = in_pass / pass_heads, head = first_head + in_pass % pass_heads;
        if (item < cursor.items) cursor = Cursor();
        while (true) {
            int next_row = cursor.row;
            Segment& segment = shared.segments[threadIdx.x];
            if (has_more_segments_than_lanes(args)) {
                Segment read = read_segments(args, cursor.segment, next_row);
                read.splits = choose_splits(read, args, sms_per_step);
                segment = read;
            }
            const int splits = segment.splits, own_items = tiles_of(segment, args) * splits;
            const int end = cursor.items + running_sum(own_items);
            const int split_items = __reduce_add_sync(ALL_LANES, splits > 1 && end <= item ? own_items : 0);
            const int all_end = __reduce_max_sync(ALL_LANES, end);
            if (item >= all_end) {
                cursor = {cursor.segment + 32, next_row, all_end, cursor.split_items + split_items};
                continue;
            }
            if (item >= end - own_items && item < end) {
                // Backwards, so that under a causal mask the heavy tiles start first.
                const u32 tile = u32(end - 1 - item) / splits, split = end - 1 - item - tile * splits;
                const int rows_before = tile << args.log2_tile_rows, rows_left = segment.q_rows - rows_before;
                const int rows = min(rows_left, 1 << args.log2_tile_rows);
                const int seen = max(segment.keys - args.causal * (rows_left - rows), 0);
                const u32 key_tiles = (seen + TILE_KEYS - 1) / TILE_KEYS;
                const int skipped = key_tiles * split / splits * TILE_KEYS;
                work.first_row = segment.q_start + rows_before;
                work.rows = rows;
                work.head = head;
                work.first_key = segment.k_start + skipped;
                work.keys = min(int(key_tiles * (split + 1) / splits * TILE_KEYS), seen) - skipped;
                work.reach = segment.keys - args.causal * (rows_left - 1) - skipped;
                work.split = split;
                work.splits = splits;
                work.first_partial = (cursor.split_items + split_items + tile * splits) * args.heads + head * splits;
            }
            return true;
        }
    }
};
