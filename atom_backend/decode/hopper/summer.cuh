// Each of the two summers adds up the weighted values for half of the latent: [LATENT / 2] x [TILE_ROWS query rows].

#include "decode/hopper/stages.cuh"

constexpr int OWN_CHUNKS = LATENT_CHUNKS / 2;

struct Summer {
    const Call& call;
    Shared& shared;
    const int half;
    const int thread = threadIdx.x % WARPGROUP;
    float sums[OWN_CHUNKS][TILE_ROWS / 2];

    METHOD char* own_values(int stage) { return shared.keys[stage] + half * OWN_CHUNKS * BLOCK_BYTES; }

    template <class Visit>
    METHOD void for_each_sum(Visit visit) {
#pragma unroll
        for (int chunk = 0; chunk < OWN_CHUNKS; ++chunk)
#pragma unroll
            for (int i = 0; i < TILE_ROWS / 2; ++i) visit(sums[chunk][i]);
    }

    METHOD void scale_rows(float* by_row) {
#pragma unroll
        for (int j = 0; j < TILE_ROWS / 8; ++j) {
            const float2 factor = own_rows(by_row, j);
#pragma unroll
            for (int chunk = 0; chunk < OWN_CHUNKS; ++chunk)
#pragma unroll
                for (int i = 0; i < 4; ++i) sums[chunk][4 * j + i] *= i % 2 ? factor.y : factor.x;
        }
    }

    METHOD void add_tile(int stage) {
        const u64 values = operand(shared_address(own_values(stage)), GROUP_BYTES);
        const u64 weights = operand(shared_address(shared.keys[stage]) + WEIGHTS_OFFSET, GROUP_BYTES);
#pragma unroll
        for (int chunk = 0; chunk < OWN_CHUNKS; ++chunk) pin(sums[chunk]);
        begin_products();
#pragma unroll
        for (int k = 0; k < TILE_KEYS / 16; ++k)
#pragma unroll
            for (int chunk = 0; chunk < OWN_CHUNKS; ++chunk)
                product<BFLOAT16, true, true>(sums[chunk], values + (2 * k * GROUP_BYTES + chunk * BLOCK_BYTES) / 16,
                                              weights + k * 32 / 16);
        commit_products();
        wait_for_products();
#pragma unroll
        for (int chunk = 0; chunk < OWN_CHUNKS; ++chunk) pin(sums[chunk]);
    }

    // Scales the warp's sums so that the largest lies in [2^14, 2^15), and records how to undo that.
    METHOD void fit_to_float16(int slot) {
        float largest[4] = {};
#pragma unroll
        for (int chunk = 0; chunk < OWN_CHUNKS; ++chunk)
#pragma unroll
            for (int i = 0; i < TILE_ROWS / 2; ++i) largest[i % 4] = fmaxf(largest[i % 4], fabsf(sums[chunk][i]));
        const u32 bits = __float_as_uint(fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3])));
        const u32 undo_exponent = max(__reduce_max_sync(ALL_LANES, bits) >> 23, 15u) - 14;
        const float scale = __uint_as_float((254 - undo_exponent) << 23);
        for_each_sum([&](float& sum) { sum *= scale; });
        if (thread % 32 == 0)
            call.piece_scale[piece_in(slot) * SUMMING_WARPS + 4 * half + thread / 32] = __uint_as_float(undo_exponent << 23);
    }

    template <bool AS_BFLOAT16>
    METHOD void transpose_into(char* spent_values) {
#pragma unroll
        for (int chunk = 0; chunk < OWN_CHUNKS; ++chunk)
            store_transposed<AS_BFLOAT16>(shared_address(spent_values) + chunk * BLOCK_BYTES, GROUP_BYTES, sums[chunk]);
    }

    // The rows pass through the stage's spent values, so that they leave in whole lines.
    METHOD void end_run(int stage) {
        StageNotes& notes = shared.notes[stage];
        named_wait(FACTORS_READY + stage, SCORER_AND_SUMMERS);
        scale_rows(notes.factor);
        if (notes.tile.slot < 0) {
            transpose_into<BFLOAT16>(own_values(stage));
        } else {
            fit_to_float16(notes.tile.slot);
            transpose_into<false>(own_values(stage));
        }
        named_wait(AMONG_SUMMERS + half, WARPGROUP);

        constexpr int ROW_VECTORS = 8 * OWN_CHUNKS, PASS_ROWS = WARPGROUP / ROW_VECTORS, PASSES = TILE_ROWS / PASS_ROWS;
        const int vector = thread % ROW_VECTORS;
        uint4 vectors[PASSES];
        Element* outs[PASSES];
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const int row = pass * PASS_ROWS + thread / ROW_VECTORS;
            const char* block = own_values(stage) + row / 8 * GROUP_BYTES + vector / 8 * BLOCK_BYTES;
            vectors[pass] = *reinterpret_cast<const uint4*>(block + swizzled_offset(row % 8, vector % 8));
            outs[pass] = notes.out[row];
        }
        fence_async_proxy();
        release(stage);
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass)
            if (outs[pass]) __stwb(reinterpret_cast<uint4*>(outs[pass]) + half * ROW_VECTORS + vector, vectors[pass]);
    }

    METHOD void release(int stage) {
        __syncwarp();
        if (thread % 32 == 0) shared.empty[stage].arrive();
    }

    METHOD void run() {
        for (int step = 0;;) {
            for_each_sum([](float& sum) { sum = 0.0f; });
            while (true) {
                const int stage = step++ % STAGES;
                StageNotes& notes = shared.notes[stage];
                named_wait(WEIGHTS_READY + stage, SCORER_AND_SUMMERS);
                const int flags = notes.tile.flags;
                if (flags & NO_MORE_TILES) return;
                if (notes.has_decay) scale_rows(notes.decay);
                add_tile(stage);
                if (flags & ENDS_RUN) {
                    end_run(stage);
                    break;
                }
                release(stage);
            }
        }
    }
};
