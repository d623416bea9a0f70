// Each of the two summers adds up the weighted values for half of the latent, and writes them out when a run ends.

#include "decode/hopper/stages.cuh"

constexpr int OWN_CHUNKS = LATENT_CHUNKS / 2;
constexpr int PRODUCT_CHUNKS = WIDE ? 2 : 1;  // four would need more registers than a block of this size starts with
constexpr int PRODUCTS = OWN_CHUNKS / PRODUCT_CHUNKS;
constexpr int SUMS = PRODUCT_CHUNKS * TILE_ROWS / 2;  // that one thread holds of each

struct Summer {
    const Call& call;
    Shared& shared;
    const int half;
    float sums[PRODUCTS][SUMS];

    METHOD char* own_values(int stage) { return shared.keys[stage] + half * OWN_CHUNKS * BLOCK_BYTES; }

    // Calls visit(sum, index of its row).
    template <class Visit>
    METHOD void for_each_sum(Visit visit) {
#pragma unroll
        for (int i = 0; i < PRODUCTS * SUMS; ++i) visit(sums[i / SUMS][i % SUMS], row_index(i % SUMS));
    }

    METHOD void read_own_rows(float (&mine)[OWN_ROWS], const float* by_row) {
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) mine[i] = by_row[own_row(i)];
    }

    METHOD void add_tile(int stage) {
        if (shared.notes[stage].has_decay[warp_in_group()]) {
            float decays[OWN_ROWS];
            read_own_rows(decays, shared.notes[stage].decay);
            for_each_sum([&](float& sum, int row) { sum *= decays[row]; });
        }
        const u64 values = transposed_operand(shared_address(own_values(stage)), BLOCK_BYTES, GROUP_BYTES);
        const u64 weights = operand(shared_address(shared.keys[stage]) + WEIGHTS_OFFSET, GROUP_BYTES);
#pragma unroll
        for (int i = 0; i < PRODUCTS; ++i) pin(sums[i]);
        begin_products();
#pragma unroll
        for (int k = 0; k < TILE_KEYS / 16; ++k)
#pragma unroll
            for (int i = 0; i < PRODUCTS; ++i) {
                const u64 of_values = values + (2 * k * GROUP_BYTES + i * PRODUCT_CHUNKS * BLOCK_BYTES) / 16;
                const u64 of_weights = weights + 2 * k;
                if constexpr (WIDE) product<BFLOAT16, TRANSPOSED_SECOND, true>(sums[i], of_weights, of_values);
                else product<BFLOAT16, TRANSPOSED_FIRST, true>(sums[i], of_values, of_weights);
            }
        commit_products();
        wait_for_products();
#pragma unroll
        for (int i = 0; i < PRODUCTS; ++i) pin(sums[i]);
    }

    // Adjusts the factors so that the piece's largest output lies in [2^14, 2^15), and records how to undo that.
    METHOD void fit_to_float16(float (&factors)[OWN_ROWS], int slot) {
        float row_largest[OWN_ROWS] = {}, largest = 0.0f;
        for_each_sum([&](float sum, int row) { row_largest[row] = fmaxf(row_largest[row], fabsf(sum)); });
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) largest = fmaxf(largest, fabsf(row_largest[i] * factors[i]));
        const u32 warp_largest = __reduce_max_sync(ALL_LANES, __float_as_uint(largest));
        if (threadIdx.x % 32 == 0) shared.warp_largest[4 * half + warp_in_group()] = warp_largest;
        named_wait(AMONG_SUMMERS, 2 * WARPGROUP);
        const u32 bits = __reduce_max_sync(ALL_LANES, shared.warp_largest[threadIdx.x % SUMMING_WARPS]);
        const u32 exponent = max(bits >> 23, 15u) - 14;
