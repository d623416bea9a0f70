// Each of the PV warpgroups' warps accumulates O += P V for an eighth of the latent.
//
// An MMA covers 16 columns, of which a thread holds two neighbours.

#include "kernels/mla/accumulator.cuh"
#include "ops/sparse/hopper/fp8/shared_storage.cuh"

constexpr int WARP_COLUMNS = LATENT / PV_WARPS, MMAS = WARP_COLUMNS / 16;

// Like `load_16x16`, with each 8 x 8 transposed: a thread gets the same two bytes of two neighbouring rows.
DEVICE void load_transposed(u32 (&words)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
}

struct PvWarpgroup : PvAccumulator<MMAS, TILE_ROWS / 2> {
    const SparseCall& call;
    SharedStorage& shared;
    const int warp;

    // For the k-th 16 keys.
    METHOD void widen_values(u32 (&values)[MMAS][4], int stage, int k) const {
        const int lane = threadIdx.x % 32;
        const u32 own = shared_address(shared.keys[stage][16 * k + lane % 16]) + warp * WARP_COLUMNS + lane / 16 * 16;
#pragma unroll
        for (int mma = 0; mma < MMAS; mma += 2) {
            u32 bytes[4];
            load_transposed(bytes, own + 16 * mma);
#pragma unroll
            for (int i = 0; i < 8; ++i) values[mma + i / 4][i % 4] = biased_pair(bytes[i / 2], i % 2, i % 2 + 2);
        }
    }

    METHOD void read_rope_values(u32 (&values)[MMAS][4], int stage, int k) const {
        const u32 lane = threadIdx.x % 32;
        const char* own = shared.keys[stage][16 * k + lane % 4 * 2] + PACKED_ROPE_OFFSET + lane / 4 * 4;
#pragma unroll
        for (int mma = 0; mma < MMAS; ++mma)
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const u32* pair = reinterpret_cast<const u32*>(own + 8 * half * ROW_BYTES + 32 * mma);
                values[mma][2 * half] = __byte_perm(pair[0], pair[ROW_BYTES / 4], 0x5410);
                values[mma][2 * half + 1] = __byte_perm(pair[0], pair[ROW_BYTES / 4], 0x7632);
            }
    }

    template <bool IS_ROPE>
    METHOD void add_tile(u32 step) {
        const int lane = threadIdx.x % 32, copy = FORMAT == PLAIN ? 0 : warp / GROUP_CHUNKS;
        const u32 own_weights = shared_address(shared.weights[step % 2][copy]) + lane / 16 * BLOCK_BYTES;
#pragma unroll
        for (int k = 0; k < TILE_KEYS / 16; ++k) {
            u32 weights[4], values[MMAS][4];
            load_16x16(weights, own_weights + swizzled_offset(lane % 8, 2 * k + lane / 8 % 2));
            if constexpr (IS_ROPE) read_rope_values(values, step % STAGES, k);
            else widen_values(values, step % STAGES, k);
#pragma unroll
            for (int i = 0; i < HEAD_GROUPS * MMAS; ++i) {
                const int mma = i / HEAD_GROUPS, j = i % HEAD_GROUPS;
                mma_m16n8k16<BFLOAT16>(acc[mma] + 4 * j, values[mma], weights[2 * j], weights[2 * j + 1]);
            }
        }
    }

    template <bool AS_BFLOAT16>
    METHOD void write_rows(const StageMeta& meta, const float (&factors)[OWN_ROWS]) {
#pragma unroll
        for (int row = 0; row < 2 * HEAD_GROUPS; ++row) {
            Element* out = meta.out[own_row(row)];
            if (!out) continue;
            const int element = row / 2 * 4 + row % 2, column = warp * WARP_COLUMNS + threadIdx.x % 32 / 4 * 2;
#pragma unroll
            for (int i = 0; i < MMAS; ++i) {
                const float* own = acc[i] + element;
                const u32 pair = pack_pair<AS_BFLOAT16>(own[0] * factors[row], own[2] * factors[row]);
                asm volatile("st.global.u32 [%0], %1;" ::"l"(out + column + 16 * i), "r"(pair));
            }
        }
    }

    METHOD void epilogue(StageMeta& meta, u32 split) {
        shared.factors_ready[split % STAGES].wait(split / STAGES);
        float factors[OWN_ROWS];
        read_own_rows(factors, meta.factor);
        if (const int slot = meta.tile.slot; slot < 0) {
            write_rows<BFLOAT16>(meta, factors);
        } else {
            fit_to_float16(call, factors, meta, slot, shared.warp_largest[split % STAGES]);
            write_rows<false>(meta, factors);
        }
    }

    METHOD void run() {
        for (u32 step = 0, splits = 0; share_of(call.schedule, splits).token >= 0; ++splits) {
            clear();
            for (bool is_last = false; !is_last; ++step) {
                StageMeta& meta = shared.meta[step % STAGES];
                shared.weights_ready[step % STAGES].wait(step / STAGES);
                is_last = meta.tile.flags & ENDS_SPLIT;
                decay(meta);
                if (FORMAT == DEEPSEEK_V4 && warp == FP8_CHUNKS) add_tile<true>(step);
                else add_tile<false>(step);
                if (is_last) epilogue(meta, splits);
                shared.empty[step % STAGES].arrive();
            }
        }
    }
};
