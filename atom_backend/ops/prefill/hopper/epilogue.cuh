// What a consumer warp does with its 16 rows after their last key: add the sink and the state, write, join the splits.

#include "ops/prefill/hopper/join.cuh"
#include "ops/prefill/hopper/softmax.cuh"

// The sink and the state of a thread's two rows, which a tile's first split takes. Where either is absent, it is empty.
struct OtherSides {
    float sink = negative_infinity();
    bool has_state;  // in any row of the tile
    float state_lse[2] = {negative_infinity(), negative_infinity()};
    u32 state_pairs[2][V_DIM / 8];

    METHOD OtherSides(const Arguments& args, const Work& work, int warp) {
        if (args.sink && work.split == 0) sink = args.sink[work.head];
        const int state_rows = work.split ? 0 : min(work.rows, args.state_tokens - work.first_row);
        has_state = state_rows > 0;
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            const int token = work.first_row + tile_row(warp, row);
            const bool is_real = tile_row(warp, row) < state_rows;
            const u32* pairs = reinterpret_cast<const u32*>(args.state.at(token, work.head)) + threadIdx.x % 4;
            if (is_real) state_lse[row] = *args.state_lse.at(token, work.head);
#pragma unroll
            for (int i = 0; i < V_DIM / 8; ++i) state_pairs[row][i] = is_real ? pairs[4 * i] : 0;
        }
    }
};

// Turns one of the thread's two rows into its result, and gives its LSE.
DEVICE float finish_row(OnlineSoftmax& softmax, const OtherSides& others, int row) {
    float row_sum = softmax.row_sum[row];
    row_sum += __shfl_xor_sync(ALL_LANES, row_sum, 1);
    row_sum += __shfl_xor_sync(ALL_LANES, row_sum, 2);
    float lse = (softmax.row_max[row] + __log2f(row_sum)) * LN_2;
    float factor = row_sum == 0 ? 0 : __fdividef(1, row_sum);
    if (others.sink != negative_infinity()) factor *= add_side(lse, fminf(others.sink, LARGEST_SINK)).x;
    float* acc = softmax.acc + 2 * row;
    if (others.has_state) {
        const float2 shares = add_side(lse, lse_of_side(others.state_lse[row]));
        factor *= shares.x;
#pragma unroll
        for (int i = 0; i < V_DIM / 8; ++i) {
            const float2 earlier = unpack_pair(shares.y == 0 ? 0 : others.state_pairs[row][i]);  // it may be NaN
            acc[4 * i] = acc[4 * i] * factor + earlier.x * shares.y;
            acc[4 * i + 1] = acc[4 * i + 1] * factor + earlier.y * shares.y;
        }
    } else {
#pragma unroll
        for (int i = 0; i < V_DIM / 8; ++i) acc[4 * i] *= factor, acc[4 * i + 1] *= factor;
    }
    return lse;
}

// Divides one of the thread's two rows by the power of two that suits it to float16, and gives that power.
DEVICE float fit_to_float16(OnlineSoftmax& softmax, int row) {
    if (!BFLOAT16) return 1;
    float* acc = softmax.acc + 2 * row;
    float largest = 0x1p-112f;  // keeps the power a normal number
#pragma unroll
    for (int i = 0; i < V_DIM / 8; ++i) largest = fmaxf(largest, fmaxf(fabsf(acc[4 * i]), fabsf(acc[4 * i + 1])));
    largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 1));
    largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 2));
    const int power = (__float_as_int(largest) & 0x7f800000) - (14 << 23);
    const float inverse = __int_as_float(0x7f000000 - power);
#pragma unroll
    for (int i = 0; i < V_DIM / 8; ++i) acc[4 * i] *= inverse, acc[4 * i + 1] *= inverse;
    return __int_as_float(power);
}

// Writes the warp's first `rows` rows. Shared memory turns the accumulator's layout into whole 128-byte lines.
DEVICE void write_rows(const OnlineSoftmax& softmax, char* staging, Element* out, i64 stride, int rows, bool partial) {
    const int lane = threadIdx.x % 32;
    out += lane / 8 * stride + lane % 8 * 8;
#pragma unroll
    for (int panel = 0; panel < V_PANELS; ++panel) {
#pragma unroll
        for (int step = 0; step < 4; ++step) {
            const u32 to = swizzled(shared_address(staging), lane % 16, 2 * step + lane / 16);
            const float* values = softmax.acc + panel * 32 + step * 8;
            if (BFLOAT16 && !partial) store_16x16<true>(to, values);
            else store_16x16<false>(to, values);
        }
        __syncwarp();
#pragma unroll
        for (int row = 0; row < WARP_ROWS; row += 4) {
            const uint4 vector = *reinterpret_cast<const uint4*>(staging + swizzled(0, row + lane / 8, lane % 8));
            if (row + lane / 8 < rows) *reinterpret_cast<uint4*>(out + row * stride + panel * PANEL_COLUMNS) = vector;
        }
        __syncwarp();
    }
}

// Has the rows of a partial result joined: by the combine, or else by the last of their warps to get here.
DEVICE void hand_over(const Arguments& args, const Work& work, int warp) {
    const auto rows_between = [&](int first, int end) {
        const short count = end - first, splits = work.splits;
        return SplitRows{work.first_row + first, work.head, work.first_partial * TILE_ROWS + first, count, splits};
    };
    const int lane = threadIdx.x % 32;
    if (args.shares) {
        const auto edge = [&](u32 split) { return work.rows * split / work.splits; };
        if (warp || lane) return;
        args.shares[work.first_partial + work.split] = rows_between(edge(work.split), edge(work.split + 1));
        return;
    }
    __threadfence();
    __syncwarp();
    const int earlier = lane == 0 ? atomicAdd(args.counters + 1 + work.first_partial * CONSUMER_WARPS + warp, 1) : 0;
    if (uniform(earlier) != work.splits - 1) return;
    __threadfence();
    join_splits<4, 4>(args, rows_between(warp * WARP_ROWS, min((warp + 1) * WARP_ROWS, work.rows)), lane, 32);
}

DEVICE void finish_tile(const Arguments& args, SharedStorage& shared, const Work& work, int warp,
                        OnlineSoftmax& softmax, const OtherSides& others) {
    const int lane = threadIdx.x % 32, warp_row = warp * WARP_ROWS, rows = uniform(work.rows) - warp_row;
    if (rows <= 0) return;
    const float upper_lse = finish_row(softmax, others, 0), lower_lse = finish_row(softmax, others, 1);
    __syncwarp();  // the state has been read, so the output may overwrite it

    const int first_token = work.first_row + warp_row, lse_row = lane / 4 + lane % 4 * 8;
    const bool partial = uniform(work.splits) > 1, has_lse = lse_row < min(rows, WARP_ROWS);
    const float lse = lane % 4 ? lower_lse : upper_lse;
    Element* out = args.out.at(first_token, work.head);
    if (partial) {
        const int partial_row = (work.first_partial + work.split) * TILE_ROWS + warp_row;
        const float upper_power = fit_to_float16(softmax, 0), lower_power = fit_to_float16(softmax, 1);
        if (has_lse) args.partial_stats[partial_row + lse_row] = {lse, lane % 4 ? lower_power : upper_power};
        out = args.partial_out + partial_row * V_DIM;
    } else if (args.out_lse.first && has_lse) {
        *args.out_lse.at(first_token + lse_row, work.head) = lse;
    }
    write_rows(softmax, shared.out[warp], out, partial ? V_DIM : args.out.token_stride, rows, partial);
    if (partial) hand_over(args, work, warp);
}