#pragma unroll
        for (int i = 0; i < OWN_ROWS; ++i) factors[i] *= __uint_as_float((254 - exponent) << 23);
        if (const int row = threadIdx.x % (2 * WARPGROUP); row < TILE_ROWS)
            piece_stats(call, slot, row)->scale = __uint_as_float(exponent << 23);
    }

    template <bool AS_BFLOAT16>
    METHOD void stage_chunk(char* spent_values, int chunk, const float (&factors)[OWN_ROWS]) {
        float* own = sums[chunk / PRODUCT_CHUNKS] + chunk % PRODUCT_CHUNKS * (TILE_ROWS / 2);
#pragma unroll
        for (int i = 0; i < TILE_ROWS / 2; ++i) own[i] *= factors[row_index(i)];
        const u32 to = shared_address(spent_values) + chunk * BLOCK_BYTES;
        if constexpr (WIDE) store_64_columns<AS_BFLOAT16>(to, GROUP_BYTES, own);
        else store_transposed<AS_BFLOAT16, TILE_ROWS>(to, GROUP_BYTES, own);
    }

    // Each warp takes a quarter of the rows, four at a time.
    METHOD void write_chunk(const char* spent_values, int chunk, Element* const* outs) {
        const int vector = threadIdx.x % 8;
#pragma unroll
        for (int pass = 0; pass < TILE_ROWS / 16; ++pass) {
            const int row = TILE_ROWS / 4 * warp_in_group() + 4 * pass + threadIdx.x / 8 % 4;
            const char* block = spent_values + row / 8 * GROUP_BYTES + chunk * BLOCK_BYTES;
            const uint4 value = *reinterpret_cast<const uint4*>(block + swizzled_offset(row % 8, vector));
            if (outs[row]) store_vector(outs[row] + 64 * (half * OWN_CHUNKS + chunk) + 8 * vector, value);
        }
    }

    // The rows pass through the stage's spent values, so that they leave in whole lines.
    template <bool AS_BFLOAT16>
    METHOD void write_rows(int stage, const float (&factors)[OWN_ROWS]) {
#pragma unroll
        for (int chunk = 0; chunk < OWN_CHUNKS; ++chunk) {
            stage_chunk<AS_BFLOAT16>(own_values(stage), chunk, factors);
            if constexpr (WIDE) {  // a warp writes the rows that it holds, and can start at once
                __syncwarp();
                write_chunk(own_values(stage), chunk, shared.notes[stage].out);
            }
        }
        if constexpr (!WIDE) {
            named_wait(AMONG_SUMMERS, 2 * WARPGROUP);
#pragma unroll
            for (int chunk = 0; chunk < OWN_CHUNKS; ++chunk)
                write_chunk(own_values(stage), chunk, shared.notes[stage].out);
        }
    }

    METHOD void end_run(int stage) {
        named_wait(FACTORS_READY + stage, SCORER_AND_SUMMERS);
        float factors[OWN_ROWS];
        read_own_rows(factors, shared.notes[stage].factor);
        if (const int slot = shared.notes[stage].tile.slot; slot < 0) {
            write_rows<BFLOAT16>(stage, factors);
        } else {
            fit_to_float16(factors, slot);
            write_rows<false>(stage, factors);
        }
        fence_async_proxy();
    }

    METHOD void run() {
        for (int step = 0;;) {
            for_each_sum([](float& sum, int) { sum = 0.0f; });
            for (int flags = 0; !(flags & ENDS_RUN); ++step) {
                const int stage = step % STAGES;
                named_wait(WEIGHTS_READY + stage, SCORER_AND_SUMMERS);
                flags = shared.notes[stage].tile.flags;
                if (flags & NO_MORE_TILES) return;
                add_tile(stage);
                if (!(flags & ENDS_RUN)) release(stage);
            }
            end_run((step - 1) % STAGES);
            release((step - 1) % STAGES);
        }
    }

    METHOD void release(int stage) {
        __syncwarp();
        if (threadIdx.x % 32 == 0) shared.empty[stage].arrive();
    }
};
