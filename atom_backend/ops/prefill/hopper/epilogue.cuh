// What a consumer warp does with its 16 rows after their last key: join the splits, add the sink and the state, write.

#include "ops/prefill/hopper/softmax.cuh"

// Leaves this split's result in global memory. The warp that comes last gets true, and all splits' results, added in
// their own order so that the bits do not depend on who was last.
DEVICE bool join_splits(const Arguments& args, const Work& work, int warp, OnlineSoftmax& softmax) {
    constexpr int VECTORS = V_DIM / 8;  // of a thread's accumulator; one more holds its rows' maxima and sums
    constexpr int WARP_VECTORS = (VECTORS + 1) * 32, SPLIT_VECTORS = CONSUMER_WARPS * WARP_VECTORS;
    const int lane = threadIdx.x % 32, first = work.first_partial * CONSUMER_WARPS + warp, splits = work.splits;
    float4* partial = args.partials + first * WARP_VECTORS + lane;
    float4* own = partial + work.split * SPLIT_VECTORS;
    float* acc = softmax.acc;
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) own[i * 32] = {acc[4 * i], acc[4 * i + 1], acc[4 * i + 2], acc[4 * i + 3]};
    own[VECTORS * 32] = {softmax.row_max[0], softmax.row_max[1], softmax.row_sum[0], softmax.row_sum[1]};
    __threadfence();
    __syncwarp();
    const int earlier = lane == 0 ? atomicAdd(args.counters + 1 + first, 1) : 0;
    if (__shfl_sync(ALL_LANES, earlier, 0) != splits - 1) return false;
    __threadfence();

    softmax.clear();
#pragma unroll 1
    for (int split = 0; split < splits; ++split, partial += SPLIT_VECTORS) {
        const float4 scalars = __ldcg(partial + VECTORS * 32);
        const float other_max[2] = {scalars.x, scalars.y}, other_sum[2] = {scalars.z, scalars.w};
        float decay[2], weight[2];
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            const float new_max = fmaxf(softmax.row_max[row], other_max[row]);
            decay[row] = fast_exp2(softmax.row_max[row] - base_of(new_max));
            weight[row] = fast_exp2(other_max[row] - base_of(new_max));
            softmax.row_max[row] = new_max;
            softmax.row_sum[row] = softmax.row_sum[row] * decay[row] + other_sum[row] * weight[row];
        }
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) {
            const float4 vector = __ldcg(partial + i * 32);
            const float values[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
            for (int j = 0; j < 4; ++j) acc[4 * i + j] = acc[4 * i + j] * decay[j / 2] + values[j] * weight[j / 2];
        }
    }
    return true;
}

// The sink and the state of a thread's two rows. Where either is absent, it is empty.
struct OtherSides {
    float sink = negative_infinity();
    bool has_state;  // in any row of the tile
    float state_lse[2] = {negative_infinity(), negative_infinity()};
    u32 state_pairs[2][V_DIM / 8];

    METHOD OtherSides(const Arguments& args, const Work& work, int warp) {
        if (args.sink) sink = args.sink[work.head];
        const int state_rows = min(work.rows, args.state_tokens - work.first_row);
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

DEVICE void finish_tile(const Arguments& args, SharedStorage& shared, const Work& work, int warp,
                        OnlineSoftmax& softmax, const OtherSides& others) {
    const int lane = threadIdx.x % 32, warp_row = warp * WARP_ROWS;
    if (warp_row >= work.rows) return;
    if (work.splits > 1 && !join_splits(args, work, warp, softmax)) return;
    const float upper_lse = finish_row(softmax, others, 0), lower_lse = finish_row(softmax, others, 1);
    __syncwarp();  // the state has been read, so the output may overwrite it

    const int first_token = work.first_row + warp_row, rows = work.rows - warp_row, head = work.head;
    const int lse_row = lane / 4 + lane % 4 * 8;
    if (args.out_lse.first && lse_row < min(rows, WARP_ROWS)) {
        *args.out_lse.at(first_token + lse_row, head) = lane % 4 ? lower_lse : upper_lse;
    }
    // Shared memory turns the accumulator's layout into whole 128-byte lines.
    char* staging = shared.out[warp];
    Element* out = args.out.at(first_token + lane / 8, head) + lane % 8 * 8;
#pragma unroll
    for (int panel = 0; panel < V_PANELS; ++panel) {
#pragma unroll
        for (int step = 0; step < 4; ++step) {
            const float* values = softmax.acc + panel * 32 + step * 8;
            store_16x16<BFLOAT16>(swizzled(shared_address(staging), lane % 16, 2 * step + lane / 16), values);
        }
        __syncwarp();
#pragma unroll
        for (int row = 0; row < WARP_ROWS; row += 4) {
            const uint4 vector = *reinterpret_cast<const uint4*>(staging + swizzled(0, row + lane / 8, lane % 8));
            if (row + lane / 8 < rows) {
                *reinterpret_cast<uint4*>(out + row * args.out.token_stride + panel * PANEL_COLUMNS) = vector;
            }
        }
        __syncwarp();
    }
}
